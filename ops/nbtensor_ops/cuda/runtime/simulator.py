"""A device on Numba's CUDA simulator, with NumPy standing in for CuPy.

It refuses what a GPU would get wrong silently or the bare simulator would let through: accesses
out of bounds or out of alignment, wrong dtypes, races, bad launch shapes and divergent shuffles.
"""

import ctypes
import operator
import sys
import threading
from typing import Any

import numpy as np

from nbtensor_ops.backend import DType, HostArray
from nbtensor_ops.cuda.compiler.toolkit import cuda
from nbtensor_ops.cuda.kernel import SLOT, Parameter, Variant
from nbtensor_ops.cuda.language import AXES, BLOCK_MEMORY, computed_as, simulated
from nbtensor_ops.cuda.runtime.buffer import Buffer, byte_count
from nbtensor_ops.cuda.runtime.device import Device, Launcher
from nbtensor_ops.kernel import INT64
from nbtensor_ops.layout import Shape

_ALIGNMENT = 16
_DEFAULT_STREAM = 1
_POISON = 0x7F  # huge or NaN in every dtype, so that reading fresh memory shows
_SHUFFLE_TIMEOUT = 60

_writing = threading.Lock()


class KernelFault(RuntimeError):
    """A kernel or its launch would misbehave on a GPU."""


def _host_view(x: Buffer) -> HostArray:
    memory: Any = (ctypes.c_char * byte_count(x)).from_address(x.address)
    return np.frombuffer(memory, x.dtype).reshape(x.shape)


class _BlockMemory:
    """The shared memory of one block. Between two barriers, an element that is written belongs to one thread."""

    def __init__(self) -> None:
        self._values: dict[int, Any] = {}
        self._uses: dict[tuple[int, int], set[tuple[int, bool]]] = {}

    def _note(self, index: int, writes: bool) -> None:
        if not 0 <= operator.index(index) < BLOCK_MEMORY:
            raise KernelFault(f"index {index} is outside the block's memory")
        with _writing:
            uses = self._uses.setdefault((index, simulated.barriers), set())
            uses.add((simulated.index, writes))
            if any(thread != simulated.index and (writes or wrote) for thread, wrote in uses):
                raise KernelFault(f"no barrier parts two threads' uses of element {index} of the block's memory")

    def __getitem__(self, index: int) -> Any:
        self._note(index, False)
        if index not in self._values:
            raise KernelFault(f"element {index} of the block's memory is read with no barrier after its write")
        return self._values[index]

    def __setitem__(self, index: int, value: Any) -> None:
        self._note(index, True)
        self._values[index] = value


class _Grid:
    """The state of one launch."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.writers: dict[int, int] = {}
        self.readers: dict[int, int] = {}
        self.offers: dict[tuple[int, int, bool], Any] = {}
        # For each address that was written before a `sync_team`, the size of that team.
        self.published: dict[int, int] = {}
        self.barriers: dict[tuple[int, int], threading.Barrier] = {}
        self.memories: dict[int, _BlockMemory] = {}

    def block_memory(self, model: Any) -> _BlockMemory:
        return self.memories.setdefault(simulated.index // self.threads, _BlockMemory())

    def shuffle(self, value: Any, distance: int, lanes: int) -> Any:
        thread = simulated.index
        barrier = self.barriers.setdefault((thread // lanes, lanes), threading.Barrier(lanes, None, _SHUFFLE_TIMEOUT))
        # Two slots in turn: nobody gets two shuffles ahead of a thread that has yet to read.
        turn = simulated.turns[lanes] = not simulated.turns.get(lanes)
        self.offers[thread, lanes, turn] = value
        try:
            barrier.wait()
        except threading.BrokenBarrierError:
            raise KernelFault("not every thread of a team reached a shuffle") from None
        return self.offers[thread ^ distance, lanes, turn]

    def sync_team(self, lanes: int) -> None:
        self.published.update(dict.fromkeys(simulated.written, lanes))
        simulated.written.clear()
        self.shuffle(None, 0, lanes)


class _Pointer:
    """A buffer as a kernel sees it."""

    def __init__(self, x: Buffer, parameter: Parameter, grid: _Grid) -> None:
        self._step = x.dtype.itemsize * (parameter.pack or 1)
        if x.size and (x.dtype != parameter.dtype or x.address % self._step):
            raise KernelFault(f"a buffer of {x.dtype} at {x.address:#x} was passed as {parameter}")
        self._address, self._count = x.address, byte_count(x) // self._step
        self._values = _host_view(x).reshape(-1) if x.size else np.empty(0, parameter.dtype)
        self._grid, self._writes, self._pack = grid, parameter.writes, parameter.pack
        self._wide = computed_as(parameter.dtype).type

    def _locate(self, index: int) -> int:
        if not 0 <= operator.index(index) < self._count:
            raise KernelFault(f"index {index} is outside a buffer of {self._count} elements")
        return self._address + int(index) * self._step

    def element(self, value: Any) -> Any:
        return (self._wide(value),) * self._pack if self._pack else self._wide(value)

    def __getitem__(self, index: int) -> Any:
        address, thread, pack = self._locate(index), simulated.index, self._pack
        team = self._grid.published.get(address, 1)
        if self._grid.writers.get(address, thread) // team != thread // team:
            raise KernelFault(f"element {index} is read by one thread and written by another")
        self._grid.readers.setdefault(address, thread)
        if pack:
            return tuple(map(self._wide, self._values[index * pack : (index + 1) * pack]))
        return self._wide(self._values[index])

    def __setitem__(self, index: int, value: Any) -> None:
        address, thread, grid, pack = self._locate(index), simulated.index, self._grid, self._pack or 1
        if not self._writes:
            raise KernelFault("a kernel wrote to an input")
        new, old = np.array(value).astype(self._values.dtype), self._values[index * pack : (index + 1) * pack]
        if grid.readers.get(address, thread) // grid.threads != thread // grid.threads:
            raise KernelFault(f"element {index} is read by one block and written by another")
        with _writing:  # or a second writer could compare its value before the first has stored the same
            if grid.writers.setdefault(address, thread) != thread and new.tobytes() != old.tobytes():
                raise KernelFault(f"two threads wrote different values to element {index}")
            old[:] = new
        grid.published.pop(address, None)
        simulated.written.append(address)


def _as_argument(parameter: Parameter, value: Any, grid: _Grid) -> Any:
    convert = operator.index if parameter.dtype == np.int64 else parameter.dtype.type
    if parameter.form == "number":
        return convert(value)
    if parameter.form != "numbers":
        return _Pointer(value, parameter, grid)
    if len(value) != AXES:
        raise KernelFault(f"a tuple of {len(value)} numbers was passed for one of {AXES}")
    return tuple(map(convert, value))


@cuda.jit
def _run_thread(variant: Variant, grid: _Grid, shared: list[Any], arguments: list[Any]) -> None:
    simulated.cuda, simulated.index, simulated.turns = cuda, cuda.grid(1), {}
    simulated.sync_team, simulated.written = grid.sync_team, []
    simulated.warp, simulated.shuffle, simulated.shared = Simulator.warp, grid.shuffle, shared
    simulated.block_memory, simulated.barriers = grid.block_memory, 0
    with np.errstate(all="ignore"):
        variant.function(*arguments, *variant.static)


class _Library:
    """The functions of CuPy that the backend calls, with the ways in which they differ from NumPy's."""

    cumsum = staticmethod(np.cumsum)

    @staticmethod
    def argsort(x: HostArray, axis: int) -> HostArray:
        if x.ndim == 1 and x.dtype in (np.float32, np.float64):  # a radix sort, by sign and then by bits
            bits = x.view(f"i{x.itemsize}")
            x = np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
        return np.argsort(x, axis, kind="stable")

    @staticmethod
    def matmul(a: HostArray, b: HostArray, out: HostArray | None = None) -> Any:
        with np.errstate(all="ignore"):
            if a.size == b.size == a.shape[-1]:  # a single inner product rounds each term to the dtype
                return np.sum(a * b.mT, -1, out=out, keepdims=True)
            return np.matmul(a, b, out=out)


class Simulator(Device):
    """Small enough that tests of a few dozen elements use several blocks, whole-block teams and split rows."""

    warp, block, span, max_blocks = 4, 8, 4, 2
    library = _Library
    _one_launch = threading.Lock()

    def allocate(self, shape: Shape, dtype: DType) -> Buffer:
        out = Buffer(None, 0, shape, dtype)
        out.owner = np.full(byte_count(out) + _ALIGNMENT, _POISON, np.uint8)
        out.address = -(-out.owner.ctypes.data // _ALIGNMENT) * _ALIGNMENT
        return out

    def view(self, x: Buffer) -> HostArray:
        if not x.size:
            raise KernelFault("an empty buffer was handed to the library")
        return _host_view(x)

    def adopt(self, array: HostArray) -> Buffer:
        out = self.allocate(array.shape, array.dtype)
        self.view(out)[...] = array
        return out

    def upload(self, target: Buffer, values: HostArray) -> None:
        if (values.shape, values.dtype) != (target.shape, target.dtype) or not values.flags.c_contiguous:
            raise KernelFault("an upload needs a contiguous array of the buffer's shape and dtype")
        self.view(target)[...] = values

    def download(self, x: Buffer) -> HostArray:
        return self.view(x).copy()

    def mailbox(self) -> tuple[Buffer, HostArray]:
        box = self.adopt(np.zeros(1, INT64))
        return box, self.view(box)

    def load(self, variant: Variant) -> Launcher:
        pack, slots = variant.packer(), bytearray(SLOT * len(variant.words()))

        def launch(blocks: int, threads: int, *arguments: Any) -> None:
            if not (0 < blocks <= self.max_blocks and 0 < threads <= self.block) or threads % self.warp:
                raise KernelFault(f"{variant.name} was launched as {blocks} blocks of {threads} threads")
            if variant.has_teams and (threads % arguments[1] or self.warp < arguments[1] != threads):
                raise KernelFault(f"{variant.name} has teams of {arguments[1]} in blocks of {threads} threads")
            pack(slots, *arguments)  # raises for a number that its parameter cannot hold
            grid = _Grid(threads)
            converted = [_as_argument(*pair, grid) for pair in zip(variant.parameters, arguments, strict=True)]
            with self._one_launch:
                # Numba's simulator polls its threads, holding the interpreter for a whole interval each time.
                interval = sys.getswitchinterval()
                sys.setswitchinterval(2e-5)
                try:
                    _run_thread[blocks, threads](variant, grid, [None] * threads, converted)
                finally:
                    sys.setswitchinterval(interval)

        return launch

    def synchronize(self) -> None:
        """A simulated kernel has finished when its launch returns."""

    def empty_pool(self) -> None:
        """The simulator's memory is freed as soon as it is unused."""

    def begin_sharing(self) -> int:
        return _DEFAULT_STREAM

    def wait_for(self, stream: int) -> None:
        """A simulated kernel has finished when its launch returns."""

    def index_of(self, address: int) -> int:
        return 0

    def to_dlpack(self, x: Buffer, **options: Any) -> Any:
        raise BufferError("the simulator has no CUDA memory to share through DLPack")

    def from_dlpack(self, producer: Any) -> Any:
        raise BufferError("the simulator cannot use the memory of a real GPU")
