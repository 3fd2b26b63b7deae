"""Grouping equal ids, which is most of the cost of a row-sparse gradient.

Time and memory follow the number of ids, never the range that they come from.
"""

import numpy as np

from nbtensor_ops.cpu.lookup.indexing import lower_bound
from nbtensor_ops.cpu.memory import Buffer, arange
from nbtensor_ops.dtypes import FLOAT16
from nbtensor_ops.kernel import FLOAT32, FLOATS, INT64, index_kernel, kernel
from nbtensor_ops.language import Constant, Flat, FlatOut, IdRowsOut, Ids, IdsOut, inline
from nbtensor_ops.launcher import empty, get_num_threads, zeros
from nbtensor_ops.simd import count_bits, lowest_bit, prefetch

# A bitmap of the whole range beats sorting while it has at most this many words for each id.
_BITMAP_WORDS_PER_ID = 3
_RADIX_BITS = 11
# A batch small enough for its positions to fit in these bits is sorted with each id's position below it.
_TAG_BITS = 13
# With fewer, moving the ids between cores that share no cache costs more than a thread gains.
_IDS_PER_THREAD = 16384
_UNROLLED_BITS = 4
_ENTRIES_AHEAD = 48

NO_IDS = np.empty(0, INT64)


@index_kernel
def _mark(lo: int, hi: int, ids: Ids, bitmap: IdsOut) -> None:
    for i in range(lo, hi):
        bitmap[ids[i] >> 6] |= 1 << (ids[i] & 63)


@index_kernel
def _list_marked(lo: int, hi: int, bitmap: Ids, before: IdsOut, distinct: IdsOut) -> int:
    """Writes a few ids per word whether they exist or not: a branch on each would be mispredicted."""
    used = 0
    for at in range(lo, hi):
        word, before[at] = bitmap[at], used
        count = count_bits(word)
        for k in range(_UNROLLED_BITS):
            distinct[used + k] = (at << 6) + lowest_bit(word)
            word &= word - 1
        for k in range(_UNROLLED_BITS, count):
            distinct[used + k] = (at << 6) + lowest_bit(word)
            word &= word - 1
        used += count
    return used


@index_kernel
def _rank(lo: int, hi: int, ids: Ids, bitmap: Ids, before: Ids, slots: IdsOut) -> None:
    for i in range(lo, hi):
        at = ids[i] >> 6
        slots[i] = before[at] + count_bits(bitmap[at] & ((1 << (ids[i] & 63)) - 1))


@index_kernel
def _count_parts(lo: int, hi: int, keys: Ids, shift: int, mask: int, counts: IdRowsOut) -> None:
    for part in range(lo, hi):
        for digit in range(counts.shape[1]):
            counts[part, digit] = 0
        for i in range(len(keys) * part // len(counts), len(keys) * (part + 1) // len(counts)):
            counts[part, keys[i] >> shift & mask] += 1


@index_kernel
def _counts_to_cursors(lo: int, hi: int, counts: IdRowsOut, starts: IdsOut) -> None:
    total = 0
    if len(counts) == 1:  # the inner loop below would double the time
        for digit in range(lo, hi):
            starts[digit], counts[digit], total = total, total, total + counts[digit]
    else:
        for digit in range(lo, hi):
            starts[digit] = total
            for part in range(len(counts)):
                counts[part, digit], total = total, total + counts[part, digit]
    starts[hi] = total


@index_kernel
def _move_by_digit(
    lo: int, hi: int, keys: Ids, order: Ids, shift: int, cursors: IdRowsOut, new_keys: IdsOut, new_order: IdsOut
) -> None:
    for part in range(lo, hi):
        for i in range(len(keys) * part // len(cursors), len(keys) * (part + 1) // len(cursors)):
            digit = keys[i] >> shift & (cursors.shape[1] - 1)
            at = cursors[part, digit]
            cursors[part, digit], new_keys[at], new_order[at] = at + 1, keys[i], order[i]


@index_kernel
def _number_runs(lo: int, hi: int, keys: Ids, order: Ids, distinct: IdsOut, slots: IdsOut) -> int:
    slot, last = -1, -1
    for i in range(lo, hi):
        slot += keys[i] != last
        last = distinct[slot] = keys[i]
        slots[order[i]] = slot
    return slot + 1


@kernel([(FLOAT32, True), *((dtype, False) for dtype in (*FLOATS, FLOAT16, INT64))])
def _move_by_slot(
    lo: int, hi: int, slots: Ids, indptr: Ids, values: Flat, cursors: IdRowsOut, sources: IdsOut, moved: FlatOut,
    paired: Constant,
) -> None:  # fmt: skip
    """Without `indptr`, each entry is a row of its own and has no value."""
    for part in range(lo, hi):
        start, stop = len(slots) * part // len(cursors), len(slots) * (part + 1) // len(cursors)
        if len(indptr) == 0:
            for i in range(start, stop):
                at = cursors[part, slots[i]]
                cursors[part, slots[i]], sources[at] = at + 1, i
            continue
        row = lower_bound(indptr, 0, len(indptr), start + 1) - 1
        while start < stop:
            for i in range(start, min(indptr[row + 1], stop)):
                ahead = cursors[part, slots[min(i + _ENTRIES_AHEAD, stop - 1)]]
                prefetch(sources, ahead)
                if not paired:
                    prefetch(moved, ahead)
                at = cursors[part, slots[i]]
                cursors[part, slots[i]], sources[at] = at + 1, row << 32 * paired
                moved[at << paired] = values[i]
            start, row = indptr[row + 1], row + 1


def count_digits(keys: Buffer, shift: int, mask: int, digits: int) -> tuple[Buffer, Buffer]:
    """The first half of a stable counting sort: each part's write cursors, and where each digit starts."""
    parts = max(1, min(get_num_threads(), keys.size // max(_IDS_PER_THREAD, digits)))
    cursors, starts = empty((parts, digits), INT64), empty((digits + 1,), INT64)
    _count_parts(parts, 1, keys, shift, mask, cursors)
    starts[0] = 0  # with no digits, no kernel runs
    _counts_to_cursors(digits, 0, cursors, starts)
    return cursors, starts


def _sort(ids: Buffer, limit: int) -> tuple[Buffer, Buffer]:
    """The ids in order, and the position that each came from."""
    bits = (limit - 1).bit_length() or 1
    passes = -(-bits // _RADIX_BITS)
    width = -(-bits // passes)
    keys, order = ids, arange(ids.size)
    for shift in range(0, bits, width):
        cursors, _ = count_digits(keys, shift, (1 << width) - 1, 1 << width)
        new_keys, new_order = empty((ids.size,), INT64), empty((ids.size,), INT64)
        _move_by_digit(len(cursors), 1, keys, order, shift, cursors, new_keys, new_order)
        keys, order = new_keys, new_order
    return keys, order


def group(ids: Buffer, limit: int) -> tuple[Buffer, Buffer]:
    """The distinct `ids` (int64, in range(limit)) in order, and the slot of each id among them."""
    count, words = ids.size, (limit + 63) // 64
    distinct, slots = empty((min(count, limit) + _UNROLLED_BITS,), INT64), empty((count,), INT64)
    if words <= _BITMAP_WORDS_PER_ID * count:
        bitmap, before = zeros((words,), INT64), empty((words,), INT64)
        _mark(count, 0, ids, bitmap)
        used = _list_marked(words, 0, bitmap, before, distinct)
        _rank(count, _IDS_PER_THREAD if count > 8 * _IDS_PER_THREAD else 0, ids, bitmap, before, slots)
    else:
        used = _number_runs(count, 0, *_sort(ids, limit), distinct, slots)
    return distinct[:used], slots


def move_by_slot(slots: Buffer, cursors: Buffer, indptr: Buffer, values: Buffer, paired: bool) -> tuple[Buffer, Buffer]:
    """The second half of a counting sort of CSR entries by their `slots`: the row and the value of each.

    If `paired`, the two results are views of the same words, each a row above a float32 value: one cache miss, not two.
    """
    sources = empty(slots.shape, INT64)
    moved = sources.view(FLOAT32) if paired else empty(values.shape, values.dtype)
    _move_by_slot[values.dtype, paired](len(cursors), 1, slots, indptr, values, cursors, sources, moved)
    return sources, moved


def order_by_slot(slots: Buffer, slot_count: int, indptr: Buffer, values: Buffer) -> tuple[Buffer, Buffer, Buffer]:
    """Transpose the CSR matrix whose columns are `slots`, giving its indptr, indices and values."""
    cursors, starts = count_digits(slots, 0, -1, slot_count)
    return starts, *move_by_slot(slots, cursors, indptr, values, False)


@inline
def _sort_tagged(tagged: IdRowsOut, bits: int, counts: IdsOut) -> int:
    """Sort the first row by the `bits` above its tags, with the second as room, and return the row that has it."""
    passes = (bits + _RADIX_BITS - 1) // _RADIX_BITS
    width = (bits + passes - 1) // passes
    for turn in range(passes):
        source, shift, mask, total = turn % 2, _TAG_BITS + turn * width, (1 << width) - 1, 0
        for digit in range(mask + 1):
            counts[digit] = 0
        for i in range(tagged.shape[1]):
            counts[tagged[source, i] >> shift & mask] += 1
        for digit in range(mask + 1):
            counts[digit], total = total, total + counts[digit]
        for i in range(tagged.shape[1]):
            word = tagged[source, i]
            at = counts[word >> shift & mask]
            counts[word >> shift & mask], tagged[1 - source, at] = at + 1, word
    return passes % 2


@kernel((*FLOATS, FLOAT16, INT64))
def _order_few(
    lo: int, hi: int, ids: Ids, bits: int, values: Flat, tagged: IdRowsOut, counts: IdsOut,
    distinct: IdsOut, starts: IdsOut, sources: IdsOut, moved: FlatOut,
) -> int:  # fmt: skip
    for i in range(hi):
        tagged[0, i] = ids[i] << _TAG_BITS | i
    side, used, last = _sort_tagged(tagged, bits, counts), 0, -1
    for i in range(hi):
        key, source = tagged[side, i] >> _TAG_BITS, tagged[side, i] & ((1 << _TAG_BITS) - 1)
        distinct[used], starts[used], sources[i] = key, i, source  # a repeat is overwritten by the next new id
        used, last = used + (key != last), key
        if len(values):
            moved[i] = values[source]
    starts[used] = hi
    return used


def order_by_id(ids: Buffer, limit: int, values: Buffer) -> tuple[Buffer, Buffer, Buffer, Buffer]:
    """The distinct `ids`, then as a CSR matrix the places where each occurs, with the `values` there, if any."""
    count, bits = len(ids), (limit - 1).bit_length() or 1
    if not 0 < count <= 1 << _TAG_BITS or bits + _TAG_BITS > 63:
        distinct, slots = group(ids, limit)
        return distinct, *order_by_slot(slots, len(distinct), arange(count + 1) if len(values) else NO_IDS, values)
    # For a few ids, one launch that sorts each with its place beats the six or more of the general route.
    room = empty((2, count), INT64), empty((1 << _RADIX_BITS,), INT64)
    distinct, starts, sources = empty((count,), INT64), empty((count + 1,), INT64), empty((count,), INT64)
    moved = empty(values.shape, values.dtype)
    used = _order_few[values.dtype](count, 0, ids, bits, values, *room, distinct, starts, sources, moved)
    return distinct[:used], starts[: used + 1], sources, moved
