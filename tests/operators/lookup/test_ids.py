"""An id names its own row, or is refused."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from nbtensor import nd, sym
from nbtensor.gluon import nn
from routes import ROUTES, value_and_gradient

TABLE = np.arange(12.0).reshape(3, 4)
ROWS, COLUMNS = (lambda ids: TABLE[ids]), (lambda ids: TABLE[range(3), ids])

# Each has the call, the size of the axis, and the result for ids in range.
LOOKUPS = {
    "Embedding": (lambda F, x, i: F.Embedding(i, x, 3, 4), 3, ROWS),
    "take": (lambda F, x, i: F.take(x, i), 3, ROWS),
    "take columns": (lambda F, x, i: F.take(x, i, axis=1), 4, lambda ids: TABLE[:, ids]),
    "pick": (lambda F, x, i: F.pick(x, i), 4, COLUMNS),
    "batch_take": (lambda F, x, i: F.batch_take(x, i), 4, COLUMNS),
}
LABELLED = {
    "one_hot": lambda F, x, i: x * F.one_hot(i, 4),
    "SoftmaxOutput": lambda F, x, i: F.SoftmaxOutput(x, i),
    "SoftmaxOutput ignoring": lambda F, x, i: F.SoftmaxOutput(x, i, use_ignore=True, ignore_label=255),
    "SVMOutput": lambda F, x, i: F.SVMOutput(x, i),
    "softmax_cross_entropy": lambda F, x, i: F.softmax_cross_entropy(x, i),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_only_the_padding_may_be_out_of_range(name, dtype, route):
    call, size, reference = LOOKUPS[name]
    got, _ = value_and_gradient(route, call, nd.array(TABLE), nd.array([size - 1, -1, 1], dtype=dtype))
    assert_array_equal(got, reference([size - 1, 0, 1]))
    for bad in (size, -2):
        with pytest.raises(IndexError, match=f"position 1 is {bad}.*out of range"):
            value_and_gradient(route, call, nd.array(TABLE), nd.array([0, bad, 1], dtype=dtype))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("bad", [4, -2])
@pytest.mark.parametrize("name", LABELLED)
def test_an_unknown_class_is_refused(name, bad, route):
    with pytest.raises(IndexError, match=f"position 2 is {bad}.*out of range"):
        value_and_gradient(route, LABELLED[name], nd.array(TABLE), nd.array([0, 3, bad]))


@pytest.mark.parametrize("route", ROUTES)
def test_an_ignored_label_may_lie_anywhere_and_its_scores_be_anything(route):
    scores = nd.array([[0, 0, 0, 0], [np.nan, 1, 2, np.inf], [0, 0, 0, 0]])
    _, grad = value_and_gradient(route, LABELLED["SoftmaxOutput ignoring"], scores, nd.array([1, 255, -1]))
    assert_allclose(grad, [[0.25, -0.75, 0.25, 0.25], [0] * 4, [0.25] * 4])


@pytest.mark.parametrize("operator", [sym.take, sym.pick])
def test_a_saved_graph_names_a_mode_only_if_one_was_asked_for(operator):
    plain, clipping = (operator(sym.var("x"), sym.var("i"), axis=1, **mode).tojson() for mode in ({}, {"mode": "clip"}))
    assert "mode" not in json.loads(plain)["nodes"][-1]["attrs"]
    (got,) = sym.load_json(clipping).eval(x=nd.array([[5, 6]]), i=nd.array([9]))
    assert got.asscalar() == 6


def tall_table(rows, stored):
    return nd.sparse.row_sparse_array((np.ones((1, 1), "float32"), [stored]), shape=(rows, 1))


@pytest.mark.parametrize("dtype,first", [("float16", 2**11), ("float32", 2**24), ("float64", 2**53)])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: nd.Embedding(i, x, len(x), 1, sparse_grad=True),
        lambda x, i: nd.take(x, i),
        lambda x, i: nd.take(x, i, mode="clip"),
        lambda x, i: nd.sparse.retain(x, i).data,
        lambda x, i: x[i],
    ],
)
def test_a_float_that_may_have_been_rounded_is_no_id(call, dtype, first):
    table = tall_table(2 * first, first - 1)
    assert call(table, nd.array([first - 1], dtype=dtype)).asscalar() == 1
    with pytest.raises(ValueError, match=f"rounded, since {dtype} .*int64"):
        call(table, nd.array([0, first], dtype=dtype))


def test_rounding_matters_wherever_it_could_change_the_result():
    huge, small = nd.array([2.0**30]), nd.array([1, 2, 3])
    assert nd.take(small, huge, mode="clip").asscalar() == 3
    bag, half = nn.EmbeddingBag(3000, 1), nd.array([2500], dtype="float16")
    bag.initialize()
    for call in (
        lambda: nd.take(small, huge, mode="wrap"),
        lambda: bag(half.reshape((1, 1))),
        lambda: nd.ones(3000)[-half],
        lambda: nd.one_hot(half, 3000),
        lambda: nd.SequenceMask(nd.ones((3000, 1)), half, True),
        lambda: nd.softmax(nd.ones((1, 3000)), half, use_length=True),
        lambda: nd.CTCLoss(nd.ones((1, 1, 3000)), half.reshape((1, 1))),
    ):
        with pytest.raises(ValueError, match="may have been rounded"):
            call()


def test_unsigned_ids_never_turn_negative():
    x, largest = nd.arange(7), nd.array(np.array([2**64 - 1], "uint64"), dtype="uint64")
    assert nd.take(x, largest, mode="wrap").asscalar() == (2**64 - 1) % 7
    assert nd.take(x, largest, mode="clip").asscalar() == 6
    for call in (lambda: nd.take(x, largest), lambda: x[largest]):
        with pytest.raises(IndexError, match=str(2**64 - 1)):
            call()


def test_rounded_ids_are_refused_on_the_host_too():
    ids, size, store = nd.array([2**24]), 2**25, mx.kv.create()
    store.init("table", tall_table(size, 0))
    wide = nd.sparse.zeros("csr", (1, size))
    for call in (
        lambda: store.row_sparse_pull("table", out=tall_table(size, 0), row_ids=ids),
        lambda: nd.sparse.row_sparse_array((np.ones((1, 1)), ids), shape=(size, 1)),
        lambda: tall_table(size, 0)[ids.asnumpy()],
        lambda: wide[[0], ids],
    ):
        with pytest.raises(ValueError, match="may have been rounded"):
            call()
