"""Gathering and scattering along any axis, by checked positions.

A position names one element (`*_along`), or the whole slice across the other axes (`*_slices`). Each element of a
result belongs to one task, which adds its terms in the order of the positions.
"""

import math
from typing import Annotated, Any

from nbtensor_ops.cpu.memory import Buffer, cast, full
from nbtensor_ops.kernel import FLOAT32, FLOAT64, FLOATS, INT64, Kernel, grain_for, index_kernel, kernel
from nbtensor_ops.language import Argument, Flat, FlatOut, Ids, IdsOut, inline
from nbtensor_ops.launcher import empty, zeros
from nbtensor_ops.layout import Shape, around
from nbtensor_ops.routines import AT_ONCE, Stage
from nbtensor_ops.simd import LANES, convert, load, prefetch, splat, store
from nbtensor_ops.summation import TERMS_PER_BLOCK

_MOVED = (*FLOATS, INT64)
# The columns that one task of a scatter owns.
_STRIP = 256
_SLICES_AHEAD = 8
_TERMS_AHEAD = 48
_LONGEST_PREFETCHED = 32768
_MOST_PARTIAL_SUMS = 16

_WideRows = Annotated[Any, Argument("float64", 2, writes=True)]


@inline
def fill_span(out: FlatOut, start: int, stop: int, value: Any) -> None:
    """Set the elements between two flat indices."""
    for at in range(start, stop, LANES):
        store(out, at, stop - at, splat(out, value))


@kernel(_MOVED)
def _gather_along(
    lo: int, hi: int, x: Flat, positions: Ids, length: int, chosen: int, inner: int, out: FlatOut
) -> None:
    plane = chosen * inner
    start, left, column = lo // plane * length * inner, plane - lo % plane, lo % inner
    for at in range(lo, hi):
        out[at] = x[start + positions[at] * inner + column]
        left, column = left - 1, column + 1 if column + 1 < inner else 0
        if left == 0:
            start, left = start + length * inner, plane


def gather_along_into(on: Stage, out: Buffer, x: Buffer, positions: Buffer, axis: int) -> None:
    """The steps of `gather_along`."""
    sizes = x.shape[axis], positions.shape[axis], math.prod(positions.shape[axis + 1 :])
    on.launch(_gather_along[x.dtype], out.size, 8192, x, positions, *sizes, out)


def gather_along(x: Buffer, positions: Buffer, axis: int) -> Buffer:
    """Elements of `x` chosen along `axis`. `positions` has the shape of `x` on the other axes."""
    out = empty(positions.shape, x.dtype)
    gather_along_into(AT_ONCE, out, x, positions, axis)
    return out


@inline
def _own_strip(task: int, inner: int) -> tuple[int, int, int]:
    """The outer index, the first column and the width of what a task owns."""
    if inner <= _STRIP:
        return task, 0, inner
    strips = (inner + _STRIP - 1) // _STRIP
    column = task % strips * _STRIP
    return task // strips, column, min(_STRIP, inner - column)


def _scatter(on: Stage, adding: Kernel, target: Buffer, values: Buffer, positions: Buffer, axis: int) -> None:
    outer, chosen, inner = around(values.shape, axis)
    tasks, grain = outer * -(-inner // _STRIP), grain_for(4 * chosen * min(inner, _STRIP))
    on.launch(adding[target.dtype], tasks, grain, values, positions, target.shape[axis], chosen, inner, target)


@kernel()
def _add_along(
    lo: int, hi: int, values: Flat, positions: Ids, length: int, chosen: int, inner: int, out: FlatOut
) -> None:
    if chosen == inner == 1:
        for at in range(lo, hi):
            if positions[at] >= 0:
                out[at * length + positions[at]] += values[at]
        return
    for task in range(lo, hi):
        outer, column, width = _own_strip(task, inner)
        start, at, within = outer * length * inner + column, outer * chosen * inner + column, 0
        for _ in range(chosen * width):
            if positions[at + within] >= 0:
                out[start + positions[at + within] * inner + within] += values[at + within]
            at, within = (at, within + 1) if within + 1 < width else (at + inner, 0)


def add_along(target: Buffer, values: Buffer, positions: Buffer, axis: int) -> None:
    """Add `values` to `target` at `positions` along `axis`; -1 adds nothing. The other sizes of all three agree."""
    add_along_into(AT_ONCE, target, values, positions, axis)


def add_along_into(on: Stage, target: Buffer, values: Buffer, positions: Buffer, axis: int) -> None:
    """The steps of `add_along`."""
    _scatter(on, _add_along, target, values, positions, axis)


def scatter_along(values: Buffer, positions: Buffer, axis: int, shape: Shape) -> Buffer:
    """`add_along` on zeros of `shape`."""
    out = zeros(shape, values.dtype)
    add_along(out, values, positions, axis)
    return out


@kernel(_MOVED)
def _turn_on(lo: int, hi: int, positions: Ids, off_and_on: Flat, depth: int, out: FlatOut) -> None:
    for row in range(lo, hi):
        if positions[row] >= 0:
            out[row * depth + positions[row]] = off_and_on[1]


def one_hot(positions: Buffer, depth: int, off_and_on: Buffer) -> Buffer:
    """A new last axis that has the second of two numbers at each position, and the first elsewhere; -1 is nowhere."""
    shape, dtype = (*positions.shape, depth), off_and_on.dtype
    out = full(shape, dtype, off_and_on[0]) if any(off_and_on[:1].tobytes()) else zeros(shape, dtype)
    _turn_on[dtype](positions.size, 1024 if depth > LANES else 8192, positions, off_and_on, depth, out)
    return out


@inline
def _prefetch_line(x: Flat, line: int, length: int, visits: int) -> None:
    """Start loading a short line that will be visited all over, in an order that the processor cannot foresee."""
    if 4 * LANES < length < min(visits * LANES, _LONGEST_PREFETCHED):
        for at in range(line * length, (line + 1) * length, LANES):
            prefetch(x, at)


@kernel(_MOVED)
def _gather_slices(lo: int, hi: int, x: Flat, positions: Ids, length: int, inner: int, out: FlatOut) -> None:
    chosen = len(positions)
    if inner == 1 and chosen < LANES:  # a loop for each line would cost more than its work
        start, i = lo // chosen * length, lo % chosen
        for at in range(lo, hi):
            out[at] = x[start + positions[i]]
            start, i = (start, i + 1) if i + 1 < chosen else (start + length, 0)
        return
    for outer in range(lo // chosen, (hi + chosen - 1) // chosen):
        at, start = outer * chosen, outer * length
        first, stop = max(lo - at, 0), min(hi - at, chosen)
        if inner == 1:
            _prefetch_line(x, outer + 1, length, stop - first)
            for i in range(first, stop):
                out[at + i] = x[start + positions[i]]
            continue
        for i in range(first, stop):
            prefetch(x, (start + positions[min(i + _SLICES_AHEAD, chosen - 1)]) * inner)
            source, target = (start + positions[i]) * inner, (at + i) * inner
            for j in range(0, inner, LANES):
                # A whole vector is quicker than part of one, and the next slices overwrite what is too much.
                count = LANES if source + j + LANES <= len(x) and target + j + LANES <= hi * inner else inner - j
                store(out, target + j, count, load(x, source + j, count))


def gather_slices_into(on: Stage, out: Buffer, x: Buffer, positions: Buffer, axis: int) -> None:
    """The steps of `gather_slices`."""
    outer, length, inner = around(x.shape, axis)
    on.launch(_gather_slices[x.dtype], outer * positions.size, grain_for(inner), x, positions, length, inner, out)


def gather_slices(x: Buffer, positions: Buffer, axis: int) -> Buffer:
    """The slices of `x` at the one-dimensional `positions` along `axis`."""
    out = empty((*x.shape[:axis], len(positions), *x.shape[axis + 1 :]), x.dtype)
    gather_slices_into(AT_ONCE, out, x, positions, axis)
    return out


@kernel()
def _add_slices(
    lo: int, hi: int, values: Flat, positions: Ids, length: int, chosen: int, inner: int, out: FlatOut
) -> None:
    if inner == 1:
        for outer in range(lo, hi):
            _prefetch_line(out, outer + 1, length, chosen)
            for i in range(chosen):
                out[outer * length + positions[i]] += values[outer * chosen + i]
        return
    for task in range(lo, hi):
        outer, column, width = _own_strip(task, inner)
        start, at = outer * length * inner + column, outer * chosen * inner + column
        for i in range(chosen):
            source, target = at + i * inner, start + positions[i] * inner
            for j in range(0, width, LANES):
                store(
                    out, target + j, width - j, load(out, target + j, width - j) + load(values, source + j, width - j)
                )


def add_slices(on: Stage, target: Buffer, values: Buffer, positions: Buffer, axis: int) -> None:
    """Add each slice of `values` to `target` at its position. A sum of over TERMS_PER_BLOCK terms would drift."""
    _scatter(on, _add_slices, target, values, positions, axis)


@index_kernel
def _overflows_a_bucket(lo: int, hi: int, positions: Ids, counts: IdsOut) -> int:
    for i in range(lo, hi):
        bucket = positions[i] & (len(counts) - 1)
        counts[bucket] += 1
        if counts[bucket] > TERMS_PER_BLOCK:
            return 1
    return 0


def _may_sum_long(positions: Buffer) -> bool:
    """Whether a position may occur more often than a block has terms. Many share a counter, so that all stay cached."""
    count = len(positions)
    if count <= TERMS_PER_BLOCK:
        return False
    return bool(_overflows_a_bucket(count, 0, positions, zeros((1 << (count // 64).bit_length(),), INT64)))


@kernel()
def _sum_parts(lo: int, hi: int, values: Flat, positions: Ids, sums: _WideRows) -> None:
    for part in range(lo, hi):
        start = part * sums.shape[1]
        fill_span(sums, start, start + sums.shape[1], 0)
        for i in range(len(values) * part // len(sums), len(values) * (part + 1) // len(sums)):
            prefetch(sums, start + positions[min(i + _TERMS_AHEAD, len(values) - 1)])
            sums[start + positions[i]] += values[i]


@kernel()
def _join_parts(lo: int, hi: int, sums: _WideRows, out: FlatOut) -> None:
    for i in range(lo, hi, LANES):
        total = load(sums, i, hi - i)
        for part in range(1, len(sums)):
            total += load(sums, (part, i), hi - i)
        store(out, i, hi - i, convert(out, total))


def _sum_one_line(values: Buffer, positions: Buffer, shape: Shape, length: int) -> Buffer:
    """Many terms for few sums. The sizes alone cut them into parts, which threads add up in float64."""
    parts = min(1 << (len(positions) // max(5 * length, 65536)).bit_length(), _MOST_PARTIAL_SUMS)
    sums, out = empty((parts, length), FLOAT64), empty(shape, values.dtype)
    _sum_parts[values.dtype](parts, parts > 1, values, positions, sums)
    _join_parts[values.dtype](length, 8192, sums, out)
    return out


def scatter_slices(values: Buffer, positions: Buffer, axis: int, length: int) -> Buffer:
    """Zeros with `length` on `axis`, and each slice of `values` added at its one of the one-dimensional `positions`."""
    shape, dtype = (*values.shape[:axis], length, *values.shape[axis + 1 :]), values.dtype
    outer, chosen, inner = around(values.shape, axis)
    if dtype.kind == "f" and outer == inner == 1 and chosen > max(length, TERMS_PER_BLOCK):
        return _sum_one_line(values, positions, shape, length)
    if dtype.kind == "f" and dtype != FLOAT64:  # terms arrive scattered, so wider sums stand in for blocks
        wide = FLOAT64 if _may_sum_long(positions) else FLOAT32
        values = values if dtype == wide else cast(values, wide)
    out = zeros(shape, values.dtype)
    add_slices(AT_ONCE, out, values, positions, axis)
    return out if out.dtype == dtype else cast(out, dtype)
