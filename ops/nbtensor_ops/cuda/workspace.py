"""The device memory that replays use again from one run to the next, so that they allocate none."""

import threading
import weakref

import numpy as np

from nbtensor_ops.backend import DType
from nbtensor_ops.cuda import memory
from nbtensor_ops.cuda.runtime.buffer import Buffer, byte_count
from nbtensor_ops.cuda.runtime.device import Device, current
from nbtensor_ops.kernel import INT64
from nbtensor_ops.layout import Shape

_BYTE = np.dtype("uint8")
# Results beyond this come from the pool, and go back there.
_MOST_KEPT_BYTES = 1 << 26


def _room_for(size: int) -> int:
    """At most a quarter more, so that results whose lengths vary a little take each other's memory."""
    step = 1 << max(size.bit_length() - 3, 8)
    return -(-size // step) * step


class _Owner:
    """Keeps the memory of a result for as long as any view of it lives."""

    __slots__ = ("__weakref__", "block")

    def __init__(self, block: Buffer) -> None:
        self.block = block


class Workspace:
    """What one thread's replays keep on one device. Work there runs in order, so each may reuse the last one's."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.empty()

    def empty(self) -> None:
        """Let go of all that is not in use."""
        self._arena: Buffer | None = None
        self._idle: dict[int, list[Buffer]] = {}
        self._lent: dict[weakref.ref[_Owner], Buffer] = {}
        self._ended: list[weakref.ref[_Owner]] = []
        self._kept_bytes = 0
        # Cells that hold 0. One that a kernel may have set comes back only after the host has read 0 from it.
        self.clear_cells: list[Buffer] = []

    def arena(self, size: int) -> Buffer:
        """At least `size` bytes for the temporaries of one replay."""
        if self._arena is None or self._arena.size < size:
            self._arena = None
            self._arena = self.device.allocate((size,), _BYTE)
        return self._arena

    def result(self, shape: Shape, dtype: DType) -> Buffer:
        """A buffer that outlives its replay, on the memory of an earlier one that nobody holds any more."""
        out = Buffer(None, 0, shape, dtype)
        size = _room_for(byte_count(out))
        while self._ended:
            block = self._lent.pop(self._ended.pop())
            self._idle.setdefault(block.size, []).append(block)
        if idle := self._idle.get(size):
            block = idle.pop()
        elif self._can_keep(size):
            block = self.device.allocate((size,), _BYTE)
            self._kept_bytes += size
        else:
            return self.device.allocate(shape, dtype)
        out.owner, out.address = _Owner(block), block.address
        # A finalizer in Python would swallow a Ctrl-C that came while it ran.
        self._lent[weakref.ref(out.owner, self._ended.append)] = block
        return out

    def _can_keep(self, size: int) -> bool:
        """If need be, sizes that no longer occur make room."""
        if size <= _MOST_KEPT_BYTES < self._kept_bytes + size:
            self._kept_bytes -= sum(room * len(blocks) for room, blocks in self._idle.items())
            self._idle = {}
        return self._kept_bytes + size <= _MOST_KEPT_BYTES

    def clear_cell(self) -> Buffer:
        """One int64 that holds 0."""
        return self.clear_cells.pop() if self.clear_cells else memory.from_host(np.zeros(1, INT64), INT64)


class _Workspaces(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[Device, Workspace] = {}


_workspaces = _Workspaces()


def workspace() -> Workspace:
    """That of this thread and the current device."""
    device, known = current(), _workspaces.by_device
    return known.get(device) or known.setdefault(device, Workspace(device))


def empty_pool() -> None:
    """Give unused memory back to the driver, with what this thread's replays have kept."""
    workspace().empty()
    memory.empty_pool()
