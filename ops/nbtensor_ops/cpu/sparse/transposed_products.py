"""Products with a transposed CSR matrix, and sums of rows by id: the two sources of row-sparse gradients.

Every sum takes its terms in the order of the matrix's rows. Shapes alone choose the route, never the thread count.
"""

from typing import Annotated, Any

import numpy as np

from nbtensor_ops.cpu.lookup.grouping import NO_IDS, count_digits, group, move_by_slot, order_by_id
from nbtensor_ops.cpu.lookup.indexing import gather_rows
from nbtensor_ops.cpu.memory import Buffer, cast, row_width
from nbtensor_ops.cpu.sparse.products import csr_dot, multiply_into
from nbtensor_ops.dtypes import FLOAT16
from nbtensor_ops.kernel import FLOAT32, FLOAT64, FLOATS, INT64, kernel
from nbtensor_ops.language import Argument, Flat, FlatOut, Ids, Rows, RowsOut
from nbtensor_ops.launcher import empty, zeros
from nbtensor_ops.maths import fma
from nbtensor_ops.simd import LANES, load, prefetch, store

# A transposed product reads its dense operand at random, so it goes through blocks of rows that fit the cache.
_BLOCK_BYTES = 8 << 20
# Each block passes over the whole result, which pays only with this many entries for each row of it.
# With as many for each column, the columns need no grouping either.
_ENTRIES_PER_COLUMN = 8
# In a plain sum of so few terms, float32 keeps four digits at the very worst.
_MOST_SCATTERED_TERMS = 4096
_ENTRIES_AHEAD = 16

_WideOut = Annotated[Any, Argument("float64", 1, writes=True)]


@kernel()
def _scatter_vector(lo: int, hi: int, indptr: Ids, slots: Ids, values: Flat, dense: Flat, out: FlatOut) -> None:
    for row in range(lo, hi):
        factor = dense[row]
        for entry in range(indptr[row], indptr[row + 1]):
            out[slots[entry]] = fma(values[entry], factor, out[slots[entry]])


@kernel((*FLOATS, FLOAT16))
def _scatter_long_vector(lo: int, hi: int, indptr: Ids, slots: Ids, values: Flat, dense: Flat, sums: _WideOut) -> None:
    """Counting each slot's terms would cost more than `sums` that are too wide to drift."""
    for row in range(lo, hi):
        factor = dense[row]
        for entry in range(indptr[row], indptr[row + 1]):
            sums[slots[entry]] += values[entry] * factor


@kernel()
def _scatter_rows(lo: int, hi: int, indptr: Ids, slots: Ids, values: Flat, dense: Rows, out: RowsOut) -> None:
    """For rows of one vector."""
    width, last = dense.shape[1], len(slots) - 1
    for row in range(lo, hi):
        factors = load(dense, (row, 0), width)
        for entry in range(indptr[row], indptr[row + 1]):
            prefetch(out, (slots[min(entry + _ENTRIES_AHEAD, last)], 0))
            at = slots[entry] * width
            store(out, at, width, fma(values[entry], factors, load(out, at, width)))


def _groups(indices: Buffer, columns: int, shared: dict[str, Any]) -> Any:
    if "groups" not in shared:
        shared["groups"] = group(indices, columns)
    return shared["groups"]


def _rows_with_entries(indptr: Buffer) -> Buffer:
    return np.flatnonzero(indptr[1:] != indptr[:-1])


def _sum_blocks(
    indptr: Buffer, slots: Buffer, values: Buffer, columns: int, dense: Buffer, blocks: int, paired: bool
) -> tuple[Buffer, Buffer]:
    """The slots that hold entries, and their sums, each of which carries on from one block of rows to the next."""
    out, whole_indptr = empty((columns, *dense.shape[1:]), dense.dtype), zeros((columns + 1,), INT64)
    for block in range(blocks):
        first, last = len(dense) * block // blocks, len(dense) * (block + 1) // blocks
        span = slice(indptr[first], indptr[last])
        cursors, starts = count_digits(slots[span], 0, -1, columns)
        entries = move_by_slot(slots[span], cursors, indptr[first : last + 1] - span.start, values[span], paired)
        multiply_into(out, (starts, *entries), dense[first:last], paired, whole_indptr if block else NO_IDS)
        whole_indptr += starts
    used = _rows_with_entries(whole_indptr)
    return used, out if len(used) == columns else gather_rows(out, used)


def csr_transposed_dot(
    indptr: Buffer,
    indices: Buffer,
    values: Buffer,
    columns: int,
    dense: Buffer,
    shared: dict[str, Any],
    repeats: bool = False,
) -> tuple[Buffer, Buffer]:
    """`csr.T @ dense` as the columns that hold entries and a row for each.

    `shared` passes the grouping on to other products with the same matrix. With `repeats`, a row may name a column
    several times.
    """
    is_short = (len(indices) if repeats else len(dense)) <= _MOST_SCATTERED_TERMS and dense.dtype in FLOATS
    if row_width(dense) == 1 and dense.dtype.kind == "f":
        distinct, slots = _groups(indices, columns, shared)
        sums = zeros((len(distinct), *dense.shape[1:]), dense.dtype if is_short else FLOAT64)
        (_scatter_vector if is_short else _scatter_long_vector)[dense.dtype](
            len(dense), 0, indptr, slots, values, dense, sums
        )
        return distinct, sums if sums.dtype == dense.dtype else cast(sums, dense.dtype)
    if row_width(dense) <= LANES and is_short:
        distinct, slots = _groups(indices, columns, shared)
        sums = zeros((len(distinct), *dense.shape[1:]), dense.dtype)
        _scatter_rows[dense.dtype](len(dense), 0, indptr, slots, values, dense, sums)
        return distinct, sums
    is_half = dense.dtype == np.float16  # its sums must not be stored before they are complete
    paired = dense.dtype == FLOAT32 and len(dense) < 2**31
    if "transposed" not in shared:
        distinct, slots = None, indices
        if columns * _ENTRIES_PER_COLUMN >= len(indices):
            distinct, slots = _groups(indices, columns, shared)
            columns = len(distinct)
        blocks = 0 if is_half else min(dense.nbytes // _BLOCK_BYTES, len(slots) // (_ENTRIES_PER_COLUMN * columns + 1))
        if blocks > 1:
            used, out = _sum_blocks(indptr, slots, values, columns, dense, blocks, paired)
            return used if distinct is None else distinct, out
        cursors, starts = count_digits(slots, 0, -1, columns)
        if distinct is None:
            distinct = _rows_with_entries(starts)
            starts = np.append(starts[distinct], len(slots))
        shared["transposed"] = distinct, (starts, *move_by_slot(slots, cursors, indptr, values, paired))
    distinct, transposed = shared["transposed"]
    out = empty((len(distinct), *dense.shape[1:]), dense.dtype)
    multiply_into(out, transposed, dense, paired)
    return distinct, out


def sum_by_position(positions: Buffer, limit: int, rows: Buffer, scales: Buffer | None = None) -> tuple[Buffer, Buffer]:
    """The distinct `positions` in order, and for each the sum of its `rows`, each times its one of any `scales`."""
    distinct, starts, sources, moved = order_by_id(
        positions, limit, empty((0,), rows.dtype) if scales is None else scales
    )
    return distinct, csr_dot(starts, sources, moved, rows)
