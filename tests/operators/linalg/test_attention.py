"""The interleaved attention products together, and their refusals."""

import numpy as np
import pytest
from scipy import special

import nbtensor as mx
from nbtensor import nd


def test_self_attention_of_each_head():
    x = np.random.default_rng(0).normal(size=(37, 3, 4, 3, 20)).astype("float32")
    projections = nd.array(x.reshape(37, 3, -1))
    weights = nd.contrib.interleaved_matmul_selfatt_qk(projections, heads=4).softmax()
    out = nd.contrib.interleaved_matmul_selfatt_valatt(projections, weights, heads=4).asnumpy().reshape(37, 3, 4, 20)
    for sample, head in np.ndindex(3, 4):
        queries, keys, values = x[:, sample, head].swapaxes(0, 1)
        expected = special.softmax(queries @ keys.T / np.sqrt(20), 1) @ values
        np.testing.assert_allclose(out[:, sample, head], expected, atol=1e-5)


@pytest.mark.parametrize(
    "name,shapes,heads,problem",
    [
        ("selfatt_qk", [(2, 1, 8)], 2, r"2 heads \* 3 \* width"),
        ("selfatt_qk", [(2, 1, 6)], 0, "heads must be at least 1"),
        ("selfatt_qk", [(2, 1, 6)], None, "heads must be an integer"),
        ("encdec_qk", [(2, 1, 4), (3, 1, 4)], 2, r"keys_values must have shape \(3, 1, 8\)"),
        ("encdec_valatt", [(3, 1, 4), (2, 5, 4)], 2, r"attention must have shape \(2, 5, 3\)"),
    ],
)
def test_bad_arguments(name, shapes, heads, problem):
    with pytest.raises(mx.MXNetError, match=problem):
        getattr(nd.contrib, f"interleaved_matmul_{name}")(*map(nd.ones, shapes), heads=heads)
