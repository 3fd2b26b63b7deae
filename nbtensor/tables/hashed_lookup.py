"""The operators of a hashed table.

Plans and traces fix every shape, and the table grows. So they never see its array. They get a *stand-in*, which shares
the table's gradient buffer, stores no row, and has the greatest height that the table can reach.
"""

import weakref
from typing import Protocol

import numpy as np

from nbtensor.core import storage
from nbtensor.core.arguments import INT64, DType, Shape
from nbtensor.core.array import Tensor, adopt
from nbtensor.core.context import Context, backend_of
from nbtensor.core.dispatch import apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import Op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, ROW_SPARSE, Spec
from nbtensor.core.step import Step
from nbtensor.core.storage import RowSparse
from nbtensor.operators.lookup.ids import refuse_rounded_on_host
from nbtensor.operators.lookup.padded import FindsRows, sums_at_slots
from nbtensor.tables.id_map import MOST_SLOTS, IdMap
from nbtensor_ops.backend import Buffer, HostArray
from nbtensor_ops.dtypes import working_dtype

_CALLER = "HashEmbedding"


class HashedTable(Protocol):
    """What the operators need of a table."""

    _map: IdMap

    def _look_up(self, ids: HostArray, ctx: Context, is_training: bool, reads: bool) -> tuple[Buffer, Buffer]:
        """The slots of int64 `ids`, after their rows or else, if it `reads` none, after all rows."""


def stand_in_for(rows: Spec) -> Tensor:
    """A new stand-in, as yet without a gradient."""
    return adopt(storage.zeros(backend_of(rows.ctx), (MOST_SLOTS, *rows.shape[1:]), rows.dtype, ROW_SPARSE), rows.ctx)


def _as_keys(plan: Plan, ids: Buffer) -> HostArray:
    keys = plan.backend.to_host(ids)
    if keys.dtype.kind == "f":
        refuse_rounded_on_host(keys, 2**63, _CALLER)
        if (bad := np.flatnonzero(~np.isfinite(keys) | (keys != np.trunc(keys)))).size:
            raise InvalidArgument(f"{_CALLER}: the id at position {bad[0]} is {keys.flat[bad[0]]}, not a whole number")
    return keys.astype(INT64, copy=False)


class HashedLookup(FindsRows):
    """The rows of the ids, and for the gradient their slots. It takes the ids and the stand-in."""

    name: str
    free_inputs = (0,)
    bfloat16_inputs = (1,)
    table: weakref.ref[HashedTable]  # plans outlive tables
    is_training: bool
    evicts: bool
    admits_all: bool
    reads: bool = True

    def without_reading(self) -> Op | None:
        return self.replace(reads=False) if self.is_training and self.admits_all else None

    def infer_shape(self, ids: Spec, stand_in: Spec) -> list[Shape]:
        return [ids.shape + stand_in.shape[1:] if self.reads else stand_in.shape, ids.shape]

    def infer_dtype(self, ids: DType, stand_in: DType) -> list[DType]:
        return [working_dtype(stand_in) if self.reads else stand_in, INT64]

    @kernel(DENSE, ROW_SPARSE)
    def rows_and_slots(self, plan: Plan, ids: Buffer, stand_in: RowSparse) -> tuple[Buffer, Buffer]:
        table = self.table()
        assert table is not None
        return table._look_up(_as_keys(plan, ids), plan.inputs[1].ctx, self.is_training, self.reads)

    def gradient(self, step: Step, grads: list[Tensor], ids: Tensor, stand_in: Tensor) -> list[Tensor | None]:
        if not step.needs[1]:
            return [None, None]
        slots = step.result(1)
        if self.evicts:
            slots = apply2(_StillHeld(name="_still_held", table=self.table), ids, slots)
        return [None, sums_at_slots(grads[0], slots, stand_in.shape, ROW_SPARSE)]


class _StillHeld(Op):
    """A later lookup may have evicted an id, whose gradient must not go to the one that has its slot now."""

    name: str
    free_inputs = (0,)
    table: weakref.ref[HashedTable]

    def infer_shape(self, ids: Spec, slots: Spec) -> Shape:
        return slots.shape

    @kernel()
    def checked(self, plan: Plan, ids: Buffer, slots: Buffer) -> Buffer:
        backend, table = plan.backend, self.table()
        if table is None:
            return backend.copy(slots)
        return backend.from_host(table._map.still_held(_as_keys(plan, ids), backend.to_host(slots)), INT64)
