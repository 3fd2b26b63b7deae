"""The runtime of a real GPU, on a mock CuPy that notes unordered accesses. `test_simulated.py` runs this."""

import contextlib
import importlib
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mock_cupy as cupy
import nbtensor as mx
from nbtensor import gluon, nd
from nbtensor.core import context
from nbtensor_ops.cuda.kernel import KERNELS
from nbtensor_ops.cuda.runtime.backend import DeviceBackend
from nbtensor_ops.cuda.runtime.simulator import Simulator

GPU, SEGMENTS, SEGMENT = mx.gpu(), 4, 1024
STREAMS = {
    "default": contextlib.nullcontext,
    "blocking": cupy.Stream,
    "non-blocking": lambda: cupy.Stream(non_blocking=True),
}
every_stream = pytest.mark.parametrize("stream", STREAMS.values(), ids=STREAMS)


@pytest.fixture(scope="module")
def runtime():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        gpu, uploads = (importlib.import_module(f"nbtensor_ops.cuda.runtime.{name}") for name in ("gpu", "uploads"))
        patch.setattr(gpu, "cubin_of", lambda variant, architecture: variant)
        patch.setattr(gpu, "load_driver", lambda: types.SimpleNamespace(cuLaunchKernel=cupy.machine.launch))
        for name, value in {"SEGMENTS": SEGMENTS, "SEGMENT_BYTES": SEGMENT, "WORTH_OVERLAPPING": 300}.items():
            patch.setattr(uploads, name, value)
        for index in range(2):
            patch.setitem(context._gpu_backends, mx.gpu(index), DeviceBackend(gpu.Gpu.__new__(gpu.Gpu)))
        yield


@pytest.fixture(autouse=True)
def machine(runtime):
    """Both devices start anew, but as the same objects, since cached plans refer to them."""
    for index in range(2):
        device = context.device_of(mx.gpu(index))
        device.__init__(index)
        vars(device).update({name: getattr(Simulator, name) for name in ("warp", "block", "span", "max_blocks")})
    for kernel in KERNELS:  # a loaded kernel holds its device's stream
        kernel.clear()
    cupy.machine.faults.clear()
    yield cupy.machine
    assert cupy.machine.finish() == []


def filled(value):
    array = cupy.ndarray((3,), "float32")
    array.fill(value)
    return array


def by_interface(array, **changes):
    return types.SimpleNamespace(owner=array, __cuda_array_interface__={**array.__cuda_array_interface__, **changes})


def test_the_mock_notes_what_is_unordered(machine):
    with cupy.Stream():
        array = filled(1)
    with cupy.Stream():
        array.get()
    pinned, target = cupy.PinnedMemory(8), cupy.Memory(8)
    machine.copy(target.ptr, pinned.ptr, 8, cupy.HOST_TO_DEVICE, 0)
    cupy.bytes_at(pinned.ptr, 8)[:] = 0
    assert [fault.split()[0] for fault in machine.finish()] == ["nothing", "pinned"]
    machine.faults.clear()


def train(ctx):
    """Uses launches, the mailbox, and CuPy's products, sort and running sums."""
    mx.random.seed(0)
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Embedding(9, 2, sparse_grad=True), gluon.nn.Dense(2, in_units=2))
    net.initialize(mx.init.Xavier(), ctx=ctx)
    step = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1}).compile(lambda ids: net(ids).square())
    for ids in ([1, 5, 1], [2, 5, 8], [0, 1, 2]):
        step(nd.array(ids, ctx=ctx), batch_size=3)
    table = net[0].weight.data()
    return nd.dot(table.tostype("csr"), nd.sort(table, axis=0).T[:, :2]).asnumpy()


def test_all_work_is_on_our_stream_and_the_callers_stays_current(machine):
    default = dict(machine.defaults[0].clock)
    with cupy.Stream(non_blocking=True) as own:
        assert_allclose(train(GPU), train(mx.cpu()), 1e-4, 1e-6)
        with pytest.raises(IndexError):
            nd.Embedding(nd.array([7], ctx=GPU), nd.ones((2, 2), GPU), 2, 2)
        assert cupy.get_current_stream() is own
    assert machine.queue(own.ptr).clock == {} and machine.defaults[0].clock == default
    assert not any(queue is machine.queue(own.ptr) for queue, _ in machine.arenas)


def test_threads_share_the_stream_and_the_ring():
    base = nd.ones(1, GPU)

    def work(number):
        with cupy.Stream(non_blocking=True) as own:
            parts = [nd.array(np.full(100, number + k), GPU, "float32") for k in range(8)]
            total = parts[0][:1] + parts[-1][-1:] + base
            assert cupy.get_current_stream() is own
            return parts, total

    with ThreadPoolExecutor(4) as pool:
        for number, (parts, total) in enumerate(pool.map(work, range(4))):
            assert [set(part.asnumpy()) for part in parts] == [{number + k} for k in range(8)]
            assert total.asscalar() == 2 * number + 8


@pytest.mark.parametrize("size", [3, 100, 300])
def test_an_upload_waits_for_no_kernel_and_frees_its_array_at_once(machine, size):
    batch, waits = np.arange(size, dtype="float32"), machine.waits
    nd.array(-batch, GPU)[:1] + 1  # the next upload gets the memory that this queued kernel reads
    uploaded, expected = nd.array(batch, GPU), batch.copy()
    batch[:] = -1
    assert machine.waits == waits
    assert_array_equal(uploaded.asnumpy(), expected)


def test_a_long_upload_crosses_the_bus_beside_queued_kernels(machine):
    nd.ones(3, GPU)
    ours = machine.queue(context.device_of(GPU).stream.ptr)
    nd.array(np.ones(200, "float32"), GPU)
    ((_, _, bus, _),) = machine.sources
    assert bus is not ours and bus.clock.get(ours, 0) == 0


def test_pinned_memory_is_bounded_and_reused_only_once_it_has_been_read(machine):
    rng, pinned = np.random.default_rng(0), machine.pinned_bytes
    sizes = [*rng.integers(1, 2 * SEGMENT, 40), 3 * SEGMENTS * SEGMENT + 1]
    batches = [rng.integers(0, 256, size, "uint8") for size in sizes]
    uploaded = [nd.array(batch, GPU, "uint8") for batch in batches]
    assert machine.pinned_bytes == pinned
    for array, batch in zip(uploaded, batches, strict=True):
        assert_array_equal(array.asnumpy(), batch)


@every_stream
@pytest.mark.parametrize("take", [cupy.from_dlpack, cupy.asarray, lambda x: x.to_dlpack_for_read()])
def test_a_consumer_sees_what_we_have_queued(stream, take):
    with stream():
        assert take(nd.ones(3, GPU) + 1).get().tolist() == [2] * 3


class OldProducer:
    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@every_stream
@pytest.mark.parametrize("offer", [lambda array: array, OldProducer, by_interface])
def test_we_see_what_a_producer_has_queued_with_no_wait_of_the_host(machine, stream, offer):
    waits = machine.waits
    with stream():
        result = nd.from_dlpack(offer(filled(4))) + 1
    assert machine.waits == waits
    assert result.asnumpy().tolist() == [5] * 3


def test_a_producer_with_a_stream_that_cupy_does_not_know_is_told_ours():
    with cupy.Stream(non_blocking=True) as private:
        array = filled(4)

    def export(**options):
        assert options["stream"] == context.device_of(GPU).stream.ptr
        with private:
            return array.__dlpack__(**options)

    producer = types.SimpleNamespace(__dlpack__=export, __dlpack_device__=array.__dlpack_device__)
    assert nd.from_dlpack(producer).asnumpy().tolist() == [4] * 3


@pytest.mark.parametrize("stream", ["default", "blocking"])
@pytest.mark.parametrize("route", ["dlpack", "interface", "import"])
def test_a_shared_array_stays_in_order_after_the_exchange(stream, route):
    if route == "import":
        view = filled(1)
        x = nd.from_dlpack(view)
    else:
        x = nd.ones(3, GPU)
        view = cupy.from_dlpack(x) if route == "dlpack" else cupy.asarray(x)
    with STREAMS[stream]():
        x += 1
        assert view.get().tolist() == [2] * 3
        view.fill(7)
        assert (x + 1).asnumpy().tolist() == [8] * 3
        view.fill(9)
        nd.waitall()
    with cupy.Stream(non_blocking=True):
        assert view.get().tolist() == [9] * 3


def test_memory_that_is_copied_may_be_reused_by_its_owner_at_once():
    with cupy.Stream(non_blocking=True):
        array = filled(4)
        copy = nd.from_dlpack(by_interface(array, data=(array.data.ptr, True)))
        array.fill(0)
    assert copy.asnumpy().tolist() == [4] * 3


def test_two_gpus():
    there = (nd.ones(3, GPU) + 1).as_in_context(mx.gpu(1)) + 1
    assert cupy.machine.block_at(there._data.address).device == 1
    assert there.copyto(nd.zeros(3, GPU)).asnumpy().tolist() == [3] * 3
    with cupy.Device(1):
        array = filled(4)
    with cupy.Stream(non_blocking=True) as own:  # of GPU 0, and yet the array's interface names it
        assert (nd.from_dlpack(array) + there).asnumpy().tolist() == [7] * 3
        assert (cupy.cuda.runtime.getDevice(), cupy.get_current_stream()) == (0, own)
