import numpy as np
import pytest
from scipy import stats

import nbtensor as mx
from nbtensor import autograd, nd


@pytest.fixture(autouse=True)
def seeded():
    mx.random.seed(3)


@pytest.mark.parametrize(
    "draw,law",
    [
        (lambda: nd.random.uniform(-1, 3, 4000), stats.uniform(-1, 4)),
        (lambda: nd.random.randn(40, 100, loc=1, scale=2), stats.norm(1, 2)),
        (lambda: nd.random.exponential(3, 4000), stats.expon(scale=3)),
        (lambda: nd.random_exponential(4, 4000), stats.expon(scale=0.25)),
        (lambda: nd.random.gamma(0.5, 2, 4000), stats.gamma(0.5, scale=2)),
        (lambda: nd.random.exponential(nd.array([1, 3]), 4000)[1], stats.expon(scale=3)),
        (lambda: nd.random.normal(nd.array([9, 1]), nd.array([1, 2]), 4000)[1], stats.norm(1, 2)),
    ],
)
def test_draws_follow_their_law(draw, law):
    assert stats.kstest(draw().asnumpy().ravel(), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize("dtype,low,high", [("float16", 0, 1), ("float16", 100, 101), ("float32", 2**23, 2**23 + 2)])
def test_uniform_draws_stay_below_high(dtype, low, high):
    bounds = [nd.array([bound], dtype=dtype) for bound in (low, high)]
    for drawn in (nd.random.uniform(low, high, 20000, dtype), nd.random.uniform(*bounds, 20000, dtype)):
        assert low <= drawn.asnumpy().min() < drawn.asnumpy().max() < high


def test_the_seed_repeats_every_kind_of_draw():
    def draw():
        arrays = nd.random.randint(0, 10**6, 5), nd.random.gamma(2, shape=5), nd.shuffle(nd.arange(20))
        return [array.asnumpy().tolist() for array in (*arrays, nd.random.multinomial(nd.ones(99), 5))]

    first, second = draw(), draw()
    mx.random.seed(3)
    assert draw() == first
    assert all(a != b for a, b in zip(first, second, strict=True))


def test_shapes_dtypes_and_out():
    assert nd.random.uniform(nd.zeros((2, 3)), nd.ones((2, 3)), (4, 5)).shape == (2, 3, 4, 5)
    assert nd.random_normal(0, 1, 2, mx.cpu(), "float64").dtype == np.float64
    assert [nd.random.multinomial(nd.ones(shape)).shape for shape in ((3,), (2, 3))] == [(1,), (2,)]
    out = nd.zeros(50, dtype="int64")
    assert nd.random.randint(2**40, 2**40 + 2, out=out) is out
    assert set(out.asnumpy()) == {2**40, 2**40 + 1}


def test_multinomial_frequencies_and_the_gradient_of_its_probabilities():
    chances = np.array([[0.1, 0, 0.6, 0.3], [0, 0.5, 0.5, 0]])
    p = nd.array(chances)
    p.attach_grad()
    with autograd.record():
        chosen, log_chances = nd.random.multinomial(p, 4000, get_prob=True)
    log_chances.backward()
    counts = np.array([np.bincount(row, minlength=4) for row in chosen.asnumpy()])
    np.testing.assert_allclose(counts / 4000, chances, atol=0.03)
    np.testing.assert_allclose(log_chances.asnumpy(), np.log(np.take_along_axis(chances, chosen.asnumpy(), 1)), 1e-6)
    np.testing.assert_allclose(p.grad.asnumpy() * chances, counts, 1e-3)


@pytest.mark.parametrize(
    "draw,cause",
    [
        (lambda: nd.random.uniform(2, 1), "low must not exceed high"),
        (lambda: nd.random.uniform(nd.zeros(2), 1), "both be numbers or both arrays"),
        (lambda: nd.random.normal(nd.zeros(2), nd.array([1, -1])), "scale must be .* not -1"),
        (lambda: nd.random.normal(dtype="int32"), "floating-point"),
        (lambda: nd.random.gamma(0), "alpha must be positive"),
        (lambda: nd.random.poisson(float("nan")), "lam must be finite"),
        (lambda: nd.random.exponential(0), "scale must be positive"),
        (lambda: nd.random.randint(3, 3), "must be below high"),
        (lambda: nd.random.randint(0, 2**40), "does not fit in int32"),
        (lambda: nd.random.multinomial(nd.array([[1, 0], [0, 0]])), "distribution 1"),
        (lambda: nd.random.multinomial(nd.ones(300), dtype="uint8"), "cannot number 300"),
    ],
)
def test_bad_parameters_are_named(draw, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        draw()


@pytest.mark.parametrize("is_hybridized", [False, True])
def test_a_draw_does_not_silently_drop_the_gradient_of_its_parameters(is_hybridized):
    def gradient(function):
        block, mean = mx.gluon.nn.HybridLambda(function), nd.ones(2)
        block.hybridize(is_hybridized)
        mean.attach_grad()
        with mx.autograd.record():
            y = block(mean)
        y.backward()
        return mean.grad.tolist()

    assert gradient(lambda F, x: x + F.random.normal(F.zeros_like(x), 2 * F.ones_like(x))) == [1, 1]
    assert gradient(lambda F, x: x + F.random.normal(x.detach(), F.stop_gradient(x)) + F.random.poisson(x)) == [1, 1]
    with pytest.raises(mx.MXNetError, match="no gradient to its recorded parameters"):
        gradient(lambda F, x: F.random.normal(2 * x, F.ones_like(x)))
