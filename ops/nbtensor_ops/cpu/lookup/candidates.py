"""Keeping the first few of a line of float32 scores that arrives in blocks, in any order, and is never stored.

A candidate is an int64 word: a key whose ascending order is the wanted one, then its place, then the score's sign. So
ties keep their order, and the result does not depend on that of the blocks. A line's list is a row of `lists`: the
number of its candidates, a word that a new one must be below, and then the candidates. A full list is cut back.
"""

import math
from typing import Any

import numpy as np

from nbtensor_ops.cpu.lookup.indexing import lower_bound
from nbtensor_ops.kernel import FLOAT32, grain_for, kernel
from nbtensor_ops.language import Flat, FlatOut, IdRowsOut, Number, RowsOut, inline
from nbtensor_ops.maths import like, where
from nbtensor_ops.routines import Stage
from nbtensor_ops.simd import LANES, convert, first_lanes, lane, lane_bits, load, lowest_bit, reinterpret, store

# `offer` reads scores in whole groups of this many.
GROUP = 4 * LANES
LARGEST_KEY = 2**31 - 1
_USED, _LIMIT, _HEAD = range(3)
_INFINITY = 0x7F800000
_ALL_LANES = 2**LANES - 1


def list_size(count: int) -> int:
    """The words in a list that keeps `count`. With twice the room, each cut is repaid by as many additions."""
    return _HEAD + 2 * count + LANES


@inline
def start_list(lists: IdRowsOut, line: int) -> None:
    """Empty a list."""
    lists[line, _USED], lists[line, _LIMIT] = 0, 2**63 - 1


@inline
def _cut_back(lists: IdRowsOut, line: int, count: int) -> None:
    """Keep the least `count` words, by partitions in which no branch depends on them."""
    low = line * lists.shape[1] + _HEAD
    high, last = low + lists[line, _USED], low + count - 1
    while high - low > 1:
        at, edge = low + ((lists[low] * 2654435761 >> 8 & 0xFFFFFF) * (high - low) >> 24), low
        pivot, lists[at] = lists[at], lists[high - 1]
        for i in range(low, high - 1):
            word = lists[i]
            lists[i] = lists[edge]
            lists[edge] = word
            edge += int(word < pivot)
        lists[high - 1] = lists[edge]
        lists[edge] = pivot
        low, high = edge + 1 if edge <= last else low, edge if edge >= last else high
    lists[line, _USED], lists[line, _LIMIT] = count, lists[last]


@inline
def _admit(lists: IdRowsOut, line: int, word: int, count: int) -> None:
    used = lists[line, _USED]
    lists[line, _HEAD + used] = word
    lists[line, _USED] = used + int(word < lists[line, _LIMIT])
    if _HEAD + used + 1 == lists.shape[1]:
        _cut_back(lists, line, count)


@inline
def _worst_score(lists: IdRowsOut, line: int, model: Number) -> Number:
    """The number that the list's limit stands for, times the direction. NaN until the list has been cut."""
    key = lists[line, _LIMIT] >> 32
    return reinterpret(model, like(reinterpret(np.int32(0), model), key if key >= 0 else -key - 2**31))


@inline
def _skipped_lanes(skipped: Any, place: int) -> int:
    """A bit for each of the LANES places from `place` on that must be passed over."""
    indptr, indices, row, offset = skipped
    first, stop, lanes = place + offset, indptr[row + 1], 0
    at = lower_bound(indices, indptr[row], stop, first)
    while at < stop and indices[at] < first + LANES:
        lanes, at = lanes | 1 << indices[at] - first, at + 1
    return lanes


@inline
def offer(scores: Flat, at: int, width: int, place: int, lists: IdRowsOut, line: int, order: Any, skipped: Any) -> None:
    """Show a list the `width` scores from `at` on, of which the first has `place` in its line.

    `order` is how many to keep, the direction (1 for the least first, -1 for the largest), and the key of NaN.
    `skipped` is the indptr and indices of a CSR pattern, which may be empty, the line's row, and the column of place 0.
    """
    count, direction, nan_key = order
    worst = _worst_score(lists, line, load(scores, at, LANES))
    for group in range(0, width, GROUP):
        is_worse = first_lanes(LANES)
        for j in range(0, GROUP, LANES):
            is_worse &= load(scores, at + group + j, LANES) * direction > worst
        if lane_bits(is_worse) == _ALL_LANES:
            continue
        for j in range(group, min(group + GROUP, width), LANES):
            bits, limit = reinterpret(np.int32(0), load(scores, at + j, LANES)), lists[line, _LIMIT]
            size = bits & LARGEST_KEY
            keys = where(size > _INFINITY, like(bits, nan_key), where(bits < 0, -size, size) * direction)
            is_after = int(place + j > (limit & 0xFFFFFFFF) >> 1)  # then a tie loses
            hits = lane_bits((keys <= (limit >> 32) - is_after) & first_lanes(width - j))
            if hits and len(skipped[1]):
                hits &= ~_skipped_lanes(skipped, place + j)
            while hits:
                i, hits = lowest_bit(hits), hits & (hits - 1)
                word = int(np.int64(lane(keys, i))) << 32 | (place + j + i) << 1 | int(lane(bits, i) < 0)
                _admit(lists, line, word, count)
        worst = _worst_score(lists, line, worst)


@inline
def _sort(words: FlatOut, start: int, count: int) -> None:
    """Shell's sort."""
    gap = count
    while gap > 1:
        gap = max(gap * 5 // 11, 1)
        for i in range(start + gap, start + count):
            word, at = words[i], i
            while at - gap >= start and words[at - gap] > word:
                words[at] = words[at - gap]
                at -= gap
            words[at] = word


@kernel([FLOAT32])
def _read_lists(lo: int, hi: int, lists: IdRowsOut, values: RowsOut, places: IdRowsOut) -> None:
    lines, count = places.shape[0], places.shape[1]
    for line in range(lo, hi):
        for other in range(line + lines, len(lists), lines):
            for i in range(lists[other, _USED]):
                _admit(lists, line, lists[other, _HEAD + i], count)
        if lists[line, _USED] > count:
            _cut_back(lists, line, count)
        found = lists[line, _USED]
        _sort(lists, line * lists.shape[1] + _HEAD, found)
        for i in range(found, count):
            values[line, i], places[line, i] = -math.inf, -1
        for i in range(0, found, LANES):
            words = load(lists, (line, _HEAD + i), LANES)
            bits = where(words < 0, -(words >> 32), words >> 32) | (words & 1) << 31
            store(values, (line, i), found - i, reinterpret(values, convert(np.int32(0), bits)))
            store(places, (line, i), found - i, (words & 0xFFFFFFFF) >> 1)


def read_lists(on: Stage, lists: Any, values: Any, places: Any) -> None:
    """Write each line's first scores and their places, as rows. `lists` has all lines for each piece of them in turn.

    If a line's lists have taken fewer scores than are wanted, the rest of its row has -inf and -1.
    """
    lines, count = places.shape
    on.launch(_read_lists[FLOAT32], lines, grain_for(64 * count * (lists.shape[0] // lines)), lists, values, places)
