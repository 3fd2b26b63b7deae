"""The innermost step of a dense product: a few rows by a few vectors of the result, summed in registers."""

from typing import Any

from nbtensor_ops.language import Flat, FlatOut, Number, inline
from nbtensor_ops.maths import fma
from nbtensor_ops.simd import LANES, load, prefetch, register_count, splat, store

TILE_ROWS = 6
_STEPS_AHEAD = 8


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
        s0, s1 = add_products(a[at], row, s0), add_products(a[at + o1], row, s1)
        if height > 2:
            s2 = add_products(a[at + o2], row, s2)
        if height > 3:
            s3 = add_products(a[at + o3], row, s3)
        if height > 4:
            s4, s5 = add_products(a[at + o4], row, s4), add_products(a[at + o5], row, s5)
        prefetch(wanted, wanted_at)
        at, b_at, wanted_at = at + a_step, b_at + b_step, wanted_at + wanted_step
    if rows == height and last == LANES:
        for i in range(height):  # unrolled, so that no sum moves between registers
            _store_row(out, out_at + i * out_row, LANES, vectors, s0, accumulate)
            s0, s1, s2, s3, s4 = s1, s2, s3, s4, s5
    else:
        for i in range(rows):
            _store_row(out, out_at + i * out_row, last, vectors, s0, accumulate)
            s0, s1, s2, s3, s4 = s1, s2, s3, s4, s5


@inline
def strip_width(buffer: Flat) -> int:
    """The columns in a tile, which depend on the instruction set. A constant."""
    return max(1, min(4, register_count(buffer) // 8)) * LANES


@inline
def _tallest(buffer: Flat) -> int:
    return TILE_ROWS if register_count(buffer) >= 8 else TILE_ROWS // 2


@inline
def tile_height(buffer: Flat, rows: int) -> int:
    """How many of `rows` remaining rows the next tile takes. Two short tiles beat a tall one and a sliver."""
    tall = _tallest(buffer)
    short = tall * 2 // 3
    return short if tall < rows <= 2 * short else min(rows, tall)


@inline
def multiply_strip(left: Any, right: Any, depth: int, target: Any, rows: int, columns: int, is_padded: bool) -> None:
    """`multiply_tile` for at most `tile_height` rows and `strip_width` columns.

    `right` ends with `(buffer, start, step)`, of which each step of the depth prefetches one element.
    With `is_padded`, a constant, each row of `b` can be read in whole vectors.
    """
    widest, tall = strip_width(target[0]) // LANES, _tallest(target[0])
    vectors = (columns + LANES - 1) // LANES if widest > 1 else 1
    last, short = columns - (vectors - 1) * LANES, tall * 2 // 3
    size = rows, last
    if vectors == widest and (is_padded or last == LANES):
        if rows <= short:
            _tile(left, right, depth, target, size, LANES, widest, short)
        else:
            _tile(left, right, depth, target, size, LANES, widest, tall)
    elif widest > 2 and vectors == 4:
        _tile(left, right, depth, target, size, last, 4, tall)
    elif widest > 2 and vectors == 3:
        _tile(left, right, depth, target, size, last, 3, tall)
    elif widest > 1 and vectors == 2:
        _tile(left, right, depth, target, size, last, 2, tall)
    else:
        _tile(left, right, depth, target, size, last, 1, tall)


@inline
def multiply_tile(left: Any, right: Any, depth: int, target: Any, rows: int, columns: int) -> None:
    """A product of 1 to TILE_ROWS rows, computed in registers.

    `left` is `(a, start, row stride, depth stride)`, `right` is `(b, start, depth stride)` and `target`
    is `(out, start, row stride, accumulate)`. The columns of `b` and `out` are contiguous.
    """
    (a, a_at, a_row, a_step), (b, b_at, b_step), (out, out_at, out_row, accumulate) = left, right, target
    width, tall = strip_width(out), _tallest(out)
    for column in range(0, columns, width):
        for row in range(0, rows, tall):
            multiply_strip(
                (a, a_at + row * a_row, a_row, a_step),
                (b, b_at + column, b_step, (b, b_at + column + _STEPS_AHEAD * b_step, b_step)),
                depth,
                (out, out_at + row * out_row + column, out_row, accumulate),
                min(tall, rows - row),
                min(width, columns - column),
                False,
            )
