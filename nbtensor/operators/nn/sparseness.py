"""The penalty of sparse autoencoders, which draws the mean activation of each unit towards a target."""

from typing import Unpack

from nbtensor.core.arguments import Shape, as_float
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import Scope
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, expect_shape
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.casting import stop_gradient
from nbtensor.operators.elementwise.pointwise import densely, unify
from nbtensor.operators.nn.normalization import Overwrite
from nbtensor.operators.sequence.unrolling import as_rate
from nbtensor.operators.shape.reshaping import view_as
from nbtensor.operators.vision.sliding import widened
from nbtensor_ops.backend import Buffer

_NAME = "IdentityAttachKLSparseReg"


class _AddToGradient(Op):
    """Copies the first input, and adds the second to its gradient."""

    name = "_add_to_gradient"

    def infer_shape(self, x: Spec, extra: Spec) -> Shape:
        return x.shape

    @kernel()
    def dense(self, plan: Plan, x: Buffer, extra: Buffer) -> Buffer:
        return plan.backend.copy(x)

    def gradient(self, step: Step, grad: Tensor, x: Tensor, extra: Tensor) -> list[Tensor | None]:
        return [densely(grad) + extra, None]


class _SparsenessPenalty(Op):
    name = _NAME
    input_names = ("data", "moving_avg")
    writes = (1,)
    float_only = True
    sparseness_target: float
    penalty: float
    momentum: float
    training: bool = False

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        data = inputs[0] = outputs[0] = unify(inputs[0], outputs[0])
        inputs[1] = unify(inputs[1], (data or ())[1:2] or None)

    def expand(self, x: Tensor, moving_avg: Tensor) -> Tensor:
        if x.ndim < 2 or not x.size:
            raise InvalidArgument(f"needs data with a batch axis and an axis of units, not of shape {x.shape}")
        expect_shape(moving_avg._spec, x.shape[1:2], f"for data of shape {x.shape}, moving_avg")
        data, target = widened(x), self.sparseness_target
        with Scope(False, None):
            mean = stop_gradient(data).mean(1, exclude=True)
            average = self.momentum * widened(stop_gradient(moving_avg)) + (1 - self.momentum) * mean
            slope = view_as((1 - target) / (1 - average) - target / average, (len(mean), *[1] * (x.ndim - 2)))
            slope = slope * self.penalty
            if self.training:
                apply2(Overwrite(), moving_avg, average.astype(x.dtype, copy=False))
        return apply2(_AddToGradient(), data, slope).astype(x.dtype, copy=False)


def identity_attach_kl_sparse_reg(
    data: T = OMITTED,
    sparseness_target: float = 0.1,
    penalty: float = 1e-3,
    momentum: float = 0.9,
    moving_avg: T = OMITTED,
    **common: Unpack[Common],
) -> T:
    """The data, whose gradient gains `penalty` times the slope of a Kullback-Leibler divergence.

    That is between `sparseness_target` and the average of each unit along axis 1, which must lie between 0 and 1, as
    after a sigmoid. The average takes `momentum` of `moving_avg` and the rest from the batch. Training stores it there.
    """
    op = _SparsenessPenalty(
        sparseness_target=float(as_rate(sparseness_target, f"{_NAME}: sparseness_target")),
        penalty=as_float(penalty, f"{_NAME}: penalty"),
        momentum=float(as_rate(momentum, f"{_NAME}: momentum")),
    )
    return apply2(op, data, moving_avg, common)


@builds(_NAME)
def _from_graph(
    data: T = OMITTED,
    moving_avg: T = OMITTED,
    sparseness_target: float = 0.1,
    penalty: float = 1e-3,
    momentum: float = 0.9,
    **common: Unpack[Common],
) -> T:
    """A saved graph passes its inputs first, but MXNet's function has no place for the second."""
    return identity_attach_kl_sparse_reg(data, sparseness_target, penalty, momentum, moving_avg, **common)
