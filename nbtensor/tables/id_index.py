"""A list of distinct ids, each with a number, in which an id is found in constant time."""

import numpy as np

from nbtensor.core.arguments import INT64
from nbtensor.core.errors import InvalidArgument
from nbtensor.ndarray.streamed import row_spans
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu import memory
from nbtensor_ops.cpu.lookup import hashing
from nbtensor_ops.layout import power_of_two_from

_MOST_CELLS_IN_USE = 0.7


class IdIndex:
    """The first `count` rows of `records` each hold an id and a positive number, and the others zeros.

    An id's *entry* is the position of its row. Methods that take ids need distinct ones, except `find` and `add`.
    """

    def __init__(self, capacity: int) -> None:
        self.records, self.count = memory.zeros((capacity, 2), INT64), 0
        self._cells = memory.zeros((hashing.CELLS_PER_LINE, 2), INT64)

    @staticmethod
    def of(records: HostArray) -> "IdIndex":
        """An index with a copy of saved `records`. Raises if no index can have had them."""
        if records.dtype != INT64 or records.shape[1:] != (2,):
            raise InvalidArgument(f"its ids are {records.dtype} of shape {records.shape}, and not int64 pairs")
        index, count = IdIndex(len(records)), int(np.count_nonzero(records[:, 1]))
        index.records[:count], index.count = records[:count], count
        index._hash_anew(count)
        for start, stop in row_spans((count,)):
            is_own_entry = index.find(index.ids[start:stop].copy())[0] == np.arange(start, stop)
            if not (is_own_entry.all() and (index.numbers[start:stop] > 0).all()):
                raise InvalidArgument("it has an id twice, or a damaged record of one")
        return index

    @staticmethod
    def over(ids: HostArray) -> "IdIndex":
        """An index in which the entry of each of some distinct `ids` is its position."""
        index = IdIndex(len(ids))
        index.count = len(ids)
        index.ids[:], index.numbers[:] = ids, 1
        index._hash_anew(len(ids))
        return index

    @property
    def ids(self) -> HostArray:
        """A view of the id of each entry."""
        return self.records[: self.count, 0]

    @property
    def numbers(self) -> HostArray:
        """A view of the number of each entry."""
        return self.records[: self.count, 1]

    def find(self, ids: HostArray) -> tuple[HostArray, bool]:
        """The entry of each of some contiguous int64 ids, or -1; and whether there is any -1."""
        return hashing.find(self._cells, ids)

    def reserve(self, capacity: int, count: int) -> None:
        """Allocate `capacity` records, and all else that `count` entries need."""
        if count > _MOST_CELLS_IN_USE * len(self._cells):
            self._hash_anew(count)
        if capacity > len(self.records):
            records = memory.zeros((capacity, 2), INT64)
            records[: self.count] = self.records[: self.count]
            self.records = records

    def _hash_anew(self, count: int) -> None:
        size = max(power_of_two_from(int(count / _MOST_CELLS_IN_USE) + 1), hashing.CELLS_PER_LINE)
        cells = memory.zeros((size, 2), INT64)
        for start, stop in row_spans((self.count,)):
            hashing.put(cells, self.ids[start:stop].copy(), np.arange(start, stop))
        self._cells = cells

    def append(self, ids: HostArray, numbers: HostArray | int) -> HostArray:
        """Add new ids, for which room has been reserved, and return their entries."""
        entries = np.arange(self.count, self.count + len(ids))
        self.count += len(ids)
        self._enter(entries, ids, numbers)
        return entries

    def add(self, ids: HostArray) -> tuple[HostArray, HostArray]:
        """The entry of each id, where new ones are appended with the number 1; and where each new one first occurs."""
        entries, is_any_new = self.find(ids)
        absent = np.flatnonzero(entries < 0 if is_any_new else entries[:0])
        if is_any_new:
            most = self.count + len(absent)
            self.reserve(power_of_two_from(most), most)
            absent = hashing.number_absent(self._cells, ids, self.count, absent, entries)
            start, self.count = self.count, self.count + len(absent)
            self.ids[start:], self.numbers[start:] = ids[absent], 1
        return entries, absent

    def replace(self, entries: HostArray, ids: HostArray, numbers: HostArray | int) -> None:
        """Give `entries` to new ids."""
        hashing.remove(self._cells, self.ids[entries])
        self._enter(entries, ids, numbers)

    def drop(self, entries: HostArray) -> None:
        """Remove `entries`. The last ones take their places."""
        count = self.count - len(entries)
        hashing.remove(self._cells, self.ids[entries])
        self.numbers[entries] = 0
        moved = count + np.flatnonzero(self.numbers[count:])
        self._enter(entries[entries < count], self.ids[moved], self.numbers[moved])
        self.records[count : self.count] = 0
        self.count = count

    def cut(self, capacity: int, count: int) -> None:
        """Go back to an earlier `capacity` and `count`."""
        self.drop(np.arange(count, self.count))
        self.records = self.records[:capacity]

    def _enter(self, entries: HostArray, ids: HostArray, numbers: HostArray | int) -> None:
        self.ids[entries], self.numbers[entries] = ids, numbers
        hashing.put(self._cells, ids, entries)
