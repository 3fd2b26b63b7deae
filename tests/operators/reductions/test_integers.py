"""Integer results are exact, or refused with the dtype's name. The references are Python's own integers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbtensor as mx
from nbtensor import nd, sym

NARROW, WIDE = ["int8", "uint8", "int16", "uint16"], ["int32", "uint32", "int64", "uint64"]
STYPES = ["default", "csr", "row_sparse"]


def integers(values, dtype, stype="default"):
    return nd.array(np.array(values, dtype), dtype=dtype).tostype(stype)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", ["sum", "prod", "cumsum", "nansum", "nanprod"])
def test_narrow_integers_total_in_int64(name, dtype):
    values = np.array([120, 110, 100, 90], dtype)
    result = getattr(nd, name)(integers(values, dtype))
    assert result.dtype == np.int64 == getattr(sym, name)(sym.var("x")).infer_type(x=dtype)[1][0]
    assert result.asnumpy().tolist() == np.atleast_1d(getattr(np, name)(values.astype("i8"))).tolist()


@pytest.mark.parametrize("stype", STYPES)
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_sums_and_means_of_stored_bytes(stype, axis):
    values = np.array([[250, 0, 251], [0, 0, 0], [7, 0, 252]], "uint8")
    x = integers(values, "uint8", stype)
    np.testing.assert_array_equal(x.sum(axis).asnumpy(), np.atleast_1d(values.sum(axis, "i8")), strict=True)
    np.testing.assert_array_equal(x.mean(axis).asnumpy(), np.atleast_1d(values.mean(axis)), strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int32", "uint64"])
def test_statistics_of_integers_are_float64(dtype):
    x = integers([1, 0, 0, 1, 1], dtype)
    results = [x.mean(), *nd.moments(x), x.norm(), x.norm(1)]
    assert {result.dtype for result in results} == {np.float64}
    np.testing.assert_allclose([result.asscalar() for result in results], [0.6, 0.6, 0.24, 3**0.5, 3])
    graph = sym.Group([sym.mean(v := sym.var("x")), sym.moments(v), sym.norm(v)])
    assert graph.infer_type(x=dtype)[1] == [np.float64] * 4


def exact_or_refused(call, want, dtype):
    limits = np.iinfo(dtype)
    if all(limits.min <= number <= limits.max for number in want):
        result = call()
        assert result.dtype == np.dtype(dtype) and result.asnumpy().ravel().tolist() == want
    else:
        with pytest.raises(mx.MXNetError, match=f"overflows {dtype}"):
            call()


def near_the_limits(dtype):
    limits = np.iinfo(dtype)
    edges = [limits.min, limits.max, limits.max // 2, limits.max // 2 + 1, limits.min // 2, 0, 1, 2]
    return st.lists(st.sampled_from(edges), min_size=1, max_size=4)


@pytest.mark.parametrize("dtype", WIDE)
@given(data=st.data())
def test_wide_integers_keep_their_dtype_up_to_its_last_number(dtype, data):
    values = data.draw(near_the_limits(dtype))
    exact, stype = np.array(values, object), data.draw(st.sampled_from(STYPES))
    exact_or_refused(lambda: integers([values], dtype, stype).sum(1), [exact.sum()], dtype)
    exact_or_refused(lambda: integers([values], dtype).T.tostype(stype).sum(0), [exact.sum()], dtype)
    exact_or_refused(lambda: integers(values, dtype).prod(), [exact.prod()], dtype)
    exact_or_refused(lambda: nd.cumsum(integers(values, dtype)), exact.cumsum().tolist(), dtype)


@pytest.mark.parametrize("dtype", ["int8", "int64"])
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("stypes", [(left, right) for left in STYPES for right in STYPES[:2]], ids="-".join)
def test_products_never_wrap_around(dtype, stypes, transpose):
    top = int(np.iinfo(dtype).max)
    for weights in ([1, 0], [1, -1], [2, -2], [1, 1], [3, 0]):
        rows = np.array([[top, top], [0, 0], [1, 2]], object)
        left, right = integers(rows.T.copy() if transpose else rows, dtype, stypes[0]), integers([weights], dtype).T
        want = (rows @ np.array(weights, object)).tolist()
        exact_or_refused(lambda: nd.dot(left, right.tostype(stypes[1]), transpose), want, dtype)  # noqa: B023


def test_an_overflow_that_float64_cannot_see_is_refused_too():
    left, right = integers([2**62 + 4, -(2**62)], "int64"), integers([2**62, 2**62], "int64")
    with pytest.raises(mx.MXNetError, match="overflows int64"):
        nd.dot(left, right)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: nd.batch_dot(integers([[[20, 20]]], "uint8"), integers([[[9], [9]]], "uint8")), "overflows uint8"),
        (lambda: integers([255] * 9, "uint8").prod(), "overflows int64"),
        (lambda: nd.cumsum(integers([200, 56], "int32"), dtype="uint8"), "overflows uint8"),
        (lambda: nd._internal._square_sum(integers([50_000], "int32")), "overflows int32"),
        (lambda: integers([16], "uint8").square(), "overflow: square.*uint8"),
        (lambda: abs(integers([-128], "int8")), "overflow.*int8"),
        (lambda: integers([[4, 2]], "int32", "csr").sqrt(), "sqrt.*whole"),
        (lambda: integers([0], "int64").log(), "log.*int64"),
        (lambda: integers([40], "int64").exp(), "exp.*exactly"),
        (lambda: integers([3], "int32").sigmoid(), "whole"),
        (lambda: nd.norm(nd.ones(2), out_dtype="int32"), "out_dtype"),
        (lambda: nd.ones(2).mean(dtype="int64"), "floating-point"),
        (lambda: nd.ones(2).sum(dtype="int8"), "int64 or"),
    ],
)
def test_refusals_name_the_cause(call, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        call()


def test_whole_results_of_functions_keep_the_integer_dtype():
    x = integers([1, 64, 4096], "int32")
    for result, want in [(x.sqrt(), [1, 8, 64]), (x.log2(), [0, 6, 12]), (-x, [-1, -64, -4096]), (x[:0].exp(), [])]:
        assert result.dtype == np.int32 and result.asnumpy().tolist() == want
    assert integers([2**60 + 1], "int64").floor().asscalar() == 2**60 + 1
    assert nd.cumsum(nd.array([1.5, 1.5]), dtype="int8").asnumpy().tolist() == [1, 2]


@pytest.mark.parametrize("function", [np.sum, np.mean, np.prod, np.max, np.min, np.argmax, np.argmin, np.std, np.var])
@pytest.mark.parametrize("options", [{}, {"axis": 1}, {"axis": 0, "keepdims": True}], ids=str)
def test_numpy_reduces_an_array(function, options):
    values = np.array([[3, 1, 2], [0.5, 4, 6]], "float32")
    np.testing.assert_allclose(function(nd.array(values), **options), np.atleast_1d(function(values, **options)))


def test_numpy_passes_its_dtype_on():
    assert np.sum(nd.full(3, 60_000, dtype="float16"), dtype="float32").asscalar() == 180_000
    assert np.prod(integers([2**20, 2**20], "int32"), dtype=np.int64).asscalar() == 2**40
    assert np.mean(integers([1, 2], "int32"), dtype="float32").dtype == np.float32
