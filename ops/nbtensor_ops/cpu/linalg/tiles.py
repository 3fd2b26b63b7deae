"""The innermost step of a dense product: a few rows by a few vectors of the result, summed in registers."""

from typing import Any

from nbtensor_ops.language import Flat, FlatOut, Number, inline
from nbtensor_ops.maths import fma, where
from nbtensor_ops.simd import LANES, first_lanes, load, prefetch, register_count, splat, store

TILE_ROWS = 6
# A shorter tile would wait for its own sums, and take as long.
_SHORT_ROWS = 4


@inline
def add_products(x: Number, b: Any, sums: Any) -> Any:
    """Four sums, each plus `x` times its part of `b`."""
    return fma(x, b[0], sums[0]), fma(x, b[1], sums[1]), fma(x, b[2], sums[2]), fma(x, b[3], sums[3])


@inline
def _load_row(buffer: Flat, at: int, last: int, vectors: int) -> Any:
    """Up to four vectors, of which the last comes first and has `last` lanes."""
    return (
        load(buffer, at + (vectors - 1) * LANES, last),
        load(buffer, at, LANES * (vectors > 1)),
        load(buffer, at + LANES, LANES * (vectors > 2)),
        load(buffer, at + 2 * LANES, LANES * (vectors > 3)),
    )


@inline
def _store_row(out: FlatOut, at: int, last: int, vectors: int, sums: Any, accumulate: bool) -> None:
    if accumulate:
        old = _load_row(out, at, last, vectors)
        sums = old[0] + sums[0], old[1] + sums[1], old[2] + sums[2], old[3] + sums[3]
    store(out, at + (vectors - 1) * LANES, last, sums[0])
    store(out, at, LANES * (vectors > 1), sums[1])
    store(out, at + LANES, LANES * (vectors > 2), sums[2])
    store(out, at + 2 * LANES, LANES * (vectors > 3), sums[3])


@inline
def _lanes(buffer: Flat) -> int:
    """How much of a vector a tile sums at once: half, if a tile of whole ones would not fit in the registers."""
    return LANES if register_count(buffer) >= 8 else LANES // 2


@inline
def _add_step(a: Flat, at: int, row: Any, sums: Any) -> Any:
    """`add_products`. Zeroing the idle lanes lets the compiler drop them."""
    first, second, third, fourth = add_products(a[at], row, sums)
    return where(first_lanes(_lanes(a)), first, splat(a, 0)), second, third, fourth


@inline
def _tile(left: Any, right: Any, depth: int, target: Any, size: Any, readable: int, vectors: int, height: int) -> None:
    """`size` is the rows and the lanes of the last vector to store. Of that vector, `b` has `readable` lanes."""
    (a, at, a_row, a_step), (out, out_at, out_row, accumulate) = left, target
    (b, b_at, b_step, (wanted, wanted_at, wanted_step)), (rows, last) = right, size
    # Rows past the end repeat the last one, and are not stored.
    o1, o2, o3 = min(1, rows - 1) * a_row, min(2, rows - 1) * a_row, min(3, rows - 1) * a_row
    o4, o5 = min(4, rows - 1) * a_row, (rows - 1) * a_row
    zero = splat(out, 0)
    s0 = s1 = s2 = s3 = s4 = s5 = (zero, zero, zero, zero)
    for i in range(height):
        prefetch(out, out_at + i * out_row + 3 * LANES - 1)
    for _ in range(depth):
        row = _load_row(b, b_at, readable, vectors)
        s0, s1 = _add_step(a, at, row, s0), _add_step(a, at + o1, row, s1)
        s2, s3 = _add_step(a, at + o2, row, s2), _add_step(a, at + o3, row, s3)
        if height > _SHORT_ROWS:
            s4, s5 = _add_step(a, at + o4, row, s4), _add_step(a, at + o5, row, s5)
        prefetch(wanted, wanted_at)
        at, b_at, wanted_at = at + a_step, b_at + b_step, wanted_at + wanted_step
    if rows == height and last == _lanes(out):
        for i in range(height):  # unrolled, so that no sum moves between registers
            _store_row(out, out_at + i * out_row, _lanes(out), vectors, s0, accumulate)
            s0, s1, s2, s3, s4 = s1, s2, s3, s4, s5
    else:
        for i in range(rows):
            _store_row(out, out_at + i * out_row, min(last, _lanes(out)), vectors, s0, accumulate)
            s0, s1, s2, s3, s4 = s1, s2, s3, s4, s5


@inline
def strip_width(buffer: Flat) -> int:
    """The columns in a strip of a packed factor, which depend on the instruction set. A constant."""
    return max(1, min(4, register_count(buffer) // 8)) * LANES


@inline
def tile_height(rows: int) -> int:
    """How many of `rows` remaining rows the next tile takes. Two short tiles beat a tall one and a sliver."""
    return _SHORT_ROWS if TILE_ROWS < rows <= 2 * _SHORT_ROWS else min(rows, TILE_ROWS)


@inline
def multiply_strip(left: Any, right: Any, depth: int, target: Any, rows: int, columns: int, is_padded: bool) -> None:
    """A product of 1 to TILE_ROWS rows and at most `strip_width` columns, computed in registers.

    `left` is `(a, start, row stride, depth stride)`, `right` is `(b, start, depth stride, wanted)` and `target`
    is `(out, start, row stride, accumulate)`. The columns of `b` and `out` are contiguous.
    `wanted` is `(buffer, start, step)`, of which each step of the depth prefetches one element.
    With `is_padded`, a constant, each row of `b` can be read in whole vectors.
    """
    (b, b_at, b_step, wanted), (out, out_at, out_row, accumulate) = right, target
    widest, lanes = strip_width(out) // LANES, _lanes(out)
    vectors = (columns + LANES - 1) // LANES if widest > 1 else 1
    for j in range(0, columns if lanes < LANES else 1, lanes):
        part, place = (b, b_at + j, b_step, wanted), (out, out_at + j, out_row, accumulate)
        last = min(columns - j - (vectors - 1) * LANES, lanes)
        size = rows, last
        if vectors == widest and (is_padded or last == lanes):
            if rows <= _SHORT_ROWS:
                _tile(left, part, depth, place, size, lanes, widest, _SHORT_ROWS)
            else:
                _tile(left, part, depth, place, size, lanes, widest, TILE_ROWS)
        elif widest > 2 and vectors == 4:
            _tile(left, part, depth, place, size, last, 4, TILE_ROWS)
        elif widest > 2 and vectors == 3:
            _tile(left, part, depth, place, size, last, 3, TILE_ROWS)
        elif widest > 1 and vectors == 2:
            _tile(left, part, depth, place, size, last, 2, TILE_ROWS)
        else:
            _tile(left, part, depth, place, size, last, 1, TILE_ROWS)
