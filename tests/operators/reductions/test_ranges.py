"""Results that fit their dtype, although a step on the way to them does not."""

import numpy as np
import pytest

from nbtensor import autograd, nd
from nbtensor.operators.lookup.bags import embedding_bag


def half(values):
    return nd.array(values, dtype="float16")


def close(got, want, rtol=2e-3):
    np.testing.assert_allclose(got.asnumpy().astype("f8"), want, rtol)


def gradient(function, x):
    x.attach_grad()
    with autograd.record():
        y = function(x)
    y.backward()
    return x.grad


@pytest.mark.parametrize("stype", ["default", "csr", "row_sparse"])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_mean_of_huge_numbers(stype, axis):
    values = np.array([[3e38, 2e38], [1e38, 0]])
    close(nd.array(values).tostype(stype).mean(axis), values.mean(axis), 1e-6)


@pytest.mark.parametrize("stype", ["default", "csr", "row_sparse"])
@pytest.mark.parametrize(("dtype", "scale"), [("float16", 1e4), ("float32", 1e-30), ("float64", 1e250)])
def test_norms_whose_squares_do_not_fit(stype, dtype, scale):
    values = np.array([[3, 4], [0, 0], [5 / scale**2 if dtype == "float16" else 3 / scale, 0]]) * scale
    x = nd.array(values, dtype=dtype).tostype(stype)
    with nd.sparse.strict_mode():
        close(x.norm(axis=1), np.hypot(*values.T))
        close(gradient(lambda x: x.norm(axis=1), x), [[0.6, 0.8], [0, 0], [1, 0]])


def test_a_variance_with_one_huge_square():
    values = np.append(np.zeros(99), 1000)
    for got, want in zip(nd.moments(half(values)), (values.mean(), values.var()), strict=True):
        close(got, [want])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_products_whose_parts_do_not_fit(dtype):
    x = nd.array([[-4096] + [1 / 4096, 4096] * 500, [0] + [4096] * 1000], dtype=dtype)
    close(x.prod(1), [-4096, 0], 1e-9)


@pytest.mark.parametrize(
    ("x", "want"),
    [(half([300, 400]), [400, 300]), (nd.array([1e-30, 2e-30]), [2e-30, 1e-30]), (half([-np.inf, 2]), [2, -np.inf])],
)
def test_the_gradient_of_a_product_that_does_not_fit(x, want):
    close(gradient(nd.prod, x), want)


def test_scaled_float16_products():
    row = half([[200, 200]])
    close(nd.linalg.gemm2(row, row, transpose_b=True, alpha=1 / 8), [[10_000]])
    close(nd.linalg.gemm(row, row, half([[60_000]]), transpose_b=True, beta=-1), [[20_000]])
    close(nd.khatri_rao(half([[400]]), half([[400]]), half([[1 / 16]])), [[10_000]])


@pytest.mark.parametrize("table_stype", ["default", "row_sparse"])
@pytest.mark.parametrize("is_csr", [False, True])
def test_a_float16_bag_mean_and_its_sparse_gradient(is_csr, table_stype):
    table = half([[50_000, 1], [7, 7], [40_000, 2], [0, 0]]).tostype(table_stype)
    ids = half([[1, 0, 1, 0]]).tostype("csr") if is_csr else nd.array([[2, 0]])
    table.attach_grad(stype="row_sparse")
    with nd.sparse.strict_mode(), autograd.record():
        means = embedding_bag(ids, table, mode="mean")
    means.backward()
    assert means.dtype == table.grad.dtype == np.float16 and table.grad.indices.asnumpy().tolist() == [0, 2]
    close(means, [[45_000, 1.5]])
    close(table.grad.data, np.full((2, 2), 0.5))
