"""What SciPy can do to a CSR matrix, we do without a dense copy and as NumPy would."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import nbtensor as mx
from nbtensor import nd
from nbtensor.core.context import backend_of

ROWS, COLUMNS = np.array([2, 0, -1]), np.array([1, -2, 1])
# Each is written once, for nd and for NumPy.
OPERATIONS = {
    "columns": lambda F, x: x[:, COLUMNS],
    "no columns": lambda F, x: x[:, COLUMNS[:0]],
    "masked columns": lambda F, x: x[1:, np.arange(x.shape[1]) % 3 == 1],
    "submatrix": lambda F, x: x[np.ix_(ROWS, COLUMNS)],
    "pairs": lambda F, x: x[ROWS, COLUMNS],
    "no pairs": lambda F, x: x[ROWS[:0], COLUMNS[:0]],
    "in a row": lambda F, x: x[1, COLUMNS],
    "in a column": lambda F, x: x[ROWS, -1],
    "region": lambda F, x: x[1:3, 1:],
    "empty region": lambda F, x: x[:, 2:2],
    "reversed": lambda F, x: x[::-1, ::-2],
    "beside": lambda F, x: nd.concat(x, x[:, :0], x[:, 1:]) if F is nd else np.hstack([x, x[:, 1:]]),
    "diagonal": lambda F, x: F.diag(x, -1),
    "maximum": lambda F, x: F.maximum(x, x[::-1]),
    "differs": lambda F, x: x != x[::-1],
    "sum of two": lambda F, x: x + x[::-1],
    "sum of three": lambda F, x: nd.add_n(x, x[::-1], x) if F is nd else x + x[::-1] + x,
    "column sums": lambda F, x: x.sum(0),
    **{
        f"{name} {axis}": lambda F, x, name=name, axis=axis: getattr(F, name)(x, axis=axis)
        for name in ("max", "min", "argmax", "argmin")
        for axis in (None, 0, 1)
    },
}


@pytest.mark.parametrize("name", OPERATIONS)
@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from(["float16", "float32", "float64", "int64"]), st.sampled_from([0, 0.4, 1]))
def test_against_numpy(name, seed, dtype, density):
    rng = np.random.default_rng(seed)
    shape = rng.integers(3, 7, 2)
    is_stored = rng.random(shape) < density
    numbers = [-2, -1, 0, 1, 2, *([np.nan, np.inf, -np.inf] if "float" in dtype and seed % 2 else [])]
    dense = np.where(is_stored, rng.choice(numbers, shape), 0).astype(dtype)
    indptr = np.append(0, is_stored.sum(1).cumsum())
    x = nd.sparse.csr_matrix((dense[is_stored], is_stored.nonzero()[1], indptr), dense.shape, dtype=dtype)
    with nd.sparse.strict_mode(), np.errstate(invalid="ignore"):
        got, want = OPERATIONS[name](nd, x), np.atleast_1d(OPERATIONS[name](np, dense))
    assert got.dtype == x.dtype
    np.testing.assert_array_equal(got.asnumpy(), want.astype(dtype), strict=True)
    if got.stype == "csr":
        got.check_format()
        assert not np.shares_memory(got._data.values, x._data.values)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_matrix_too_large_to_be_dense(name):
    size = 10**6
    x = nd.sparse.csr_matrix(([5, -7, 3], ([2, 1, size - 1], [1, 0, size - 2])), (size, size), dtype="float64")
    with nd.sparse.strict_mode():
        got = OPERATIONS[name](nd, x)
    assert got.stype == "csr" or got.size <= size


def test_the_scipy_view_copies_nothing():
    data = nd.array(sparse.random(5, 4, 0.5, "csr", "float32", 0))._data
    view = data.as_scipy(backend_of(mx.cpu()))
    assert isinstance(view, sparse.csr_array)
    assert all(map(np.shares_memory, (view.data, view.indices, view.indptr), (data.values, data.indices, data.indptr)))


def test_results_keep_entries_that_are_zero():
    x, y = (nd.sparse.csr_matrix((values, [0, 2], [0, 2]), (1, 3)) for values in ([1, 0], [1, 5]))
    results = x - y, x[:, [2, 0]], x[:, ::-1], nd.concat(x, x[:, 1:2]), x * x.T[:1]
    assert [result.data.size for result in results] == [2] * 5


def test_a_mask_of_elements_and_bad_ids():
    dense = np.arange(12, dtype="float32").reshape(3, 4) % 3
    x = nd.array(dense).tostype("csr")
    assert x[dense > 1].asnumpy().tolist() == dense[dense > 1].tolist()
    for key in [(slice(None), [4]), ([3], [0]), ([0, 1], [0, 1, 2]), (0, nd.array([np.nan]))]:
        with pytest.raises(IndexError):
            x[key]


def test_chosen_columns_survive_export(tmp_path):
    class Columns(mx.gluon.HybridBlock):
        def forward(self, x):
            return x[:, [2, -1]]

    block, x = Columns(), nd.array(np.eye(4)).tostype("csr")
    block(x)
    symbol_file, parameter_file = block.export(tmp_path / "columns")
    loaded = mx.gluon.SymbolBlock.imports(symbol_file, ["data"], parameter_file)
    np.testing.assert_array_equal(loaded(x).asnumpy(), np.eye(4)[:, [2, -1]])
