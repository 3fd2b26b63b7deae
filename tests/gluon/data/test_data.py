import multiprocessing
import os
import threading

import numpy as np
import pytest
from scipy import sparse

import nbtensor as mx
from nbtensor import nd
from nbtensor.gluon import data

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
X = np.random.RandomState(0).rand(11, 4) * (np.random.RandomState(1).rand(11, 4) < 0.5)
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "thread_pool": True}]


def numbers(count=10):
    return data.SimpleDataset(list(range(count)))


def test_dataset_operations():
    assert [list(numbers().shard(3, index)) for index in range(3)] == [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]
    assert list(numbers().filter(lambda x: x % 3 == 0).take(3)) == [0, 3, 6]
    assert len(numbers().take(None)) == len(numbers().take(99)) == 10
    pairs = data.ArrayDataset([1, 2], [10, 20])
    assert list(pairs.transform(lambda a, b: a + b)) == [11, 22]
    assert list(pairs.transform_first(lambda a: -a)) == [(-1, 10), (-2, 20)]
    calls = []
    pairs.transform_first(calls.append)
    pairs.transform_first(calls.append, lazy=False)
    assert calls == [1, 2]


@pytest.mark.parametrize(
    ("last", "passes"),
    [("keep", [[[0, 1], [2]]] * 2), ("discard", [[[0, 1]]] * 2), ("rollover", [[[0, 1]], [[2, 0], [1, 2]]])],
)
def test_last_batch(last, passes):
    sampler = data.BatchSampler(data.SequentialSampler(3), 2, last)
    for expected in passes:
        assert len(sampler) == len(expected)
        assert list(sampler) == expected


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("by_example", [False, True])
def test_shuffled_batches_keep_dtypes_and_storage(workers, by_example):
    fields = X, nd.array(X), nd.arange(11), list(range(11)), sparse.coo_matrix(X), nd.array(X).tostype("csr")
    dataset = data.ArrayDataset(*fields).take(11)
    loader = data.DataLoader(dataset.transform(lambda *x: x) if by_example else dataset, 5, True, **workers)
    np.random.seed(4)
    orders = np.split(np.random.permutation(11), [5, 10])
    np.random.seed(4)
    for batch, rows in zip(loader, orders, strict=True):
        assert [x.stype for x in batch] == ["default"] * 4 + ["csr"] * 2
        assert [np.dtype(x.dtype).name[-2:] for x in batch] == ["64", "32", "32", "64", "64", "32"]
        for found, expected in zip(batch, [X[rows], X[rows], rows, rows, X[rows], X[rows]], strict=True):
            assert found.shape == expected.shape
            np.testing.assert_allclose(found.asnumpy(), expected, 1e-6)


@pytest.mark.parametrize("workers", WORKERS)
def test_pinned_batches(workers):
    dataset = data.ArrayDataset(sparse.csr_matrix(X), [{"id": row} for row in range(11)])
    ((rows, named),) = data.DataLoader(dataset, 11, pin_memory=True, pin_device_id=1, **workers)
    assert rows.context == named["id"].context == mx.cpu_pinned(1)
    assert rows.stype == "csr" and np.array_equal(rows.asnumpy(), X)


def test_a_subclass_keeps_its_own_lookup():
    class Doubled(data.ArrayDataset):
        def __getitem__(self, index):
            return {"x": 2 * super().__getitem__(index)}

    (batch,) = data.DataLoader(Doubled(X), 11)
    assert np.array_equal(batch["x"], 2 * X)


def test_workers_compute_after_the_parent_has():
    big = nd.ones((300, 300))
    dataset = numbers(4).transform(lambda i: nd.dot(big, big * i).mean())
    assert dataset[1].asscalar() == pytest.approx(300)
    found = [x.asscalar() for x in data.DataLoader(dataset, 1, num_workers=2)]
    assert found == pytest.approx([0, 300, 600, 900])


def test_random_transforms_differ_by_batch_and_epoch_but_not_by_worker_count():
    def draws(workers):
        mx.random.seed(1)
        dataset = numbers(4).transform(lambda _: (np.random.rand(), nd.random.uniform()))
        loader = data.DataLoader(dataset, 1, num_workers=workers)
        return [x.asscalar() for _ in range(2) for batch in loader for x in batch]

    found = draws(1)
    assert len(set(found)) == 16
    assert found == draws(3)


@pytest.mark.parametrize("workers", WORKERS)
def test_an_error_arrives_at_its_batch(workers):
    batches = iter(data.DataLoader(numbers().transform(lambda x: 1 / (x - 3)), 2, **workers))
    assert next(batches).asnumpy().tolist() == [-1 / 3, -1 / 2]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert not multiprocessing.active_children()


def test_dead_slow_and_abandoned_workers():
    with pytest.raises(mx.MXNetError, match="exit code 7"):
        list(data.DataLoader(numbers().transform(lambda _: os._exit(7)), 2, num_workers=1))
    with pytest.raises(mx.MXNetError, match="timeout"):
        list(data.DataLoader(numbers().transform(lambda _: threading.Event().wait()), 2, num_workers=1, timeout=0.05))
    next(iter(data.DataLoader(numbers(), 2, num_workers=2)))
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: data.ArrayDataset(X, X[1:]), "one length"),
        (lambda: numbers().shard(2, 2), "num_shards"),
        (lambda: data.DataLoader(numbers()), "batch_size"),
        (lambda: data.DataLoader(numbers(), 0), "batch_size"),
        (lambda: data.DataLoader(numbers(), 2, last_batch="pad"), "last_batch"),
        (lambda: data.DataLoader(numbers(), 2, True, data.SequentialSampler(3)), "shuffle"),
        (lambda: data.DataLoader(numbers(), 2, batch_sampler=[[0]]), "batch_sampler"),
        (lambda: list(data.DataLoader([[1], [1, 2]], 2)), "rectangular"),
        (lambda: list(data.DataLoader([sparse.eye(2)] * 2, 2)), "single rows"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(mx.MXNetError, match=message):
        call()
