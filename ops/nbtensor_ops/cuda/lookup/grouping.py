"""Grouping equal ids by one stable sort. The host waits once, to learn how many are distinct."""

from typing import NamedTuple

import numpy as np

from nbtensor_ops.cuda.kernel import DTYPES, index_kernel, kernel
from nbtensor_ops.cuda.language import Flat, FlatOut, Ids, IdsOut, fold, lane_in, own_tasks, scan, strided, team_tasks
from nbtensor_ops.cuda.library import stable_order
from nbtensor_ops.cuda.lookup.indexing import gather_rows, put_rows, search
from nbtensor_ops.cuda.memory import arange, cast, empty, reported_by
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.runtime.device import current
from nbtensor_ops.cuda.sparse.patterns import entry_rows, row_of
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import INT64
from nbtensor_ops.language import inline

_TILES_PER_LANE = 4
_INT32 = np.dtype("int32")


class Runs(NamedTuple):
    """The ids equal to `distinct[k]` are at the positions `order[starts[k] : starts[k + 1]]`."""

    distinct: Buffer
    starts: Buffer
    order: Buffer
    # The run of each place in `order`.
    numbers: Buffer


def _order(ids: Buffer, limit: int) -> Buffer:
    # A radix sort takes time in proportion to the size of its keys.
    return stable_order(cast(ids, _INT32) if limit <= 2**31 else ids)


@inline
def _starts_run(ids: Ids, order: Ids, count: int, i: int) -> int:
    return 1 if i < count and (i == 0 or ids[order[i]] != ids[order[i - 1]]) else 0


@index_kernel
def _count_runs(tasks: int, lanes: int, ids: Ids, order: Ids, count: int, length: int, counts: IdsOut) -> None:
    for tile in team_tasks(tasks, lanes):
        found = 0
        for i in strided(tile * length + lane_in(lanes), tile * length + length, lanes):
            found += _starts_run(ids, order, count, i)
        found = fold(add, found, lanes)
        if lane_in(lanes) == 0:
            counts[tile] = found


@index_kernel
def _list_runs(
    tasks: int, lanes: int, ids: Ids, order: Ids, count: int, length: int, counts: Ids,
    distinct: IdsOut, starts: IdsOut, numbers: IdsOut, total: IdsOut,
) -> None:  # fmt: skip
    for tile in team_tasks(tasks, lanes):
        earlier = 0
        for other in strided(lane_in(lanes), tile, lanes):
            earlier += counts[other]
        earlier = fold(add, earlier, lanes)
        for i in strided(tile * length + lane_in(lanes), tile * length + length, lanes):
            is_start = _starts_run(ids, order, count, i)
            before, found = scan(is_start, lanes)
            run = earlier + before
            if is_start:
                distinct[run], starts[run] = ids[order[i]], i
            if i < count:
                numbers[i] = run + is_start - 1
            elif i == count:
                starts[run], total[0] = count, run
            earlier += found


def runs_of(ids: Buffer, limit: int) -> Runs:
    """Group int64 ids that are in range(limit)."""
    count, lanes = ids.size, current().block
    order = _order(ids.reshape(count), limit)
    # The tiles cover one place more than there are ids, and are few, since each adds up the counts of those before it.
    length = lanes * (count // (lanes * lanes * _TILES_PER_LANE) + 1)
    counts = empty((count // length + 1,), INT64)
    distinct, starts, numbers = empty((count,), INT64), empty((count + 1,), INT64), empty((count,), INT64)
    tiles = (counts.size, lanes, ids, order, count, length, counts)
    _count_runs(*tiles)
    total = reported_by(lambda box: _list_runs(*tiles, distinct, starts, numbers, box))
    return Runs(distinct[:total], starts[: total + 1], order, numbers)


def group(ids: Buffer, limit: int) -> tuple[Buffer, Buffer]:
    """The distinct `ids` (int64, in range(limit)) in order, and the slot of each id among them."""
    runs, slots = runs_of(ids, limit), empty((ids.size,), INT64)
    put_rows(slots, runs.order, runs.numbers)
    return runs.distinct, slots


@kernel(DTYPES)
def _entries_in_order(
    tasks: int, order: Ids, indptr: Ids, row_count: int, values: Flat, rows: IdsOut, moved: FlatOut
) -> None:
    for i in own_tasks(tasks):
        rows[i], moved[i] = row_of(indptr, row_count, order[i]), values[order[i]]


def entries_in_order(order: Buffer, indptr: Buffer, values: Buffer) -> tuple[Buffer, Buffer]:
    """The rows and values of the entries `order`. Without `indptr` each is a row; without `values` none has one."""
    if indptr.size and values.size:
        rows, moved = empty(order.shape, INT64), empty(order.shape, values.dtype)
        _entries_in_order[values.dtype](order.size, order, indptr, len(indptr) - 1, values, rows, moved)
        return rows, moved
    rows = gather_rows(entry_rows(indptr, len(order)), order) if indptr.size else order
    return rows, gather_rows(values, order) if values.size else empty((0,), values.dtype)


def order_by_slot(slots: Buffer, slot_count: int, indptr: Buffer, values: Buffer) -> tuple[Buffer, Buffer, Buffer]:
    """Transpose the CSR matrix whose columns are `slots`, giving its indptr, indices and values."""
    order = _order(slots, slot_count)
    return search(gather_rows(slots, order), arange(slot_count + 1), False), *entries_in_order(order, indptr, values)
