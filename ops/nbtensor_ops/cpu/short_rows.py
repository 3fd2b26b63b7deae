"""Walking LANES short rows at once, each in a lane of its own, so that no lane idles and none need be folded."""

from typing import Any

from nbtensor_ops.language import Flat, Formula, Number, inline
from nbtensor_ops.maths import where
from nbtensor_ops.simd import LANES, first_lanes, load_columns, splat

# Rows of this length and more are walked one by one.
SHORT = 2 * LANES


def whole_tiles(grain: int) -> int:
    """A grain near this one that leaves no lane idle, even if the launcher halves it."""
    return -(-grain // (2 * LANES)) * 2 * LANES


@inline
def _column(x: Flat, at: int, length: int, rows: int) -> Number:
    column = splat(x, 0)
    for row in range(rows):
        column = where(first_lanes(row), column, splat(x, x[at + row * length]))
    return column


@inline
def over_columns(step: Formula, total: Number, operands: Any, x: Flat, first: int, rows: int, length: int) -> Number:
    """`total = step(total, column, operands)` for each column of up to LANES `rows`, from the row `first` on."""
    a = b = c = d = splat(x, 0)
    start = first * length
    is_inside = start + LANES * length + 3 <= x.size  # four columns at a time may reach into the next row
    for at in range(start, start + length, 4):
        if is_inside:
            a, b, c, d = load_columns(x, at, length)
        for i in range(min(4, start + length - at)):
            total = step(total, a if is_inside else _column(x, at + i, length, rows), operands)
            a, b, c = b, c, d
    return total
