"""Which id has which slot of a hashed table: when an id is admitted, and which one makes room."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbtensor.core.arguments import INT64
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.writes import UndoLog
from nbtensor.tables.id_index import IdIndex
from nbtensor_ops.backend import HostArray
from nbtensor_ops.layout import power_of_two_from

# Fused updates number rows in int32.
MOST_SLOTS = 2**31 - 1
_FEWEST_SLOTS = 64
# One search of all slots lines up a share of them for eviction, so each eviction costs a constant time on average.
_SHARE_LINED_UP = 16
_FEWEST_LOOKED_AT = 256
_NONE = np.empty(0, INT64)


class Admission(NamedTuple):
    """The `slots` that have got new ids, and those of them that were `evicted` for it."""

    slots: HostArray
    evicted: HostArray


class IdMap:
    """The entries of `held` are the slots. Each has the time of its last use, on a `clock` that counts calls.

    `waiting` has the ids that have occurred but have no slot, with their counts. Which slot an id gets depends only on
    those three and on which ids a call has, so ranks agree on it, and so does a resumed run.
    """

    def __init__(self, min_count: int, max_rows: int | None) -> None:
        self.min_count, self.max_rows = min_count, max_rows
        self.held, self.waiting, self.clock = IdIndex(self.capacity_for(0)), IdIndex(0), 1
        # The slots to evict, stalest first, unless they have been used since `_lined_up_at`.
        self._lined_up, self._lined_up_at = _NONE, 0

    def capacity_for(self, count: int) -> int:
        """How many slots a table with `count` ids has allocated."""
        return min(max(power_of_two_from(count), _FEWEST_SLOTS), self.max_rows or MOST_SLOTS)

    def restored(self, held: HostArray, waiting: HostArray | None = None) -> "IdMap":
        """A map with these settings and with saved records."""
        other = IdMap(self.min_count, self.max_rows)
        other.held = IdIndex.of(held)
        if other.held.count > (self.max_rows or MOST_SLOTS):
            raise InvalidArgument(f"it has {other.held.count} ids, but max_rows is {self.max_rows}")
        if waiting is not None:
            other.waiting = IdIndex.of(waiting)
        other.clock = int(other.held.numbers.max(initial=1))
        return other

    def note_use(self, slots: HostArray, undo: UndoLog | None = None) -> None:
        """`note` for a call whose ids all have slots. Only a table with `max_rows` needs it."""
        self.clock += 1
        self._mark_used(slots, undo)

    def _mark_used(self, slots: HostArray, undo: UndoLog | None) -> None:
        if undo is not None:
            undo.append(functools.partial(self._unmark, slots, self.held.numbers[slots]))
        self.held.numbers[slots] = self.clock

    def _unmark(self, slots: HostArray, times: HostArray) -> None:
        self.held.numbers[slots], self._lined_up = times, _NONE

    def note(
        self, ids: HostArray, slots: HostArray, prepare: Callable[[int, int], None], undo: UndoLog | None = None
    ) -> Admission:
        """Count a training call on a vector of `ids`, which have these `slots` or -1.

        Before any id is admitted it calls `prepare(capacity, number of new ids)`, which may fail.
        """
        is_new = slots < 0
        if self.max_rows is not None:
            self.note_use(slots[~is_new], undo)
        new, occurrences = np.unique(ids[is_new], return_counts=True)
        if not len(new):
            return Admission(_NONE, _NONE)
        counts = self._counts_of(new) + occurrences
        ready = np.flatnonzero(counts >= self.min_count)
        total = min(self.held.count + len(ready), self.max_rows or MOST_SLOTS + 1)
        if total > MOST_SLOTS:
            raise MXNetError(f"a HashEmbedding holds at most {MOST_SLOTS} ids; give it max_rows")
        capacity = max(self.capacity_for(total), len(self.held.records))
        if len(ready):
            prepare(capacity, len(ready))
        if undo is not None:
            undo.append(functools.partial(self.held.cut, len(self.held.records), self.held.count))
        self.held.reserve(capacity, total)
        if self.min_count > 1:
            most = self.waiting.count + len(new)
            self.waiting.reserve(power_of_two_from(most), most)

        free = total - self.held.count
        evicted = self._stalest(len(ready) - free, undo)
        if free + len(evicted) < len(ready):  # this call uses all the other slots
            ready = ready[np.argsort(-counts[ready], kind="stable")[: free + len(evicted)]]
        if len(evicted):
            if undo is not None:
                undo.append(functools.partial(self.held.replace, evicted, self.held.ids[evicted], self.clock))
            self.held.replace(evicted, new[ready[free:]], self.clock)
        appended = self.held.append(new[ready[:free]], self.clock)
        if self.min_count > 1:
            if undo is not None:
                undo.append(functools.partial(self._set_counts, new, counts - occurrences))
            counts[ready] = 0
            self._set_counts(new, counts)
        return Admission(np.concatenate([appended, evicted]), evicted)

    def _counts_of(self, ids: HostArray) -> HostArray:
        entries = self.waiting.find(ids)[0]
        return np.where(entries < 0, 0, self.waiting.numbers[entries] if self.waiting.count else 0)

    def _set_counts(self, ids: HostArray, counts: HostArray) -> None:
        """An id with a count of 0 is not waiting."""
        entries = self.waiting.find(ids)[0]
        waits, is_known = counts > 0, entries >= 0
        self.waiting.numbers[entries[is_known]] = counts[is_known]
        self.waiting.drop(entries[is_known & ~waits])
        self.waiting.append(ids[waits & ~is_known], counts[waits & ~is_known])

    def _stalest(self, count: int, undo: UndoLog | None) -> HostArray:
        """Up to `count` slots that this call has not used, by the time of their last use and then by position."""
        chosen = [_NONE]
        while count > 0 and (len(self._lined_up) or self._line_up(count)):
            head = self._lined_up[: max(2 * count, _FEWEST_LOOKED_AT)]
            unused = np.flatnonzero(self.held.numbers[head] < self._lined_up_at)[:count]
            self._lined_up = self._lined_up[unused[-1] + 1 if len(unused) == count else len(head) :]
            chosen.append(head[unused])
            self._mark_used(chosen[-1], undo)
            count -= len(unused)
        return np.concatenate(chosen)

    def _line_up(self, count: int) -> bool:
        used_at = self.held.numbers
        if not len(used_at):
            return False
        last = min(max(count, len(used_at) // _SHARE_LINED_UP), len(used_at) - 1)
        slots = np.flatnonzero(used_at <= min(np.partition(used_at, last)[last], self.clock - 1))
        self._lined_up, self._lined_up_at = slots[np.argsort(used_at[slots], kind="stable")], self.clock
        return len(slots) > 0

    def still_held(self, ids: HostArray, slots: HostArray) -> HostArray:
        """`slots`, with -1 for each that has gone to another id since it was found for its one of `ids`."""
        return np.where(self.held.records.reshape(-1).take(2 * slots, mode="clip") == ids, slots, -1)
