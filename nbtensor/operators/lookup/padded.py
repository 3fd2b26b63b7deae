"""Lookups in which some ids have no row. Their *slot* is -1, which reads zeros and adds nothing to the gradient."""

from typing import Unpack

from nbtensor.core.arguments import INT64, DType, Shape, as_bool, as_int
from nbtensor.core.array import T, Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, builds, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, ROW_SPARSE, Spec
from nbtensor.core.step import Patch, Step
from nbtensor.core.storage import RowSparse
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.lookup.ids import positions_of
from nbtensor.operators.lookup.rows import GatherRows, RowSums
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer
from nbtensor_ops.dtypes import working_dtype

_CALLER = "Embedding"


class _Slots(Op):
    """Checked positions for ids, and -1 for the id `padding`."""

    name = "_slots"
    limit: int
    padding: int

    def infer_shape(self, ids: Spec) -> Shape:
        return ids.shape

    def infer_dtype(self, ids: DType) -> DType:
        return INT64

    @kernel()
    def checked(self, plan: Plan, ids: Buffer) -> Buffer:
        backend = plan.backend
        positions = positions_of(backend, ids, self.limit, "optional" if self.padding < 0 else "raise", _CALLER)
        if self.padding < 0:
            return positions
        is_padding = backend.binary(formulas.equal, positions, backend.scalar(self.padding, INT64))
        excess = backend.binary(formulas.multiply, is_padding, backend.scalar(self.padding + 1, INT64))
        return backend.binary(formulas.subtract, positions, excess)


class RowsAtSlots(GatherRows):
    """The rows of a table at int64 slots. With `sparse_grad`, its gradient is always row-sparse."""

    name = "_rows_at_slots"
    sparse_grad: bool

    def gradient(self, step: Step, grad: Tensor, table: Tensor, ids: Tensor) -> list[Tensor | Patch | None]:
        is_sparse = self.sparse_grad or step.wants(0) == ROW_SPARSE
        return [sums_at_slots(grad, ids, table.shape, ROW_SPARSE if is_sparse else DENSE), None]


def _rows_at_slots(table: Tensor, slots: Tensor, sparse_grad: bool) -> Tensor:
    return apply2(cached_op(RowsAtSlots, mode="optional", caller=_CALLER, sparse_grad=sparse_grad), table, slots)


class FindsRows(Op):
    """Gives the rows of a table that grows, and their slots."""

    def without_reading(self) -> Op | None:
        """An operator that gives the table in place of the rows, if they may be read later and no slot is -1.

        That buffer has fewer rows than its spec says, so only the rows at the slots may be read.
        """
        raise NotImplementedError


class SumsAtSlots(RowSums):
    """See `sums_at_slots`."""

    name = "_sums_at_slots"

    def infer_shape(self, rows: Spec, slots: Spec) -> Shape:
        return self.shape

    def _sums(self, backend: Backend, rows: Buffer, slots: Buffer) -> RowSparse:
        slots, rows = slots.reshape(slots.size), rows.reshape((slots.size, *self.shape[1:]))
        if not slots.size:
            return RowSparse(backend.copy(rows), backend.empty((0,), INT64), self.shape)
        # A table that grows has a height far beyond its slots, which would slow their grouping.
        lowest, highest = (backend.to_host(backend.reduce(x, slots, (0,))).item() for x in _EXTREMES)
        if lowest < 0:
            kept = backend.nonzero_rows(backend.binary(formulas.add, slots, backend.scalar(1, INT64)))
            return self._sums(backend, backend.gather_rows(rows, kept), backend.gather_rows(slots, kept))
        distinct, sums = backend.sum_by_position(slots, highest + 1, rows)
        return RowSparse(sums, distinct, self.shape)

    def gradient(self, step: Step, grad: Tensor, rows: Tensor, slots: Tensor) -> list[Tensor | None]:
        return [_rows_at_slots(grad, slots, False), None]


_EXTREMES = formulas.minimum, formulas.maximum


def sums_at_slots(rows: Tensor, slots: Tensor, shape: Shape, stype: str) -> Tensor:
    """Zeros of `shape` with each of `rows` added at its slot, which is in range or -1."""
    return apply2(cached_op(SumsAtSlots, shape=shape, stype=stype), densely(rows), slots)


def as_padding(padding_idx: int, limit: int) -> int:
    """An id below `limit`, or -1."""
    if not -1 <= as_int(padding_idx, "padding_idx") < limit:
        raise InvalidArgument(f"padding_idx must be -1 or an id below {limit}, not {padding_idx}")
    return int(padding_idx)


class _PaddedEmbedding(Op):
    name = "_padded_embedding"
    input_names = ("data", "weight")
    free_inputs = (0,)
    padding_idx: int
    sparse_grad: bool

    def infer_dtype(self, ids: DType, weight: DType) -> DType:
        return working_dtype(weight)

    def takes_sparse(self, ids: Spec, weight: Spec) -> bool:
        return ids.stype == DENSE and weight.stype == ROW_SPARSE

    def expand(self, ids: Tensor, weight: Tensor) -> Tensor:
        if weight.ndim != 2:
            raise InvalidArgument(f"the table must be a matrix, but has shape {weight.shape}")
        check = cached_op(_Slots, limit=len(weight), padding=as_padding(self.padding_idx, len(weight)))
        return _rows_at_slots(weight, apply1(check, ids), self.sparse_grad)


@builds("_padded_embedding")
def padded_embedding(
    data: T = OMITTED, weight: T = OMITTED, padding_idx: int = -1, sparse_grad: bool = False, **common: Unpack[Common]
) -> T:
    """The operator of a `gluon.nn.Embedding` that has a `padding_idx`."""
    fields = {"padding_idx": as_int(padding_idx, "padding_idx"), "sparse_grad": as_bool(sparse_grad, "sparse_grad")}
    return apply2(cached_op(_PaddedEmbedding, **fields), data, weight, common)
