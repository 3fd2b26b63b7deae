"""A stand-in for CuPy and the driver that models streams and events, and notes every access that nothing orders.

Work runs at once, on host memory, but counts as finished only when a wait proves it. Each stream has a vector clock,
which says how far along every stream is known to be before its next operation. Streams and events follow CUDA's manual.
The current stream, the pool with an arena for each stream, and the exchange protocols follow CuPy 14.
"""

import ctypes
import itertools
import math
import threading
import types
from typing import NamedTuple

import numpy as np

LEGACY = 1
HOST_TO_DEVICE, DEVICE_TO_DEVICE = 1, 3


class CUDARuntimeError(RuntimeError):
    pass


class Access(NamedTuple):
    start: int
    stop: int
    writes: bool
    queue: "Queue"
    tick: int
    what: str


def bytes_at(address, count):
    return np.frombuffer((ctypes.c_char * count).from_address(address), np.uint8)


def merge(clock, other):
    for queue, tick in other.items():
        clock[queue] = max(clock.get(queue, 0), tick)


class Queue:
    """The driver's side of a stream."""

    def __init__(self, device, is_blocking):
        self.device, self.is_blocking, self.clock = device, is_blocking, {}


class Thread(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


class Machine:
    """Two GPUs and their host."""

    def __init__(self):
        self.lock, self.thread = threading.RLock(), Thread()
        self.defaults = [Queue(device, True) for device in range(2)]
        self.queues, self.events, self.functions, self.arenas = {}, {}, {}, {}
        self.handles = itertools.count(1 << 40)  # more than a C int holds
        self.finished, self.accesses, self.sources, self.blocks = {}, [], [], []
        self.faults, self.waits, self.pinned_bytes = [], 0, 0

    def queue(self, handle):
        return self.defaults[self.thread.device] if handle in (0, LEGACY) else self.queues[handle]

    def enqueue(self, handle, what, reads=(), writes=()):
        """Queue an operation on (address, size) ranges."""
        with self.lock:
            queue = self.queue(handle)
            default = self.defaults[queue.device]
            assert queue.device == self.thread.device, f"{what} is on a stream of another device"
            merge(queue.clock, self.finished)
            if queue is default:
                for other in self.queues.values():
                    if other.is_blocking and other.device == queue.device:
                        merge(queue.clock, other.clock)
            elif queue.is_blocking:
                merge(queue.clock, default.clock)
            tick = queue.clock[queue] = queue.clock.get(queue, 0) + 1
            new = [
                Access(start, start + size, ranges is writes, queue, tick, what)
                for ranges in (reads, writes)
                for start, size in ranges
            ]
            for a, b in itertools.product(self.accesses, new):
                conflicts = a.start < b.stop and b.start < a.stop and (a.writes or b.writes)
                if conflicts and queue.clock.get(a.queue, 0) < a.tick:
                    self.faults.append(f"nothing orders {what} after {a.what}")
            self.accesses += new
            return queue

    def wait(self, clock):
        """The host waits for all that `clock` covers."""
        with self.lock:
            self.waits += any(self.finished.get(queue, 0) < tick for queue, tick in clock.items())
            merge(self.finished, clock)
            if any(bytes_at(address, len(sent)).tobytes() != sent for address, sent, _, _ in self.sources):
                self.faults.append("pinned memory was overwritten before its copy had finished")
            self.sources = [source for source in self.sources if self.finished.get(source[2], 0) < source[3]]
            self.accesses = [access for access in self.accesses if self.finished.get(access.queue, 0) < access.tick]

    def finish(self):
        """Wait for everything, and give the faults."""
        for queue in (*self.defaults, *self.queues.values()):
            self.wait(queue.clock)
        return self.faults

    def reserve(self, size, device):
        """The address of new memory on a device, or with None of pinned memory. It is never unmapped."""
        memory = np.full(size + 256, 0x7F, np.uint8)
        address = -(-memory.ctypes.data // 256) * 256
        self.blocks.append(types.SimpleNamespace(start=address, stop=address + size, device=device, memory=memory))
        return address

    def block_at(self, address):
        return next((block for block in self.blocks if block.start <= address < block.stop), None)

    def copy(self, target, source, count, kind, handle):
        with self.lock:
            queue, block = self.enqueue(handle, "a copy", [(source, count)], [(target, count)]), self.block_at(source)
            assert self.block_at(target).device == queue.device and target + count <= self.block_at(target).stop
            assert block, "a copy from pageable memory may wait for the stream"
            assert block.device == {HOST_TO_DEVICE: None, DEVICE_TO_DEVICE: queue.device}[kind]
            assert source + count <= block.stop
            bytes_at(target, count)[:] = bytes_at(source, count)
            if kind == HOST_TO_DEVICE:
                self.sources.append((source, bytes_at(source, count).tobytes(), queue, queue.clock[queue]))

    def record(self, event, handle):
        if self.events[event].device != self.queue(handle).device:
            raise CUDARuntimeError("cudaErrorInvalidResourceHandle")
        with self.lock:
            self.events[event].clock = dict(self.enqueue(handle, "an event").clock)

    def follow(self, handle, event):
        with self.lock:
            merge(self.enqueue(handle, "a wait").clock, self.events[event].clock)

    def launch(self, function, blocks, _y, _z, threads, _ty, _tz, _shared, stream, pointers, _extra):
        """`cuLaunchKernel`, for a variant in place of a cubin. A buffer reaches to the end of its allocation."""
        from nbtensor_ops.cuda.language import AXES
        from nbtensor_ops.cuda.runtime.buffer import Buffer
        from nbtensor_ops.cuda.runtime.simulator import Simulator

        variant = self.functions[function.value]
        kinds = [dtype for _, dtype in variant.words()]
        words = (bytes_at(at, kind.itemsize).view(kind).item() for at, kind in zip(pointers, kinds, strict=False))
        arguments, reads, writes = [], [], []
        for form, dtype, is_written, _ in variant.parameters:
            value = tuple(itertools.islice(words, AXES)) if form == "numbers" else next(words)
            if form not in ("number", "numbers"):
                size = block.stop - value if (block := self.block_at(value)) else 0
                (writes if is_written else reads).append((value, size))
                value = Buffer(None, value, (size // dtype.itemsize,), dtype)
            arguments.append(value)
        with self.lock:
            self.enqueue(stream.value if stream else 0, variant.name, reads, writes)
            Simulator().load(variant)(blocks, threads, *arguments)
        return 0


machine = Machine()


class Device:
    compute_capability, attributes = "90", {"MultiProcessorCount": 132}

    def __init__(self, index):
        self.id = index

    def __enter__(self):
        self.previous, machine.thread.device = machine.thread.device, self.id

    def __exit__(self, *_):
        machine.thread.device = self.previous


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, -1) if null else (next(machine.handles), machine.thread.device)
        if not null:
            machine.queues[self.ptr] = Queue(self.device_id, not non_blocking)

    def use(self):
        assert self.device_id in (-1, machine.thread.device)
        machine.thread.streams[machine.thread.device] = self

    def __enter__(self):
        self.previous = get_current_stream()
        self.use()
        return self

    def __exit__(self, *_):
        self.previous.use()

    def synchronize(self):
        machine.wait(machine.queue(self.ptr).clock)

    def wait_event(self, event):
        machine.follow(self.ptr, event.ptr)


Stream.null = Stream(null=True)


def get_current_stream(device_id=-1):
    return machine.thread.streams.get(machine.thread.device if device_id == -1 else device_id, Stream.null)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.ptr, self.device, self.clock = next(machine.handles), machine.thread.device, {}
        machine.events[self.ptr] = self

    def record(self, stream=None):
        machine.record(self.ptr, (stream or get_current_stream()).ptr)

    def synchronize(self):
        machine.wait(self.clock)


class Memory:
    def __init__(self, size):
        self.ptr = machine.reserve(size, machine.thread.device)


class PinnedMemory:
    def __init__(self, size, flags=0):
        self.ptr = machine.reserve(size, None)
        machine.pinned_bytes += size


class Pooled:
    """Memory that is handed out again on the stream that asked for it as soon as it is dropped."""

    def __init__(self, size):
        self.free = machine.arenas.setdefault((machine.queue(get_current_stream().ptr), size), [])
        with machine.lock:
            self.ptr = self.free.pop() if self.free else size and machine.reserve(size, machine.thread.device)

    def __del__(self):
        self.free.append(self.ptr)


class Module:
    def load(self, variant):
        self.ptr = next(machine.handles)
        machine.functions[self.ptr] = variant

    def get_function(self, name):
        return self


class ndarray:
    def __init__(self, shape, dtype, memptr=None):
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.data = memptr or Pooled(math.prod(shape) * self.dtype.itemsize)
        self.extent = self.data.ptr, math.prod(shape) * self.dtype.itemsize
        self.values = bytes_at(*self.extent).view(dtype).reshape(shape)

    def swapaxes(self, a, b):
        turned = ndarray(self.shape, self.dtype, self.data)
        turned.values = self.values.swapaxes(a, b)
        return turned

    def fill(self, value):
        machine.enqueue(get_current_stream().ptr, "fill", writes=[self.extent])
        self.values[...] = value

    def get(self):
        with machine.lock:
            machine.wait(machine.enqueue(get_current_stream().ptr, "get", [self.extent]).clock)
            return self.values.copy()

    @property
    def __cuda_array_interface__(self):
        described = {"shape": self.shape, "typestr": self.dtype.str, "data": (self.data.ptr, False), "version": 3}
        return {**described, "stream": get_current_stream().ptr or LEGACY}

    def __dlpack_device__(self):
        return 2, machine.block_at(self.data.ptr).device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """The array serves as its own capsule."""
        if stream != -1 and (stream or LEGACY) != (get_current_stream().ptr or LEGACY):
            event = Event()
            event.record()
            machine.follow(stream or LEGACY, event.ptr)
        return self


def from_dlpack(array):
    with Device(array.__dlpack_device__()[1]):
        stream = get_current_stream().ptr or LEGACY
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 0), copy=None)
        except TypeError:
            return array.__dlpack__(stream=stream)


def asarray(array):
    interface = array.__cuda_array_interface__
    machine.wait(machine.queue(interface["stream"]).clock)
    memory = types.SimpleNamespace(ptr=interface["data"][0], owner=array)
    return ndarray(interface["shape"], interface["typestr"], memory)


def on_current_stream(function):
    def call(*arguments, out=None):
        result = function(*(x.values if isinstance(x, ndarray) else x for x in arguments))
        out = out or ndarray(result.shape, result.dtype)
        reads = [x.extent for x in arguments if isinstance(x, ndarray)]
        machine.enqueue(get_current_stream().ptr, function.__name__, reads, [out.extent])
        out.values[...] = result
        return out

    return call


matmul, cumsum = on_current_stream(np.matmul), on_current_stream(np.cumsum)
argsort = on_current_stream(lambda x, axis: np.argsort(x, axis, kind="stable"))


def ascontiguousarray(array):
    assert array.values.flags.c_contiguous
    return array


cuda = types.SimpleNamespace(
    Device=Device,
    Event=Event,
    Memory=Memory,
    MemoryPointer=lambda memory, offset: types.SimpleNamespace(ptr=memory.ptr + offset, mem=memory),
    Module=Module,
    PinnedMemory=PinnedMemory,
    Stream=Stream,
    UnownedMemory=lambda ptr, size, owner, device_id: types.SimpleNamespace(ptr=ptr, owner=owner),
    alloc=Pooled,
    get_current_stream=get_current_stream,
    runtime=types.SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        eventRecord=lambda event, stream: machine.record(event, stream),
        free=lambda ptr: None,
        getDevice=lambda: machine.thread.device,
        memcpyAsync=lambda *arguments: machine.copy(*arguments),
        memcpyDeviceToDevice=DEVICE_TO_DEVICE,
        memcpyHostToDevice=HOST_TO_DEVICE,
        pointerGetAttributes=lambda ptr: machine.block_at(ptr),
        streamSynchronize=lambda stream: machine.wait(machine.queue(stream).clock),
    ),
)
