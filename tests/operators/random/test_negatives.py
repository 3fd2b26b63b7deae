"""`sample_negatives` against the exact distribution."""

import numpy as np
import pytest
import scipy.stats

import nbtensor as mx
from nbtensor import gluon, nd


def ids(values):
    return nd.array(values, dtype="int64")


def draw(seen, rows, count, weights=None):
    weights = None if weights is None else nd.array(weights, dtype="float64")
    return nd.sample_negatives(nd.array(seen).tostype("csr") * 0, ids(rows), count, weights).asnumpy()


@pytest.mark.parametrize("seed", range(30))
def test_draws_follow_the_unseen_weights(seed):
    mx.random.seed(seed)
    rng = np.random.default_rng(seed)
    columns, count = rng.choice([1, 2, 7, 16, 37]), 4000
    seen, free = rng.random((3, columns)) < [[0], [0.5], [0.9]], rng.integers(columns)
    weights = rng.integers(0, 4, columns) * 1.0 if seed % 3 else np.ones(columns)
    seen[:, free], weights[free] = False, 1
    if seed % 3 == 2:  # a difference of running totals would leave nothing of the others
        seen[0] = seen[1] = seen[1] & seen[2]
        weights[seen[0]] = 1e30
    rows = [2, 0, 1, 2]
    for row, drawn in zip(rows, draw(seen, rows, count, weights if seed % 3 else None), strict=True):
        wanted, found = weights * ~seen[row], np.bincount(drawn, minlength=columns)
        assert not found[wanted == 0].any()
        if np.count_nonzero(wanted) > 1:
            assert scipy.stats.chisquare(found[wanted > 0], wanted[wanted > 0] / wanted.sum() * count).pvalue > 1e-4


def test_the_smallest_weight_is_found_beside_the_largest():
    assert set(draw([[1, 0, 0, 1, 0]], [0], 50, [1e300, 0, 5e-324, 1e300, 0]).flat) == {2}


def test_uniform_draws_cost_nothing_for_each_column_and_favour_none():
    mx.random.seed(0)
    columns = 3 * 2**61  # a remainder of 63 random bits would fall in the first third half of the time
    seen = nd.sparse.csr_matrix(([1], [5], [0, 1]), shape=(1, columns))
    drawn = nd.sample_negatives(seen, ids([0]), 9000).asnumpy()
    assert np.mean(drawn < columns // 3) == pytest.approx(1 / 3, abs=0.02) and drawn.min() >= 0


@pytest.mark.parametrize("weights", [None, [1, 2]])
@pytest.mark.parametrize("rows,count", [(np.zeros(0), 3), ([0], 0), (np.zeros((2, 3)), 4)])
def test_shapes(rows, count, weights):
    np.testing.assert_array_equal(draw([[1, 0]], rows, count, weights), np.ones((*np.shape(rows), count)), strict=False)


@pytest.mark.parametrize(
    "rows,count,weights,error,message",
    [
        ([0, 1], 2, None, ValueError, "row 1 has nothing to draw"),
        ([0], 2, [1, 0], ValueError, "row 0 has nothing to draw"),
        ([0], 2, [0, 0], ValueError, "row 0 has nothing to draw"),
        ([0], 2, [-1, 3], ValueError, "column 0 is -1"),
        ([0], 2, [1, np.nan], ValueError, "column 1 is nan"),
        ([0], 2, [np.inf, 1], ValueError, "column 0 is inf"),
        ([0], 2, [1e308, 1e308], ValueError, "overflows"),
        ([0], 2, [1, 1, 1], ValueError, "one for each column"),
        ([0], -1, None, ValueError, "negative"),
        ([2], 1, None, IndexError, "out of range"),
        ([-1], 1, None, IndexError, "out of range"),
    ],
)
def test_bad_arguments(rows, count, weights, error, message):
    with pytest.raises(error, match=message):
        draw([[1, 0], [1, 1]], rows, count, weights)


@pytest.mark.parametrize("mode", ["hybridized", "jit", pytest.param("compiled", marks=pytest.mark.slow)])
def test_each_traced_call_draws_what_an_eager_one_would(mode):
    seen, rows, weight = nd.eye(50).tostype("csr"), ids([3, 4]), gluon.Parameter("weight", shape=(1,))
    weight.initialize()
    block = gluon.nn.HybridLambda(lambda F, seen, rows: F.sample_negatives(seen, rows, 8))
    block.hybridize(jit=mode == "jit")
    step = gluon.Trainer([weight], "sgd").compile(lambda rows: (weight.data() * 2, block(seen, rows)))
    traced = (lambda: step(rows, batch_size=1)[1]) if mode == "compiled" else lambda: block(seen, rows)
    results = []
    for call in (traced, lambda: nd.sample_negatives(seen, rows, 8)):
        mx.random.seed(0)
        results.append([call().asnumpy().tobytes() for _ in range(4)])
    assert results[0] == results[1] and len(set(results[0])) == 4
    assert mode != "compiled" or "plain loop" not in step.explain()
