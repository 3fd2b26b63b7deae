"""Elementwise functions with one or two numbers as parameters. Each is one kernel, and so is its gradient."""

from collections.abc import Callable
from typing import Any

from nbtensor.core.array import Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.op import kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, Spec
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import Rule, SameShape, densely
from nbtensor_ops.backend import Buffer
from nbtensor_ops.parametric_formulas import SLOPES


class _WithNumbers(SameShape):
    """One of `parametric_formulas`. `second(slope, head * grad, x)` is the gradient of its slope for `x`."""

    float_only = True
    formula: Rule
    numbers: tuple[float, float]
    second: Rule | None = None

    def __post_init__(self) -> None:
        self.name = self.key = f"_{self.formula.__name__}"
        self.varying = self.numbers

    def attributes(self) -> dict[str, Any]:
        return {"numbers": self.numbers}


class Slope(_WithNumbers):
    """The gradient of a function's input, from that of its output and from the input or the output."""

    input_names = ("grad", "data")

    @kernel(DENSE, DENSE, prepares=True)
    def dense(self, plan: Plan, grad: Spec, x: Spec) -> Callable[..., Buffer]:
        return plan.backend.prepare_parametric(self.formula, x.shape, x.dtype)

    def gradient(self, step: Step, head: Tensor, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        head = densely(head)
        for_x = self.second(self, head * grad, x) if self.second and step.needs[1] else None
        return [apply(self, (head, x)) if step.needs[0] else None, for_x]


class Parametric(_WithNumbers):
    """A function of one array. Its slope takes the input, or with `from_output` the output."""

    from_output: bool = False

    @kernel(DENSE, prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Callable[..., Buffer]:
        run = plan.backend.prepare_parametric(self.formula, x.shape, x.dtype)
        return lambda values, first, second: run(values, values, first, second)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        slope = Slope(formula=SLOPES[self.formula], numbers=self.numbers, second=self.second)
        return [apply(slope, (densely(grad), step.result() if self.from_output else x))]
