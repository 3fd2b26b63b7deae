"""The result of a comparison indexes as a mask, and arrays of ids work in every place of a key."""

import copy
import pickle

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


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize(
    "key",
    [
        lambda xp, x: np.concatenate([x[:1] > 0, x[1:] < 0]) if xp is np else nd.concat(x[:1] > 0, x[1:] < 0, dim=0),
        lambda xp, x: xp.stack(*[[row > 0 for row in x]] if xp is np else [row > 0 for row in x]),
        lambda xp, x: xp.where(x > 0, x > 5, x < -5),
        lambda xp, x: (x > 5).max(axis=2),
        lambda xp, x: (x > -5).min(axis=2),
        lambda xp, x: (x > -5).prod(axis=2) if xp is nd else (x > -5).all(axis=2),
        lambda xp, x: (x > 0)[[0, 1, 2], [3, 0, 1], [1, 0, 1]],
        lambda xp, x: copy.deepcopy(x > 0),
        lambda xp, x: pickle.loads(pickle.dumps(x > 0)),
    ],
)
def test_masks_that_are_joined_reduced_or_copied_stay_masks(key, dtype):
    x = nd.array(VALUES, dtype=dtype)
    assert x[key(nd, x)].tolist() == VALUES[key(np, VALUES)].tolist()


def test_masks_from_topk_and_pick():
    x = nd.array([5, -1, 7])
    assert x[nd.topk(x, k=2, ret_typ="mask")].tolist() == [5, 7]
    assert x[nd.pick(nd.eye(3) > 0, nd.array([0, 0, 2]))].tolist() == [5, 7]


@pytest.mark.parametrize("labels", [[1, -1], [1, 1, 1], [-1, 1, -1, -1]])
def test_a_comparison_picks_one_of_two_columns_for_each_row_id(labels):
    scores, classes = np.arange(2 * len(labels)).reshape(-1, 2), (np.array(labels) > 0).astype(int)
    for rows in (np.arange(len(labels)), nd.arange(len(labels))):
        key, numpy_key = (rows, nd.array(labels) > 0), (np.arange(len(labels)), classes)
        assert nd.array(scores)[key].tolist() == scores[numpy_key].tolist()
        assert written(nd.array(scores), key, 9).tolist() == written(scores, numpy_key, 9).tolist()


def test_a_mask_becomes_positions_by_any_cast_or_by_holding_another_number():
    table = nd.array([10, 20, 30], dtype="int64")
    assert table[(table > 10).astype("int64", copy=False)].tolist() == [10, 20, 20]
    ids = table > 10
    ids[2] = 2
    assert table[ids].tolist() == [10, 20, 30]


def test_bits_of_floating_point_ids_are_refused():
    """As truth values, 4 & 1 would be 1."""
    with pytest.raises(mx.MXNetError, match="needs integers"):
        nd.array([4, 5]) & 1
    assert ((nd.array([4, 5]) > 4) ^ 1).tolist() == [1, 0]


def test_a_mask_stays_one_while_only_zeros_and_ones_are_written_to_it():
    def chosen(table, value):
        return table[written_in_place(table > 10, value)]

    def written_in_place(mask, value):
        mask[:2] = value
        return mask

    for run in (chosen, hybridized(chosen)):
        assert run(nd.array([10, 20, 30]), nd.array([1, 0])).tolist() == [10, 30]
        assert run(nd.array([10, 20, 30]), nd.array([2, 0])).tolist() == [30, 10, 20]


def test_a_cast_checks_a_mask_that_was_written_through_a_view():
    mask = nd.ones(2) > 0
    mask.reshape(2, 1)[0] = 300
    with pytest.raises(mx.MXNetError, match="does not fit"):
        mask.astype("uint8")
