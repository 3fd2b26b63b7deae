"""The result of a comparison indexes as a mask, and arrays of ids work in every place of a key."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, nd
from nbtensor.gluon import nn

VALUES = np.random.default_rng(0).integers(-9, 9, (3, 4, 2))
KEYS = [
    lambda x: x > 0,
    lambda x: x[:, :, 0] != x[:, :, 1],
    lambda x: x[:, 0, 0] >= 0,
    lambda x: (x > -5) * (x < 5),
    lambda x: (x < -5) | (x > 5),
    lambda x: ~((x > -5) & (x < 5)),
    lambda x: (x > 0).reshape(3, 8)[:, :4].copy(),
    lambda x: (x[:, :, 0].T > 0).T,
    lambda x: (x > 0)[:, 1, 1],
    lambda x: (slice(None), x[0, :, 0] < 0),
    lambda x: (..., x[0] < 0),
    lambda x: (x[:, 0, 0] > -99, slice(1, 3), 1),
    lambda x: x > 99,
]


def hybridized(function):
    block = nn.HybridLambda(lambda F, *args: function(*args))
    block.hybridize()
    return block


def written(x, key, value):
    y = x * 1
    y[key] = value
    return y


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("key", KEYS)
def test_comparisons_choose_as_in_numpy(key, dtype):
    for function in (lambda x: x[key(x)], lambda x: written(x, key(x), 20), lambda x: written(x, key(x), -x[key(x)])):
        for run in (function, hybridized(function)):
            assert run(nd.array(VALUES, dtype=dtype)).tolist() == function(VALUES).tolist()


def test_other_sources_of_masks():
    x = nd.array([5, np.nan, -2, 7])
    assert x[nd.contrib.isfinite(x)].tolist() == x[1 - nd.contrib.isnan(x)].tolist() == [5, -2, 7]
    assert x[nd.logical_not(x != 7)].tolist() == x[hybridized(lambda x: x > 6)(x)].tolist() == [7]
    assert x[(x < 0).astype("float64").as_in_context(mx.cpu(1))].tolist() == [-2]
    mask = x > 0
    mask[0] = 0
    assert x[mask].tolist() == [7]
    matrix = nd.array([[0, 3], [-1, 2]]).tostype("csr")
    assert matrix[matrix > 0].tolist() == [3, 2]


def test_numbers_made_from_comparisons_are_positions():
    table, x = nd.array([10, 20, 30]), nd.array([2, 0, 1])
    assert table[(x > 0).astype("int64")].tolist() == [20, 10, 20]
    assert table[(x > 0) + (x > 1)].tolist() == [30, 10, 20]
    assert table[:2][x > 0].tolist() == [20, 10, 20]  # cannot be a mask, and has a row for each answer
    ids = x > 0
    ids *= 2
    assert table[ids].tolist() == [30, 10, 30]
    ids = x > 0
    ids[:] = [1, 1, 0]
    assert table[ids].tolist() == [20, 20, 10]
    with pytest.raises(IndexError, match="mask of shape"):
        table[x[:2] > 0]


def test_gradients_pass_through_masks():
    x = nd.array([5, -1, 7])
    x.attach_grad()
    with autograd.record():
        loss = written(x, x > 6, 0).sum() + 10 * x[x > 0].sum()
    loss.backward()
    assert x.grad.tolist() == [11, 1, 10]


@pytest.mark.parametrize(
    "key",
    [
        lambda ids: (slice(None), ids),
        lambda ids: (..., ids),
        lambda ids: (ids, slice(None, None, -2), ids),
        lambda ids: (None, 1, ids.reshape(3, 1), ids),
        lambda ids: (slice(1, None), None, ids, 0),
    ],
)
def test_a_graph_reads_ids_afresh_in_any_place(key):
    calls = []
    block = hybridized(lambda x, ids: calls.append(1) or (x[key(ids)], written(x, key(ids), 20)))
    for ids in (np.array([1, 0, -1]), np.array([0, 0, 1])):
        got = block(nd.array(VALUES), nd.array(ids))
        assert [part.tolist() for part in got] == [VALUES[key(ids)].tolist(), written(VALUES, key(ids), 20).tolist()]
    assert len(calls) == 1
