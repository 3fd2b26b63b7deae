"""The basic layers of a network: activations and dropout."""

import math
from typing import Unpack

from nbtensor.core.arguments import Axes, Shape, as_choice, as_float, as_ints, resolve_axes, resolve_axis
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, OMITTED, SPARSE, Common, Op, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.random_keys import next_key
from nbtensor.core.spec import Spec
from nbtensor.core.storage import Sparse, Storage
from nbtensor.operators.elementwise import unary
from nbtensor.operators.elementwise.pointwise import SameShape
from nbtensor_ops.backend import Buffer

_ACTIVATIONS = {
    "relu": unary.RELU,
    "sigmoid": unary.SIGMOID,
    "tanh": unary.TANH,
    "softrelu": unary.SOFTRELU,
    "softsign": unary.SOFTSIGN,
}


class Activation(unary.Unary):
    """See `activation`."""

    name = "Activation"
    act_type: str

    def __post_init__(self) -> None:
        self.key = self.name, self.act_type

    def attributes(self) -> dict[str, str]:
        return {"act_type": self.act_type}


def _as_activation(op: unary.Unary, act_type: str) -> Activation:
    fields = {field: getattr(op, field) for field in op.fields}
    return Activation(**fields | {"name": Activation.name}, act_type=act_type)  # type: ignore[arg-type]


_BY_TYPE = {act_type: _as_activation(op, act_type) for act_type, op in _ACTIVATIONS.items()}


@builds("Activation")
def activation(data: T = OMITTED, act_type: str = OMITTED, **common: Unpack[Common]) -> T:
    """Apply `relu`, `sigmoid`, `tanh`, `softsign` or `softrelu`, which is `log(1 + exp(x))`."""
    return apply1(_BY_TYPE[as_choice(act_type, "act_type", tuple(_BY_TYPE))], data, common)


class _DropoutMask(Op):
    name = "_dropout_mask"
    float_only = True
    p: float
    axes: Shape

    def infer_shape(self, x: Spec) -> Shape:
        shared = resolve_axes(self.axes, x.ndim)
        return tuple(1 if axis in shared else size for axis, size in enumerate(x.shape))

    @kernel(SPARSE, gives=SPARSE, when=lambda op, x: not op.axes)
    def stored_entries(self, plan: Plan, x: Sparse) -> Sparse:
        return x.with_values(plan.backend.dropout_mask(next_key(plan.spec.ctx), x.values.shape, plan.dtype, self.p))

    @kernel(ANY)
    def dense(self, plan: Plan, x: Storage) -> Buffer:
        return plan.backend.dropout_mask(next_key(plan.spec.ctx), plan.shape, plan.dtype, self.p)


class _Dropout(SameShape):
    name = "Dropout"
    expands_sparse = True
    p: float
    mode: str
    axes: Shape
    training: bool = False

    def expand(self, x: Tensor) -> Tensor:
        if self.p == 0 or not (self.training or self.mode == "always"):
            return x
        return x * apply1(_DropoutMask(p=self.p, axes=self.axes), x)


@builds("Dropout")
def dropout(
    data: T = OMITTED,
    p: float = 0.5,
    mode: str = "training",
    axes: Axes = (),
    cudnn_off: bool | None = None,
    **common: Unpack[Common],
) -> T:
    """In training (or with mode `always`), zero each element with probability `p` and scale up the rest.

    One choice is shared along `axes`. Sparse storage is kept. `cudnn_off` is a tuning hint, and unused.
    """
    if not 0 <= as_float(p, "p") <= 1:
        raise InvalidArgument(f"Dropout: p must be from 0 to 1, not {p}")
    op = _Dropout(p=float(p), mode=as_choice(mode, "mode", ("training", "always")), axes=as_ints(axes, "axes"))
    return apply1(op, data, common)


class _DivSqrtDim(SameShape):
    name = "_contrib_div_sqrt_dim"
    float_only = True

    def expand(self, x: Tensor) -> Tensor:
        return x / math.sqrt(x.shape[resolve_axis(-1, x.ndim)])


@builds("_contrib_div_sqrt_dim")
def div_sqrt_dim(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """`data` over the square root of its last axis's size, as attention scales its scores."""
    return apply1(_DivSqrtDim(), data, common)
