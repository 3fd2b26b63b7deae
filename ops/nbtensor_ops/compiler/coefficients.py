"""The constants of the elementary functions, derived when a kernel is compiled.

Each polynomial interpolates its function at Chebyshev's points, which is nearly the best fit of its degree. The
arithmetic is decimal, so every machine gets the same bits.
"""

import decimal
import functools
import math
from collections.abc import Callable
from decimal import Decimal

Function = Callable[[Decimal], Decimal]

_PRECISE = decimal.Context(prec=60, rounding=decimal.ROUND_HALF_EVEN, traps=[])
_SERIES_TERMS = 90
# The normal tail is fitted in `x / (x + MILLS_SHIFT)`, which draws its long range together.
MILLS_SHIFT = 4


@functools.cache
def fitted(function: Function, low: float, high: float, terms: int) -> tuple[float, ...]:
    """The coefficients, from the constant up, of a polynomial that is close to `function` from `low` to `high`."""
    with decimal.localcontext(_PRECISE):
        shares = [Decimal(f"{math.sin(math.pi * (2 * k + 1) / (4 * terms)) ** 2:.7f}") for k in range(terms)]
        points = [Decimal(low) + Decimal(high - low) * share for share in shares]
        differences = list(map(function, points))
        for order in range(1, terms):
            for k in reversed(range(order, terms)):
                differences[k] = (differences[k] - differences[k - 1]) / (points[k] - points[k - order])
        coefficients: list[Decimal] = []
        for point, difference in zip(reversed(points), reversed(differences), strict=True):
            pairs = zip([difference, *coefficients], [*coefficients, Decimal(0)], strict=True)
            coefficients = [lower - point * own for lower, own in pairs]
        return tuple(map(float, coefficients))


def in_parts(number: Decimal, bits: int, count: int) -> list[float]:
    """`count` floats that add up to `number`. All but the last have so few `bits` that their products are exact."""
    parts = []
    for _ in range(count - 1):
        fraction, exponent = math.frexp(float(number))
        parts.append(math.ldexp(round(math.ldexp(fraction, bits)), exponent - bits))
        number = _PRECISE.subtract(number, Decimal.from_float(parts[-1]))
    return [*parts, float(number)]


def _series(ratio: Callable[[int], tuple[int, int]]) -> Function:
    """The power series whose coefficient `k` is `ratio(k)`, a numerator and a denominator."""

    def total(z: Decimal) -> Decimal:
        result = Decimal(0)
        for above, below in map(ratio, reversed(range(_SERIES_TERMS))):
            result = result * z + Decimal(above) / below
        return result

    return total


# What is left of each function without its first terms, which kernels add exactly. `z` is `x**2`.
exp_rest = _series(lambda k: (1, math.factorial(k + 2)))  # (exp(x) - 1 - x) / z, of x
log_rest = _series(lambda k: (2, 2 * k + 3))  # (log((1 + x) / (1 - x)) - 2 * x) / x**3, of z
sinh_rest = _series(lambda k: (1, math.factorial(2 * k + 3)))  # (sinh(x) - x) / x**3, of z
sin_rest = _series(lambda k: (-((-1) ** k), math.factorial(2 * k + 3)))  # (sin(x) - x) / x**3, of z
cos_rest = _series(lambda k: ((-1) ** k, math.factorial(2 * k + 4)))  # (cos(x) - 1 + z / 2) / z**2, of z
atan_rest = _series(lambda k: (-((-1) ** k), 2 * k + 3))  # (atan(x) - x) / x**3, of z
asin_rest = _series(lambda k: (math.comb(2 * k + 2, k + 1), 4 ** (k + 1) * (2 * k + 3)))  # (asin(x) - x) / x**3, of z
_gauss_mean = _series(lambda k: ((-1) ** k, math.factorial(k) * (2 * k + 1)))  # of exp(-t**2) from 0 to x, of z

with decimal.localcontext(_PRECISE):
    HALF_PI = 3 * (1 + asin_rest(Decimal(1) / 4) / 4) / 2
    LN_2, LOG10_2 = Decimal(2).ln(), Decimal(2).log10()


def erf_rest(z: Decimal) -> Decimal:
    """`(erf(x) - x) / x`, where `z` is `x**2`."""
    return _gauss_mean(z) * (2 / HALF_PI).sqrt() - 1


def cbrt_rest(gap: Decimal) -> Decimal:
    """`((1 - gap) ** (-1 / 3) - 1) / gap`. An even number of terms keeps the fit off 0."""
    return ((1 - gap) ** (Decimal(-1) / 3) - 1) / gap


def mills_rest(share: Decimal) -> Decimal:
    """`normcdf(-x) * exp(x**2 / 2) * (x + MILLS_SHIFT)`, where `share` is `x / (x + MILLS_SHIFT)`."""
    x = MILLS_SHIFT * share / (1 - share)
    if x < 4:
        ratio = (HALF_PI.sqrt() - x * _gauss_mean(x * x / 2)) * (x * x / 2).exp()
    else:  # Laplace's continued fraction
        ratio = 1 / functools.reduce(lambda below, k: x + k / below, range(200, 0, -1), x)
    return ratio * (x + MILLS_SHIFT) / (4 * HALF_PI).sqrt()
