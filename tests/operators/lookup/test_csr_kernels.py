"""The kernels that move and multiply CSR entries, against SciPy, on rows of very different lengths."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from nbtensor_ops import cpu

DTYPES = ["float32", "float64", pytest.param("int64", marks=pytest.mark.slow)]
SHAPES = [(0, 5), (5, 0), (1, 1), (7, 300), (3000, 40), (900, 5000), (40, 300_000)]


def matrix(rng, shape, dtype):
    """Small whole numbers, whose sums are exact in any order."""
    lengths = (2 ** rng.uniform(0, 8, shape[0])).astype(int) - 1 if shape[1] else np.zeros(shape[0], int)
    columns = rng.integers(0, shape[1] or 1, lengths.sum())
    x = sparse.csr_array(
        (rng.integers(1, 4, len(columns)).astype(dtype), columns, np.append(0, lengths.cumsum())), shape
    )
    x.sum_duplicates()
    return x


def buffers(x):
    return x.indptr.astype("int64"), x.indices.astype("int64"), x.data


def same(found, want):
    want.sort_indices()
    for got, expected in zip(found, buffers(want), strict=True):
        assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_moving_entries(shape, dtype):
    rng = np.random.default_rng(0)
    x, rows = matrix(rng, shape, dtype), rng.integers(0, shape[0] or 1, 2 * shape[0])
    indptr, indices, values = buffers(x)
    same(cpu.csr_rows(indptr, indices, values, rows), x[rows])
    for _ in range(4):
        start, stop = sorted(map(int, rng.integers(0, shape[1] + 1, 2)))
        same(cpu.csr_rows(indptr, indices, values, rows, (start, stop)), x[rows][:, start:stop])
    numbers = np.arange(shape[0], dtype=dtype)
    assert_array_equal(cpu.repeat_by_row(indptr, numbers, x.nnz), numbers.repeat(np.diff(indptr)), strict=True)
    assert_array_equal(cpu.scatter_slices(values, indices, 0, shape[1]), x.sum(0))
    if shape[1] <= 5000:
        assert_array_equal(cpu.csr_to_dense(indptr, indices, values, shape[1]), x.toarray(), strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [*SHAPES, (900, 100_000)])
def test_the_product(shape, dtype):
    rng = np.random.default_rng(1)
    for rows in (0, 60):
        a, b = matrix(rng, (rows, shape[0]), dtype), matrix(rng, shape, dtype)
        same(cpu.csr_times_csr(*buffers(a), *buffers(b), shape[1]), a @ b)


def test_a_product_costs_nothing_for_its_width():
    a = np.array([0, 2]), np.array([0, 1]), np.array([2.0, 3.0])
    b = np.array([0, 1, 3]), np.array([2**62, 5, 2**62]), np.array([1.0, 10.0, 100.0])
    assert [part.tolist() for part in cpu.csr_times_csr(*a, *b, 2**62 + 1)] == [[0, 2], [5, 2**62], [30, 302]]
