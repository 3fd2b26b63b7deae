"""Sorting the entries of a batch by position, in a time that follows their number and nothing else.

An entry's *key* is its position above its own number, so no two are equal, and its place in order is the number of
smaller keys. One thread counts those for each entry: first within a tile, and then across several sorted runs at once,
by bisection. No thread waits for another, and it makes no difference how often an id occurs.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtensor_ops.codegen.entries import Entries
from nbtensor_ops.cuda.generated.parts import PartSource, derived, part_of
from nbtensor_ops.cuda.generated.recording import DeviceRecording
from nbtensor_ops.cuda.language import Ids, IdsOut, split, strided
from nbtensor_ops.cuda.sparse.patterns import row_of
from nbtensor_ops.kernel import INT64
from nbtensor_ops.language import inline
from nbtensor_ops.maths import where
from nbtensor_ops.recording import Count, Place

ENTRY_BITS = 32
_MOST_ENTRIES = 1 << ENTRY_BITS


class Sorted(NamedTuple):
    """`size` keys in order, from the element `at` of `keys` on.

    The entries of several lookups are numbered through, each from its one of `firsts`. Those with an `indptr` have
    their rows of the batch in `rows`.
    """

    keys: Place
    at: Any
    size: Count
    firsts: dict[Entries, Count]
    rows: dict[Entries, Place]


@inline
def _sort_tiles(i: int, positions: Ids, count: int, tile: int, keys: IdsOut) -> None:
    """A warp reads the same position at each turn, which is one access to the cache."""
    first, own = split(i, tile)[0] * tile, positions[i]
    place = first
    for other in strided(first, min(first + tile, count), 1):
        place += positions[other] < own + (other < i)
    keys[place] = own * _MOST_ENTRIES + i


@inline
def _past_smaller(keys: Ids, at: int, step: int, stop: int, own: int) -> int:
    """One turn of a bisection. It has no branch, so the loads of several overlap."""
    return int(where((at + step <= stop) & (keys[min(at + step, stop) - 1] < own), at + step, at))


@inline
def _merge_runs(i: int, keys: IdsOut, count: int, source: int, target: int, length: int, fan: int, top: int) -> None:
    """Merges `fan` runs of `length`. `top` is the largest power of two within that."""
    place = split(i, fan * length)[0] * fan * length
    own, stop = keys[source + i], source + min(place + fan * length, count)
    for first in strided(source + place, stop, 4 * length):
        a, b, c, d, step = first, first + length, first + 2 * length, first + 3 * length, top
        while step:
            a = _past_smaller(keys, a, step, min(first + length, stop), own)
            b = _past_smaller(keys, b, step, min(first + 2 * length, stop), own)
            c = _past_smaller(keys, c, step, min(first + 3 * length, stop), own)
            d = _past_smaller(keys, d, step, min(first + 4 * length, stop), own)
            step >>= 1
        place += a + b + c + d - 4 * first - 6 * length
    keys[target + place] = own


def _merge_count(count: int, tile: int, most_runs: int) -> int:
    return next(merges for merges in itertools.count() if tile * most_runs**merges >= count)


@functools.lru_cache(1024)
def _merge_plan(count: int, tile: int, most_runs: int, merges: int) -> tuple[int, ...]:
    """Where the sorted keys end up, and for each of so many `merges` its tasks and the numbers that it takes.

    The keys go to and fro between the halves of one buffer. A merge that the batch does not need has no task.
    """
    if count > _MOST_ENTRIES:
        raise ValueError(f"a compiled step on a GPU takes at most {_MOST_ENTRIES} ids for one table, not {count}")
    needed = _merge_count(count, tile, most_runs)
    fan = next(fan for fan in itertools.count(1) if tile * fan**needed >= count)
    numbers = [needed % 2 * count]
    for merge in range(merges):
        length, source = tile * fan ** min(merge, needed), merge % 2 * count
        numbers += [count * (merge < needed), source, count - source, length, fan, 1 << length.bit_length() - 1]
    return (*numbers,)


@inline
def _list_rows(entry: int, indptr: Ids, rows: int, out: IdsOut) -> None:
    out[entry] = row_of(indptr, rows, entry)


def _joined(recording: DeviceRecording, firsts: dict[Entries, Count], count: Count) -> Place:
    source, joined = PartSource("join_ids", INT64), recording.temporary((count,), INT64)
    for entries, first in reversed(firsts.items()):
        with source.block(f"if task >= {(start := source.number('first', first))}"):
            positions = source.buffer("positions", entries.positions)
            source.line(f"{source.buffer('joined', joined, True)}[task] = {positions}[task - {start}]")
            source.line("return")
    recording.add(source.part(count))
    return joined


def sort_entries(recording: DeviceRecording, lookups: Sequence[Entries]) -> Sorted:
    """Record the sorting of all the entries of some `lookups` of one table. Padding comes first."""
    *starts, count = itertools.accumulate([entries.positions.size for entries in lookups], initial=0)
    firsts, rows = dict(zip(lookups, starts, strict=True)), {}
    for entries in lookups:
        if entries.indptr is not None:
            rows[entries] = out = recording.temporary((entries.positions.size,), INT64)
            recording.add(part_of(_list_rows, out.size, entries.indptr, entries.indptr.size - 1, out))
    positions = lookups[0].positions if len(lookups) == 1 else _joined(recording, firsts, count)
    keys, tile, most_runs = recording.temporary((2, count), INT64), recording.device.block, recording.device.warp
    recording.add(part_of(_sort_tiles, count, positions, count, str(tile), keys))
    merges = _merge_count(count if isinstance(count, int) else _MOST_ENTRIES, tile, most_runs)
    at, *numbers = derived(_merge_plan, count, tile, most_runs, merges)
    for first in range(0, len(numbers), 6):
        recording.add(part_of(_merge_runs, numbers[first], keys, count, *numbers[first + 1 : first + 6]))
    return Sorted(keys, at, count, firsts, rows)


@inline
def run_end(keys: Ids, first: int, stop: int) -> int:
    """Where the keys with the position of `keys[first]` end. Steps double and then halve, as most runs are short."""
    bound, last, step = ((keys[first] >> ENTRY_BITS) + 1) * _MOST_ENTRIES, first, 1
    while last + step < stop and keys[last + step] < bound:
        last += step
        step *= 2
    while step > 1:
        step >>= 1
        if last + step < stop and keys[last + step] < bound:
            last += step
    return last + 1
