"""Ids, losses and layers on the GPU, where they take another route than on the CPU."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.core.errors import StorageFallbackWarning

pytestmark = pytest.mark.usefixtures("gpu")


def on_gpu(values, dtype="float32"):
    return nd.array(np.array(values, dtype), ctx=mx.gpu(), dtype=dtype)


@pytest.mark.parametrize(
    "bad,dtype,message",
    [(3000, "int64", "out of range"), (2**64 - 1, "uint64", "out of range"), (2048, "float16", "rounded")],
)
def test_a_dense_table_refuses_bad_ids(bad, dtype, message):
    table = on_gpu(np.arange(3000))
    assert nd.take(table, on_gpu([2047], dtype)).asscalar() == 2047
    with pytest.raises(mx.MXNetError, match=f"position 1.*{message}"):
        nd.take(table, on_gpu([0, bad], dtype))


def test_a_sample_of_weight_0_adds_nothing():
    scores = on_gpu([[0, 0], [np.nan, np.inf]], "float16")
    scores.attach_grad()
    with autograd.record():
        out = gluon.loss.SoftmaxCELoss()(scores, on_gpu([1, 255], "uint8"), on_gpu([2, 0], "int32"))
    out.backward()
    np.testing.assert_allclose(out.asnumpy(), [2 * np.log(2), 0], rtol=1e-3)
    assert scores.grad.asnumpy().tolist() == [[1, -1], [0, 0]]


def test_a_variance_that_overflows_does_not_pass_for_a_number():
    out = nd.LayerNorm(on_gpu([[1e25, -1e25], [2, 0]]), on_gpu([1, 1]), on_gpu([0, 0]))
    np.testing.assert_allclose(out.asnumpy(), [[np.nan] * 2, [1, -1]], rtol=1e-4)


def test_fully_connected_reads_the_touched_columns_of_a_wide_weight():
    x = nd.sparse.csr_matrix(([2.0, 3], [999, 4], [0, 1, 2]), shape=(2, 1000), ctx=mx.gpu())
    weight = on_gpu([np.arange(1000)])
    weight.attach_grad()
    with autograd.record():
        out = nd.FullyConnected(x, weight, num_hidden=1, no_bias=True)
    with pytest.warns(StorageFallbackWarning, match="EmbeddingBag"):
        out.backward()
    assert out.asnumpy().tolist() == [[1998], [12]]
    np.testing.assert_array_equal(weight.grad.asnumpy(), x.asnumpy().sum(0, keepdims=True))
