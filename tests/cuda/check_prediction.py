"""BatchNorm folded into a convolution on the device, against an eager run on the CPU."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd, sym


@pytest.mark.parametrize("has_bias", [False, True])
def test_folded_batch_norm_follows_its_parameters(gpu, has_bias):
    settings, rng = {"kernel": (2, 2), "num_filter": 3, "no_bias": not has_bias}, np.random.default_rng(0)
    net = sym.BatchNorm(sym.Convolution(sym.var("data"), **settings), fix_gamma=False)
    executor = net.simple_bind(mx.gpu(), "null", data=(2, 2, 3, 3))
    assert "_rescale" not in executor.explain()
    for _ in range(2):
        arrays = executor.arg_arrays + executor.aux_arrays
        values = [nd.array(rng.uniform(0.5, 2, array.shape), mx.cpu()) for array in arrays]
        for array, value in zip(arrays, values, strict=True):
            value.copyto(array)
        expected = nd.BatchNorm(nd.Convolution(*values[:-4], **settings), *values[-4:], fix_gamma=False)
        np.testing.assert_allclose(executor.forward()[0].asnumpy(), expected.asnumpy(), 1e-5, 1e-5)
