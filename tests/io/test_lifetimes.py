"""Iterators and loaders across a fork, and after they are dropped."""

import bz2
import contextlib
import gc
import gzip
import lzma
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref

import numpy as np
import pytest

import nbtensor as mx
from nbtensor.gluon.data import DataLoader, SimpleDataset
from nbtensor.io import CSVIter, LibSVMIter, NDArrayIter, PrefetchingIter, ResizeIter, fetching, text

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
ROWS = np.random.default_rng(0).integers(1, 2**24, 30_001).tolist()  # too many for a decompressor's buffer
SIZE = 1000


def succeeds_in_a_child(action):
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)  # ends a hang
        try:
            action()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def numbers(batch):
    if isinstance(batch, mx.io.DataBatch):
        return batch.data[0].asnumpy().ravel()[: SIZE - batch.pad].tolist()
    return batch.asnumpy().tolist()


def check_both_read_the_rest(batches):
    first = numbers(next(batches))

    def read_the_rest():
        assert first + [number for batch in batches for number in numbers(batch)] == ROWS

    assert succeeds_in_a_child(read_the_rest)
    read_the_rest()


@pytest.fixture
def open_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 4096)

    def open_rows(kind, pack=bytes):
        line = "{}\n" if kind is CSVIter else "0 0:{}\n"
        (tmp_path / "rows").write_bytes(pack("".join(map(line.format, ROWS)).encode()))
        return kind(tmp_path / "rows", 1, batch_size=SIZE)

    return open_rows


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda data: bz2.compress(data, 1), lzma.compress])
@pytest.mark.parametrize("kind", [CSVIter, LibSVMIter])
def test_parent_and_child_each_read_the_rest_of_a_file(open_rows, kind, pack):
    check_both_read_the_rest(open_rows(kind, pack))


def test_a_child_may_not_read_its_parents_pipe(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 4096)
    (tmp_path / "rows").write_text("".join(map("{}\n".format, ROWS)))
    with subprocess.Popen(["cat", tmp_path / "rows"], stdout=subprocess.PIPE) as writer:
        batches = CSVIter(f"/dev/fd/{writer.stdout.fileno()}", 1, batch_size=SIZE)

        def is_refused():
            with pytest.raises(mx.MXNetError, match="forked child"):
                list(batches)

        assert succeeds_in_a_child(is_refused)
        assert [number for batch in batches for number in numbers(batch)] == ROWS


class Slow(ResizeIter):
    def next(self):
        batch = super().next()
        time.sleep(0.005)  # so that a fork comes in the middle of a batch
        return batch


@pytest.mark.parametrize("depth", [1, 2])
def test_prefetching_goes_on_in_the_middle_of_an_epoch(open_rows, depth):
    batches = Slow(open_rows(CSVIter), 31)
    for _ in range(depth):
        batches = PrefetchingIter(batches)
    check_both_read_the_rest(batches)


def test_a_fork_does_not_wait_for_ever_for_a_batch(monkeypatch):
    monkeypatch.setattr(fetching, "FORK_PATIENCE", 0.01)
    parent, permits = os.getpid(), threading.Semaphore(1)

    class Waiting(NDArrayIter):
        def next(self):
            assert os.getpid() != parent or permits.acquire(timeout=120)
            return super().next()

    def start_again():
        with pytest.raises(mx.MXNetError, match=r"forked .* call reset"):
            next(batches)
        batches.reset()
        assert list(map(numbers, batches)) == [[0], [1]]

    batches = PrefetchingIter(Waiting(np.arange(2)))
    next(batches)
    assert succeeds_in_a_child(start_again)
    permits.release(2)
    assert list(map(numbers, batches)) == [[1]]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "thread_pool": True}])
def test_parent_and_child_each_finish_a_loaders_pass(options):
    check_both_read_the_rest(iter(DataLoader(SimpleDataset(ROWS), SIZE, **options)))
    assert not multiprocessing.active_children()


def test_a_child_that_exits_leaves_its_parents_workers():
    script = """if True:
        import os, sys
        from nbtensor.gluon.data import DataLoader
        batches = iter(DataLoader(list(range(40)), 2, num_workers=2))
        next(batches)
        if not os.fork():
            sys.exit()
        os.wait()
        print(len(list(batches)))
    """
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("19\n", "")


@pytest.mark.parametrize("kind", [CSVIter, LibSVMIter, NDArrayIter])
@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: ResizeIter(inner, 9), PrefetchingIter])
def test_a_dropped_iterator_is_freed_without_the_collector(open_rows, kind, wrap):
    gc.collect()
    gc.disable()
    try:
        threads, descriptors = set(threading.enumerate()), set(os.listdir("/dev/fd"))
        inner = NDArrayIter(np.array(ROWS)) if kind is NDArrayIter else open_rows(kind, gzip.compress)
        batches, reference = wrap(inner), weakref.ref(inner)
        next(batches)
        started = set(threading.enumerate()) - threads
        del inner, batches
        for thread in started:
            thread.join(60)
        assert reference() is None and not any(thread.is_alive() for thread in started)
        assert set(os.listdir("/dev/fd")) <= descriptors
    finally:
        gc.enable()


def test_a_dropped_pass_of_a_loader_ends_its_threads():
    threads = set(threading.enumerate())
    batches = iter(DataLoader(ROWS, 10, num_workers=2, thread_pool=True))
    next(batches)
    started = set(threading.enumerate()) - threads
    del batches
    for thread in started:
        thread.join(60)
    assert started and not any(thread.is_alive() for thread in started)


def test_a_prefetcher_that_has_raised_is_freed_without_the_collector():
    class Failing(NDArrayIter):
        is_failing = True

        def next(self):
            if self.is_failing:
                raise OSError("the disk is gone")
            return super().next()

    gc.disable()
    try:
        batches = PrefetchingIter(Failing(np.arange(4), batch_size=2))
        with pytest.raises(OSError, match="the disk is gone"):
            batches.next()
        batches.iters[0].is_failing = False
        with pytest.raises(mx.MXNetError, match="call reset"):
            batches.next()
        batches.reset()
        assert [batch.data[0].tolist() for batch in batches] == [[0, 1], [2, 3]]
        batches.reset()
        batches.iters[0].is_failing = True
        reference = weakref.ref(batches)
        with contextlib.suppress(OSError):
            batches.next()
        del batches
        assert reference() is None
    finally:
        gc.enable()
