"""Copies to a GPU through a ring of pinned memory, so that the host need not wait for the kernels ahead of them."""

import ctypes
import threading
from typing import Any

import cupy
import numpy as np

from nbtensor_ops.backend import HostArray

SEGMENTS, SEGMENT_BYTES = 16, 4 << 20
# A shorter copy takes less time than the calls that would let it overlap a kernel.
WORTH_OVERLAPPING = 256 << 10
_ALIGNMENT = 256


class UploadRing:
    """Uploads to the current device that take effect in the order of `stream`.

    The bytes are copied to pinned memory at once. A long piece crosses the bus on a second stream, while kernels
    run, to the same place in a twin of the ring on the device. It cannot go straight to its target, which queued
    kernels may still be using. The host waits only when it comes round to a segment that `stream` has yet to read.
    """

    def __init__(self, stream: Any) -> None:
        size = SEGMENTS * SEGMENT_BYTES
        self._stream, self._bus = stream, cupy.cuda.Stream(non_blocking=True)
        self._pinned, self._twin = cupy.cuda.PinnedMemory(size), cupy.cuda.Memory(size)
        self._bytes = np.frombuffer(memoryview((ctypes.c_char * size).from_address(self._pinned.ptr)), np.uint8)
        self._arrived = cupy.cuda.Event(disable_timing=True)
        self._consumed = [cupy.cuda.Event(disable_timing=True) for _ in range(SEGMENTS)]
        self._segment = self._used = 0
        self._lock = threading.Lock()

    def send(self, address: int, values: HostArray) -> None:
        """Copy a contiguous array to `address`. The caller may overwrite it as soon as this returns."""
        rest = values.reshape(-1).view(np.uint8)
        with self._lock:
            while rest.size:
                start, count = self._reserve(rest.size)
                self._bytes[start : start + count] = rest[:count]
                self._enqueue(address, start, count)
                address, rest = address + count, rest[count:]

    def _reserve(self, wanted: int) -> tuple[int, int]:
        """The start and the length of free space for at most `wanted` bytes."""
        if self._used >= SEGMENT_BYTES:
            following = (self._segment + 1) % SEGMENTS
            self._consumed[self._segment].record(self._stream)
            self._consumed[following].synchronize()  # returns at once if it was never recorded
            self._segment, self._used = following, 0
        start, count = self._segment * SEGMENT_BYTES + self._used, min(wanted, SEGMENT_BYTES - self._used)
        self._used += count + -count % _ALIGNMENT
        return start, count

    def _enqueue(self, address: int, start: int, count: int) -> None:
        runtime, pinned, twin = cupy.cuda.runtime, self._pinned.ptr + start, self._twin.ptr + start
        if count < WORTH_OVERLAPPING:
            runtime.memcpyAsync(address, pinned, count, runtime.memcpyHostToDevice, self._stream.ptr)
            return
        runtime.memcpyAsync(twin, pinned, count, runtime.memcpyHostToDevice, self._bus.ptr)
        self._arrived.record(self._bus)
        self._stream.wait_event(self._arrived)
        runtime.memcpyAsync(address, twin, count, runtime.memcpyDeviceToDevice, self._stream.ptr)
