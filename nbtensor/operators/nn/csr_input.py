"""`FullyConnected` on CSR data, whose columns pick columns of the weight rather than rows."""

from nbtensor.core.array import Tensor
from nbtensor.core.dispatch import apply2
from nbtensor.core.fallback import report_fallback
from nbtensor.core.modes import shared_work
from nbtensor.core.op import kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE
from nbtensor.core.step import Step
from nbtensor.core.storage import Csr
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.linalg.dot import Dot, operand_gradient
from nbtensor_ops.backend import Buffer

_DENSE_GRADIENT = (
    "FullyConnected on CSR data falls back on a dense gradient of the whole weight, though the batch touches few of "
    "its columns; gluon.nn.EmbeddingBag(in_units, units), or sparse.dot(data, weight) with a weight of shape "
    "(in_units, units), gives the same product with a row-sparse gradient"
)


def _is_mostly_untouched(columns: int, touched: int) -> bool:
    """Whether a pass over the whole weight is mostly waste: under a tenth of at least 1,000 columns are in use."""
    return columns >= 1000 and touched * 10 < columns


class _Product(Dot):
    """`data @ weight.T`."""

    @kernel(CSR, DENSE)
    def touched_columns(self, plan: Plan, data: Csr, weight: Buffer) -> Buffer:
        backend, (units, width) = plan.backend, weight.shape
        if not _is_mostly_untouched(width, len(data.indices)):
            return self.csr_times_dense(plan, data, weight)
        columns, slots = backend.group(data.indices, width)
        touched = backend.gather_along(weight, backend.broadcast(columns, (units, len(columns))), 1)
        return backend.csr_dot(data.indptr, slots, data.values, backend.transpose(touched, (1, 0)))

    def gradient(self, step: Step, grad: Tensor, data: Tensor, weight: Tensor) -> list[Tensor | None]:
        grad = densely(grad)
        return [
            operand_gradient(data, step.wants(0), grad, weight, False, False) if step.needs[0] else None,
            apply2(_WEIGHT_GRADIENT, grad, data) if step.needs[1] else None,
        ]


class _WeightGradient(Dot):
    """`grad.T @ data`. It is dense because an optimizer could skip only whole rows, and a batch touches every row."""

    @kernel(DENSE, CSR)
    def touched_columns(self, plan: Plan, grad: Buffer, data: Csr) -> Buffer:
        backend, width = plan.backend, data.shape[1]
        columns, sums = backend.csr_transposed_dot(
            data.indptr, data.indices, data.values, width, grad, shared_work(data)
        )
        if _is_mostly_untouched(width, len(columns)):
            report_fallback(_DENSE_GRADIENT)
        by_unit = backend.transpose(sums, (1, 0))
        if len(columns) == width:
            return by_unit
        return backend.scatter_along(by_unit, backend.broadcast(columns, by_unit.shape), 1, plan.shape)


_PRODUCT = _Product(transpose_a=False, transpose_b=True)
_WEIGHT_GRADIENT = _WeightGradient(transpose_a=True, transpose_b=False)


def csr_times_weight(data: Tensor, weight: Tensor) -> Tensor:
    """`data @ weight.T` for a CSR matrix, which reads only the columns that it needs of a wide weight."""
    return apply2(_PRODUCT, data, weight)
