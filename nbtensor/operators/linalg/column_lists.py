"""Matrices that list some columns for each row, with -1 in the places left over, and their CSR form."""

from nbtensor.core.alignment import values_at
from nbtensor.core.arguments import FLOAT32, INT64, Shape
from nbtensor.core.array import Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply2
from nbtensor.core.op import ANY, Op, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, Spec
from nbtensor.core.step import Step
from nbtensor.core.storage import Csr, Storage
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer


def negative_positions(backend: Backend, ids: Buffer) -> Buffer:
    """The flat positions of the negative ones among int64 `ids`. Comparisons are prebuilt for floats alone."""
    numbers = backend.cast(ids.reshape(ids.size), FLOAT32)
    return backend.nonzero_rows(backend.binary(formulas.lesser, numbers, backend.scalar(0, FLOAT32)))


def _pattern_of(backend: Backend, columns: Buffer, width: int) -> Csr:
    """The entries that the rows of `columns` name, with the flat position in `columns` of each as its value."""
    rows, flat = len(columns), columns.reshape(columns.size)
    named = backend.nonzero_rows(backend.binary(formulas.add, flat, backend.scalar(1, INT64)))
    starts = backend.binary(formulas.multiply, backend.arange(rows), backend.scalar(width, INT64)).reshape((rows, 1))
    positions = backend.gather_rows(backend.binary(formulas.add, columns, starts).reshape(columns.size), named)
    order = backend.argsort(positions, 0, True, len(positions))
    named, positions = (backend.gather_rows(x, order) for x in (named, positions))
    return Csr.from_flat_positions(backend, named, positions, (rows, width))


class _SpreadColumns(Op):
    name = "_spread_columns"
    free_inputs = (1,)
    width: int

    def infer_shape(self, values: Spec, columns: Spec) -> Shape:
        return values.shape[0], self.width

    @kernel(DENSE, DENSE, gives=CSR)
    def sorted_entries(self, plan: Plan, values: Buffer, columns: Buffer) -> Csr:
        pattern = _pattern_of(plan.backend, columns, self.width)
        return pattern.with_values(plan.backend.gather_rows(values.reshape(values.size), pattern.values))

    def gradient(self, step: Step, grad: Tensor, values: Tensor, columns: Tensor) -> list[Tensor | None]:
        return [apply2(_CollectColumns(), grad, columns), None]


class _CollectColumns(Op):
    """Undoes `spread_columns`, with 0 for the column -1."""

    name = "_collect_columns"
    free_inputs = (1,)

    def infer_shape(self, x: Spec, columns: Spec) -> Shape:
        return columns.shape

    @kernel(ANY, DENSE)
    def named_entries(self, plan: Plan, x: Storage, columns: Buffer) -> Buffer:
        backend = plan.backend
        pattern, out = _pattern_of(backend, columns, x.shape[1]), backend.zeros((columns.size,), plan.dtype)
        backend.put_rows(out, pattern.values, backend.broadcast(values_at(backend, x, pattern), pattern.values.shape))
        return out.reshape(plan.shape)

    def gradient(self, step: Step, grad: Tensor, x: Tensor, columns: Tensor) -> list[Tensor | None]:
        return [spread_columns(grad, columns, x.shape[1]), None]


def spread_columns(values: Tensor, columns: Tensor, width: int) -> Tensor:
    """The CSR matrix with each row of `values` at that row's distinct int64 `columns`, except where those are -1."""
    return apply2(cached_op(_SpreadColumns, width=width), densely(values), columns)
