"""The edges of densities, histograms, coordinates and other seldom used operators."""

import numpy as np
import pytest
from scipy import stats

import nbtensor as mx
from nbtensor import autograd, nd, sym
from operator_cases.sequence.hawkes import by_definition

EDGES = [-np.inf, -1, 0, 1, 2, 700, np.nan]


@pytest.mark.parametrize(
    "name,parameters,reference",
    [
        ("normal", [1, 2], stats.norm(1, 2).logpdf),
        ("uniform", [0, 2], stats.uniform(0, 2).logpdf),
        ("exponential", [2], stats.expon(scale=0.5).logpdf),
        *[("gamma", [shape, 2], stats.gamma(shape, scale=0.5).logpdf) for shape in (0.5, 1, 3)],
        *[("poisson", [mean], stats.poisson(mean).logpmf) for mean in (0, 690)],
        *[("negative_binomial", [3, chance], stats.nbinom(3, chance).logpmf) for chance in (0.25, 1)],
        ("generalized_negative_binomial", [6, 0.5], stats.nbinom(2, 0.25).logpmf),
    ],
)
def test_densities_at_the_edges_of_their_support(name, parameters, reference):
    density, arrays = getattr(nd, f"random_pdf_{name}"), [nd.array([EDGES]), *[nd.array([p]) for p in parameters]]
    np.testing.assert_allclose(density(*arrays, is_log=True).asnumpy()[0], reference(EDGES), rtol=1e-6)
    np.testing.assert_allclose(density(*arrays).asnumpy()[0], np.exp(reference(EDGES)), rtol=1e-6, atol=1e-38)


def test_dirichlet_for_one_sample_and_for_several():
    alpha, samples = [2, 1, 0.5], [[0.25, 0.25, 0.5], [0.5, 0, 0.5]]
    expected = [stats.dirichlet.pdf(sample, alpha) for sample in samples]
    np.testing.assert_allclose(nd.random_pdf_dirichlet(nd.array(samples), nd.array(alpha)).asnumpy(), expected, 1e-5)
    assert nd.random_pdf_dirichlet(nd.array(samples[0]), nd.array(alpha)).tolist() == pytest.approx(expected[:1], 1e-5)


@pytest.mark.parametrize(
    "name,parameters",
    [("normal", [0, -1]), ("uniform", [2, 0]), ("gamma", [-0.5, 1]), ("poisson", [-1]), ("negative_binomial", [1, 2])],
)
def test_impossible_parameters_give_nan(name, parameters):
    assert np.isnan(getattr(nd, f"random_pdf_{name}")(nd.ones(1), *[nd.array([p]) for p in parameters]).item())


def test_a_sample_outside_the_support_adds_nothing_to_a_gradient():
    shape = nd.array([2])
    shape.attach_grad()
    found = []
    for samples in ([3], [3, -1, np.inf]):
        with autograd.record():
            densities = nd.random_pdf_gamma(nd.array([samples]), shape, nd.ones(1))
        densities.backward()
        found.append(shape.grad.item())
    assert found[0] == found[1] != 0


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("bins", [{}, {"bins": 7, "range": (-30, 40)}, {"bins": [-np.inf, -3, 0, 0, 0.5, 11, 50]}])
def test_histograms_agree_with_numpy(dtype, bins):
    x = (np.random.default_rng(0).normal(size=(400, 300)) * 20).round(1).astype(dtype)
    counts, edges = nd.histogram(nd.array(x, dtype=dtype), **bins)
    np.testing.assert_array_equal(counts.asnumpy(), np.histogram(x, edges.asnumpy())[0], strict=True)
    np.testing.assert_allclose(edges.asnumpy(), np.histogram_bin_edges(x, **bins), rtol=1e-5, atol=1e-5)


def test_histograms_of_nan_of_one_number_and_of_nothing():
    assert nd.histogram(nd.array([1, np.nan, 2, np.inf]), 2, (1, 2))[0].tolist() == [1, 1]
    assert [part.tolist() for part in nd.histogram(nd.array([2, 2]), 2)] == [[0, 2], [1.5, 2, 2.5]]
    assert nd.histogram(nd.zeros((0,)), 2)[0].tolist() == [0, 0]


def test_an_edge_may_have_the_id_zero():
    graph = nd.sparse.csr_matrix(([0, 5], [1, 0], [0, 1, 1, 2]), shape=(3, 2), dtype="int64")
    assert nd.contrib.edge_id(graph, nd.array([0, 0, 1, 2, 2]), nd.array([0, 1, 0, 0, 1])).tolist() == [
        -1,
        0,
        -1,
        5,
        -1,
    ]


def test_allclose_agrees_with_numpy():
    numbers = [0, 1e-9, 1, 1.000001, 1.1, np.inf, -np.inf, np.nan]
    for a, b, equal_nan in [(a, b, flag) for a in numbers for b in numbers for flag in (True, False)]:
        found = nd.contrib.allclose(nd.array([2, a]), nd.array([2, b]), equal_nan=equal_nan)
        assert found.item() == np.allclose(a, b, equal_nan=equal_nan), (a, b, equal_nan)
    assert nd.contrib.allclose(nd.zeros((0, 2)), nd.zeros((0, 2))).item() == 1


def test_positions_beyond_float32():
    coordinates = nd.array([[2**40], [5]], dtype="int64")
    position = nd.ravel_multi_index(coordinates, shape=(-1, 7))
    assert position.tolist() == [7 * 2**40 + 5]
    assert nd.unravel_index(position, shape=(-1, 7)).tolist() == coordinates.tolist()


def test_onehot_encode_overwrites():
    out = nd.ones((2, 3), dtype="int32")
    assert nd.onehot_encode(nd.array([2, 0]), out) is out
    assert out.tolist() == [[0, 0, 1], [1, 0, 0]]


def hawkes(marks=(0, 1), length=2):
    shapes = (1, 2), (2,), (2,), (1, 2), (1, 2)
    return nd.contrib.hawkesll(*map(nd.ones, shapes), nd.array([marks]), nd.array([length]), nd.array([3]))


def test_hawkesll_as_recorded_from_mxnet():
    inputs = [[1.5, 2]], [0.2, 0.3], [1, 2], [[0.5, 0.7]], [[1, 0.5, 0.2, 4]], [[0, 1, 0, 1]], [3], [2.5]
    likelihood, state = nd.contrib.hawkesll(*map(nd.array, inputs))
    assert [likelihood.item(), *state.tolist()[0]] == pytest.approx([-7.9611, 0.7135, 0.1401], abs=1e-4)
    shapes = sym.contrib.hawkesll(name="h").infer_shape(h_lda=(5, 2), h_lags=(5, 7))[0]
    assert shapes == [(5, 2), (2,), (2,), (5, 2), (5, 7), (5, 7), (5,), (5,)]


@pytest.mark.parametrize("rate", [1e-150, 1e-9, 50.0])
def test_hawkesll_of_events_whose_intensities_have_no_product_in_range(rate):
    rng = np.random.default_rng(0)
    parameters = np.full((1, 3), rate), np.array([0, 0.2, 0.5]), np.array([1, 2, 0.5]), np.zeros((1, 3))
    inputs = *parameters, rng.random((1, 400)), rng.integers(0, 3, (1, 400)), np.array([400]), np.array([400.0])
    found = nd.contrib.hawkesll(*[nd.array(x, dtype=x.dtype) for x in inputs])
    for got, want in zip(found, by_definition(*inputs), strict=True):
        np.testing.assert_allclose(got.asnumpy(), want, rtol=1e-9)


def test_slice_assign_writes_in_place():
    x, expected = nd.ones((3, 4)), np.ones((3, 4))
    assert x.slice_assign(nd.array([[2, 3], [4, 5]]), (1, None), (None, None), (None, -2)) is x
    assert x.slice_assign_scalar(7, (0,), (1,), (1,)) is x
    expected[1:, ::-2], expected[:1] = [[2, 3], [4, 5]], 7
    with pytest.raises(mx.MXNetError, match=r"rhs must have shape \(1, 4\)"):
        x.slice_assign(nd.zeros((1, 1)), (0,), (1,), ())
    assert x.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "call,problem",
    [
        (lambda: nd.random_pdf_normal(nd.ones((2, 3)), nd.ones(3), nd.ones(3)), "do not fit samples"),
        (lambda: nd.random_pdf_dirichlet(nd.ones((2, 3)), nd.ones(2)), "do not fit samples"),
        (lambda: nd.histogram(nd.ones(2), 0), "count of at least 1"),
        (lambda: nd.histogram(nd.ones(2), 2, (3, 1)), "range must be finite and ascend"),
        (lambda: nd.histogram(nd.array([np.nan])), "range of the data must be finite"),
        (lambda: nd.histogram(nd.ones(2), nd.array([2, 1])), "must ascend"),
        (lambda: nd.histogram(nd.ones(2), [1, 2], (0, 3)), "beside a count of bins"),
        (lambda: nd.unravel_index(nd.array([12]), shape=(3, 4)), "out of range"),
        (lambda: nd.unravel_index(nd.array([1]), shape=(3, -1)), "first may be -1"),
        (lambda: nd.ravel_multi_index(nd.array([[1], [4]]), shape=(3, 4)), "out of range"),
        (lambda: nd.ravel_multi_index(nd.array([[5000], [1]]), shape=(6000, 6000)), "cannot hold the position"),
        (lambda: nd.fill_element_0index(nd.ones((2, 2)), nd.ones(2), nd.array([2, 0])), "out of range"),
        (lambda: nd.contrib.edge_id(nd.eye(2).tostype("csr"), nd.array([2]), nd.array([0])), "out of range"),
        (lambda: nd.contrib.index_array(nd.ones(2), axes=1), "out of range"),
        (lambda: nd.contrib.quadratic(nd.ones(2, dtype="int32"), a=0.5), "need floating-point data"),
        (lambda: nd.onehot_encode(nd.ones(2), nd.ones(2)), "two axes"),
        (lambda: hawkes(marks=(0, 2)), "marks: the index at position 1"),
        (lambda: hawkes(length=3), "valid_length: the index at position 0"),
        (lambda: nd.ones(2).slice_assign_scalar(1, (0, 0), (1, 1), ()), "do not fit the shape"),
    ],
)
def test_bad_arguments(call, problem):
    with pytest.raises(mx.MXNetError, match=problem):
        call()
