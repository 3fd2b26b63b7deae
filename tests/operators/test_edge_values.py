"""Values and refusals that the operator table's ordinary inputs do not reach."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd, sym

ODD = np.array([0, -1.5, np.nan, np.inf, -np.inf], "f")


@pytest.mark.parametrize("name", ["isnan", "isinf", "isfinite"])
@pytest.mark.parametrize("values", [ODD, ODD.astype("f2"), np.arange(3)], ids=lambda x: x.dtype.name)
def test_finding_nonfinite_values(name, values):
    found = getattr(nd.contrib, name)(nd.array(values, dtype=values.dtype))
    assert found.dtype == values.dtype
    np.testing.assert_array_equal(found.asnumpy(), getattr(np, name)(values))


def test_straight_through_rounding_keeps_infinities():
    np.testing.assert_array_equal(nd.contrib.round_ste(nd.array(ODD)).asnumpy(), nd.round(nd.array(ODD)).asnumpy())


def test_cumsum_is_exact_and_looks_only_backwards():
    assert nd.cumsum(nd.array([2**60, 1, 1], dtype="int64")).asnumpy().tolist() == [2**60, 2**60 + 1, 2**60 + 2]
    assert nd.cumsum(nd.ones(4000, dtype="float16"))[-1].asscalar() == 4000
    assert nd.cumsum(nd.ones(3, dtype="bool")).asnumpy().tolist() == [1, 2, 3]
    np.testing.assert_array_equal(nd.cumsum(nd.array(ODD)).asnumpy(), ODD.cumsum())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: nd.diag(nd.ones((2, 3)), 3), "no diagonal 3"),
        (lambda: nd.diag(nd.ones((2, 3)), axis1=1), "twice"),
        (lambda: nd.batch_take(nd.ones((2, 3)), nd.zeros(3)), "an index for each row"),
        (lambda: nd.contrib.index_copy(nd.ones((2, 3)), nd.array([2]), nd.ones((1, 3))), "index_copy.*2"),
        (lambda: nd.linalg.gemm(nd.ones((2, 2)), nd.ones((2, 2)), nd.ones((1, 2))), "C"),
        (lambda: nd.khatri_rao(nd.ones((2, 2)), nd.ones((2, 1))), "equally many columns"),
        (lambda: nd.linspace(0, 300, 3, dtype="uint8"), "does not fit"),
        (lambda: nd.contrib.arange_like(nd.ones(300, dtype="uint8")), "does not fit"),
        (lambda: nd.softmax(nd.ones(2), temperature=0), "temperature"),
        (lambda: nd.repeat(nd.ones(2), -1), "repeats"),
        (lambda: nd.moveaxis(nd.ones((2, 3)), (0, 1), 0), "2 sources but 1"),
    ],
)
def test_refusals_name_the_cause(call, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        call()


@pytest.mark.parametrize("as_symbol", [False, True])
def test_zipfian_draws_match_their_expected_counts(as_symbol):
    mx.random.seed(0)
    classes, count = nd.arange(5), 20_000
    if as_symbol:
        results = sym.Group(sym.contrib.rand_zipfian(sym.var("x"), count, 5)).eval(x=classes)
    else:
        results = nd.contrib.rand_zipfian(classes, count, 5)
    drawn, for_true, for_drawn = (result.asnumpy() for result in results)
    expected = count * np.diff(np.log(np.arange(1, 7))) / np.log(6)
    np.testing.assert_allclose(for_true, expected)
    np.testing.assert_allclose(for_drawn, expected[drawn])
    np.testing.assert_allclose(np.bincount(drawn), expected, rtol=0.08)


def test_sample_normal_takes_mu_and_sigma():
    assert nd.sample_normal(mu=nd.array([1, 2]), sigma=nd.zeros(2), shape=2).asnumpy().tolist() == [[1, 1], [2, 2]]


@pytest.mark.filterwarnings("error")
def test_constructors_warn_when_they_change_a_number():
    with pytest.warns(UserWarning, match="rounds the integer 16777217"):
        nd.arange(2**24 - 5, 2**24 + 3)
    with pytest.warns(UserWarning, match="70000 becomes infinite"):
        nd.array([1, 70_000], dtype="float16")
    assert nd.arange(0, 2**26, 2**24).size == 4
    assert nd.array([np.inf], dtype="float16").asscalar() == np.inf


def test_a_masked_element_is_nan():
    np.testing.assert_array_equal(nd.array(np.ma.masked_array([1, 2], [False, True])).asnumpy(), [1, np.nan])
