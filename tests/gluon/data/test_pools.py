import multiprocessing
import threading
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest

import nbtensor as mx
from nbtensor.gluon import data
from nbtensor.gluon.data import dataloader

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
SHARED, BATCHES = mx.Context("cpu_shared", 0), [[2, 0], [1]]


def stack_shared(examples):
    return mx.nd.stack(*examples, out=mx.nd.empty((len(examples), 1), SHARED))


@pytest.mark.parametrize(("prefetch", "is_pinned"), [(0, False), (5, True)])
def test_a_loader_on_a_pool_of_processes(prefetch, is_pinned):
    examples = [mx.nd.array([value]) for value in (10, 11, 12)]
    with multiprocessing.get_context("fork").Pool(2, dataloader._worker_initializer, [examples]) as pool:
        batches = dataloader._MultiWorkerIter(pool, stack_shared, BATCHES, is_pinned, 1, prefetch=prefetch)
        found = [(batch.asnumpy().tolist(), batch.ctx) for batch in batches]
    ctx = mx.cpu_pinned(1) if is_pinned else SHARED
    assert found == [([[12], [10]], ctx), ([[11]], ctx)] and len(batches) == 2


def test_a_loader_on_a_pool_of_threads():
    options, release = {"worker_fn": dataloader._thread_worker_fn, "dataset": "abc"}, threading.Event()
    with ThreadPool(1) as pool:
        assert list(dataloader._MultiWorkerIter(pool, "".join, BATCHES, **options)) == ["ca", "b"]
        with pytest.raises(mx.MXNetError, match="timeout"):
            dataloader._MultiWorkerIter(pool, lambda _: release.wait(), BATCHES, timeout=0.01, **options).next()
        release.set()


def test_refresh_begins_the_next_pass_and_clean_drops_it():
    values, others = np.zeros(2), set(multiprocessing.active_children())
    loader = data.DataLoader(values, 2, num_workers=1)

    def first_values():
        return [batch[0].asscalar() for batch in loader]

    for value in (1, 2):
        values[:] = value
        loader.refresh()
    values[:] = 3
    assert len(set(multiprocessing.active_children()) - others) == 1
    assert (first_values(), first_values()) == ([2], [3])
    loader.refresh()
    loader.clean()
    values[:] = 4
    assert set(multiprocessing.active_children()) <= others and first_values() == [4]
