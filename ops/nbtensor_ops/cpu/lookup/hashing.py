"""A hash map from any int64 key to a number that is not negative.

Each row of `cells` holds a key and its number plus 1, so zeros are empty and no key is reserved. Their count is a power
of two. A search starts at the first cell of a cache line, and goes on in order until it meets an empty cell.
"""

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.kernel import INT64, index_kernel
from nbtensor_ops.language import IdRows, IdRowsOut, Ids, IdsOut, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.random_bits import bits
from nbtensor_ops.simd import claim, prefetch, stack

CELLS_PER_LINE = 4
# So many cache lines are asked for before the first of them is read.
_KEYS_AHEAD = 48
_KEYS_PER_TASK = 1024


@inline
def _home(cells: IdRows, key: int) -> int:
    return int(np.int64(bits(0, np.uint64(key)))) & (len(cells) - CELLS_PER_LINE)


@inline
def _cell_for(cells: IdRows, key: int) -> int:
    """The cell that holds `key`, or else the one that would."""
    at = _home(cells, key)
    while cells[at, 1] != 0 and cells[at, 0] != key:
        at = at + 1 & len(cells) - 1
    return at


@inline
def _held_in_line(cells: IdRows, first: int, key: int) -> int:
    """Looks at every cell, since a branch on each would be mispredicted."""
    held = 0
    for at in range(CELLS_PER_LINE):
        held |= cells[first + at, 1] * (cells[first + at, 0] == key)
    return held


@inline
def _find_block(lo: int, hi: int, cells: IdRows, keys: Ids, out: IdsOut, homes: IdsOut, missed: IdsOut) -> int:
    """Each round reads one line for each key that is left, so that the cache misses of long searches overlap too."""
    left, any_absent = hi - lo, 0
    for at in range(left):
        homes[at], missed[at] = _home(cells, keys[lo + at]), lo + at
    while left:
        count, left = left, 0
        for at in range(min(_KEYS_AHEAD, count)):
            prefetch(cells, (homes[at], 0))
        for at in range(count):
            prefetch(cells, (homes[min(at + _KEYS_AHEAD, count - 1)], 0))
            first, i = homes[at], missed[at]
            held = _held_in_line(cells, first, keys[i])
            out[i] = held - 1
            if held == 0:
                if cells[first + CELLS_PER_LINE - 1, 1] == 0:
                    any_absent = 1
                else:
                    homes[left], missed[left], left = first + CELLS_PER_LINE & len(cells) - 1, i, left + 1
    return any_absent


@index_kernel
def _find(lo: int, hi: int, cells: IdRows, keys: Ids, out: IdsOut) -> int:
    homes, missed, any_absent = stack(keys, _KEYS_PER_TASK), stack(keys, _KEYS_PER_TASK), 0
    for start in range(lo, hi, _KEYS_PER_TASK):
        any_absent |= _find_block(start, min(start + _KEYS_PER_TASK, hi), cells, keys, out, homes, missed)
    return any_absent


def find(cells: Buffer, keys: Buffer) -> tuple[Buffer, bool]:
    """The number of each key, or -1; and whether there is any -1."""
    out = empty(keys.shape, INT64)
    return out, bool(_find(keys.size, _KEYS_PER_TASK, cells, keys, out))


@index_kernel
def _put(lo: int, hi: int, cells: IdRowsOut, keys: Ids, numbers: Ids) -> None:
    for i in range(lo, hi):
        claim(cells, (_home(cells, keys[min(i + _KEYS_AHEAD, hi - 1)]), 0))
        at = _cell_for(cells, keys[i])
        cells[at, 0], cells[at, 1] = keys[i], numbers[i] + 1


def put(cells: Buffer, keys: Buffer, numbers: Buffer) -> None:
    """Give each key its number. The caller sees to it that some cells stay empty."""
    _put(keys.size, 0, cells, keys, numbers)


@index_kernel
def _number(lo: int, hi: int, cells: IdRowsOut, keys: Ids, count: int, absent: IdsOut, numbers: IdsOut) -> int:
    new = 0
    for i in range(lo, hi):
        claim(cells, (_home(cells, keys[absent[min(i + _KEYS_AHEAD, hi - 1)]]), 0))
        position = absent[i]
        at = _cell_for(cells, keys[position])
        if cells[at, 1] == 0:
            cells[at, 0], cells[at, 1], absent[new], new = keys[position], count + new + 1, position, new + 1
        numbers[position] = cells[at, 1] - 1
    return new


def number_absent(cells: Buffer, keys: Buffer, count: int, absent: Buffer, numbers: Buffer) -> Buffer:
    """Number the keys at the positions `absent` from `count` on, and write that to those positions of `numbers`.

    Returns the position at which each new key first occurs, in the memory of `absent`.
    """
    return absent[: _number(len(absent), 0, cells, keys, count, absent, numbers)]


@index_kernel
def _remove(lo: int, hi: int, cells: IdRowsOut, keys: Ids) -> None:
    """Later keys move up into the gap, so that removals leave no marks that would lengthen searches."""
    mask = len(cells) - 1
    for i in range(lo, hi):
        claim(cells, (_home(cells, keys[min(i + _KEYS_AHEAD, hi - 1)]), 0))
        gap = _cell_for(cells, keys[i])
        at = gap + 1 & mask
        while cells[at, 1] != 0:
            if at - _home(cells, cells[at, 0]) & mask >= at - gap & mask:
                cells[gap, 0], cells[gap, 1], gap = cells[at, 0], cells[at, 1], at
            at = at + 1 & mask
        cells[gap, 1] = 0


def remove(cells: Buffer, keys: Buffer) -> None:
    """Take out the keys, which must be distinct and present."""
    _remove(keys.size, 0, cells, keys)
