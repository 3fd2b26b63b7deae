"""Operators on whole lists of weights or gradients: their norms, whether they are finite, and clearing them."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from nbtensor.core import writes
from nbtensor.core.arguments import FLOAT32, FLOAT64, DType, Shape, as_bool, as_float
from nbtensor.core.array import Array, T, Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import WrongType
from nbtensor.core.op import ANY, OMITTED, Common, Op, PartialShape, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, common_shape, require_float
from nbtensor.core.step import Step
from nbtensor.core.storage import Storage, values_of
from nbtensor.operators.api import elemwise_mul, where
from nbtensor.operators.elementwise.binary import count_inputs
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer


def _square_sums(backend: Backend, buffers: Sequence[Buffer]) -> Buffer:
    """The float64 sum of each buffer's squares."""
    sums = [backend.square_sums(x.reshape(x.size), (0,)) if x.size else backend.zeros((1,), FLOAT64) for x in buffers]
    return backend.concatenate(sums, 0)


class _SquareSums(Op):
    name = "multi_sum_sq"
    input_names = ()
    num_arrays: int

    def infer_shape(self, *inputs: Spec) -> Shape:
        return (len(inputs),)

    def infer_dtype(self, *inputs: DType) -> DType:
        for dtype in inputs:
            require_float(dtype)
        return FLOAT32

    @kernel(ANY, ...)
    def stored_entries(self, plan: Plan, *inputs: Storage) -> Buffer:
        return plan.backend.cast(_square_sums(plan.backend, [*map(values_of, inputs)]), FLOAT32)

    def gradient(self, step: Step, grad: Tensor, *inputs: Tensor) -> list[Tensor]:
        factors = (2 * grad[at : at + 1] for at in range(len(inputs)))
        return [x * view_as(factor, (1,) * x.ndim).astype(x.dtype) for x, factor in zip(inputs, factors, strict=True)]


@builds("multi_sum_sq")
def multi_sum_sq(*data: T, num_arrays: int | None = None, **common: Unpack[Common]) -> T:
    """A float32 vector with the sum of each array's squares."""
    return apply(_SquareSums(num_arrays=count_inputs("multi_sum_sq", data, num_arrays)), data, common)


class _AllFinite(Op):
    name = "all_finite"
    init_output: bool

    def infer_shape(self, *inputs: Spec) -> Shape:
        return (1,)

    def infer_dtype(self, *inputs: DType) -> DType:
        return FLOAT32

    @kernel(ANY, ...)
    def stored_entries(self, plan: Plan, *inputs: Storage) -> Buffer:
        backend, floats = plan.backend, [x for x in map(values_of, inputs) if x.dtype.kind == "f"]
        # Only the squares of float64 can overflow their sum. `x - x` is 0 exactly where `x` is finite.
        bounded = [backend.binary(formulas.subtract, x, x) if x.dtype == FLOAT64 else x for x in floats]
        is_finite = not floats or np.isfinite(backend.to_host(_square_sums(backend, bounded))).all()
        return backend.full((1,), FLOAT32, float(is_finite))


class _MultiAllFinite(_AllFinite):
    name = "multi_all_finite"
    input_names = ()
    num_arrays: int


def _checked_finite(op: _AllFinite, data: Sequence[Any], common: Common) -> Any:
    out = common.get("out")
    if op.init_output or out is None:
        return apply(op, data, common)
    return elemwise_mul(out, apply(op, data), **common)


@builds("all_finite")
def all_finite(data: T = OMITTED, init_output: bool = True, **common: Unpack[Common]) -> T:
    """`[1]` if no element is infinite or NaN, and otherwise `[0]`. Without `init_output`, a 0 in `out` stays."""
    return _checked_finite(_AllFinite(init_output=as_bool(init_output, "init_output")), [data], common)


@builds("multi_all_finite")
def multi_all_finite(*data: T, num_arrays: int | None = None, init_output: bool = True, **common: Unpack[Common]) -> T:
    """`all_finite` of several arrays together."""
    count, init_output = count_inputs("multi_all_finite", data, num_arrays), as_bool(init_output, "init_output")
    return _checked_finite(_MultiAllFinite(num_arrays=count, init_output=init_output), data, common)


class _LarsRates(Op):
    name = "multi_lars"
    input_names = ("lrs", "weights_sum_sq", "grads_sum_sq", "wds")
    float_only = True
    eta: float
    eps: float
    rescale_grad: float

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        inputs[:] = [unify(*inputs, *outputs)] * len(inputs)

    def expand(self, lrs: Tensor, weights: Tensor, grads: Tensor, wds: Tensor) -> Tensor:
        common_shape([x._spec for x in (lrs, weights, grads, wds)])
        sizes = weights.sqrt()
        ratios = self.eta * sizes / (grads.sqrt() * self.rescale_grad + wds * sizes + self.eps)
        return where((weights > 0) * (grads > 0), lrs * ratios, lrs)


@builds("multi_lars")
def multi_lars(
    lrs: T = OMITTED,
    weights_sum_sq: T = OMITTED,
    grads_sum_sq: T = OMITTED,
    wds: T = OMITTED,
    eta: float = OMITTED,
    eps: float = OMITTED,
    rescale_grad: float = 1.0,
    **common: Unpack[Common],
) -> T:
    """Each rate times `eta * |w| / (rescale_grad * |g| + wd * |w| + eps)`, or as it is where a norm is 0."""
    op = _LarsRates(
        eta=as_float(eta, "eta"), eps=as_float(eps, "eps"), rescale_grad=as_float(rescale_grad, "rescale_grad")
    )
    return apply(op, [lrs, weights_sum_sq, grads_sum_sq, wds], common)


def reset_arrays(*data: Tensor, num_arrays: int | None = None, name: str | None = None) -> list[Tensor]:
    """Set every array to zero in place, after which a sparse one stores nothing. There are no outputs."""
    count_inputs("reset_arrays", data, num_arrays)
    for array in data:
        if not isinstance(array, Array):
            raise WrongType(f"reset_arrays gives no output, so it takes only NDArrays, not a {type(array).__name__}")
        writes.check_writable(array)
    for array in data:
        array[:] = 0
    return []
