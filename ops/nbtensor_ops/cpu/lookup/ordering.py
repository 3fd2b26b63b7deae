"""The positions of the first few, or of all, elements in order along an axis.

The kernels read numbers as signed integers of their width, and turn those into keys whose ascending order is the one
that was asked for. So two variants serve every dtype and both directions.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.lookup.sorting import DIGITS, lane_numbers, sort_pairs
from nbtensor_ops.cpu.memory import Buffer, cast, take_region, transpose
from nbtensor_ops.cpu.reductions import fold
from nbtensor_ops.formulas import add, maximum
from nbtensor_ops.kernel import FLOAT32, INT64, index_kernel, kernel
from nbtensor_ops.language import Flat, FlatOut, IdRows, IdRowsOut, IdsOut, Number, RowsOut, inline
from nbtensor_ops.launcher import empty, get_num_threads
from nbtensor_ops.layout import around
from nbtensor_ops.maths import like, where
from nbtensor_ops.simd import LANES, first_lanes, lane, lane_bits, load, lowest_bit, prefetch, splat, store

_INT32 = np.dtype("int32")
_NO_KEYS = np.empty(0, INT64)
_LONGEST_IN_A_LANE = 64
# A shorter line is sorted whole, however few of its elements are wanted.
_SHORTEST_SIFTED = 48
# Sorting an element costs about as much as scanning this many.
_SORTING_COST = 32
_COST_PER_THREAD = 65536
# Places within a piece must fit the narrower keys.
_LONGEST_PIECE = 2**30
_ELEMENTS_AHEAD = 512


@inline
def _smaller(a: Number, b: Number) -> Number:
    return where(a < b, a, b)


@inline
def _keys(x: Flat, at: int, count: int, rule: Any) -> Number:
    """A vector of keys. Both zeros get one key, and so do all NaNs. For integers, `infinity` is 0."""
    largest, infinity, flip = rule
    bits = load(x, at, count)
    if infinity:
        size = bits & largest
        bits = where(size > infinity, largest, where(bits < 0, -size, size))
    return bits ^ flip


@inline
def _note_minima(x: Flat, start: int, size: int, rule: Any, block: int, room: FlatOut, minima: int) -> int:
    """Write the smallest key in each lane of each block, and return where the last ends."""
    for first in range(0, size, block):
        least, stop = splat(x, rule[0]), min(first + block, size)
        for i in range(first, stop - LANES + 1, LANES):
            prefetch(x, start + i + _ELEMENTS_AHEAD)
            least = _smaller(least, _keys(x, start + i, LANES, rule))
        rest = stop % LANES
        if rest:
            least = where(first_lanes(rest), _smaller(least, _keys(x, start + stop - rest, rest, rule)), least)
        store(room, minima, LANES, least)
        minima += LANES
    return minima


@inline
def _threshold(room: FlatOut, start: int, stop: int, count: int) -> int:
    """A key with `count` or more of those in `room[start:stop]` at or below it, and at most a quarter more below."""
    least = most = load(room, start, LANES)
    for i in range(start, stop, LANES):
        least, most = _smaller(least, load(room, i, LANES)), maximum(most, load(room, i, LANES))
    low, high = lane(fold(_smaller, least), 0), lane(fold(maximum, most), 0)
    while low < high:
        middle, tally = (low & high) + ((low ^ high) >> 1), splat(room, 0)
        for i in range(start, stop, LANES):
            tally += like(tally, load(room, i, LANES) <= middle)
        found = lane(fold(add, tally), 0)
        low, high = where(found <= count + count // 4, middle + 1, low), where(found >= count, middle, high)
    return int(high)


@inline
def _sift(x: Flat, start: int, size: int, rule: Any, count: int, block: int, room: FlatOut, offsets: Any) -> int:
    """List keys and places among which are the first `count`, and return how many.

    Minima of groups give a threshold, and only the blocks that reach it are read again. Unlike a threshold that
    tightens along the way, this one is as good for sorted input as for any other.
    """
    (keys, places, minima), used = offsets, 0
    threshold = _threshold(room, minima, _note_minima(x, start, size, rule, block, room, minima), count)
    for first in range(0, size, block):
        # An element that ties with the threshold has no chance once enough have come before it.
        least, minima = load(room, minima, LANES), minima + LANES
        if lane_bits(least <= threshold if used < count else least < threshold):
            for i in range(first, min(first + block, size), LANES):
                found = _keys(x, start + i, size - i, rule)
                hits = lane_bits(found <= threshold if used < count else found < threshold)
                while hits and i + lowest_bit(hits) < size:
                    room[keys + used], room[places + used] = lane(found, lowest_bit(hits)), i + lowest_bit(hits)
                    used, hits = used + 1, hits & (hits - 1)
    return used


@kernel((_INT32, INT64))
def _order_pieces(
    lo: int, hi: int, x: Flat, largest: int, infinity: int, flip: int, length: int, piece: int, count: int,
    block: int, capacity: int, room: RowsOut, out_keys: IdsOut, out: IdRowsOut,
) -> None:  # fmt: skip
    """The first `count` places of each piece of each line, and their keys if wanted. A `block` of 0 sifts nothing."""
    rule, pieces, steps = (largest, infinity, flip), (length + piece - 1) // piece, lane_numbers(room)
    for part in range(lo, hi):
        keys, tasks = part * room.shape[1], len(out) * pieces
        places, minima = keys + capacity, keys + 5 * capacity + DIGITS
        for task in range(tasks * part // len(room), tasks * (part + 1) // len(room)):
            line, number = (task, 0) if pieces == 1 else (task // pieces, task % pieces)
            start, size = line * length + number * piece, min(piece, length - number * piece)
            if block:
                size = _sift(x, start, size, rule, count, block, room, (keys, places, minima))
            else:
                for i in range(0, size, LANES):
                    store(room, keys + i, LANES, _keys(x, start + i, size - i, rule))
                    store(room, places + i, LANES, steps + i)
            pairs, at = sort_pairs(room, keys, capacity, size), line * out.shape[1] + number * count
            for i in range(min(count, size)):
                out[at + i] = room[pairs + 2 * i + 1] + number * piece
                if len(out_keys):
                    out_keys[at + i] = room[pairs + 2 * i]


@kernel((_INT32, INT64))
def _order_short_lines(
    lo: int, hi: int, x: Flat, largest: int, infinity: int, flip: int, length: int, inner: int, count: int,
    offsets: IdRowsOut, room: RowsOut, out: IdsOut,
) -> None:  # fmt: skip
    """Each lane takes a line, and counts the keys that belong before each of its own."""
    lines, size = len(x) // length, length * LANES
    for part in range(lo, hi):
        keys, ranks, order = 3 * part * size, (3 * part + 1) * size, (3 * part + 2) * size
        first, stop = lines * part // len(room), lines * (part + 1) // len(room)
        outer, column = first // inner, first % inner
        for line in range(first, stop, LANES):
            for k in range(LANES):  # lanes past the end repeat the last line
                offsets[part, k] = outer * length * inner + column
                offsets[part, LANES + k] = outer * count * inner + column
                if line + k + 1 < stop:
                    outer, column = (outer, column + 1) if column + 1 < inner else (outer + 1, 0)
            for j in range(length):
                for k in range(LANES):
                    room[keys + j * LANES + k] = x[offsets[part, k] + j * inner]
            for j in range(keys, ranks, LANES):
                store(room, j, LANES, _keys(room, j, LANES, (largest, infinity, flip)))
            for j in range(0, size, LANES):
                own, rank = load(room, keys + j, LANES), splat(room, j // LANES)
                for i in range(keys, keys + j, LANES):
                    rank -= like(own, load(room, i, LANES) > own)
                for i in range(keys + j + LANES, ranks, LANES):
                    rank += like(own, load(room, i, LANES) < own)
                store(room, ranks + j, LANES, rank * LANES + lane_numbers(room))
            for j in range(length):
                for k in range(LANES):
                    room[order + room[ranks + j * LANES + k]] = j
            for j in range(count):
                for k in range(LANES):
                    out[offsets[part, LANES + k] + j * inner] = room[order + j * LANES + k]


@index_kernel
def _merge_runs(lo: int, hi: int, keys: IdRows, places: IdRows, run: int, new_keys: IdsOut, new_places: IdsOut) -> None:
    """Join each two sorted runs of each line. A chunk finds by bisection how much of each run comes before it."""
    length = keys.shape[1]
    while lo < hi:
        start, line_stop = lo - lo % length % (2 * run), lo - lo % length + length
        middle, stop = min(start + run, line_stop), min(start + 2 * run, line_stop)
        left, most = max(start, lo - (stop - middle)), min(lo, middle)
        while left < most:
            trial = (left + most) >> 1
            left, most = (trial + 1, most) if keys[trial] <= keys[middle + lo - trial - 1] else (left, trial)
        right = middle + lo - left
        for at in range(lo, min(hi, stop)):
            is_left = int(keys[left] <= keys[right] if left < middle and right < stop else left < middle)
            source = right + ((left - right) & -is_left)
            new_keys[at], new_places[at] = keys[source], places[source]
            left, right = left + is_left, right + 1 - is_left
        lo = stop


@functools.cache
def _key_rule(dtype: DType, ascending: bool) -> tuple[DType, tuple[int, int, int]]:
    """The integers that `dtype` is read as, and what `_keys` needs to know."""
    word = np.dtype(f"i{dtype.itemsize}")
    largest = 2 ** (8 * dtype.itemsize - 1) - 1
    infinity = int(np.array(np.inf, dtype).view(word)) if dtype.kind == "f" else 0
    return word, (largest, infinity, (~largest if dtype.kind == "u" else 0) ^ (0 if ascending else -1))


@functools.lru_cache(256)
def _prepare(
    lines: int, length: int, dtype: DType, ascending: bool, wanted: int, threads: int
) -> Callable[[Buffer], Buffer]:
    """Orders the last axis. With too few lines for the threads, pieces of each are ordered and then merged."""
    word, rule = _key_rule(dtype, ascending)
    cost = length + _SORTING_COST * min(2 * wanted + LANES, length)
    pieces = max(1, min(threads // lines, cost // (2 * _COST_PER_THREAD)), -(-length // _LONGEST_PIECE))
    piece = -(-length // pieces)
    pieces, count = -(-length // piece), min(wanted, piece)
    last_piece = length - (pieces - 1) * piece
    capacity, block, minima = piece, 0, 0
    if last_piece >= max(_SHORTEST_SIFTED, 2 * count):
        # Deeper groups leave fewer minima to search, but more to read again.
        depth = math.isqrt(last_piece // (4 * count)) or 1
        capacity, block = min(piece, (count + count // 4) * depth + count + LANES), depth * LANES
        minima = -(-piece // block) * LANES
    capacity += -capacity % LANES
    parts = max(1, min(lines * pieces, 4 * threads, max(pieces, lines * cost // _COST_PER_THREAD)))
    room_shape, width = (parts, 5 * capacity + DIGITS + minima), (pieces - 1) * count + min(count, last_piece)
    launch, sizes = _order_pieces[word], (*rule, length, piece, count, block, capacity)

    def order(x: Buffer) -> Buffer:
        places = empty((lines, width), INT64)
        keys = empty(places.shape, INT64) if pieces > 1 else _NO_KEYS
        launch(parts, parts > 1, x.view(word), *sizes, empty(room_shape, word), keys, places)
        run = count
        while run < width:
            merged = empty(places.shape, INT64), empty(places.shape, INT64)
            _merge_runs(places.size, 16384, keys, places, run, *merged)
            (keys, places), run = merged, 2 * run
        return places if width == wanted else take_region(places, (range(lines), range(wanted)))

    return order


def argsort(x: Buffer, axis: int, ascending: bool, count: int) -> Buffer:
    """The int64 positions of the first `count` elements in order along `axis`.

    Ties keep their order, and NaN counts as largest.
    """
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if not (x.size and count):
        return empty(shape, INT64)
    if x.itemsize < 4:
        x = cast(x, FLOAT32 if x.dtype.kind == "f" else _INT32)
    outer, length, inner = around(x.shape, axis)
    if length <= _LONGEST_IN_A_LANE and outer * inner >= LANES // 2:
        word, rule = _key_rule(x.dtype, ascending)
        parts, out = min(8 * x.size // _COST_PER_THREAD + 1, 4 * get_num_threads()), empty(shape, INT64)
        room = empty((parts, 2 * LANES), INT64), empty((parts, 3 * length * LANES), word)
        _order_short_lines[word](parts, 1, x.view(word), *rule, length, inner, count, *room, out)
        return out
    order = _prepare(outer * inner, length, x.dtype, ascending, count, get_num_threads())
    if inner == 1:
        return order(x).reshape(shape)
    places = order(transpose(x.reshape(outer, length, inner), (0, 2, 1)))
    return transpose(places.reshape(outer, inner, count), (0, 2, 1)).reshape(shape)
