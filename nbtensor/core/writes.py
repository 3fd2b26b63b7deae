"""Writing to arrays in place: whether it is allowed, the write itself, and the record that it leaves.

Autograd relies on that record to notice that a value it needs is gone, so every write goes through this module.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nbtensor.core import storage
from nbtensor.core.alignment import add_into, store_rows
from nbtensor.core.array import UNTRACED, VIEWS, WATCHERS, WRITTEN_AT, Array, Hollow, Tensor, leaf_of
from nbtensor.core.context import backend_of
from nbtensor.core.errors import MXNetError, NeedsValues
from nbtensor.core.graph import tick
from nbtensor.core.modes import local
from nbtensor.core.spec import DENSE, ROW_SPARSE, spec_of
from nbtensor.core.storage import RowSparse, Sparse, Storage
from nbtensor_ops.backend import Buffer

# A function for each change that a failed step must take back, oldest first.
UndoLog = list[Callable[[], object]]

# Copying fewer bytes takes less time than finding out whether anybody shares them.
_WORTH_TAKING_OVER = 1 << 15

# ---- what is known of an array's memory


def shares_memory(a: Array, b: Array) -> bool:
    """Whether the arrays are views of one block of memory. They need not overlap within it."""
    return a._stamp is b._stamp


def memory_id(array: Array) -> int:
    """A key for sets and dicts, equal for the live arrays that share memory."""
    return id(array._stamp)


def last_write(array: Array) -> int:
    """When `array` or a view of it was last written, on the clock that also times nodes; 0 if never."""
    return array._stamp[WRITTEN_AT]


def is_lent(array: Array) -> bool:
    """Whether another library has had the memory of `array`, and so may write it without leaving a record."""
    return any(getattr(watcher, "is_lent", False) for watcher in array._stamp[WATCHERS:])


def any_watched(arrays: Sequence[Array]) -> bool:
    """Whether anything wants to hear of a write to one of `arrays`."""
    for array in arrays:  # noqa: SIM110 (faster than a generator)
        if len(array._stamp) > WATCHERS:
            return True
    return False


def watch_rows(array: Array, report: Callable[[Buffer | None], None]) -> Callable[[], None]:
    """At each write to `array` or a view of it, call `report` with the rows that it changes, or None for any.

    Returns a function that ends the reports.
    """
    watched = weakref.ref(array)  # the stamp holds the watcher, and must not keep the array alive

    def watcher(written: Array, rows: Buffer | None) -> None:
        if (whole := watched()) is not None:
            report(rows if rows is not None and written._data is whole._data else None)  # a view counts its own rows

    def stop() -> None:
        if (whole := watched()) is not None and watcher in whole._stamp:
            whole._stamp.remove(watcher)

    array._stamp.append(watcher)
    return stop


def overlapping_views(array: Array, span: range | None = None) -> list[tuple[Tensor, int]]:
    """The other live arrays of its family that overlap a dense `array`, and how far after it each begins.

    With a `span` of positions in the flattened array, only those that overlap that part.
    """
    views = array._stamp[VIEWS]
    own = views.get(id(array)) if type(views) is dict else None
    if own is None or own[0]() is not array or array._spec.stype != DENSE:
        return []
    _, own_family, origin, end = own
    low, high = (origin, end) if span is None else (origin + span.start, origin + span.stop)
    found = [
        (ref(), start - origin)
        for ref, family, start, stop in list(views.values())
        if start < high and low < stop and family is own_family and start < stop and low < high
    ]
    return [(view, start) for view, start in found if view is not None and view is not array]


def keep_out_of_trace(array: Array) -> None:
    """Make a trace give up at a write to the memory of a traced `array`, which would have effects beyond the graph."""
    array._stamp[VIEWS] = UNTRACED


def check_writable(target: Array) -> None:
    """Refuse a write that a recorded graph or a trace could not follow."""
    mode = local.mode
    if mode.builder is not None:
        if not isinstance(target, Hollow) or target._stamp[VIEWS] is UNTRACED:
            raise NeedsValues("a graph cannot write in place to an array that it did not compute, or a detached one")
        if not mode.recording and target._entry and not target._entry[0].cut_at and target._entry[0].op is not None:
            raise NeedsValues("a graph cannot write in place to a recorded array while recording is paused")
    elif mode.recording and (leaf_of(target) or any(leaf_of(view) for view, _ in overlapping_views(target))):
        raise MXNetError(
            "an array with a gradient attached cannot be modified in place while recording, not even through a "
            "view; do it inside autograd.pause(), or outside autograd.record()"
        )


# ---- writes


def note_write(target: Array, rows: Buffer | None = None) -> None:
    """Record that a kernel or another library writes `target`: only the int64 `rows`, if they are given."""
    stamp = target._stamp
    stamp[WRITTEN_AT] = tick()
    if len(stamp) > WATCHERS:
        try:
            for watcher in stamp[WATCHERS:]:
                watcher(target, rows)
        except BaseException:  # after Ctrl-C, some may not have heard of the write
            for watcher in stamp[WATCHERS:]:
                watcher(target, None)
            raise


def note_writes(targets: Sequence[Array]) -> None:
    """`note_write` for arrays of which any row may have changed."""
    now = tick()
    for target in targets:
        target._stamp[WRITTEN_AT] = now
        if len(target._stamp) > WATCHERS:
            note_write(target)


def keep_for_undo(target: Array) -> None:
    """Before an operator writes a vector of statistics: copy it to this thread's undo log, if there is one."""
    if (undo := local.mode.undo) is not None and target._spec.ndim == 1 and target._spec.stype == DENSE:
        undo.append(functools.partial(overwrite, target, backend_of(target._spec.ctx).copy(target._data), True))


def undo_writes(undo: UndoLog) -> None:
    """Take back the changes in an undo log."""
    for take_back in reversed(undo):
        take_back()


def write_with(target: Array, rows: Buffer | None, write: Callable[..., None], *arguments: Any) -> None:
    """Call `write`, which changes `target`, and note that."""
    try:
        write(*arguments)
    finally:  # Ctrl-C arrives as a kernel returns, when the values have changed
        note_write(target, rows)


def overwrite(target: Array, data: Storage, is_disposable: bool) -> None:
    """Make `data` the contents of `target`, whose spec it has. Disposable storage may be kept."""
    spec = target._spec
    if isinstance(data, Sparse):
        if not is_disposable:
            data = data.snapshot()
            data = data.with_values(backend_of(spec.ctx).copy(data.values))
        write_with(target, None, storage.take_over, target._data, data)
    else:
        write_with(target, None, backend_of(spec.ctx).assign, target._data, data)


def _references(array: Array) -> tuple[int, int]:
    """The reference counts of a dense CPU array's buffer, and of the buffer that it is a view of, or else 0."""
    return sys.getrefcount(array._data), sys.getrefcount(array._data.base) * (type(array._data.base) is np.ndarray)


def _references_when_alone() -> tuple[int, int]:
    """`_references` for a view that shares with nothing. The numbers depend on the version of Python."""
    array = object.__new__(Array)
    array._data = np.empty(1)[:]
    return _references(array)


_ALONE = _references_when_alone()


def _is_sole_owner(array: Array) -> bool:
    """Whether no view, alias or other library can see the memory of `array`, and no larger block surrounds it."""
    return (
        len(array._stamp) == WATCHERS  # a library that it was lent to may hold a bare address
        and _references(array) in (_ALONE, (_ALONE[0], 0))
        and getattr(array._data.base, "size", array._spec.size) == array._spec.size
    )


def move_into(target: Array, source: Array) -> None:
    """`overwrite` a dense array with one that will not be used again: without a copy, if nobody could tell."""
    is_large = type(target._data) is np.ndarray and target._data.nbytes >= _WORTH_TAKING_OVER
    if is_large and _is_sole_owner(target) and _is_sole_owner(source):
        replace_storage(target, source._data)
    else:
        overwrite(target, source._data, True)


def replace_storage(target: Array, data: Storage) -> None:
    """Point `target` at `data`, without a copy. Views of `target` stay on the old storage."""
    target._data = data
    note_write(target)


def reshape_storage(target: Array, data: Storage) -> None:
    """`replace_storage` with storage of another shape, which `target` takes."""
    spec = target._spec
    target._data, target._spec = data, spec_of(data.shape, spec.dtype, spec.stype, spec.ctx)
    note_write(target)


def clear(target: Array) -> None:
    """Set every element to zero. A sparse array then stores nothing."""
    spec = target._spec
    if spec.stype == DENSE:
        fill(target, 0)
    else:
        overwrite(target, storage.zeros(backend_of(spec.ctx), spec.shape, spec.dtype, spec.stype), True)


def fill(target: Array, number: float) -> None:
    """Set every stored element to `number`."""
    write_with(target, None, backend_of(target._spec.ctx).fill, storage.values_of(target._data), number)


def add_to(target: Array, term: Storage) -> None:
    """Add `term` to a dense array, touching only what `term` stores."""
    rows = term.indices if type(term) is RowSparse else None
    write_with(target, rows, add_into, backend_of(target._spec.ctx), target._data, term)


def put_rows(target: Array, rows: Buffer, values: Buffer) -> None:
    """Replace distinct `rows` of a dense or row-sparse array. For one that lacks some, they must be sorted."""
    backend, data = backend_of(target._spec.ctx), target._data
    places = store_rows(backend, data, rows) if type(data) is RowSparse and not data.is_full else rows
    write_with(target, rows, backend.put_rows, storage.values_of(data), places, values)


def put_region(target: Array, region: Sequence[range], values: Buffer) -> None:
    """Replace a region of a dense array, given as a range along each axis."""
    write_with(target, None, backend_of(target._spec.ctx).put_region, target._data, region, values)


@contextlib.contextmanager
def refilling(target: Array) -> Iterator[Buffer]:
    """The memory of every row of a dense or row-sparse array, all of which the `with` block writes."""
    spec, data = target._spec, target._data
    if spec.stype == ROW_SPARSE and not data.is_full:
        backend = backend_of(spec.ctx)
        storage.take_over(
            data, RowSparse(backend.empty(spec.shape, spec.dtype), backend.arange(spec.shape[0]), spec.shape)
        )
    try:
        yield storage.values_of(data)
    finally:
        note_write(target)
