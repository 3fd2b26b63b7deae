import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd


def pulled(store, key, shape=2):
    out = nd.zeros(shape)
    store.pull(key, out)
    return out.asnumpy().tolist()


@pytest.fixture
def store():
    store = mx.kv.create("local")
    store.init([3, "b"], [nd.ones(2), nd.full(2, 2)])
    store.init("table", nd.array([[1], [0], [3]]).tostype("row_sparse"))
    return store


def test_a_push_sums_and_without_an_optimizer_replaces(store):
    store.push([3, "b"], [[nd.ones(2, mx.cpu(i)) for i in range(3)], nd.full(2, 7)])
    assert (pulled(store, 3), pulled(store, "b")) == ([3, 3], [7, 7])
    assert (store.rank, store.num_workers, store.type) == (0, 1, "local")


def test_an_optimizer_or_a_function_takes_the_push(store):
    store.set_optimizer(mx.optimizer.SGD(learning_rate=0.5, wd=1))
    store.push("table", nd.array([[0], [2], [0]]).tostype("row_sparse"))
    assert pulled(store, "table", (3, 1)) == [[1], [-1], [3]]
    store._set_updater(lambda key, pushed, stored: stored.__iadd__(key * pushed))
    value = nd.ones(2)
    store.pushpull(3, value)
    assert value.asnumpy().tolist() == [4, 4]


def test_row_sparse_pull_gives_each_row_once_even_if_absent(store):
    outs = [nd.sparse.zeros("row_sparse", (3, 1)) for _ in range(2)]
    store.row_sparse_pull("table", outs, row_ids=[nd.array([[2, 1], [2, 2]]), nd.array([])])
    assert [out.indices.asnumpy().tolist() for out in outs] == [[1, 2], []]
    store.pull("table", outs[0])
    assert outs[0].data.asnumpy().tolist() == [[0], [3]]
    store.pull("table", outs[0], ignore_sparse=False)
    assert outs[0].asnumpy().tolist() == [[1], [0], [3]]


def test_init_can_draw_the_values(store):
    store.init(7, nd.sparse.zeros("row_sparse", (2, 1)), mx.init.Constant(4))
    assert pulled(store, 7, (2, 1)) == [[4], [4]]


def rows_of(store, ids):
    store.row_sparse_pull("table", nd.sparse.zeros("row_sparse", (3, 1)), row_ids=nd.array(ids))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda store: store.init([4, 3], [nd.zeros(2)] * 2), "already"),
        (lambda store: store.push([3, 4], [nd.zeros(2)] * 2), "key 4"),
        (lambda store: store.push([3, "b"], [nd.zeros(2), nd.zeros(5)]), "'b' has shape"),
        (lambda store: store.push(3, np.zeros(2)), "NDArray"),
        (lambda store: rows_of(store, [3]), "row id 3"),
        (lambda store: rows_of(store, [np.nan]), "row id nan"),
        (lambda store: store.save_optimizer_states("states"), "no optimizer"),
        (lambda store: store.set_gradient_compression({"type": "2bit"}), "compression"),
        (lambda store: mx.kv.create("dist_async"), "dist_async"),
    ],
)
def test_bad_input_changes_nothing(store, attempt, message):
    with pytest.raises(mx.MXNetError, match=message):
        attempt(store)
    store.init(4, nd.zeros(2))
    assert pulled(store, 3) == [1, 1]
