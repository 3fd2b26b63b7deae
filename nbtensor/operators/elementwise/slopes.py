"""For gradient rules of two operands whose steps would overflow, or round too much, in the operands' dtype."""

from typing import Any, NamedTuple

from nbtensor.core.arguments import DType
from nbtensor.core.array import Array, Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.op import Op
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import Rule

# Stands in for infinity in float64, so that a ratio of two infinities, or a product with zero, has its limit.
HUGE = 1e308


class _Rerun(NamedTuple):
    """Takes the place of a `Step`, and computes the result again from wider inputs."""

    op: Op
    inputs: list[Tensor]

    def result(self) -> Any:
        return apply(self.op, self.inputs)


def widened(dtype: DType, rule: Rule) -> Rule:
    """`rule(step, grad, a, b)`, computed in `dtype` if the arrays are narrower. `b` may be a number."""

    def slope(step: Step, grad: Tensor, a: Tensor, b: Any) -> Any:
        own = a._spec.dtype
        if own.itemsize >= dtype.itemsize or own.kind != "f":
            return rule(step, grad, a, b)
        a, b = a.astype(dtype), b.astype(dtype) if isinstance(b, Array) else b  # type: ignore[attr-defined]
        rerun = _Rerun(step.node.op, [a, b] if isinstance(b, Array) else [a])  # type: ignore[list-item]
        return rule(rerun, grad.astype(dtype), a, b).astype(own)

    return slope
