"""A real GPU, through CuPy: its memory pool, its module loader, and the default stream."""

from collections.abc import Callable
from typing import Any

import cupy

from nbtensor_ops.cuda.buffer import Buffer, DType, byte_count
from nbtensor_ops.cuda.cubins import ENTRY_NAME, cubin_of
from nbtensor_ops.cuda.device import Device, HostArray, Launcher
from nbtensor_ops.cuda.kernel import Variant
from nbtensor_ops.layout import Shape

_BLOCKS_PER_PROCESSOR = 32


class Gpu(Device):
    """The CUDA device with the number `index`."""

    library = cupy

    def __init__(self, index: int) -> None:
        device = cupy.cuda.Device(index)
        self.index, self.architecture = index, f"sm_{device.compute_capability}"
        self.max_blocks = _BLOCKS_PER_PROCESSOR * device.attributes["MultiProcessorCount"]

    def run(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        # The caller may have chosen another device or stream for its own use of CuPy or PyTorch.
        with cupy.cuda.Device(self.index), cupy.cuda.Stream.null:
            return super().run(function, *arguments, **keywords)

    def allocate(self, shape: Shape, dtype: DType) -> Buffer:
        out = Buffer(None, 0, shape, dtype)
        out.owner = cupy.cuda.alloc(byte_count(out))
        out.address = out.owner.ptr
        return out

    def view(self, x: Buffer) -> Any:
        memory = cupy.cuda.UnownedMemory(x.address, byte_count(x), x.owner, self.index)
        return cupy.ndarray(x.shape, x.dtype, cupy.cuda.MemoryPointer(memory, 0))

    def adopt(self, array: Any) -> Buffer:
        packed = cupy.ascontiguousarray(array)
        return Buffer(packed, packed.data.ptr, array.shape, array.dtype)

    def upload(self, target: Buffer, values: HostArray) -> None:
        self.view(target).set(values)

    def download(self, x: Buffer) -> HostArray:
        values: HostArray = self.view(x).get()
        return values

    def load(self, variant: Variant) -> Launcher:
        module = cupy.cuda.Module()
        module.load(cubin_of(variant, self.architecture))
        function = module.get_function(ENTRY_NAME)
        return lambda blocks, threads, arguments: function((blocks,), (threads,), variant.marshal(arguments))

    def synchronize(self) -> None:
        cupy.cuda.Stream.null.synchronize()

    def empty_pool(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()

    def wait_for(self, stream: int) -> None:
        cupy.cuda.runtime.streamSynchronize(stream)

    def index_of(self, address: int) -> int:
        return int(cupy.cuda.runtime.pointerGetAttributes(address).device)

    def to_dlpack(self, x: Buffer, **options: Any) -> Any:
        return (self.view(x) if x.size else cupy.empty(x.shape, x.dtype)).__dlpack__(**options)

    def from_dlpack(self, producer: Any) -> Any:
        return cupy.from_dlpack(producer)
