"""Long sums on the device. Each has one large term, to which a running sum could add none of the small ones."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd


def one_large_term(count, small):
    return np.append(1, np.full(count - 1, small)).astype("f")


def test_softmax_across_threads(gpu):
    weights = one_large_term(3000, 2**-25)
    shares = nd.softmax(nd.array(np.log(weights)[:, None].repeat(4, 1), mx.gpu()), axis=0).asnumpy()
    np.testing.assert_allclose(shares[0], 1 / weights.sum(dtype="f8"), 2e-5)


def test_inner_products(gpu):
    terms = one_large_term(24_001, 2**-25)
    rows = nd.array(np.tile(terms, (2, 1, 1)), mx.gpu())
    totals = nd.batch_dot(rows, nd.ones_like(rows), transpose_b=True).asnumpy()
    np.testing.assert_allclose(totals, terms.sum(dtype="f8"), 2e-5)


@pytest.mark.parametrize("first", [1, np.inf])
def test_a_csr_row_of_many_spans(gpu, first):
    values = one_large_term(8192, 2**-29)
    values[0] = first
    row = nd.array(values[None], mx.gpu()).tostype("csr")
    totals = nd.dot(row, nd.ones((len(values), 2), mx.gpu())).asnumpy()
    np.testing.assert_allclose(totals, values.sum(dtype="f8"), 2e-6)


def test_results_that_leave_their_dtype(gpu):
    assert nd.array([3e38, 3e38], mx.gpu()).mean().asscalar() == np.float32(3e38)
    assert nd.array([200, 100], mx.gpu(), "uint8").sum().asscalar() == 300
    with pytest.raises(mx.MXNetError, match="overflows int32"):
        nd.array([2**30, 2**30], mx.gpu(), "int32").sum()
