"""A real GPU: CuPy's memory pool and module loader, and launches on a stream of our own."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from nbtensor_ops.backend import DType, HostArray
from nbtensor_ops.cuda.compiler.cubins import ENTRY_NAME, cubin_of
from nbtensor_ops.cuda.kernel import SLOT, Variant
from nbtensor_ops.cuda.runtime.backend import load_driver
from nbtensor_ops.cuda.runtime.buffer import Buffer, byte_count
from nbtensor_ops.cuda.runtime.device import Device, Launcher, active
from nbtensor_ops.cuda.runtime.uploads import UploadRing
from nbtensor_ops.kernel import INT64
from nbtensor_ops.layout import Shape

_BLOCKS_PER_PROCESSOR = 32
_MOST_WORDS = 512  # the 4 KB of parameters that every GPU allows
_PORTABLE_AND_MAPPED = 3


class _ThreadState(threading.local):
    """What a thread needs to launch on the current device. It is set up again in each thread that uses it."""

    def __init__(self) -> None:
        cupy.cuda.runtime.free(0)  # gives this thread the device's context, which the driver will ask for
        self.slots = ctypes.create_string_buffer(SLOT * _MOST_WORDS)
        first = ctypes.addressof(self.slots)
        self.pointers = (ctypes.c_void_p * _MOST_WORDS)(*range(first, first + len(self.slots), SLOT))
        pinned = cupy.cuda.PinnedMemory(SLOT, _PORTABLE_AND_MAPPED)
        mail = np.frombuffer(memoryview(ctypes.c_int64.from_address(pinned.ptr)), INT64)
        self.mailbox = Buffer(pinned, pinned.ptr, (1,), INT64), mail


class _ForStream:
    """A DLPack producer that makes its array ready for `stream`, whichever stream CuPy names."""

    def __init__(self, producer: Any, stream: int) -> None:
        self._producer, self._stream, self.__dlpack_device__ = producer, stream, producer.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        return self._producer.__dlpack__(**{**options, "stream": self._stream})


class Gpu(Device):
    """The CUDA device with the number `index`. All threads queue their work on its one stream.

    That is a blocking stream, which CUDA keeps in order with the default stream. Other libraries work there unless
    told otherwise, and go on using a shared array long after the exchange that could have ordered them by an event.
    """

    library = cupy

    def __init__(self, index: int) -> None:
        device = cupy.cuda.Device(index)
        self.index, self.architecture = index, f"sm_{device.compute_capability}"
        self.max_blocks = _BLOCKS_PER_PROCESSOR * device.attributes["MultiProcessorCount"]
        with device:
            self._thread = _ThreadState()
            self.stream = cupy.cuda.Stream(non_blocking=False)
            self._uploads = UploadRing(self.stream)
            self._fence_event = cupy.cuda.Event(disable_timing=True)
        self._has_shared = False
        self._functions: list[Any] = []  # each keeps its module loaded

    def run(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if cupy.cuda.runtime.getDevice() != self.index:  # the caller has chosen another for CuPy or PyTorch
            with cupy.cuda.Device(self.index):
                return self.run(function, *arguments, **keywords)
        # CuPy's kernels, its cuBLAS calls and its pool all follow the thread's current stream.
        previous, callers_stream = active.device, cupy.cuda.get_current_stream(self.index)
        try:
            active.device = self
            self.stream.use()
            if self._has_shared:
                self._fence()
            return function(*arguments, **keywords)
        finally:
            active.device = previous
            callers_stream.use()
            if self._has_shared:
                self._fence()

    def _fence(self) -> None:
        """Order our stream with every other blocking stream, as any operation on the default stream does."""
        self._fence_event.record(cupy.cuda.Stream.null)

    def allocate(self, shape: Shape, dtype: DType) -> Buffer:
        out = Buffer(None, 0, shape, dtype)
        out.owner = memory = cupy.cuda.alloc(out.size * dtype.itemsize)
        out.address = memory.ptr
        return out

    def view(self, x: Buffer) -> Any:
        memory = cupy.cuda.UnownedMemory(x.address, byte_count(x), x.owner, self.index)
        return cupy.ndarray(x.shape, x.dtype, cupy.cuda.MemoryPointer(memory, 0))

    def adopt(self, array: Any) -> Buffer:
        packed = cupy.ascontiguousarray(array)
        return Buffer(packed, packed.data.ptr, array.shape, array.dtype)

    def upload(self, target: Buffer, values: HostArray) -> None:
        if values.nbytes != byte_count(target):
            raise ValueError(f"cannot upload {values.nbytes} bytes to a buffer of {byte_count(target)}")
        self._uploads.send(target.address, values)

    def download(self, x: Buffer) -> HostArray:
        values: HostArray = self.view(x).get()
        return values

    def mailbox(self) -> tuple[Buffer, HostArray]:
        box, mail = self._thread.mailbox
        mail[0] = 0
        return box, mail

    def load(self, variant: Variant) -> Launcher:
        module = cupy.cuda.Module()
        module.load(cubin_of(variant, self.architecture))
        function = module.get_function(ENTRY_NAME)
        # Straight through the driver: CuPy's launcher spends longer on the arguments than the launch takes.
        launch_kernel, pack, thread = load_driver().cuLaunchKernel, variant.packer(), self._thread
        handle, stream = ctypes.c_void_p(function.ptr), ctypes.c_void_p(self.stream.ptr)
        self._functions.append(function)

        def launch(blocks: int, threads: int, *arguments: Any) -> None:
            pack(thread.slots, *arguments)
            if status := launch_kernel(handle, blocks, 1, 1, threads, 1, 1, 0, stream, thread.pointers, None):
                raise cupy.cuda.driver.CUDADriverError(status)

        return launch

    def synchronize(self) -> None:
        self.stream.synchronize()
        if self._has_shared:  # another library's writes to our arrays count too
            cupy.cuda.Stream.null.synchronize()

    def empty_pool(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()

    def begin_sharing(self) -> int:
        self._has_shared = True
        self._fence()
        return int(self.stream.ptr)

    def wait_for(self, stream: int) -> None:
        event = cupy.cuda.Event(disable_timing=True)
        try:
            cupy.cuda.runtime.eventRecord(event.ptr, stream)
        except cupy.cuda.runtime.CUDARuntimeError:  # CuPy names its current stream, even that of another GPU
            cupy.cuda.runtime.streamSynchronize(stream)
        else:
            self.stream.wait_event(event)

    def index_of(self, address: int) -> int:
        return int(cupy.cuda.runtime.pointerGetAttributes(address).device)

    def to_dlpack(self, x: Buffer, **options: Any) -> Any:
        self.begin_sharing()
        # CuPy makes the consumer's stream wait for an event on the current one, which is ours.
        return (self.view(x) if x.size else cupy.empty(x.shape, x.dtype)).__dlpack__(**options)

    def from_dlpack(self, producer: Any) -> Any:
        return cupy.from_dlpack(_ForStream(producer, self.stream.ptr))
