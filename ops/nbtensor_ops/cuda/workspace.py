"""The device memory that replays use again from one run to the next, so that they allocate none."""

import threading

import numpy as np

from nbtensor_ops.backend import DType
from nbtensor_ops.cuda import memory
from nbtensor_ops.cuda.runtime.buffer import Buffer, byte_count
from nbtensor_ops.cuda.runtime.device import Device, current
from nbtensor_ops.kernel import INT64
from nbtensor_ops.layout import Shape

_BYTE = np.dtype("uint8")
# More idle memory than this goes back to the pool.
_MOST_IDLE_BYTES = 1 << 26


def _room_for(size: int) -> int:
    """At most a quarter more, so that results whose lengths vary a little take each other's memory."""
    step = 1 << max(size.bit_length() - 3, 8)
    return -(-size // step) * step


class _Lease:
    """Owns the memory of a result, and hands it back to the workspace once the last view is gone."""

    __slots__ = ("block", "workspace")

    def __init__(self, workspace: "Workspace", block: Buffer) -> None:
        self.workspace, self.block = workspace, block

    def __del__(self) -> None:
        self.workspace.take_back(self.block)


class Workspace:
    """What one thread's replays keep on one device. Work there runs in order, so each may reuse the last one's."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.empty()

    def empty(self) -> None:
        """Let go of all that is not in use."""
        self._arena: Buffer | None = None
        self._idle: dict[int, list[Buffer]] = {}
        self._idle_bytes = 0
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
        if idle := self._idle.get(size):
            block, self._idle_bytes = idle.pop(), self._idle_bytes - size
        else:
            block = self.device.allocate((size,), _BYTE)
        out.owner, out.address = _Lease(self, block), block.address
        return out

    def take_back(self, block: Buffer) -> None:
        """Keep the memory of a result. If there is too much, sizes that no longer occur must make room."""
        if self._idle_bytes + block.size > _MOST_IDLE_BYTES:
            self._idle, self._idle_bytes = {}, 0
        if block.size <= _MOST_IDLE_BYTES:
            self._idle.setdefault(block.size, []).append(block)
            self._idle_bytes += block.size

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
