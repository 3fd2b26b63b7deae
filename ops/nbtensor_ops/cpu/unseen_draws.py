"""Drawing a column that a row of a CSR pattern does not store, as scalar code that is compiled for both devices.

Each function takes the row as `(indices, start, stop)`, and gives -1 if it finds no column. Weights come as a *tree* of
float64 sums: for `n` columns, node `n + c` is the weight of column `c`, and node `i` is the sum of nodes `2 * i` and
`2 * i + 1`. The weight of a range is then a sum of a few nodes. As a difference of running totals it could be lost.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nbtensor_ops import random_bits
from nbtensor_ops.cpu.lookup.indexing import lower_bound
from nbtensor_ops.language import inline
from nbtensor_ops.random_bits import STRIDE

# A row that has seen half of the weight misses so often in a row once in 65,536 draws.
_TRIALS = 16


def tree_levels(columns: int) -> Iterator[range]:
    """The inner nodes of a tree, in groups each of which needs only the leaves and the groups before it."""
    for level in reversed(range(max(columns - 1, 0).bit_length())):
        yield range(1 << level, min(2 << level, columns))


@inline
def _word(key: int, number: int) -> int:
    """63 random bits. Each draw takes one such word as the key of a stream of its own."""
    return int(np.int64(random_bits.bits(key, np.uint64(number) * STRIDE) >> np.uint64(1)))


@inline
def _fraction(key: int, number: int) -> float:
    return (_word(key, number) >> 10) * 2.0**-53


@inline
def uniform_unseen(key: int, draw: int, row: Any, columns: int) -> int:
    """Draws a rank among the unseen columns, and finds by bisection how many seen ones come before it."""
    indices, start, stop = row
    unseen, own, turn = columns - (stop - start), _word(key, draw), 0
    if unseen == 0:
        return -1
    word = _word(own, turn)
    while word - word % unseen > 0x7FFFFFFFFFFFFFFF - (unseen - 1):  # the last words would favour low ranks
        turn += 1
        word = _word(own, turn)
    rank, low, high = word % unseen, start, stop
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if indices[middle] - (middle - start) <= rank else (low, middle)
    return int(rank + (low - start))


@inline
def _column_at(tree: Any, columns: int, node: int, point: float) -> int:
    """The column at `point` of a node's positive weight. No rounding leads to one whose weight is 0."""
    while node < columns:
        left = tree[2 * node]
        goes_right = (point >= left) & (tree[2 * node + 1] > 0)
        node, point = 2 * node + int(goes_right), point - left * goes_right
    return node - columns


@inline
def tried_unseen(key: int, draw: int, row: Any, tree: Any, columns: int) -> int:
    """The first of a few draws from all columns that the row has not seen."""
    (indices, start, stop), own = row, _word(key, draw)
    for trial in range(_TRIALS if tree[1] > 0 else 0):
        column = _column_at(tree, columns, 1, _fraction(own, trial) * tree[1])
        at = lower_bound(indices, start, stop, column)
        if at == stop or indices[at] != column:
            return column
    return -1


@inline
def _gap(row: Any, at: int, columns: int) -> tuple[int, int]:
    """The range of the leaves between entry `at`, or the end of the row, and the entry before it."""
    indices, start, stop = row
    return columns + (indices[at - 1] + 1 if at > start else 0), columns + (indices[at] if at < stop else columns)


@inline
def _walk_gap(tree: Any, gap: tuple[int, int], point: float) -> tuple[float, int]:
    """The weight of a gap, and the one of its nodes with a positive weight in which `point` of that lies."""
    (low, high), total, chosen = gap, 0.0, 0
    while low < high:
        if low & 1:
            node, low = low, low + 1
        elif high & 1:
            node, high = high - 1, high - 1
        else:
            low, high = low >> 1, high >> 1
            continue
        if total <= point and tree[node] > 0:
            chosen = node
        total += tree[node]
    return total, chosen


@inline
def weigh_gaps(row: Any, tree: Any, columns: int, totals: Any, shift: int) -> None:
    """Write the weight of the unseen columns before each entry of the row, and of all, `shift` places after it."""
    total = 0.0
    for at in range(row[1], row[2] + 1):
        total += _walk_gap(tree, _gap(row, at, columns), 0.0)[0]
        totals[at + shift] = total


@inline
def weighted_unseen(key: int, draw: int, row: Any, tree: Any, columns: int, totals: Any, shift: int) -> int:
    """Draws a gap by the `totals` from `weigh_gaps`, then a node in it, and then a column in that."""
    low, high, own = row[1], row[2], _word(key, draw)
    whole = totals[high + shift]
    if whole == 0:
        return -1
    point = _fraction(own, 0) * whole
    while low < high:
        middle = (low + high) >> 1
        before = totals[middle + shift]
        low, high = (middle + 1, high) if before <= point and before < whole else (low, middle)
    gap = _gap(row, low, columns)
    node = _walk_gap(tree, gap, _fraction(own, 1) * _walk_gap(tree, gap, 0.0)[0])[1]
    return _column_at(tree, columns, node, _fraction(own, 2) * tree[node])
