"""Scans, sums of products, and the fused kernels of softmax and the normalisations agree with the CPU's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from nbtensor_ops import cpu

every_dtype = pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])


def agree(call, dtype, name, *arguments):
    got, want = call(name, *arguments), getattr(cpu, name)(*arguments)
    for mine, theirs in zip(*[part if isinstance(part, tuple | list) else [part] for part in (got, want)], strict=True):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        assert_allclose(mine, theirs, 0, 20 * np.finfo(dtype).eps * np.abs(theirs).max(initial=1))


@every_dtype
def test_scans_over_several_spans(gpu, call, dtype):
    span = gpu.device.span
    for shape in [(2, span * span + 3), (1, 2 * span + 1, 3), (2, 0)]:
        x = np.random.default_rng(0).normal(size=shape).astype(dtype)
        for backwards in (False, True):
            agree(call, dtype, "running_totals", x, 1, backwards)


@every_dtype
def test_sums_of_products_and_softmax_gradients(gpu, call, dtype):
    for shape in [(2, 2 * gpu.device.warp + 1), (2, 5, 3)]:
        x, grad = np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)
        agree(call, dtype, "reduce_product", x, grad[0], (1,))
        agree(call, dtype, "square_sums", x, (1,))
        for logarithm in (False, True):
            agree(call, dtype, "softmax", x, 1, logarithm, 0.7)
            agree(call, dtype, "softmax_gradient", grad, cpu.softmax(x, 1, logarithm), 1, logarithm, 0.7)


@every_dtype
@pytest.mark.parametrize("by_row", [False, True])
def test_standardised_rows(gpu, call, dtype, by_row):
    rng = np.random.default_rng(0)
    for width in (3, 4 * gpu.device.block + 1):
        x, grad = rng.normal(size=(2, 4, width)).astype(dtype)
        gamma, beta = rng.normal(size=(2, 2 if by_row else width)).astype(np.promote_types(dtype, "f"))
        agree(call, dtype, "standardise_rows", x, gamma, beta, 0.1, by_row)
        statistics = cpu.standardise_rows(x, gamma, beta, 0.1, by_row)[1:]
        agree(call, dtype, "standardise_rows_gradient", grad, x, gamma, *statistics, by_row)
