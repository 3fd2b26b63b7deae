"""The primitive of the normalisations whose statistics each come from one run of adjacent elements."""

from typing import Any

from nbtensor.core.arguments import DType, Shape
from nbtensor.core.array import Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.modes import local
from nbtensor.core.op import Op, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, computing_dtype
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.shape.creation import filled_gradients
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops.backend import Buffer


class _OnRows(Op):
    """Sees its data as a `matrix`, whatever its shape. Beside float16 data, parameters and statistics are float32.

    The parameters have a number for each column, or with `by_row` for each row, starting again when they run out.
    """

    matrix: Shape
    by_row: bool

    def infer_dtype(self, data: DType, *others: DType) -> list[DType]:
        return [data, computing_dtype(data), computing_dtype(data)]


class StandardiseRows(_OnRows):
    """`(x - mean) / spread * gamma + beta`, with each row's statistics. `spread` is `sqrt(variance + eps)`."""

    name = "_standardise_rows"
    eps: float

    def output_names(self) -> tuple[str, ...]:
        return ("output", "mean", "spread")

    def infer_shape(self, x: Spec, gamma: Spec, beta: Spec) -> list[Shape]:
        return [x.shape, self.matrix[:1], self.matrix[:1]]

    @kernel()
    def dense(self, plan: Plan, x: Buffer, gamma: Buffer, beta: Buffer) -> Any:
        out, mean, spread = plan.backend.standardise_rows(x.reshape(self.matrix), gamma, beta, self.eps, self.by_row)
        return out.reshape(plan.shape), mean, spread

    def gradient(self, step: Step, grads: list[Tensor | None], x: Tensor, gamma: Tensor, beta: Tensor) -> Any:
        grad, of_mean, of_spread = grads
        if local.mode.recording or grad is None or of_mean is not None or of_spread is not None:
            return self._composed_gradient(step, grads, x, gamma)
        fused = cached_op(StandardiseSlopes, matrix=self.matrix, by_row=self.by_row)
        return apply(fused, (densely(grad), x, gamma, step.result(1), step.result(2)))

    def _composed_gradient(self, step: Step, grads: list[Tensor | None], x: Tensor, gamma: Tensor) -> list[Tensor]:
        rows, width = self.matrix
        groups = gamma.size if self.by_row else 1
        lines = rows // (groups or 1), groups
        grad, *others = map(densely, filled_gradients(step, grads))
        of_mean, of_spread, mean, spread = (
            view_as(part, (*lines, 1)) for part in (*others, step.result(1), step.result(2))
        )
        grad, data = (view_as(part, (*lines, width)).astype(gamma.dtype, copy=False) for part in (grad, x))
        standard = (data - mean) / spread
        heads = grad * view_as(gamma, (groups, 1) if self.by_row else (width,)) / spread
        offset, slope = of_mean - heads.sum(2, keepdims=True), of_spread - (heads * standard).sum(2, keepdims=True)
        of_x, shared = heads + (offset + standard * slope) / (width or 1), (0, 2) if self.by_row else (0, 1)
        return [view_as(of_x, x.shape).astype(x.dtype, copy=False), (grad * standard).sum(shared), grad.sum(shared)]


class StandardiseSlopes(_OnRows):
    """The gradients of `StandardiseRows` from that of its first output, in one kernel. It is never recorded."""

    name = "_standardise_rows_gradient"

    def output_names(self) -> tuple[str, ...]:
        return ("data", "gamma", "beta")

    def infer_shape(self, grad: Spec, x: Spec, gamma: Spec, *statistics: Spec) -> list[Shape]:
        return [x.shape, gamma.shape, gamma.shape]

    @kernel()
    def dense(self, plan: Plan, grad: Buffer, x: Buffer, gamma: Buffer, mean: Buffer, spread: Buffer) -> Any:
        grad, x = grad.reshape(self.matrix), x.reshape(self.matrix)
        of_x, of_gamma, of_beta = plan.backend.standardise_rows_gradient(grad, x, gamma, mean, spread, self.by_row)
        return of_x.reshape(plan.shape), of_gamma, of_beta
