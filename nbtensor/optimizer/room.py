"""Finding out, before a step changes anything, whether there is memory for all of it."""

import mmap
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nbtensor.core.context import Backend, Context, backend_of, cpu

# Less than this is not checked, as the interpreter's own allocations are not.
_NEGLIGIBLE = 1 << 18
# The pool may hold on to this much of what earlier weights used, and it rounds each block up.
_IDLE_IN_POOL, _ROUNDING, _ALIGNMENT = 48 << 20, 1.25, 4 << 20


class Room(NamedTuple):
    """Bounds on the bytes that one weight's update allocates: those that it frees again, and those that it keeps."""

    ctx: Context
    temporary: int = 0
    kept: int = 0


def _try_allocating(backend: Backend, size: int) -> None:
    if backend is not backend_of(cpu()):
        backend.empty((size,), np.dtype("uint8"))
        return
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()  # a pooled block would stay, and take the room itself
    except OSError:
        raise MemoryError(f"this step needs up to {size >> 20} MB more memory, and has changed nothing") from None


def check_room(rooms: Iterable[Room]) -> None:
    """Raise MemoryError unless updates that need `rooms` can run one after another."""
    by_backend: dict[Backend, list[Room]] = {}
    for room in rooms:
        by_backend.setdefault(backend_of(room.ctx), []).append(room)
    for backend, needs in by_backend.items():
        temporaries = [room.temporary for room in needs]
        size = min(sum(temporaries), max(temporaries) + _IDLE_IN_POOL) + sum(room.kept for room in needs)
        if size > _NEGLIGIBLE:
            size = int(size * _ROUNDING) + _ALIGNMENT
            try:
                _try_allocating(backend, size)
            except MemoryError:
                backend.empty_pool()
                _try_allocating(backend, size)
