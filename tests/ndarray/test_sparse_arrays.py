import pickle
import warnings

import numpy as np
import pytest
from scipy import sparse

import nbtensor as mx
from nbtensor import autograd, nd

X = np.array([[0, 2, 0, 0], [0, 0, 0, 0], [3, 0, -1, 0]], "float32")
both = pytest.mark.parametrize("stype", ["csr", "row_sparse"])


def check(array, stype, want):
    assert array.stype == stype
    np.testing.assert_array_equal(array.asnumpy(), want, strict=False)
    if stype != "default":
        array.check_format()


@pytest.mark.parametrize("kind", ["matrix", "array"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
def test_every_scipy_format_goes_in_and_csr_comes_out(layout, kind):
    array = nd.array(getattr(sparse, f"{layout}_{kind}")(X.astype("f8")))
    check(array, "csr", X)
    assert array.dtype == np.float64 and array.indices.dtype == array.indptr.dtype == np.int64
    assert array.asscipy().format == "csr" and (array.asscipy().toarray() == X).all()


def test_values_are_shared_with_scipy_only_on_request():
    source = sparse.csr_matrix(X)
    separate, shared = nd.sparse.csr_matrix(source), nd.sparse.csr_matrix(source, copy=False)
    source.data *= 2
    source.indices[:] = 99
    check(shared, "csr", 2 * X)
    separate.asscipy().data[:] = 0
    check(separate, "csr", X)
    view = separate.asscipy(copy=False)
    view.data *= 3
    check(separate, "csr", 3 * X)
    assert not view.indices.flags.writeable and not view.indptr.flags.writeable


def test_unsorted_and_repeated_indices_are_sorted_and_summed():
    check(nd.sparse.csr_matrix(([2, -1, 1, 2], [1, 2, 0, 0], [0, 1, 1, 4]), shape=(3, 4)), "csr", X)
    check(nd.sparse.csr_matrix(([1, -1, 2, 2], ([2, 2, 0, 2], [0, 2, 1, 0])), shape=(3, 4)), "csr", X)
    check(nd.sparse.row_sparse_array((X[[2, 0, 2]] * [[2], [1], [-1]], [2, 0, 2])), "row_sparse", X)


@pytest.mark.parametrize(
    "parts,cause",
    [
        (([1], [4], [0, 1, 1]), "column index 4"),
        (([1], [-1], [0, 1, 1]), "column index -1"),
        (([1], [0.5], [0, 1, 1]), "whole"),
        (([1], [np.nan], [0, 1, 1]), "nan"),
        (([1], [0], [0, 1]), "indptr"),
        (([1], [0], [0, 2, 1]), "indptr"),
        (([1], [0], [1, 1, 1]), "indptr"),
        (([1, 2], [0], [0, 1, 1]), "length"),
        (([1], ([2], [0])), "row index 2"),
    ],
)
def test_a_malformed_csr_matrix_is_refused(parts, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        nd.sparse.csr_matrix(parts, shape=(2, 4))


@pytest.mark.parametrize("parts,cause", [(([[1]], [3]), "row index 3"), (([[1, 2]], [0]), "shape")])
def test_a_malformed_row_sparse_array_is_refused(parts, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        nd.sparse.row_sparse_array(parts, shape=(3, 1))


@both
def test_parts_are_copies_and_pickles_keep_the_storage(stype):
    array = nd.array(X).tostype(stype)
    array.indices[:] = 99
    array.data[:] = 99
    check(pickle.loads(pickle.dumps(array)), stype, X)
    assert "3x4" in repr(array) and ("3 stored entries" if stype == "csr" else "2 stored rows") in repr(array)


@both
def test_writes_keep_the_storage_type(stype):
    array = nd.sparse.zeros(stype, X.shape)
    for source in (X, nd.array(X), sparse.coo_array(X), nd.array(X).tostype("csr"), nd.array(X).tostype("row_sparse")):
        array[:] = source
        check(array, stype, X)
    array *= 2
    array += nd.array(X)
    check(array, stype, 3 * X)
    dense = nd.ones(X.shape)
    dense -= array
    check(dense, "default", 1 - 3 * X)
    array[:] = 0
    assert array.indices.size == 0


def test_indexing():
    matrix, rows = nd.array(X).tostype("csr"), nd.array(X).tostype("row_sparse")
    check(matrix[2], "csr", X[2:])
    check(matrix[:, 1], "csr", X[:, 1:2])
    check(matrix[[2, 0, 2], 1:], "csr", X[[2, 0, 2], 1:])
    check(matrix[2, 2], "default", [-1])
    check(rows[1:], "row_sparse", X[1:])
    check(rows[1], "default", X[1])
    check(rows[2], "default", X[2])


def test_which_entries_are_stored():
    matrix, rows = nd.array(X).tostype("csr"), nd.array(X).tostype("row_sparse")
    assert (matrix * 0).indices.asnumpy().tolist() == (matrix - matrix).indices.asnumpy().tolist() == [1, 0, 2]
    assert (matrix / 0).asnumpy()[1, 1] == 0
    assert (rows - rows).indices.asnumpy().tolist() == [0, 2]
    assert rows.retain(nd.array([1, 2, 1])).indices.asnumpy().tolist() == [1, 2]
    assert nd.dot(matrix * 0, nd.ones((3, 2)), transpose_a=True).indices.asnumpy().tolist() == [0, 1, 2]


def test_integer_comparisons_know_whether_zero_stays_zero():
    matrix = nd.array(X, dtype="int32").tostype("csr")
    with pytest.warns(nd.sparse.StorageFallbackWarning):
        check(matrix < 0.5, "default", X <= 0)
    check(matrix == 0.5, "csr", X == 0.5)
    check(matrix == 2, "csr", X == 2)


def test_a_fallback_warns_once_at_the_users_line_or_is_an_error():
    matrix = nd.array(X).tostype("csr")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            nd.exp(matrix)
            nd.tile(matrix, (1, 2))
    assert [(str(w.message).split()[0], w.filename) for w in caught] == [("exp", __file__), ("tile", __file__)]
    assert "(csr)" in str(caught[0].message) and f"{__file__}:{caught[0].lineno}" in str(caught[0].message)
    with nd.sparse.strict_mode(), pytest.raises(nd.sparse.StorageFallbackError, match=r"exp.*csr"):
        nd.exp(matrix)
    assert not nd.sparse.is_strict()


HUGE = 2**40
COLUMNS = [7, 2**31 + 1, HUGE - 1]
LOOKUPS = {
    "dot": lambda w: nd.dot(nd.sparse.csr_matrix(([1, 1, 1], COLUMNS, [0, 1, 2, 3]), shape=(3, HUGE)), w),
    "Embedding": lambda w: nd.Embedding(nd.array(COLUMNS, dtype="int64"), w, HUGE, 2, sparse_grad=True),
    "SparseEmbedding": lambda w: nd.contrib.SparseEmbedding(nd.array(COLUMNS, dtype="int64"), w, HUGE, 2),
    "take": lambda w: nd.take(w, nd.array(COLUMNS, dtype="int64")),
}


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_table_too_large_to_exist_trains(lookup):
    weight = nd.sparse.row_sparse_array(([[1, 2]], [2**31 + 1]), shape=(HUGE, 2))
    momentum = nd.zeros_like(weight)
    weight.attach_grad("add")
    for _ in range(2):
        with autograd.record():
            out = LOOKUPS[lookup](weight)
        out.backward()
    check(out, "default", [[0, 0], [1, 2], [0, 0]])
    nd.sgd_mom_update(weight, weight.grad, momentum, lr=0.5, momentum=0.9, out=weight)
    assert weight.indices.asnumpy().tolist() == momentum.indices.asnumpy().tolist() == COLUMNS
    check(weight.data, "default", [[-1, -1], [0, 1], [-1, -1]])


@pytest.mark.parametrize("bad", [5, -1, np.inf, np.nan])
def test_a_sparse_embedding_refuses_even_the_padding_that_a_dense_one_takes(bad):
    ids, weight = nd.array([0, bad]), nd.arange(5).reshape(5, 1)
    with pytest.raises(IndexError, match="position 1"):
        nd.Embedding(ids, weight, 5, 1, sparse_grad=True)
    if bad == -1:
        check(nd.Embedding(ids, weight, 5, 1), "default", [[0], [0]])


def test_edge_weights_are_learned_on_their_own_pattern():
    edges, features = nd.array(X).tostype("csr"), np.arange(8.0).reshape(4, 2)
    edges.attach_grad()
    with autograd.record():
        out = nd.dot(edges, nd.array(features))
    out.backward()
    expected = (X != 0) * features.sum(1)
    check(edges.grad, "csr", expected)
    nd.sgd_mom_update(edges, edges.grad, nd.zeros_like(edges), lr=1, out=edges)
    check(edges, "csr", X - expected)


@pytest.mark.parametrize("stype", ["default", "csr", "row_sparse"])
@pytest.mark.parametrize("scale", [1e30, 1e-30])
def test_a_norm_is_right_where_float32_cannot_hold_the_squares(stype, scale):
    norm = nd.array([[3 * scale, 0, 4 * scale]]).tostype(stype).norm()
    np.testing.assert_allclose(norm.asnumpy(), np.float32([5 * scale]), rtol=1e-6, strict=True)
