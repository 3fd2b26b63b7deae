"""Grouping equal ids by one stable sort. The host waits once, to learn how many are distinct."""

from typing import NamedTuple

import numpy as np

from nbtensor_ops.cuda.buffer import Buffer
from nbtensor_ops.cuda.indexing import gather_rows, search
from nbtensor_ops.cuda.kernel import index_kernel
from nbtensor_ops.cuda.language import Ids, IdsOut, own_tasks
from nbtensor_ops.cuda.library import last_of, stable_order, sums_before
from nbtensor_ops.cuda.memory import arange, cast, empty
from nbtensor_ops.cuda.patterns import entry_rows
from nbtensor_ops.kernel import INT64


class Runs(NamedTuple):
    """The ids equal to `distinct[k]` are at the positions `order[starts[k] : starts[k + 1]]`."""

    distinct: Buffer
    starts: Buffer
    order: Buffer
    # For each place in `order`, and after the last, how many runs start before it.
    before: Buffer


def _order(ids: Buffer, limit: int) -> Buffer:
    # A radix sort takes time in proportion to the size of its keys.
    return stable_order(cast(ids, np.dtype("int32")) if limit <= 2**31 else ids)


@index_kernel
def _flag_starts(tasks: int, ids: Ids, order: Ids, flags: IdsOut) -> None:
    for i in own_tasks(tasks):
        flags[i] = 1 if i == 0 or ids[order[i]] != ids[order[i - 1]] else 0


@index_kernel
def _list_runs(tasks: int, ids: Ids, order: Ids, before: Ids, distinct: IdsOut, starts: IdsOut) -> None:
    for i in own_tasks(tasks):
        if i == tasks - 1:
            starts[before[i]] = i
        elif before[i + 1] > before[i]:
            distinct[before[i]], starts[before[i]] = ids[order[i]], i


def runs_of(ids: Buffer, limit: int) -> Runs:
    """Group int64 ids that are in range(limit)."""
    ids = ids.reshape(ids.size)
    order, flags = _order(ids, limit), empty(ids.shape, INT64)
    _flag_starts(ids.size, ids, order, flags)
    before = sums_before(flags)
    count = last_of(before)
    distinct, starts = empty((count,), INT64), empty((count + 1,), INT64)
    _list_runs(ids.size + 1, ids, order, before, distinct, starts)
    return Runs(distinct, starts, order, before)


@index_kernel
def _number_slots(tasks: int, order: Ids, before: Ids, slots: IdsOut) -> None:
    for i in own_tasks(tasks):
        slots[order[i]] = before[i + 1] - 1


def group(ids: Buffer, limit: int) -> tuple[Buffer, Buffer]:
    """The distinct `ids` (int64, in range(limit)) in order, and the slot of each id among them."""
    runs, slots = runs_of(ids, limit), empty((ids.size,), INT64)
    _number_slots(ids.size, runs.order, runs.before, slots)
    return runs.distinct, slots


def entries_in_order(order: Buffer, indptr: Buffer, values: Buffer) -> tuple[Buffer, Buffer]:
    """The rows and values of the entries `order`. Without `indptr` each is a row; without `values` none has one."""
    rows = gather_rows(entry_rows(indptr, len(order)), order) if indptr.size else order
    return rows, gather_rows(values, order) if values.size else empty((0,), values.dtype)


def order_by_slot(slots: Buffer, slot_count: int, indptr: Buffer, values: Buffer) -> tuple[Buffer, Buffer, Buffer]:
    """Transpose the CSR matrix whose columns are `slots`, giving its indptr, indices and values."""
    order = _order(slots, slot_count)
    return search(gather_rows(slots, order), arange(slot_count + 1), False), *entries_in_order(order, indptr, values)
