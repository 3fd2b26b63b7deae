"""Following the writes to arrays between saves, so that a save need not read the rows that stood still."""

import functools
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbtensor.core import writes
from nbtensor.core.arguments import INT64
from nbtensor.core.array import Tensor
from nbtensor.optimizer.rules import stores_every_row
from nbtensor.training.checkpoints.rows import Extent
from nbtensor_ops.backend import Buffer, HostArray

# Smaller arrays are compared with the saved ones in no time.
_SMALLEST_FOLLOWED = 1 << 14
# A mark takes a byte and a cache miss, which beside narrower rows is too much memory and time.
_NARROWEST_MARKED = 32
# Rows are marked many steps at a time, since a step pushes the marks out of the cache.
_LONGEST_LOG, _BYTES_OF_AN_ENTRY = 1 << 19, 48


class _Marks:
    """A bool for each row of a weight and its state. A step names the same rows for each, and they are marked once."""

    def __init__(self, rows: int) -> None:
        self._marks, self._log, self._logged_bytes = np.zeros(rows, bool), [b""], 0

    def add(self, rows: HostArray) -> None:
        ids = rows.astype(INT64, copy=False).tobytes()  # a copy, since the writer may use its buffer again
        if ids != self._log[-1]:
            self._log.append(ids)
            self._logged_bytes += len(ids) + _BYTES_OF_AN_ENTRY
            if self._logged_bytes > _LONGEST_LOG:
                self.all()

    def all(self) -> HostArray:
        """The marks, with the log worked in."""
        rows = np.frombuffer(b"".join(self._log), INT64)
        self._marks.put(rows, True, mode="clip")  # a write to a row that is not there has failed
        self._log, self._logged_bytes = [b""], 0
        return self._marks


class _Watch:
    """What is known of the writes to one array. It stops marking at the first that does not name its rows."""

    def __init__(self, array: Tensor, marks: _Marks | None) -> None:
        self._array, self._marks, self._since = weakref.ref(array), marks, writes.last_write(array)
        self.stop: Callable[[], None] = lambda: None  # first, since Ctrl-C may come right after the watching begins
        if marks is not None:
            self.stop = writes.watch_rows(array, self._note)

    def _note(self, rows: Buffer | None) -> None:
        if self._marks is not None and isinstance(rows, np.ndarray):
            self._marks.add(rows)
        else:
            self._marks = None
            self.stop()

    def marks(self, array: Tensor) -> HostArray | None:
        if array is not self._array() or writes.is_lent(array):
            return None
        if writes.last_write(array) == self._since:
            return np.broadcast_to(False, Extent.of(array.shape, array._spec.dtype).rows)
        return None if self._marks is None else self._marks.all()


def _stop_all(watches: dict[str, _Watch]) -> None:
    while watches:
        watches.popitem()[1].stop()


class Changes(NamedTuple):
    """By an array's name, a bool for each row: whether it may differ from the checkpoint with `fingerprint`.

    Nothing is known of the arrays that `marks` lacks.
    """

    fingerprint: object
    marks: dict[str, HostArray]


def _watches_of(group: Mapping[str, Tensor], costly: Container[str]) -> dict[str, _Watch]:
    watches, marks_for = {}, functools.cache(_Marks)
    for name, array in group.items():
        extent = Extent.of(array.shape, array._spec.dtype)
        if stores_every_row(array) and (name in costly or extent.nbytes >= _SMALLEST_FOLLOWED):
            # Rows on a GPU could be read only by making each step wait for it.
            can_mark = array.ctx.device_type != "gpu" and array.shape[:1] == (extent.rows,)
            is_worth_it = name in costly or extent.row_bytes >= _NARROWEST_MARKED
            watches[name] = _Watch(array, marks_for(extent.rows) if can_mark and is_worth_it else None)
    return watches


class Tracker:
    """Follows writes from one `restart` to the next. Set `fingerprint` once a checkpoint has those values."""

    def __init__(self) -> None:
        self.fingerprint: object = None
        self._watches: dict[str, _Watch] = {}
        weakref.finalize(self, _stop_all, self._watches)

    def restart(self, groups: Sequence[Mapping[str, Tensor]], costly: Container[str] = ()) -> Changes:
        """Tell the changes so far, and begin anew. Each group has a weight and its state, by their names.

        The `costly` arrays are slow to compare, so they get marks however small or narrow.
        """
        changes, self.fingerprint = Changes(self.fingerprint, {}), None
        watches = {name: watch for group in groups for name, watch in _watches_of(group, costly).items()}
        for name, array in [item for group in groups for item in group.items()]:
            if name in self._watches and (marks := self._watches[name].marks(array)) is not None:
                changes.marks[name] = marks
        _stop_all(self._watches)
        self._watches.update(watches)
        return changes
