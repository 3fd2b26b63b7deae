"""What the backend needs from a device, and which device the calling thread is using."""

import abc
import threading
from collections.abc import Callable
from typing import Any

from nbtensor_ops.backend import DType, HostArray
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.layout import Shape

# Takes the number of blocks, the threads in each, and then the kernel's arguments.
Launcher = Callable[..., None]


class Device(abc.ABC):
    """A GPU or the simulator. Work runs in the order in which it was asked for."""

    warp = 32
    block = 256
    # How many terms one thread adds up before a sum is split.
    span = 32
    max_blocks: int
    # CuPy, or its stand-in.
    library: Any

    @abc.abstractmethod
    def allocate(self, shape: Shape, dtype: DType) -> Buffer:
        """Pooled memory with arbitrary contents, aligned for vector loads."""

    @abc.abstractmethod
    def view(self, x: Buffer) -> Any:
        """An array of `library` on the memory of `x`, which is not empty."""

    @abc.abstractmethod
    def adopt(self, array: Any) -> Buffer:
        """A buffer with the contents of an array of `library`."""

    @abc.abstractmethod
    def upload(self, target: Buffer, values: HostArray) -> None:
        """Copy a contiguous host array to the device, in order with kernels. The caller may overwrite it at once."""

    @abc.abstractmethod
    def download(self, x: Buffer) -> HostArray:
        """Wait for `x`, and copy it to the host."""

    @abc.abstractmethod
    def mailbox(self) -> tuple[Buffer, HostArray]:
        """One int64 of this thread's, set to 0, that kernels write and the host reads after `synchronize`."""

    @abc.abstractmethod
    def load(self, variant: Any) -> Launcher:
        """Make a kernel variant ready to launch."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Wait for everything launched so far."""

    @abc.abstractmethod
    def empty_pool(self) -> None:
        """Give unused pooled memory back."""

    @abc.abstractmethod
    def begin_sharing(self) -> int:
        """From now on keep in order with other libraries' blocking streams. Gives the handle of our stream."""

    @abc.abstractmethod
    def wait_for(self, stream: int) -> None:
        """Have later work wait for what is now queued on another library's stream."""

    @abc.abstractmethod
    def index_of(self, address: int) -> int:
        """The number of the device that holds `address`."""

    @abc.abstractmethod
    def to_dlpack(self, x: Buffer, **options: Any) -> Any:
        """A DLPack capsule on `x`. `options` are those of `__dlpack__`."""

    @abc.abstractmethod
    def from_dlpack(self, producer: Any) -> Any:
        """An object with `__cuda_array_interface__` on the memory of a DLPack producer.

        Call it outside `run`: a CuPy producer takes the current stream for the one that wrote its array.
        """

    def run(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call `function` with this as the current device."""
        previous, active.device = active.device, self
        try:
            return function(*arguments, **keywords)
        finally:
            active.device = previous


class _Active(threading.local):
    device: Device = None  # type: ignore[assignment]


# Paths that run for every launch read `active.device`, sparing the call of `current`.
active = _Active()


def current() -> Device:
    """The device of the backend whose function is running."""
    return active.device
