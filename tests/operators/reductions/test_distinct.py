"""`unique` against NumPy."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd, sym

SAMPLES = [
    np.array([2**53 + 1, -(2**63), 2**53, 2**63 - 1, 0, 2**53 + 1, -(2**63)]),
    np.array([[np.nan, 0, -np.inf], [-0.0, np.nan, 1], [np.inf, np.inf, 1]], "float32"),
    np.random.default_rng(0).integers(-50, 3000, (40, 500)),
    np.zeros((0, 3)),
    np.array(4.0),
]
NOT_PREBUILT = [np.array([2**64 - 1, 3, 2**63, 3], "uint64"), np.array([True, False, True]), SAMPLES[1].astype("f2")]


@pytest.mark.parametrize("values", [*SAMPLES, *[pytest.param(x, marks=pytest.mark.slow) for x in NOT_PREBUILT]])
def test_values_inverse_and_counts(values):
    x = nd.from_numpy(values.copy())
    distinct, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    found = nd.unique(x), *nd.unique(x, return_counts=True), *nd.unique(x, True, True)
    for got, want in zip(found, (distinct, distinct, counts, distinct, inverse, counts), strict=True):
        np.testing.assert_array_equal(got.asnumpy(), want, strict=True)


def test_the_gradient_goes_to_first_occurrences():
    x = nd.array([5, 2, 5, 2, 7])
    x.attach_grad()
    with autograd.record():
        distinct = nd.unique(x)
    distinct.backward(nd.array([1, 10, 100]))
    assert x.grad.asnumpy().tolist() == [10, 1, 0, 0, 100]


def test_blocks_and_steps_that_call_it_follow_the_values():
    block, weight = gluon.nn.HybridLambda(lambda F, x: F.unique(x + 1)), gluon.Parameter("weight", shape=(1,))
    block.hybridize(jit=True)
    weight.initialize(mx.init.Zero())
    step = gluon.Trainer([weight], "sgd", {"learning_rate": 1}).compile(lambda x: weight.data() * nd.unique(x).sum())
    for values in ([1, 1, 1], [3, 1, 2], [4, 2, 4]):
        assert block(nd.array(values)).asnumpy().tolist() == sorted({value + 1 for value in values})
        step(nd.array(values), batch_size=1)
    assert weight.data().asscalar() == -(1 + 6 + 6) and "unique" in step.explain()


def test_symbols_and_strict_sparse_inputs_are_refused():
    with pytest.raises(mx.MXNetError, match=r"unique.*cannot be part of a graph"):
        sym.unique(sym.var("x"))
    with nd.sparse.strict_mode(), pytest.raises(nd.sparse.StorageFallbackError):
        nd.unique(nd.eye(2).tostype("csr"))
