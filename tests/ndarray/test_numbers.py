"""Arithmetic and conversions give the exact answer, or an error."""

import math
import operator
import pickle
import struct

import numpy as np
import pytest
import scipy.sparse

import nbtensor as mx
from nbtensor import nd

INTEGERS = ["int8", "uint8", "int16", "int32", "int64", "uint64"]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv, operator.mod, operator.floordiv, operator.pow]


@pytest.mark.parametrize("dtype", [*INTEGERS, "bool"])
def test_integers_compare_exactly_with_any_number(dtype):
    values = [False, True] if dtype == "bool" else [int(np.iinfo(dtype).min), 0, 2, 3, int(np.iinfo(dtype).max)]
    x = nd.array(values, dtype=dtype)
    for number in (0, 0.5, -0.5, 2, 2.5, -1, 300, 2.0**63, 2**70, -1e30, math.inf, -math.inf, math.nan):
        for compare in COMPARISONS:
            assert compare(x, number).dtype == x.dtype
            assert compare(x, number).tolist() == [compare(value, number) for value in values], (compare, number)
            assert compare(number, x).tolist() == [compare(number, value) for value in values], (compare, number)
    assert nd.logical_and(x, 0.5).tolist() == [bool(value) for value in values]


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
@pytest.mark.parametrize("function", ARITHMETIC)
def test_a_fraction_makes_the_result_a_float(function, dtype):
    x = nd.array([4, 9], dtype=dtype)
    assert function(x, 2.5).dtype == (np.float32 if dtype == "uint8" else np.float64)
    assert function(x, 2.5).tolist() == pytest.approx([function(4, 2.5), function(9, 2.5)])
    assert function(2.5, x).tolist() == pytest.approx([function(2.5, 4), function(2.5, 9)])


def test_fractions_in_other_places():
    x = nd.array([0, 4, 9], dtype="int32")
    assert nd.maximum(x, 4.5).tolist() == [4.5, 4.5, 9] and x.clip(0.5, 4.5).tolist() == [0.5, 4, 4.5]
    assert x.clip(1, math.inf).dtype == np.int32
    assert (x.reshape(1, 3).tostype("csr") * 0.5).data.tolist() == [2, 4.5]
    flags = nd.array([0, 1], dtype="bool")
    assert (flags * 0.5).tolist() == [0, 0.5] and (flags * 3).tolist() == [0, 3]
    assert (mx.sym.var("x") * 0.5).infer_type(x="int32")[1] == [np.float64]
    with pytest.raises(mx.MXNetError, match=r"int32.*float64"):
        x *= 0.5
    with pytest.raises(ValueError, match="step"):
        nd.arange(0, 9, 1.5, dtype="int32")
    assert x.tolist() == [0, 4, 9]


def test_whole_numbers_keep_the_dtype():
    x = nd.array([7, -7], dtype="int32")
    assert (x * 2.0 / 4).dtype == np.int32 and (x / 2).tolist() == [3, -3] and (x % 3).tolist() == [1, 2]
    big = nd.array([2**62, 3], dtype="int64")
    assert (big + 1).tolist() == [2**62 + 1, 4] and (big[1] ** 39).tolist() == [3**39]
    assert (big * 6).astype("uint64").tolist() == [2**62 * 6 % 2**64, 18]  # as a hash function needs
    assert nd.arange(2**60, 2**60 + 7, 3, dtype="int64").tolist() == [2**60, 2**60 + 3, 2**60 + 6]


@pytest.mark.parametrize(
    "function, dtype, cause",
    [
        (lambda x: x / 0, "int32", "zero"),
        (lambda x: x % 0, "int64", "zero"),
        (lambda x: 5 / (x - 100), "int64", "zero"),
        (lambda x: x // (x - x), "int8", "zero"),
        (lambda x: x + x, "int8", "200.*int8"),
        (lambda x: x - 101, "uint8", "-97.*uint8"),
        (lambda x: -x, "uint8", "uint8"),
        (lambda x: x**2, "uint8", "10000.*uint8"),
        (lambda x: x * 30_000_000, "int32", "3000000000.*int32"),
        (lambda x: x**10, "int64", "overflow.*int64"),
        (lambda x: x**-1, "int64", "whole number"),
        (lambda x: nd.hypot(x, 1), "int32", "whole number"),
        (lambda x: nd.add_n(x, x, x), "uint8", "300.*uint8"),
        (lambda x: nd.add_n(*[x.tostype("row_sparse")] * 3), "uint8", "300.*uint8"),
        (lambda x: operator.iadd(x, x.tostype("row_sparse")), "int8", "200.*int8"),
        (lambda x: (x * 3).astype("uint8"), "float32", "300.*uint8"),
        (lambda x: (x * 2**30).astype("int32"), "int64", "int32"),
        (lambda x: (x * math.nan).astype("int64"), "float32", "nan"),
    ],
)
def test_what_an_integer_dtype_cannot_hold_is_refused(function, dtype, cause):
    x = nd.array([4, 100], dtype=dtype)
    with pytest.raises(mx.MXNetError, match=cause):
        function(x)
    assert x.tolist() == [4, 100]


@pytest.mark.parametrize(
    "dtype, values, numbers",
    [("float16", [32768, -1024, 2**-12], [65536, 1e5, 1e-7, 0.1]), ("float32", [1e30, -1e-30, 3], [1e45, 1e-50])],
)
def test_a_number_need_not_fit_the_dtype(dtype, values, numbers):
    x = nd.array(values, dtype=dtype)
    exact = x.asnumpy().astype("f8")
    for number in numbers:
        for function in (operator.mul, operator.truediv, operator.sub, operator.lt, lambda x, k: k / x):
            with np.errstate(over="ignore"):
                want = function(exact, number).astype(dtype)
            np.testing.assert_allclose(function(x, number).asnumpy(), want, rtol=np.finfo(dtype).eps)
    assert (nd.zeros(1, dtype=dtype) < 1e-50).item() and (nd.array([0.1], dtype=dtype) == 0.1).item()


@pytest.mark.parametrize("dtype", ["int8", "int64", "float16", "float32", "float64"])
def test_floor_division_is_pythons(dtype):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(-99, 99, (9, 5)).astype(dtype), (rng.uniform(1, 9, 5) * [1, -1, 1, -1, 1]).astype(dtype)
    x, y = nd.array(a, dtype=dtype), nd.array(b, dtype=dtype)
    assert (x // y).tolist() == (a // b).tolist() and (x // -7).tolist() == (a // -7).tolist()
    assert (50 // y).tolist() == (50 // b).tolist()
    row = x[0]
    x //= 3
    assert row.tolist() == (a[0] // 3).tolist() and x.dtype == a.dtype


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_bits_of_integers_and_truths_of_masks(dtype):
    a, b = np.array([12, 7, 0], dtype), np.array([10, 1, 5], dtype)
    x, y = nd.array(a, dtype=dtype), nd.array(b, dtype=dtype)
    for function in (operator.and_, operator.or_, operator.xor):
        assert function(x, y).tolist() == function(a, b).tolist() and function(6, x).tolist() == function(6, a).tolist()
        assert function(x > 5, y.astype("f4") > 3).tolist() == function(a > 5, b > 3).tolist()
    assert (~x).tolist() == (~a).tolist() and (~(x > 5)).tolist() == [0, 0, 1]


def test_python_numbers_and_formats():
    x = nd.array([[1.25, 2]])
    assert type(x.sum().item()) is float and x.tolist() == [[1.25, 2]]
    assert f"{x.sum():.1f} {x:.2f} {x.argmax(1).astype('int64'):03d}" == "3.2 [[1.25 2.00]] 001"
    assert f"{x}" == str(x)
    with pytest.raises(ValueError, match="not a scalar"):
        x.item()


def test_lists_are_read_exactly():
    assert nd.array([[2**53 + 1, 3.0]], dtype="int64").tolist() == [[2**53 + 1, 3]]
    assert nd.array([2**64 - 1, 3], dtype="uint64").tolist() == [2**64 - 1, 3]
    assert nd.array(["9007199254740993", "-2"], dtype="int64").tolist() == [2**53 + 1, -2]
    assert nd.array([["1e1", 2.5]]).tolist() == [[10, 2.5]]
    ids = nd.zeros(2, dtype="int64")
    ids[:] = [2**62 + 1, 1.0]
    assert ids.tolist() == [2**62 + 1, 1]
    for wrong in (["1", "two"], [1, None], "12"):
        with pytest.raises(TypeError, match="real numbers"):
            nd.array(wrong)


def test_repeated_entries_are_summed_exactly():
    twice = [0, 0]
    for dtype, value in (("uint8", 200), ("int32", 2**30), ("int64", 2**62 + 2**40)):
        with pytest.raises(mx.MXNetError, match=dtype):
            nd.sparse.csr_matrix((np.full(2, value, dtype), (twice, twice)))
        with pytest.raises(mx.MXNetError, match=dtype):
            nd.sparse.row_sparse_array((np.full(2, value, dtype), twice))
    assert nd.sparse.csr_matrix((np.full(2, 200, "uint8"), (twice, twice)), dtype="int32").tolist() == [[400]]
    many = nd.sparse.row_sparse_array((np.full((10**6, 2), 0.1, "f4"), np.zeros(10**6, int)))
    assert many.tolist() == [pytest.approx([1e5, 1e5])]


@pytest.mark.parametrize("copy", [True, False])
def test_spare_room_in_a_scipy_matrix_is_left_out(copy):
    matrix = scipy.sparse.csr_array(np.array([[1, 2], [3, 4]], "f4"))
    matrix.indptr[-1] = 3
    assert nd.sparse.csr_matrix(matrix, copy=copy).data.tolist() == [1, 2, 3] and len(matrix.data) == 4


@pytest.mark.parametrize("stype", ["default", "csr", "row_sparse"])
def test_pickles_in_mxnets_form_load(stype, tmp_path):
    x = nd.array([[0, 2], [0, 0]], dtype="float64").tostype(stype)
    nd.save(tmp_path / "x", [x])
    record = (tmp_path / "x").read_bytes()[struct.calcsize("3Q") : -struct.calcsize("Q")]

    class AsMxnetWrites:
        def __reduce__(self):
            return type(x), (None,), {"handle": bytearray(record)}

    loaded = pickle.loads(pickle.dumps(AsMxnetWrites()))
    assert (loaded.stype, loaded.dtype, loaded.tolist()) == (stype, np.float64, [[0, 2], [0, 0]])


@pytest.mark.parametrize("stype", ["default", "row_sparse", "csr"])
def test_many_float16_terms_do_not_drift(stype):
    assert nd.add_n(*[nd.full((1, 1), 0.1, dtype="f2").tostype(stype)] * 3000).item() == pytest.approx(300, rel=1e-3)


def test_a_float16_gradient_of_many_terms_does_not_drift():
    x = nd.ones(1, dtype="f2")
    x.attach_grad()
    with mx.autograd.record():
        terms = [x * 0.1 for _ in range(3000)]
    mx.autograd.backward(terms)
    assert x.grad.item() == pytest.approx(300, rel=1e-3)
