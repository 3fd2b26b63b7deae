"""Checking ids, and moving rows by position."""

import numpy as np

from nbtensor_ops import maths
from nbtensor_ops.cpu.lookup.indexing import ID_MODES, lower_bound
from nbtensor_ops.cuda.kernel import DTYPES, index_kernel, kernel, pack_for, packed, team_for
from nbtensor_ops.cuda.language import (
    Flat,
    Ids,
    IdsOut,
    Packs,
    PacksOut,
    WorkingFlatOut,
    element,
    fold,
    lane_in,
    own_tasks,
    replaced,
    split,
    team_tasks,
)
from nbtensor_ops.cuda.library import last_of, sums_before
from nbtensor_ops.cuda.memory import cast, empty, reported_by, row_width
from nbtensor_ops.cuda.reductions import arg_extreme
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.strided import WORDS, as_words
from nbtensor_ops.dtypes import BFLOAT16
from nbtensor_ops.formulas import maximum
from nbtensor_ops.kernel import FLOAT32, FLOAT64, INT64
from nbtensor_ops.language import Constant, inline

_CLIP, _WRAP, _PYTHON, _ABSENT = map(ID_MODES.index, ("clip", "wrap", "python", "absent"))
_PADDED, _OPTIONAL = map(ID_MODES.index, ("padded", "optional"))
_ID_DTYPES = (INT64, FLOAT32, FLOAT64, np.dtype("int32"))
_FAR = 2**62
_BAD = -2


@inline
def resolved(ids: Flat, i: int, limit: int, mode: int, is_float: int) -> tuple[int, bool]:
    """The position of `ids[i]` in one of the `ID_MODES`, and whether the id is bad."""
    number, is_bad = ids[i], False
    if is_float and not maths.fabs(number) < element(ids, _FAR):
        position, is_bad = _FAR if number > 0 else -_FAR, number != number or mode == _WRAP
    else:
        position = int(np.int64(number))
    if position < 0 or position >= limit:
        if mode == _ABSENT or (mode == _OPTIONAL and position == -1):
            position = -1
        elif limit > 0 and (mode == _CLIP or (mode == _PADDED and position == -1)):
            position = min(max(position, 0), limit - 1)
        elif limit > 0 and (mode == _WRAP or (mode == _PYTHON and -limit <= position < 0)):
            position %= limit
        else:
            is_bad = True
    return position, is_bad


@kernel([(dtype, dtype.kind == "f") for dtype in _ID_DTYPES])
def _resolve_ids(
    tasks: int, ids: Flat, limit: int, mode: int, out: IdsOut, reports: int, any_bad: IdsOut, is_float: Constant
) -> None:
    for i in own_tasks(tasks):
        position, is_bad = resolved(ids, i, limit, mode, is_float)
        if is_bad:
            position = _BAD * reports
            if reports:
                any_bad[0] = 1
        out[i] = position


def _resolve(ids: Buffer, limit: int, mode: str, out: Buffer, any_bad: Buffer | None) -> Buffer:
    if ids.dtype not in _ID_DTYPES:
        ids = cast(ids, FLOAT32 if ids.dtype.kind == "f" else INT64)
    report = (0, out) if any_bad is None else (1, any_bad)
    _resolve_ids[ids.dtype, ids.dtype.kind == "f"](ids.size, ids, limit, ID_MODES.index(mode), out, *report)
    return out


def resolve_known_ids(ids: Buffer, limit: int, mode: str) -> tuple[Buffer, int | None]:
    """`resolve_ids` for ids that have passed it already. It does not wait; an id that has gone bad since gives 0."""
    return _resolve(ids, limit, mode, empty(ids.shape, INT64), None), None


def resolve_ids(ids: Buffer, limit: int, mode: str) -> tuple[Buffer, int | None]:
    """Positions below `limit` for ids of any dtype, and the flat index of the first bad id, if any.

    Waits for the device unless no id of that dtype can be bad in that mode.
    """
    if not ids.size or (ids.dtype.kind != "f" and (mode == "absent" or (limit and mode in ("clip", "wrap")))):
        return resolve_known_ids(ids, limit, mode)
    out = empty(ids.shape, INT64)
    any_bad = reported_by(lambda box: _resolve(ids, limit, mode, out, box))
    return out, last_of(arg_extreme(out.reshape(out.size), 0, False)) if any_bad else None


@kernel(WORDS)
def _gather_rows(tasks: int, table: Packs, positions: Ids, out: PacksOut, width: int) -> None:
    for task in own_tasks(tasks):
        i, column = split(task, width)
        row = positions[i]
        out[task] = table[row * width + column] if row >= 0 else element(out, 0)


def gather_rows(table: Buffer, positions: Buffer) -> Buffer:
    """The rows of `table` at `positions`, and zeros for a position of -1."""
    out = empty(positions.shape + table.shape[1:], table.dtype)
    key, width, (source, target) = as_words(row_width(table), table, out)
    _gather_rows[key](positions.size * width, source, positions, target, width)
    return out


@kernel([BFLOAT16])
def _gather_wide_rows(tasks: int, table: Flat, positions: Ids, out: WorkingFlatOut, width: int) -> None:
    for task in own_tasks(tasks):
        i, column = split(task, width)
        out[task] = table[positions[i] * width + column] if positions[i] >= 0 else element(out, 0)


def gather_wide_rows(table: Buffer, positions: Buffer) -> Buffer:
    """`gather_rows` in float32, for a bfloat16 table."""
    out = empty(positions.shape + table.shape[1:], FLOAT32)
    _gather_wide_rows[table.dtype](out.size, table, positions, out, row_width(table))
    return out


@kernel(WORDS)
def _put_rows(tasks: int, table: PacksOut, positions: Ids, rows: Packs, width: int) -> None:
    for task in own_tasks(tasks):
        i, column = split(task, width)
        table[positions[i] * width + column] = rows[task]


@kernel([*packed(DTYPES), (BFLOAT16, 1)])
def _add_rows(tasks: int, table: PacksOut, positions: Ids, rows: Packs, width: int) -> None:
    for task in own_tasks(tasks):
        i, column = split(task, width)
        at = positions[i] * width + column
        total, term = table[at], rows[task]
        for k in range(len(total)):
            total = replaced(total, k, total[k] + term[k])
        table[at] = total


def put_rows(table: Buffer, positions: Buffer, rows: Buffer, accumulate: bool = False) -> None:
    """Write or add `rows` to `table` at the distinct, one-dimensional `positions`."""
    if accumulate:
        pack = pack_for(row_width(table), table, rows)
        width = row_width(table) // pack
        _add_rows[table.dtype, pack](positions.size * width, table, positions, rows, width)
    else:
        key, width, (target, source) = as_words(row_width(table), table, rows)
        _put_rows[key](positions.size * width, target, positions, source, width)


@index_kernel
def _search(tasks: int, ordered: Ids, count: int, keys: Ids, exact: int, out: IdsOut) -> None:
    for i in own_tasks(tasks):
        at = lower_bound(ordered, 0, count, keys[i])
        out[i] = -1 if exact and (at == count or ordered[at] != keys[i]) else at


def search(ordered: Buffer, keys: Buffer, exact: bool) -> Buffer:
    """Where each key is in the sorted int64 buffer `ordered` (-1 if absent), or where it would go."""
    out = empty(keys.shape, INT64)
    _search(keys.size, ordered, ordered.size, keys, exact, out)
    return out


@kernel(DTYPES)
def _flag_nonzero_rows(tasks: int, lanes: int, x: Flat, width: int, flags: IdsOut) -> None:
    for row in team_tasks(tasks, lanes):
        column = lane_in(lanes)
        while column < width and x[row * width + column] == element(x, 0):
            column += lanes
        found = fold(maximum, np.int64(column < width), lanes)
        if lane_in(lanes) == 0:
            flags[row] = found


@index_kernel
def _list_flagged(tasks: int, before: Ids, out: IdsOut) -> None:
    for i in own_tasks(tasks):
        if before[i + 1] > before[i]:
            out[before[i]] = i


def nonzero_rows(x: Buffer) -> Buffer:
    """The positions of the rows that hold anything but zeros. Waits for the device to count them."""
    flags = empty((len(x),), INT64)
    _flag_nonzero_rows[x.dtype](len(x), team_for(row_width(x)), x, row_width(x), flags)
    before = sums_before(flags)
    out = empty((last_of(before),), INT64)
    _list_flagged(len(x), before, out)
    return out
