"""Euclidean lengths of dense floats. A square can overflow or vanish where the length does not."""

import math
from typing import Any

from nbtensor.core.arguments import FLOAT64, DType, Shape
from nbtensor.core.array import Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply1
from nbtensor.core.op import cached_op, kernel, on_cpu
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, computing_dtype
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.binary import masked
from nbtensor.operators.elementwise.casting import stop_gradient
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.reductions.base import Reduction
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer

# From this sum on, the float64 squares that have vanished do not matter.
_SMALLEST_SAFE_SUM = 1e-280


def _scaled_lengths(backend: Backend, x: Buffer, axes: Shape, eps: float) -> Buffer:
    """For float64, which has no wider dtype. Scaling by a power of two rounds nothing."""

    def beside(formula: Any, array: Buffer, number: float) -> Buffer:
        return backend.binary(formula, backend.scalar(number, FLOAT64), array)

    sizes = backend.reduce(formulas.add, backend.unary(formulas.absolute, x), axes)
    exponents = backend.unary(formulas.floor, backend.unary(formulas.log2, sizes))
    scales = beside(formulas.power, beside(formulas.minimum, beside(formulas.maximum, exponents, -1000), 1000), 2)
    roots = backend.unary(formulas.sqrt, backend.square_sums(backend.binary(formulas.divide, x, scales), axes))
    return beside(formulas.hypot, backend.binary(formulas.multiply, roots, scales), math.sqrt(eps))


class Lengths(Reduction):
    """See `lengths_of`."""

    name = "_lengths"
    dtype: DType
    eps: float

    def infer_dtype(self, x: DType) -> DType:
        return self.dtype

    @kernel(prepares=True)
    def dense(self, plan: Plan, spec: Spec) -> Any:
        backend, axes, eps = plan.backend, self.axes(spec.ndim), self.eps
        root = backend.prepare_unary(formulas.sqrt, plan.shape, FLOAT64)

        def plain(x: Buffer) -> Buffer | None:
            squares = backend.square_sums(x, axes)
            squares = backend.binary(formulas.add, squares, backend.scalar(eps, FLOAT64)) if eps else squares
            if spec.dtype == FLOAT64:
                found = backend.to_host(squares)
                has_small = found.min(initial=1) < _SMALLEST_SAFE_SUM
                if has_small or found.max(initial=0) == math.inf:
                    return None
            return root(squares.reshape(plan.shape))

        # To look at the sums, we would have to wait for a GPU.
        tries_plain = spec.dtype != FLOAT64 or on_cpu(self, spec)

        def run(x: Buffer) -> Buffer:
            lengths = plain(x) if tries_plain else None
            lengths = _scaled_lengths(backend, x, axes, eps).reshape(plan.shape) if lengths is None else lengths
            return lengths if plan.dtype == FLOAT64 else backend.cast(lengths, plan.dtype)

        return run

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        dtype, kept = computing_dtype(x._spec.dtype), self.kept_shape(x.shape)
        lengths = step.result() if self.dtype == FLOAT64 else lengths_of(x, self.axis, True, FLOAT64, self.eps)
        lengths, grad = view_as(lengths, kept), view_as(densely(grad), kept).astype(FLOAT64, copy=False)
        # Neither a length nor `grad` over it need fit the dtype, so `x` is first divided by a number that does.
        limit = 1e300 if dtype == FLOAT64 else 1e30
        divisors = stop_gradient(lengths).clip(1 / limit, limit).astype(dtype, copy=False)
        factors = masked(grad, lengths) * (divisors.astype(FLOAT64, copy=False) / (lengths + (lengths == 0)))
        slopes = x.astype(dtype, copy=False) / divisors * factors.astype(dtype, copy=False)
        return [slopes.astype(x._spec.dtype, copy=False)]


def lengths_of(x: Tensor, axis: Shape | None, keepdims: bool, dtype: DType, eps: float = 0.0) -> Tensor:
    """`sqrt(sum(x ** 2) + eps)` over `axis`, in `dtype`. Its gradient is 0 where it is 0."""
    lengths: Tensor = apply1(cached_op(Lengths, axis=axis, keepdims=keepdims, exclude=False, dtype=dtype, eps=eps), x)
    return lengths
