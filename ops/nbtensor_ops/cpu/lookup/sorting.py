"""Stable sorts of one line of signed integer keys, each with its place, for use inside kernels.

They work in a flat `room` that has two sides of `2 * capacity` numbers, then `capacity` turns, then
DIGITS counts. The first side brings the keys, and from `capacity` on their places. The result is a list of (key, place)
pairs on either side.
"""

from nbtensor_ops.language import FlatOut, Number, inline
from nbtensor_ops.maths import like
from nbtensor_ops.simd import LANES, first_lanes, lane, load, lowest_bit, splat

# Up to here, comparing all pairs in vectors is quicker than a radix sort.
_MOST_COMPARED = 192
_WIDEST_DIGIT = 11
DIGITS = 1 << _WIDEST_DIGIT


@inline
def lane_numbers(buffer: FlatOut) -> Number:
    """The vector 0, 1, 2... in the type of `buffer`."""
    numbers = splat(buffer, LANES - 1)
    for j in range(1, LANES):
        numbers -= like(numbers, first_lanes(j))
    return numbers


@inline
def _sort_by_comparing(room: FlatOut, start: int, capacity: int, size: int) -> int:
    """Counts the keys that belong after each, so that no branch depends on the data."""
    pairs, steps = start + 2 * capacity, lane_numbers(room)
    for first in range(0, size, LANES):
        own, later, stop = load(room, start + first, LANES), splat(room, 0), min(first + LANES, size)
        for j in range(first):
            later += like(own, own < room[start + j])
        for j in range(first, stop):
            is_earlier = (steps - (j - first)) >> 8  # all bits, or none
            later += like(own, own < room[start + j]) + (like(own, own == room[start + j]) & is_earlier)
        for j in range(stop, size):
            later += like(own, own <= room[start + j])
        for j in range(first, stop):
            at = pairs + 2 * (size - 1 - lane(later, j - first))
            room[at], room[at + 1] = room[start + j], room[start + capacity + j]
    return pairs


@inline
def _sort_by_digits(room: FlatOut, start: int, capacity: int, size: int) -> int:
    """A radix sort that leaves out the highest and the lowest bits, as far as the keys agree in them."""
    target, source, turns, counts = start, start + 2 * capacity, start + 4 * capacity, start + 5 * capacity
    first = least = most = room[start]
    varying = 0
    for i in range(size):
        key = room[start + i]
        room[source + 2 * i], room[source + 2 * i + 1] = key, room[start + capacity + i]
        least, most, varying = min(least, key), max(most, key), varying | (key ^ first)
    low = high = lowest_bit(varying)
    while high < 64 and (most - least) >> high:
        high += 1
    widest = 7 if size < 400 else 8 if size < 3000 else _WIDEST_DIGIT
    passes = max(1, (high - low + widest - 1) // widest)
    width = max(1, (high - low + passes - 1) // passes)
    mask = (1 << width) - 1
    for shift in range(low, high, width):
        for digit in range(counts, counts + mask + 1):
            room[digit] = 0
        # With each key's turn noted here, the moves below need not wait for each other's counts.
        for i in range(size):
            digit = counts + ((room[source + 2 * i] - least) >> shift & mask)
            turn = room[digit]
            room[digit], room[turns + i] = turn + 1, turn
        total = 0
        for digit in range(counts, counts + mask + 1):
            room[digit], total = total, total + room[digit]
        for i in range(size):
            key, place = room[source + 2 * i], room[source + 2 * i + 1]
            at = target + 2 * (room[counts + ((key - least) >> shift & mask)] + room[turns + i])
            room[at], room[at + 1] = key, place
        source, target = target, source
    return source


@inline
def sort_pairs(room: FlatOut, start: int, capacity: int, size: int) -> int:
    """Sort the `size` keys at `start`, and return where the pairs are."""
    if size <= _MOST_COMPARED:
        return _sort_by_comparing(room, start, capacity, size)
    return _sort_by_digits(room, start, capacity, size)
