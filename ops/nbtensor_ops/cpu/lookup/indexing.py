"""Checking ids, and moving rows by position.

A position is an int64 that `resolve_ids` or another kernel has put in range.
"""

import numpy as np

from nbtensor_ops import maths
from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.memory import Buffer, cast, row_width
from nbtensor_ops.dtypes import FLOAT16, HALVES, computing_dtype
from nbtensor_ops.kernel import FLOAT32, FLOATS, INT64, grain_for, index_kernel, kernel
from nbtensor_ops.language import Constant, Flat, Ids, IdsOut, Rows, RowsOut, WideRowsOut, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.simd import LANES, load, prefetch, splat, store

# What `resolve_ids` does with an id that is out of range.
ID_MODES = ("raise", "clip", "wrap", "python", "absent", "padded", "optional")
_RAISE, _CLIP, _WRAP, _PYTHON, _ABSENT, _PADDED, _OPTIONAL = range(len(ID_MODES))

_ROWS_AHEAD = 8
_ELEMENTS_AHEAD = 1536
_MOVED = (*FLOATS, INT64)
# Halves move as these words, since a way through float32 would change the bits of a NaN.
_SHORT = np.dtype("uint16")


@inline
def prefetch_row(table: Rows, row: int) -> None:
    """Start loading the beginning of a row; the processor sees the rest coming."""
    for column in range(0, min(table.shape[1], 8 * LANES), LANES):
        prefetch(table, (row, column))


@inline
def _copy_if_in_range(lo: int, hi: int, ids: Flat, limit: int, out: IdsOut) -> bool:
    """The usual case, in a loop without branches, which the compiler vectorises."""
    signs = 0
    for i in range(lo, hi):
        out[i] = position = int(np.int64(ids[i]))
        signs |= position | (limit - 1 - position)
    return signs >= 0


@kernel([(dtype, dtype.kind == "f") for dtype in (*_MOVED, np.dtype("int32"))])
def _resolve_ids(lo: int, hi: int, ids: Flat, limit: int, mode: int, out: IdsOut, is_float: Constant) -> int:
    if not is_float and _copy_if_in_range(lo, hi, ids, limit, out):
        return 0
    for i in range(lo, hi):
        number = ids[i]
        if is_float and not maths.fabs(number) < 2.0**62:
            if number != number or mode == _WRAP:
                return i + 1
            position = 2**62 if number > 0 else -(2**62)
        else:
            position = int(np.int64(number))
        if not 0 <= position < limit:
            if mode == _ABSENT or (mode == _OPTIONAL and position == -1):
                position = -1
            elif limit and (mode == _CLIP or (mode == _PADDED and position == -1)):
                position = 0 if position < 0 else limit - 1
            elif limit and (mode == _WRAP or (mode == _PYTHON and -limit <= position < 0)):
                position %= limit
            else:
                return i + 1
        out[i] = position
    return 0


def resolve_ids(ids: Buffer, limit: int, mode: str) -> tuple[Buffer, int | None]:
    """Positions below `limit` for ids of any dtype, and the flat index of the first bad id, if any.

    Fractions are cut off and NaN is always bad. Out of range, an id is bad (`raise`), clipped,
    wrapped, counted from the end if negative (`python`), or turned into -1 (`absent`). The other two modes are
    `raise` for all but the padding -1, which becomes 0 (`padded`) or stays (`optional`).
    """
    if ids.dtype.itemsize < 4 or ids.dtype.kind == "u":
        ids = cast(ids, FLOAT32 if ids.dtype.kind == "f" else INT64)
    out = empty(ids.shape, INT64)
    status = _resolve_ids[ids.dtype, ids.dtype.kind == "f"](ids.size, 32768, ids, limit, ID_MODES.index(mode), out)
    return out, status - 1 if status else None


@kernel((*_MOVED, _SHORT, *HALVES))
def _gather_rows(lo: int, hi: int, table: Rows, positions: Ids, out: WideRowsOut) -> None:
    width = out.shape[1]
    if width == 1 and table.size:
        for i in range(lo, hi):
            out[i] = table[max(positions[i], 0)]
        for i in range(lo, hi, LANES):  # a branch on -1 would be unpredictable in a union of patterns
            is_stored = load(positions, i, hi - i) >= splat(positions, 0)
            store(out, i, hi - i, maths.where(is_stored, load(out, i, hi - i), splat(out, 0)))
        return
    distance = 2 + _ELEMENTS_AHEAD // (width + LANES)
    for i in range(lo, hi):
        row, ahead = positions[i], positions[min(i + distance, len(positions) - 1)]
        if width % LANES:  # the row may end in one more cache line
            prefetch(table, (ahead, width - 1))
        for j in range(0, width, LANES):
            prefetch(table, (ahead, j))
            store(out, (i, j), width - j, load(table, (row, j), width - j) if row >= 0 else splat(out, 0))


def gather_rows(table: Buffer, positions: Buffer) -> Buffer:
    """The rows of `table` at `positions`, and zeros for a position of -1."""
    if table.itemsize == 2:
        return _gathered(table.view(_SHORT), positions, _SHORT).view(table.dtype)
    return _gathered(table, positions, table.dtype)


def gather_wide_rows(table: Buffer, positions: Buffer) -> Buffer:
    """`gather_rows` in float32, for a table of halves."""
    return _gathered(table, positions, computing_dtype(table.dtype))


def _gathered(table: Buffer, positions: Buffer, dtype: DType) -> Buffer:
    out = empty((positions.size, *table.shape[1:]), dtype)
    _gather_rows[table.dtype](positions.size, grain_for(row_width(table) + 4), table, positions, out)
    return out.reshape(positions.shape + table.shape[1:]) if positions.ndim != 1 else out


@kernel((*_MOVED, _SHORT, FLOAT16))
def _put_rows(lo: int, hi: int, table: RowsOut, positions: Ids, rows: Rows, accumulate: int) -> None:
    width = table.shape[1]
    for i in range(lo, hi):
        prefetch_row(table, positions[min(i + _ROWS_AHEAD, hi - 1)])
        for j in range(0, width, LANES):
            value = load(rows, (i, j), width - j)
            if accumulate:
                value += load(table, (positions[i], j), width - j)
            store(table, (positions[i], j), width - j, value)


def put_rows(table: Buffer, positions: Buffer, rows: Buffer, accumulate: bool = False) -> None:
    """Write or add `rows` to `table` at the distinct, one-dimensional `positions`."""
    if table.itemsize == 2 and table.dtype == rows.dtype and not accumulate:
        table, rows = table.view(_SHORT), rows.view(_SHORT)
    _put_rows[table.dtype](positions.size, grain_for(row_width(table) + 4), table, positions, rows, accumulate)


@inline
def lower_bound(ordered: Ids, start: int, stop: int, key: int) -> int:
    """The first position in [start, stop) whose element is at least `key`, else `stop`."""
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if ordered[middle] < key else (start, middle)
    return start


@index_kernel
def _search(lo: int, hi: int, ordered: Ids, keys: Ids, exact: int, out: IdsOut) -> None:
    for i in range(lo, hi):
        at = lower_bound(ordered, 0, len(ordered), keys[i])
        out[i] = -1 if exact and (at == len(ordered) or ordered[at] != keys[i]) else at


def search(ordered: Buffer, keys: Buffer, exact: bool) -> Buffer:
    """Where each key is in the sorted int64 buffer `ordered` (-1 if absent), or where it would go."""
    out = empty(keys.shape, INT64)
    _search(keys.size, 2048, ordered, keys, exact, out)
    return out


@kernel(_MOVED)
def _flag_nonzero_rows(lo: int, hi: int, x: Rows, flags: IdsOut) -> None:
    for i in range(lo, hi):
        column = 0
        while column < x.shape[1] and x[i, column] == 0:
            column += 1
        flags[i] = column < x.shape[1]


def nonzero_rows(x: Buffer) -> Buffer:
    """The positions of the rows that hold anything but zeros."""
    if x.size == len(x):
        return np.flatnonzero(x != 0)
    flags = empty((len(x),), INT64)
    _flag_nonzero_rows[x.dtype](len(x), grain_for(row_width(x)), x, flags)
    return np.flatnonzero(flags)
