"""Kernels that turn parsed examples into a model's inputs. Their ids are int32, since whole files of them are kept."""

import math
from typing import Annotated, Any

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.kernel import FLOAT32, FLOAT64, INT64, grain_for, index_kernel, kernel
from nbtensor_ops.language import Argument, Flat, FlatOut, Ids, Rows
from nbtensor_ops.launcher import empty
from nbtensor_ops.simd import prefetch

INT32 = np.dtype("int32")

SmallIds = Annotated[Any, Argument("int32", 1)]
SmallIdsOut = Annotated[Any, Argument("int32", 1, writes=True)]
SmallIdRowsOut = Annotated[Any, Argument("int32", 2, writes=True)]
SingleRowsOut = Annotated[Any, Argument("float32", 2, writes=True)]
FlagsOut = Annotated[Any, Argument("uint8", 1, writes=True)]

_ROWS_AHEAD = 8


@kernel([INT32, INT64, FLOAT32, FLOAT64])
def _take_runs(lo: int, hi: int, entries: Flat, sources: Ids, starts: Ids, out: FlatOut) -> None:
    for row in range(lo, hi):
        prefetch(entries, sources[min(row + _ROWS_AHEAD, hi - 1)])
        shift = sources[row] - starts[row]
        for at in range(starts[row], starts[row + 1]):
            out[at] = entries[at + shift]


def take_runs(entries: Buffer, sources: Buffer, starts: Buffer) -> Buffer:
    """A buffer whose run from `starts[i]` to `starts[i + 1]` is a copy of the `entries` from `sources[i]` on."""
    out = empty((int(starts[-1]),), entries.dtype)
    _take_runs[entries.dtype](len(sources), grain_for(len(out) // (len(sources) + 1)), entries, sources, starts, out)
    return out


@index_kernel
def _narrow(lo: int, hi: int, ids: Ids, out: SmallIdsOut) -> int:
    largest = 0
    for at in range(lo, hi):
        out[at], largest = ids[at], max(largest, ids[at])
    return -largest


def narrowed(ids: Buffer) -> tuple[Buffer, int]:
    """int64 ids as int32; and the largest of them or 0, which tells whether they fit."""
    out = empty(ids.shape, INT32)
    return out, -_narrow(len(ids), grain_for(1), ids, out)


@index_kernel
def _mark(lo: int, hi: int, ids: SmallIds, flags: FlagsOut) -> None:
    for at in range(lo, hi):
        flags[ids[at]] = 1


def mark(ids: Buffer, flags: Buffer) -> None:
    """Set the uint8 flag of each id."""
    _mark(len(ids), 0, ids, flags)


@index_kernel
def _renumber(lo: int, hi: int, ids: SmallIdsOut, numbers: SmallIds) -> int:
    signs = 0
    for at in range(lo, hi):
        number = numbers[ids[at]]
        ids[at], signs = number, signs | number
    return int(signs < 0)


def renumber(ids: Buffer, numbers: Buffer) -> bool:
    """Replace each id by its entry of `numbers`, and return whether any is now negative."""
    return bool(_renumber(len(ids), grain_for(1), ids, numbers))


@kernel([FLOAT64])
def _bucket(lo: int, hi: int, numbers: Rows, edges: Rows, first_column: int, ids: SmallIdRowsOut) -> None:
    for row in range(lo, hi):
        for column in range(numbers.shape[1]):
            number, bucket = numbers[row, column], 1
            for at in range(edges.shape[1]):
                bucket += edges[column, at] <= number
            ids[row, first_column + column] = 0 if math.isnan(number) else bucket


def bucket(numbers: Buffer, edges: Buffer, ids: Buffer) -> None:
    """Fill the last columns of `ids`: 0 for NaN, or else 1 plus the count of a column's `edges` up to the number."""
    _bucket[FLOAT64](len(numbers), grain_for(edges.size // 4), numbers, edges, ids.shape[1] - len(edges), ids)


@kernel([FLOAT64])
def _standardise(lo: int, hi: int, numbers: Rows, scalings: Rows, out: SingleRowsOut) -> None:
    for row in range(lo, hi):
        for column in range(numbers.shape[1]):
            number = numbers[row, column]
            held = min(max(number, scalings[column, 0]), scalings[column, 1])
            out[row, column] = 0 if math.isnan(number) else (held - scalings[column, 2]) / scalings[column, 3]


def standardise(numbers: Buffer, scalings: Buffer) -> Buffer:
    """float32 numbers, with 0 for NaN. A column's row of `scalings` has its two bounds, its centre and its scale."""
    out = empty(numbers.shape, FLOAT32)
    _standardise[FLOAT64](len(numbers), grain_for(numbers.shape[1]), numbers, scalings, out)
    return out
