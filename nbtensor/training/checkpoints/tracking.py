"""Following the writes to arrays between saves, so that a save need not read the rows that stood still."""

import weakref
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from nbtensor.core import writes
from nbtensor.core.array import Tensor
from nbtensor.optimizer.rules import stores_every_row
from nbtensor.training.checkpoints.rows import Extent
from nbtensor_ops.backend import Buffer, HostArray

# Smaller arrays are compared with the saved ones in no time.
_SMALLEST_FOLLOWED = 1 << 14
# A mark takes a byte and a cache miss, which beside narrower rows is too much memory and time.
_NARROWEST_MARKED = 32


class _Watch:
    """What is known of the writes to one array. It stops marking at the first that does not name its rows."""

    def __init__(self, array: Tensor, rows: int, is_marked: bool) -> None:
        self.array, self._rows, self._since = weakref.ref(array), rows, writes.last_write(array)
        self._marks = np.zeros(rows, bool) if is_marked else None
        self.stop = writes.watch_rows(array, self._mark) if is_marked else lambda: None

    def _mark(self, rows: Buffer | None) -> None:
        try:
            if self._marks is not None and isinstance(rows, np.ndarray):
                self._marks[rows] = True
                return
        except IndexError:  # the write will fail by itself, with a better message
            pass
        self._marks = None
        self.stop()

    def marks(self, array: Tensor) -> HostArray | None:
        if array is not self.array() or writes.is_lent(array):
            return None
        return np.broadcast_to(False, self._rows) if writes.last_write(array) == self._since else self._marks


def _stop_all(watches: dict[str, _Watch]) -> None:
    while watches:
        watches.popitem()[1].stop()


class Changes(NamedTuple):
    """By an array's name, a bool for each row: whether it may differ from the checkpoint with `fingerprint`.

    Nothing is known of the arrays that `marks` lacks.
    """

    fingerprint: object
    marks: dict[str, HostArray]


def _watch(array: Tensor, is_costly: bool) -> _Watch | None:
    extent = Extent.of(array.shape, array._spec.dtype)
    if not stores_every_row(array) or (extent.nbytes < _SMALLEST_FOLLOWED and not is_costly):
        return None
    # Rows on a GPU could be read only by making each step wait for it.
    can_mark = array.ctx.device_type != "gpu" and array.shape[:1] == (extent.rows,)
    return _Watch(array, extent.rows, can_mark and (is_costly or extent.row_bytes >= _NARROWEST_MARKED))


class Tracker:
    """Follows writes from one `restart` to the next. Set `fingerprint` once a checkpoint has those values."""

    def __init__(self) -> None:
        self.fingerprint: object = None
        self._watches: dict[str, _Watch] = {}
        weakref.finalize(self, _stop_all, self._watches)

    def restart(self, arrays: Mapping[str, Tensor], costly: Container[str] = ()) -> Changes:
        """Tell the changes so far, and begin anew. The `costly` arrays are slow to compare, so all get marks."""
        changes, self.fingerprint = Changes(self.fingerprint, {}), None
        watches = {name: watch for name, array in arrays.items() if (watch := _watch(array, name in costly))}
        for name in arrays.keys() & self._watches.keys():
            if (marks := self._watches[name].marks(arrays[name])) is not None:
                changes.marks[name] = marks
        _stop_all(self._watches)
        self._watches.update(watches)
        return changes
