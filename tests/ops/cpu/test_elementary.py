"""The series of the elementary functions, against wider arithmetic over the whole range of each dtype."""

import numpy as np
import pytest
from scipy import special

from nbtensor_ops import activation_formulas, cpu, formulas

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = ["float32", "float64"]
EDGES = [0, 0.5, 1, 2, 3, 1e-45, 5e-324, 88.72, 88.73, 89.4, 87.4, 103.9, 104.1, 709.7, 710.4, 745, np.inf, np.nan]
NAMES = "exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh cbrt"


def numbers(dtype, seed=0, count=20_000):
    rng, limits = np.random.default_rng(seed), np.finfo(dtype)
    any_bits = rng.integers(0, 256, count * limits.bits // 8, "u1").view(dtype)
    spread = [rng.normal(0, scale, count) for scale in (0.4, 3, 200, 3e4)]
    near_one, near_turns = 1 + rng.normal(size=count) * 10 ** rng.uniform(-16, 0, count), np.arange(count) * np.pi / 2
    x = np.concatenate([any_bits, *spread, near_one, near_turns]).astype(dtype)
    return np.concatenate([rng.permutation(x), edges(dtype)])


def edges(dtype):
    return np.outer([*EDGES, np.finfo(dtype).max], [1, -1]).ravel().astype(dtype)


def wider(x):
    return x.astype("float64" if x.dtype == "float32" else np.longdouble)


def assert_within(units, got, exact):
    """At most so many units in the last place apart, with the same infinities, NaNs and signs."""
    rounded = exact.astype(got.dtype)
    is_finite, is_number = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(got[~is_finite], rounded[~is_finite])
    np.testing.assert_array_equal(np.signbit(got[is_number]), np.signbit(rounded[is_number]))
    errors = np.abs(got - exact) / np.spacing(np.abs(rounded).clip(0, np.finfo(got.dtype).max / 2))
    assert (errors / units)[is_finite].max() <= 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES.split())
def test_functions_of_one_number(name, dtype):
    x = numbers(dtype)
    assert_within(4 if name == "tan" else 3, cpu.unary(getattr(formulas, name), x), getattr(np, name)(wider(x)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "units"), [("erf", 4), ("erfinv", 10)])
def test_the_error_function_and_its_inverse(name, units, dtype):
    x = numbers(dtype)
    assert_within(
        units, cpu.unary(getattr(formulas, name), x), np.copysign(getattr(special, name)(x.astype("float64")), x)
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_lgamma(dtype):
    x = np.concatenate([np.random.default_rng(0).normal(0, 30, 1000), [0, -3, 1, 2, 1e30, np.inf, np.nan]]).astype(
        dtype
    )
    tolerance = 20 * np.finfo(dtype).eps
    np.testing.assert_allclose(
        cpu.unary(formulas.lgamma, x), special.gammaln(x.astype("float64")), tolerance, tolerance
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_gelu_loses_only_what_the_rounded_square_of_its_input_does(dtype):
    x = np.linspace(-12.9 if dtype == "float32" else -37, 9, 50_001).astype(dtype)
    exact = x * special.ndtr(x.astype("float64"))
    assert_within(12 + 3 * x.clip(None, 0) ** 2, cpu.unary(activation_formulas.gelu, x), exact)
    far = np.array([-1e30, -200, -40, 40, 1e30, np.nan], dtype)
    np.testing.assert_array_equal(cpu.unary(activation_formulas.gelu, far), np.maximum(far, 0))
    np.testing.assert_array_equal(
        cpu.binary(activation_formulas.gelu_slope, np.ones_like(far), far), np.heaviside(far, 0)
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "units"), [("power", 1), ("hypot", 1.5), ("modulo", 0.51)])
def test_functions_of_two_numbers(name, units, dtype):
    pairs = np.meshgrid(edges(dtype), edges(dtype))
    a, b = (np.concatenate([numbers(dtype, seed), pairs[seed].ravel()]) for seed in (0, 1))
    b[:50_000:2] = np.rint(b[:50_000:2])
    b[50_000:80_000] = (
        np.random.default_rng(2).uniform(-1, 1, 30_000) * np.finfo(dtype).maxexp / np.log2(abs(a[50_000:80_000]))
    )
    got = cpu.binary(getattr(formulas, name), a, b)
    if name == "modulo":
        np.testing.assert_array_equal(got, np.where(b == 0, 0, np.mod(a, b)))
    else:
        assert_within(units, got, getattr(np, name)(wider(a), wider(b)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_whole_results_are_exact(dtype):
    digits = np.finfo(dtype).nmant + 1
    roots, tens = np.arange(1, 2 ** (digits // 3), dtype=dtype), np.arange(int(digits / np.log2(5)) + 1)
    twos = np.arange(-140, 128)
    np.testing.assert_array_equal(cpu.unary(formulas.cbrt, roots * roots * roots), roots)
    np.testing.assert_array_equal(cpu.unary(formulas.log10, np.array([10**n for n in tens.tolist()], dtype)), tens)
    np.testing.assert_array_equal(cpu.unary(formulas.log2, np.ldexp(1.0, twos).astype(dtype)), twos)
    np.testing.assert_array_equal(cpu.binary(formulas.power, -roots, np.array(3, dtype)), -roots * roots * roots)
    np.testing.assert_array_equal(
        cpu.binary(formulas.power, roots * roots, np.array(1.5, dtype)), roots * roots * roots
    )
    np.testing.assert_array_equal(cpu.binary(formulas.hypot, 3 * roots, 4 * roots), 5 * roots)
    powers = [(base, n, base**n) for base in range(2, 300) for n in range(digits) if base**n < 2**digits]
    np.testing.assert_array_equal(
        cpu.binary(formulas.power, *np.array(powers, dtype).T[:2].copy()), np.array(powers)[:, 2]
    )
    ones = [cpu.unary(formula, np.zeros(1, dtype))[0] for formula in (formulas.exp, formulas.cos, formulas.cosh)]
    assert ones == [1, 1, 1]


@pytest.mark.parametrize("formula", [formulas.sin, formulas.cos, formulas.tan])
def test_a_huge_angle_does_not_change_its_neighbours(formula):
    x = np.random.default_rng(0).normal(0, 50, 4000).astype("f")
    alone = cpu.unary(formula, x)
    x[::2] = 1e30
    np.testing.assert_array_equal(cpu.unary(formula, x)[1::2], alone[1::2])
