"""The product along axes. A part of a product can overflow or vanish where the whole does not."""

import math

from nbtensor.core.arguments import FLOAT64, DType
from nbtensor.core.array import Tensor
from nbtensor.core.op import kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.binary import masked
from nbtensor.operators.reductions.base import Reduction
from nbtensor.operators.reductions.overflow import Guarded, largest_magnitude, total_dtype
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer


class Product(Reduction, Guarded):
    """See `prod`."""

    name = "prod"

    def infer_dtype(self, x: DType) -> DType:
        return x if x.kind == "b" else total_dtype(x)

    def gives_mask(self, x: Spec) -> bool:
        return x.is_mask

    def _of_floats(self, plan: Plan, x: Buffer) -> Buffer:
        """Products that come out as 0, infinite or NaN in float64 are taken again, as sums of logarithms."""
        backend, axes = plan.backend, self.axes(x.ndim)
        product = backend.reduce(formulas.multiply, x, axes)
        ratios = backend.binary(formulas.divide, product, product)
        is_lost = backend.binary(formulas.not_equal, ratios, ratios)
        if largest_magnitude(backend, is_lost) <= 0:
            return product
        logarithms = backend.unary(formulas.log, backend.unary(formulas.absolute, x))
        sizes = backend.unary(formulas.exp, backend.reduce(formulas.add, logarithms, axes))
        signs = backend.reduce(formulas.multiply, backend.unary(formulas.sign, x), axes)
        return backend.select(is_lost, backend.binary(formulas.multiply, signs, sizes), product)

    @kernel()
    def dense(self, plan: Plan, x: Buffer) -> Buffer:
        backend = plan.backend
        if plan.dtype.kind == "f":
            product = self._of_floats(plan, backend.cast(x, FLOAT64))
        else:
            product = backend.reduce(formulas.multiply, backend.cast(x, total_dtype(x.dtype)), self.axes(x.ndim))
        return backend.cast(product, plan.dtype).reshape(plan.shape)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        axes, dtype = self.axes(x.ndim), x._spec.dtype
        if not axes:
            return [grad.astype(dtype, copy=False)]
        grad, x = (part.astype(FLOAT64, copy=False) for part in (view_as(grad, self.kept_shape(x.shape)), x))
        # Dividing the product by each factor fails at zeros and infinities, so they count as 1 or -1 at first.
        is_zero, is_infinite = x == 0, x.abs() == math.inf
        factors = masked(x, 1 - is_infinite) + is_zero + x.sign() * is_infinite
        others_are_nonzero, others_are_finite = (
            flags.sum(axes, keepdims=True) == flags for flags in (is_zero, is_infinite)
        )
        others = factors.prod(axes, keepdims=True) / factors / others_are_finite
        return [masked(grad * others, others_are_nonzero).astype(dtype, copy=False)]
