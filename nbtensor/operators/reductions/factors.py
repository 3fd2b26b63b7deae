"""The gradient of a factor that was broadcast: a sum of products, which are never stored."""

from nbtensor.core.arguments import Shape
from nbtensor.core.array import Tensor
from nbtensor.core.dispatch import apply2
from nbtensor.core.op import Op, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, Spec
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.shape.broadcasting import stretch, unbroadcast
from nbtensor_ops.backend import Buffer


class _ProductSum(Op):
    """`a * b`, summed over the axes along which `shape` is broadcast to that of `a`."""

    name = "_product_sum"
    float_only = True
    shape: Shape

    def infer_shape(self, a: Spec, b: Spec) -> Shape:
        return self.shape

    @kernel()
    def dense(self, plan: Plan, a: Buffer, b: Buffer) -> Buffer:
        padded = (1,) * (a.ndim - len(self.shape)) + self.shape
        axes = tuple([axis for axis, size in enumerate(a.shape) if size != padded[axis]])
        return plan.backend.reduce_product(a, b, axes).reshape(self.shape)

    def gradient(self, step: Step, grad: Tensor, a: Tensor, b: Tensor) -> list[Tensor | None]:
        grad = densely(grad)
        return [
            stretch(grad * b, a.shape) if step.needs[0] else None,
            unbroadcast_product(a, grad, b.shape) if step.needs[1] else None,
        ]


def unbroadcast_product(grad: Tensor, factor: Tensor, shape: Shape) -> Tensor:
    """`unbroadcast(grad * factor, shape)`, for a `grad` that has the shape of that product."""
    a, b = grad._spec, factor._spec
    if a.shape == shape or not (a.stype == b.stype == DENSE and a.dtype.kind == "f"):
        return unbroadcast(grad * factor, shape)
    total: Tensor = apply2(cached_op(_ProductSum, shape=shape), grad, factor)
    return total
