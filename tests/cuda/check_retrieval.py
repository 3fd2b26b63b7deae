"""Ranking in several blocks, rare draws and `unique` on the GPU. The operator table is too small for these."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd
from nbtensor.operators.linalg import best_products

pytestmark = pytest.mark.usefixtures("gpu")


def assert_as_on_the_cpu(function, *arrays):
    results = []
    for ctx in (mx.gpu(), mx.cpu()):
        mx.random.seed(0)
        with nd.sparse.strict_mode():
            results.append(function(*[x.as_in_context(ctx) for x in arrays]))
    for got, want in zip(*results, strict=True):
        assert got.ctx == mx.gpu()
        np.testing.assert_array_equal(got.asnumpy(), want.asnumpy(), strict=True)


def test_blocks_of_scores_are_merged(monkeypatch):
    monkeypatch.setattr(best_products, "_BLOCK_ELEMENTS", 24)
    rng = np.random.default_rng(0)
    queries, items = (nd.array(rng.integers(-2, 3, (rows, 2))) for rows in (3, 30))
    seen = nd.array(rng.random((3, 30)) < [[0], [0.5], [0.95]]).tostype("csr")
    assert_as_on_the_cpu(lambda *x: nd.topk_dot(*x[:2], 4, x[2]), queries, items, seen)


def test_draws_for_a_row_that_has_seen_almost_all_the_weight():
    seen, weights = nd.array([[1, 0, 0, 1, 0, 0, 0]]).tostype("csr"), nd.array([1e30, 1, 2, 1e30, 0, 3, 1])
    assert_as_on_the_cpu(lambda *x: [nd.sample_negatives(*x[:2], 20, x[2])], seen, nd.zeros(1), weights)
    with pytest.raises(ValueError, match="nothing to draw"):
        nd.sample_negatives(nd.ones((1, 2), mx.gpu()).tostype("csr"), nd.zeros(1, mx.gpu()), 1)


@pytest.mark.parametrize(
    "values,dtype", [([2**53 + 1, -4, 2**53, -4], "int64"), ([np.nan, 1, 0, np.nan, 1], "float16"), ([], "float32")]
)
def test_unique(values, dtype):
    assert_as_on_the_cpu(lambda x: nd.unique(x, True, True), nd.array(values, dtype=dtype))
