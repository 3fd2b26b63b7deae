"""Factorizations on both sides of the size at which LAPACK takes over, their conventions and their errors."""

import itertools

import numpy as np
import pytest
from scipy import linalg
from threadpoolctl import threadpool_info

import nbtensor as mx
from nbtensor import autograd, nd, sym
from nbtensor_ops.cpu.linalg import lapack
from operator_table import as_list

SQUARE = ("potrf", "potri", "syevd", "gelqf", "inverse", "det", "slogdet")
sizes = pytest.mark.parametrize("batch,order", [((), 3), ((40, 30), 3), ((2, 3), 9), ((), 150)])
dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])


def call(name, *matrices, dtype="float64", **options):
    result = getattr(nd.linalg, name)(*[nd.array(x, dtype=dtype) for x in matrices], **options)
    return [x.asnumpy() for x in result] if isinstance(result, list) else result.asnumpy()


def gradient(function, a):
    a = nd.array(a, dtype="float64")
    a.attach_grad()
    with autograd.record():
        out = function(a)
    out.backward()
    return a.grad.asnumpy()


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def definite(batch, order):
    x = normal(*batch, order, order)
    return x @ x.mT / order + np.eye(order)


def only(a, lower=True):
    """With NaN in the triangle that must not be read."""
    kept = np.tri(a.shape[-1], dtype=bool)
    return np.where(kept if lower else kept.T, a, np.nan)


def close(got, want):
    tolerance = 3e3 * np.finfo(got.dtype).eps
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


@sizes
@dtypes
@pytest.mark.parametrize("lower", [True, False])
def test_cholesky_and_its_inverse(batch, order, dtype, lower):
    a = definite(batch, order)
    factor = call("potrf", only(a, lower), dtype=dtype, lower=lower)
    close(factor, np.linalg.cholesky(a, upper=not lower))
    close(call("potri", only(factor, lower), dtype=dtype, lower=lower), np.linalg.inv(a))


@dtypes
@pytest.mark.parametrize("order,others", [(3, 1), (37, 1), (9, 20), (130, 300), (2, 9000)])
def test_every_form_of_trsm_and_trmm(order, others, dtype):
    a = np.eye(order) * 2 + normal(2, order, order) / (2 * order)
    for transpose, rightside, lower in itertools.product([False, True], repeat=3):
        options = {"transpose": transpose, "rightside": rightside, "lower": lower, "alpha": -2, "dtype": dtype}
        b, used = normal(2, others, order) if rightside else normal(2, order, others), np.nan_to_num(only(a, lower))
        used = used.mT if transpose else used
        for name, factor in (("trmm", used), ("trsm", np.linalg.inv(used))):
            close(call(name, only(a, lower), b, **options), -2 * (b @ factor if rightside else factor @ b))


@sizes
@dtypes
def test_eigenvectors_are_rows_whose_largest_element_is_positive(batch, order, dtype):
    a = definite(batch, order)
    vectors, values = call("syevd", only(a), dtype=dtype)
    close(values, np.linalg.eigvalsh(a))
    close(vectors.mT * values[..., None, :] @ vectors, a)
    assert (vectors.max(-1) == np.abs(vectors).max(-1)).all()


@sizes
@dtypes
def test_lq(batch, order, dtype):
    a = normal(*batch, order, 2 * order)
    for got, want in zip(call("gelqf", a, dtype=dtype), np.linalg.qr(a.mT), strict=True):
        close(got, want.mT)


@pytest.mark.parametrize("scale", [1e-200, -1, 1e200])
def test_lq_of_matrices_with_zeros(scale):
    a = np.random.default_rng(0).choice([0, 0, 1, 2.5], (200, 2, 3)) * scale
    (q, lower), expected = call("gelqf", a), np.linalg.qr(a.mT)
    close(lower @ q / scale, a / scale)
    close(q @ q.mT, np.broadcast_to(np.eye(2), lower.shape))
    close(lower[..., 0] / scale, expected.R[:, 0] / scale)  # later signs may hang on a rounding error


@sizes
@dtypes
def test_inverse_and_determinants_with_swapped_rows(batch, order, dtype):
    a = np.random.default_rng(0).permutation(np.eye(order) + normal(*batch, order, order) / (4 * order), axis=-2)
    close(call("inverse", a, dtype=dtype), np.linalg.inv(a))
    close(call("det", a, dtype=dtype), np.linalg.det(a))
    for got, want in zip(call("slogdet", a, dtype=dtype), np.linalg.slogdet(a), strict=True):
        assert got.shape == (batch or (1,))
        close(got, want)


def test_conventions_recorded_from_mxnet():
    close(call("syevd", [[2, 1], [1, 2]])[0], np.array([[1, -1], [1, 1]]) / np.sqrt(2))
    np.testing.assert_allclose(call("gelqf", [[4, 9], [1, 3]])[1], [[-9.8489, 0], [-3.1476, 0.3046]], atol=1e-4)
    assert call("maketrian", [1, 2, 3, 4, 5, 6], lower=False).tolist() == [[1, 2, 4], [0, 3, 5], [0, 0, 6]]
    heads = nd.array([[1, 2], [3, 4]], dtype="float64")
    found = gradient(lambda a: nd.linalg.potrf(a) * heads, [[4, 9], [1, 3]])
    np.testing.assert_allclose(found, [[0.1379, 0.4485], [0.4485, 1.206]], atol=1e-4)


@pytest.mark.parametrize("order", [3, 12])
@pytest.mark.parametrize(
    "name,problem", [("potrf", "not positive definite"), ("potri", "singular"), ("inverse", "singular")]
)
def test_the_first_bad_matrix_is_named(name, problem, order):
    a = definite((50, 40), order)
    a[31, 2, -1] = a[44, 0, 0] = 0
    block = mx.gluon.nn.HybridLambda(lambda F, x: getattr(F.linalg, name)(x))
    for hybridized in (False, True):
        block.hybridize(hybridized)
        with pytest.raises(mx.MXNetError, match=rf"_linalg_{name}: the matrix A\[31, 2\] is {problem}"):
            block(nd.array(a))


@pytest.mark.parametrize("order", [3, 12])
@pytest.mark.parametrize("name", SQUARE)
def test_nan_spoils_its_own_matrix_alone(name, order):
    a = definite((2,), order)
    a[0, 1, 0] = np.nan
    result = call(name, a)
    result = result[-1] if isinstance(result, list) else result
    assert np.isnan(result[0]).any()
    assert np.isfinite(result[1]).all()


@pytest.mark.parametrize("name", SQUARE)
def test_empty_batches_and_matrices(name):
    for shape in [(0, 3, 3), (0, 12, 12), (2, 0, 0)]:
        assert gradient(lambda a: as_list(getattr(nd.linalg, name)(a))[-1], np.zeros(shape)).shape == shape
    assert call("det", np.zeros((2, 0, 0))).tolist() == [1, 1]


@pytest.mark.parametrize("name", [*SQUARE, "extracttrian"])
@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_other_shapes_are_refused(name, shape):
    with pytest.raises(mx.MXNetError, match=f"_linalg_{name}: A must hold"):
        call(name, np.ones(shape))


def test_other_bad_arguments():
    with pytest.raises(mx.MXNetError, match="do not line up"):
        call("trsm", np.eye(3), np.ones((3, 2)), rightside=True)
    with pytest.raises(mx.MXNetError, match="floating-point"):
        call("potrf", np.eye(3), dtype="int32")
    with pytest.raises(mx.MXNetError, match="fill a triangle"):
        call("maketrian", [1, 2])
    with pytest.raises(mx.MXNetError, match="no diagonal -3"):
        call("extracttrian", np.eye(3), offset=-3)


@pytest.mark.parametrize("order", [3, 10])
def test_a_singular_matrix_has_its_cofactors_as_the_gradient_of_det(order):
    a = normal(2, order, order)
    a[1, :, 0] = 0
    cofactors = np.zeros(a.shape)
    for at, i, j in np.ndindex(a.shape):
        cofactors[at, i, j] = (-1) ** (i + j) * linalg.det(np.delete(np.delete(a[at], i, 0), j, 1))
    np.testing.assert_allclose(gradient(nd.linalg.det, a), cofactors, atol=1e-9)
    assert [part[1] for part in call("slogdet", a)] == [0, -np.inf]
    assert not gradient(lambda x: nd.linalg.slogdet(x)[1], a)[1].any()


def test_a_determinant_may_leave_the_range_on_the_way():
    close(call("det", np.diag([1e200, 1e200, -1e-300])), -1e100)
    close(call("det", np.diag([1e-30] * 600 + [1e30] * 600)), 1)


def test_repeated_eigenvalues_give_a_finite_gradient():
    def trace_of_square(a):
        vectors, values = nd.linalg.syevd(a)
        return (vectors * values.reshape(-1, 1)).square().sum()

    close(gradient(trace_of_square, np.diag([2, 2, 5])), np.diag([4, 4, 10]))


def test_shapes_follow_from_the_other_input():
    assert sym.linalg.trsm(B=sym.var("b", shape=(5, 2, 3)), rightside=True).infer_shape()[0] == [(5, 3, 3), (5, 2, 3)]


def test_blas_runs_on_one_thread_and_gets_its_own_number_back(monkeypatch):
    def counts():
        return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]

    a, during = definite((), 20), []
    call("potrf", a)
    before, launch = counts(), lapack._call_each[lapack.INT64]
    monkeypatch.setitem(lapack._call_each, lapack.INT64, lambda *args: during.extend(counts()) or launch(*args))
    close(call("potrf", a), np.linalg.cholesky(a))
    assert (during, counts()) == ([1] * len(before), before)
    monkeypatch.setattr(lapack, "_WORTH_BLAS_THREADS", 1)
    close(call("potrf", a), np.linalg.cholesky(a))
    assert during[-1] == lapack.get_num_threads()
