"""Keeping what has a row for each slot of a hashed table in step with it: gradients and optimizer state."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nbtensor.core import writes
from nbtensor.core.arguments import INT64
from nbtensor.core.array import Tensor
from nbtensor.core.context import backend_of
from nbtensor.core.spec import DENSE
from nbtensor.core.storage import RowSparse, as_dense, read_rows
from nbtensor.core.writes import UndoLog
from nbtensor_ops.backend import HostArray


def arrays_in(state: Any) -> Iterator[Tensor]:
    """The arrays in an optimizer's state, in a fixed order."""
    if isinstance(state, Tensor):
        yield state
    elif isinstance(state, tuple | list | dict):
        for item in state.values() if isinstance(state, dict) else state:
            yield from arrays_in(item)


def set_height(arrays: Sequence[Tensor], height: int) -> None:
    """Cut dense or row-sparse arrays to `height` rows, or extend them with zeros. A lack of memory changes none."""
    shapes = [(height, *array.shape[1:]) for array in arrays]
    # Zeros take memory only once they are written, so each old buffer is freed before the next new one fills.
    pairs = zip(arrays, shapes, strict=True)
    rooms = [None if x.stype != DENSE else backend_of(x.ctx).zeros(shape, x._spec.dtype) for x, shape in pairs]
    for array, shape, room in zip(arrays, shapes, rooms, strict=True):
        backend, data = backend_of(array.ctx), array._data
        if room is None:
            kept = int(np.searchsorted(backend.to_host(data.indices), height))
            writes.reshape_storage(array, RowSparse(data.values[:kept], data.indices[:kept], shape))
        else:
            kept = min(height, len(data))
            backend.assign(room[:kept], data[:kept])
            writes.reshape_storage(array, room)


def restart_rows(state: Any, fresh: Any, height: int, slots: HostArray) -> None:
    """Put the rows of a `fresh` state at the sorted `slots` of the state of a table with `height` rows."""
    for array, rows in zip(arrays_in(state), arrays_in(fresh), strict=True):
        if array.shape[:1] == (height,) and rows.shape == (len(slots), *array.shape[1:]):
            backend = backend_of(array.ctx)
            values = as_dense(backend, rows.as_in_context(array.ctx)._data)
            writes.put_rows(array, backend.from_host(slots, INT64), values)


def rows_put_back(arrays: Sequence[Tensor], slots: HostArray) -> UndoLog:
    """Functions that give the arrays the rows which they now have at the sorted `slots`."""
    undo: UndoLog = []
    for array in arrays:
        backend = backend_of(array.ctx)
        places = backend.from_host(slots, INT64)
        undo.append(functools.partial(writes.put_rows, array, places, read_rows(backend, array._data, places)))
    return undo


def drop_rows(grad: Tensor, slots: HostArray, undo: UndoLog | None) -> None:
    """Have a row-sparse gradient store none of `slots`."""
    backend, data = backend_of(grad.ctx), grad._data
    if undo is not None:
        undo.append(functools.partial(writes.overwrite, grad, data.snapshot(), True))
    kept = backend.from_host(np.flatnonzero(~np.isin(backend.to_host(data.indices), slots)), INT64)
    rest = RowSparse(backend.gather_rows(data.values, kept), backend.gather_rows(data.indices, kept), data.shape)
    writes.overwrite(grad, rest, True)
