"""Walking along the middle axis of (outer, length, inner), one vector at a time.

A line is `(start, stop, step, width)`, in flat indices. If `inner` is 1 it is one row, and the lanes run along it.
Otherwise it is `width` adjacent columns, each with a lane of its own.
"""

from typing import Any

from nbtensor_ops.cpu.reductions import fold
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import grain_for
from nbtensor_ops.language import Formula, Number, inline
from nbtensor_ops.simd import LANES
from nbtensor_ops.summation import settle

Line = tuple[int, int, int, int]

# Shorter than other blocks, since an error in a mean is magnified where the spread is small.
VECTORS_PER_SUM = 128
# A pass that computes asks for the elements that the next pass over memory will read, as far on as the cache allows.
FARTHEST_PREFETCH = 16384


def line_tasks(outer: int, length: int, inner: int, cost: int = 1) -> tuple[int, int]:
    """The size and grain of a launch over lines. `cost` is that of an element, where a copy's is 1."""
    return outer * -(-inner // LANES), grain_for(cost * LANES * (length // LANES + 2 if inner == 1 else length))


@inline
def row_line(row: int, length: int) -> Line:
    """One row of a matrix."""
    return row * length, (row + 1) * length, LANES, LANES


@inline
def line_of(task: int, length: int, inner: int) -> Line:
    """The line that a task of `line_tasks` stands for."""
    if inner == 1:
        return row_line(task, length)
    strips = (inner + LANES - 1) // LANES
    outer, column = (task, 0) if strips == 1 else (task // strips, task % strips * LANES)
    return outer * length * inner + column, (outer + 1) * length * inner, inner, min(inner - column, LANES)


@inline
def line_sums(terms: Formula, operands: Any, line: Line, zero: Number) -> tuple[Number, Number]:
    """Lane by lane, the sums of the two vectors that `terms(operands, at, count)` gives along a line."""
    at, stop, step, width = line
    first = second = recent_first = recent_second = zero
    while True:
        end = min(at + VECTORS_PER_SUM * step, stop)
        while at < end:
            first_terms, second_terms = terms(operands, at, min(stop - at, width))
            recent_first, recent_second, at = recent_first + first_terms, recent_second + second_terms, at + step
        if at >= stop:
            return first + recent_first, second + recent_second
        first, recent_first = settle(first, recent_first)
        second, recent_second = settle(second, recent_second)


@inline
def line_sum(terms: Formula, operands: Any, line: Line, zero: Number) -> Number:
    """`line_sums` for one vector of terms, whose additions two accumulators let overlap."""
    at, stop, step, width = line
    total = even = odd = zero
    while True:
        end = min(at + VECTORS_PER_SUM * step, stop)
        while at < end:
            even, odd, at = odd, even + terms(operands, at, min(stop - at, width)), at + step
        if at >= stop:
            return total + (even + odd)
        (total, even), odd = settle(total, even + odd), zero


@inline
def across_row(totals: Number, inner: int) -> Number:
    """The sums of a line's lanes, added up if they belong to one row."""
    return fold(add, totals) if inner == 1 else totals
