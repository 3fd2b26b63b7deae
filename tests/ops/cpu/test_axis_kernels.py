"""The kernels that reduce, scan and normalise along axes, against NumPy and SciPy on seeded shapes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from nbtensor_ops import cpu, formulas, launcher, targets

TOLERANCE = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12}
# Around a vector, two vectors, a block of rows, a strip of columns and a block of a row.
SIZES = [1, 1, 2, 3, 10, 15, 16, 17, 31, 32, 33, 64, 257, 1030, 4100]

every_dtype = pytest.mark.parametrize("dtype", ["float32", "float64", pytest.param("float16", marks=pytest.mark.slow)])


def arrays(dtype, count=60, ranks=(1, 2, 3, 4, 5)):
    """Pairs of a generator and an array that it drew."""
    rng = np.random.default_rng(0)
    while count:
        shape = rng.choice(SIZES, rng.choice(ranks))
        if shape.prod() < 100_000:
            count -= 1
            yield rng, rng.normal(size=shape).astype(dtype)


def some_axes(rng, x):
    return tuple(axis for axis in range(x.ndim) if rng.random() < 0.5)


def close(got, want, dtype):
    assert got.dtype == dtype and got.shape == want.shape
    assert_allclose(got, want, 0, TOLERANCE[dtype] * max(np.abs(want).max(initial=0), 1))


@every_dtype
def test_reductions(dtype):
    for rng, x in arrays(dtype, 150):
        axes, wide = some_axes(rng, x), x.astype("f8")
        sums = wide.sum(axes, keepdims=True)
        close(cpu.reduce(formulas.add, x, axes), sums, dtype)
        close(cpu.prepare_reduce(formulas.add, x.shape, x.dtype, axes, (sums.size,), 3)(x), sums.ravel() / 3, dtype)
        close(cpu.square_sums(x, axes), np.square(wide).sum(axes, keepdims=True), "float64")
        x.flat[rng.integers(x.size)] = np.nan
        assert_array_equal(cpu.reduce(formulas.maximum, x - 9, axes), (x - 9).max(axes, keepdims=True))
        assert_array_equal(cpu.reduce(formulas.minimum, x + 9, axes), (x + 9).min(axes, keepdims=True))


@every_dtype
def test_sums_of_products_with_a_broadcast_factor(dtype):
    for rng, a in arrays(dtype, 300):
        b = rng.normal(size=[size if rng.random() < 0.7 else 1 for size in a.shape][rng.integers(2) :]).astype(dtype)
        axes = some_axes(rng, a)
        close(cpu.reduce_product(a, b, axes), (a.astype("f8") * b).sum(axes, keepdims=True), dtype)


@every_dtype
def test_the_first_extreme_or_nan_wins(dtype):
    for rng, x in arrays(dtype):
        x, axis = np.rint(x) + rng.choice([-9, 0, 9]).astype(dtype), rng.integers(x.ndim)
        x.flat[rng.integers(x.size, size=3)] = rng.choice([np.nan, np.inf, -np.inf], 3)
        assert_array_equal(cpu.arg_extreme(x, axis, True), x.argmax(axis, keepdims=True))
        assert_array_equal(cpu.arg_extreme(x, axis, False), x.argmin(axis, keepdims=True))


@every_dtype
def test_running_totals(dtype):
    for rng, x in arrays(dtype):
        axis, wide = rng.integers(x.ndim), x.astype("f8")
        close(cpu.running_totals(x, axis, False), wide.cumsum(axis), dtype)
        close(cpu.running_totals(x, axis, True), np.flip(np.flip(wide, axis).cumsum(axis), axis), dtype)


def test_an_infinity_reaches_only_the_later_totals():
    x = np.ones(5000, "f")
    x[[21, 4500]] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        assert_array_equal(cpu.running_totals(x, 0, False), x.cumsum())
        assert_array_equal(cpu.running_totals(x, 0, True), x[::-1].cumsum()[::-1])


@every_dtype
def test_softmax_and_its_gradient(dtype):
    for rng, x in arrays(dtype, ranks=(1, 2, 2, 3)):
        axis, grad = rng.integers(x.ndim), rng.normal(size=x.shape).astype(dtype)
        scores, heads = (x - 50).astype("f8") * 0.7, grad.astype("f8")
        y, logarithms = cpu.softmax(x - 50, axis, False, 0.7), cpu.softmax(x - 50, axis, True, 0.7)
        close(y, special.softmax(scores, axis), dtype)
        close(logarithms, special.log_softmax(scores, axis), dtype)
        want = y * (heads - (heads * y).sum(axis, keepdims=True))
        close(cpu.softmax_gradient(grad, y, axis, False, 0.7), want * 0.7, dtype)
        want = heads - np.exp(logarithms.astype("f8")) * heads.sum(axis, keepdims=True)
        close(cpu.softmax_gradient(grad, logarithms, axis, True, 0.7), want * 0.7, dtype)


@pytest.mark.parametrize("length", [3, 16, 20, 70])
@pytest.mark.parametrize("logarithm", [False, True])
def test_softmax_keeps_nan_and_infinities_in_their_rows(length, logarithm):
    x = np.random.default_rng(0).normal(size=(40, length)).astype("f")
    x[1, 0], x[3, -1], x[5, 1], x[7, 1:], x[9] = np.nan, np.nan, np.inf, -np.inf, -np.inf
    want = np.full(x.shape, np.nan)
    sound = ~np.isin(np.arange(40), [1, 3, 5, 9])
    want[sound] = (special.log_softmax if logarithm else special.softmax)(x[sound].astype("f8"), 1)
    assert_allclose(cpu.softmax(x, 1, logarithm), want, 1e-5, 1e-6)
    assert_allclose(cpu.softmax(x.T.copy(), 0, logarithm), want.T, 1e-5, 1e-6)


@every_dtype
@pytest.mark.parametrize("by_row", [False, True])
def test_standardised_rows_and_their_gradients(dtype, by_row):
    for rng, x in arrays(dtype, 40, ranks=(3,)):
        shape, shared = ((x.shape[1], 1), (0, 2)) if by_row else (x.shape[2:], (0, 1))
        computed = np.promote_types(dtype, "f").name
        (gamma, beta), grad = rng.normal(size=(2, *shape)).astype(computed), rng.normal(size=x.shape).astype(dtype)
        wide, matrix = x.astype("f8"), (-1, x.shape[2])
        mean, spread = wide.mean(2, keepdims=True), np.sqrt(wide.var(2, keepdims=True) + 0.1)
        standard, heads = (wide - mean) / spread, grad * gamma.astype("f8")
        results = cpu.standardise_rows(x.reshape(matrix), gamma.ravel(), beta.ravel(), 0.1, by_row)
        results += cpu.standardise_rows_gradient(
            grad.reshape(matrix), x.reshape(matrix), gamma.ravel(), *results[1:], by_row
        )
        of_x = (heads - heads.mean(2, keepdims=True) - standard * (heads * standard).mean(2, keepdims=True)) / spread
        expected = standard * gamma + beta, mean, spread, of_x, (grad * standard).sum(shared), grad.sum(shared, "f8")
        for got, want in zip(results, expected, strict=True):
            close(got, want.reshape(got.shape), dtype if got.ndim == 2 else computed)


@pytest.mark.parametrize("shape", [(3001, 10), (700, 130), (9, 20_000)])
def test_the_thread_count_changes_no_bit(shape):
    x, before = np.random.default_rng(0).normal(size=shape).astype("f"), launcher.get_num_threads()

    def results(threads):
        launcher.set_num_threads(threads)
        out, *statistics = cpu.standardise_rows(x, x[0], x[1], 1e-5, False)
        found = [out, *cpu.standardise_rows_gradient(out, x, x[0], *statistics, False)]
        for axis in (0, 1):
            found += cpu.reduce_product(x, x, (axis,)), cpu.softmax(x, axis, False), cpu.running_totals(x, axis, True)
        return found

    try:
        for got, want in zip(results(3), results(1), strict=True):
            assert_array_equal(got, want)
    finally:
        launcher.set_num_threads(before)


@pytest.mark.parametrize("length", [7, 200])
def test_small_float32_probabilities_keep_their_digits(length):
    x = np.zeros((500, length), "f")
    x[:, 1:] = np.linspace(-110, 0, 500)[:, None]
    # Without fused multiplication and addition, an exponent near -128 is rounded once more, as its score already is.
    tolerance = 9e-6 if targets.supported()[0] in ("x86-64", "x86-64-v2") else 3e-6
    assert_allclose(cpu.softmax(x, 1, False), special.softmax(x.astype("f8"), 1), tolerance, 2e-45)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (2, 0, 3), (2, 3, 0), (0, 40)])
def test_empty_arrays(shape):
    x = np.zeros(shape, "f")
    assert_array_equal(cpu.reduce_product(x, x, (1,)), x.sum(1, keepdims=True), strict=True)
    assert_array_equal(cpu.square_sums(x, (1,)), x.sum(1, "f8", keepdims=True), strict=True)
    for out in (cpu.softmax(x, 1, True), cpu.softmax_gradient(x, x, 1, True, 1), cpu.running_totals(x, 1, False)):
        assert out.shape == shape
