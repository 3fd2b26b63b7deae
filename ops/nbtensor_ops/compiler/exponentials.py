"""Exponentials, logarithms and their relatives, on `Lanes`. See `elementary`."""

import math
from decimal import Decimal

from nbtensor_ops.compiler import coefficients
from nbtensor_ops.compiler.coefficients import LN_2, LOG10_2, MILLS_SHIFT, fitted, in_parts
from nbtensor_ops.compiler.lanes import Lanes, from_library

_HALF_LN_2 = 0.3467  # a little over, for rounding
_LOG_RANGE = 0.02944  # of the square of (m - 1) / (m + 1), for m within a factor of the root of 2 from 1


def _reduced(x: Lanes, offset: int, terms: int = 0) -> tuple[Lanes, Lanes]:
    """For `exp(x) = 2**n * (1 + excess)`: words whose low bits hold `n + offset`, and the excess."""
    rounder = 1.5 * 2**x.fraction_bits + offset  # a sum with this has no fraction
    shifted = x.fma(1 / math.log(2), rounder)
    whole, rest = shifted - rounder, x
    for part in in_parts(LN_2, x.fraction_bits - 11, 2):
        rest = whole.fma(-part, rest)
    series = rest.polynomial(fitted(coefficients.exp_rest, -_HALF_LN_2, _HALF_LN_2, terms or x.by_precision(5, 10)))
    return shifted.bits(), (rest * rest).fma(series, rest)


def _scaled_exp(x: Lanes, doublings: int = 0) -> Lanes:
    """`exp(x) * 2**doublings`, for an `x` that does not vanish. Two factors reach subnormals and infinity."""
    exponent, excess = _reduced(x.at_most(x.by_precision(90, 711)), 2 * x.bias + doublings)
    half = (exponent >> 1) << x.fraction_bits
    first = x.from_bits(half)
    return excess.fma(first, first) * x.from_bits((exponent << x.fraction_bits) - half)


def exp(x: Lanes) -> Lanes:
    # Producing a zero by underflow is slow on many processors, so it is selected instead.
    vanishes = x < x.by_precision(-104, -745.2)
    return _scaled_exp(x.unless(vanishes, 0)).unless(vanishes, 0)


def expm1(x: Lanes) -> Lanes:
    exponent, excess = _reduced(x.at_least(-40).at_most(x.by_precision(89, 710)), x.bias - 1)
    half = x.from_bits(exponent << x.fraction_bits)  # the whole power of two may overflow
    return (excess.fma(half, half - 0.5) * 2).unless(abs(x) < 2.0**-60, x)


def tanh(x: Lanes) -> Lanes:
    exponent, excess = _reduced((abs(x) * 2).at_most(40), x.bias)
    power = x.from_bits(exponent << x.fraction_bits)
    growth = excess.fma(power, power - 1)
    return (growth / (growth + 2)).apply("copysign", x)


def cosh(x: Lanes) -> Lanes:
    half = _scaled_exp(abs(x), -1)
    return half + 0.25 / half


def sinh(x: Lanes) -> Lanes:
    size, square = abs(x), x * x
    half, series = _scaled_exp(size, -1), square.polynomial(fitted(coefficients.sinh_rest, 0, 1, x.by_precision(3, 7)))
    return (half - 0.25 / half).unless(size < 1, (size * square).fma(series, size)).apply("copysign", x)


def _split_normal(x: Lanes) -> tuple[Lanes, Lanes]:
    """`n` and `excess` in `x = 2**n * (1 + excess)`, where the last factor is as near to 1 as can be."""
    lowest, holder = x.bits_of(math.sqrt(0.5)), 2.0**x.fraction_bits
    shifted = x.bits() + (x.bits_of(1) - lowest)
    whole = x.from_bits((shifted >> x.fraction_bits) | x.bits_of(holder)) - (holder + x.bias)
    return whole, x.from_bits((shifted & (2**x.fraction_bits - 1)) + lowest) - 1


def _outside(whole: Lanes, x: Lanes) -> Lanes:
    """The exponent of `x`, but its logarithm where that is not finite."""
    return x.unless(x < 0, math.nan).unless(x.equals(0), -math.inf).unless((x > 0) & (x < math.inf), whole)


def _split(x: Lanes) -> tuple[Lanes, Lanes]:
    """`_split_normal` for any number."""
    is_subnormal = x < 2.0 ** (1 - x.bias)
    whole, excess = _split_normal(x.unless(is_subnormal, x * 2.0**x.fraction_bits))
    return whole - x.like(0).unless(is_subnormal, x.fraction_bits), excess


def _log_near_one(excess: Lanes, terms: int = 0) -> Lanes:
    ratio = excess / (excess + 2)
    square = ratio * ratio
    series = square.polynomial(fitted(coefficients.log_rest, 0, _LOG_RANGE, terms or excess.by_precision(3, 7)))
    return ratio.fma(square.fma(series, -excess), excess)


def _joined(x: Lanes, whole: Lanes, rest: Lanes, of_two: Decimal) -> Lanes:
    """`whole * of_two + rest`, with so little error that a whole logarithm of `x` is exact."""
    high, low = in_parts(of_two, x.fraction_bits - 11, 2)
    return _outside(whole, x).fma(high, whole.fma(low, rest))


def log(x: Lanes) -> Lanes:
    whole, excess = _split(x)
    return _joined(x, whole, _log_near_one(excess), LN_2)


def log2(x: Lanes) -> Lanes:
    whole, excess = _split(x)
    return _log_near_one(excess).fma(1 / math.log(2), _outside(whole, x))


def log10(x: Lanes) -> Lanes:
    whole, excess = _split(x)
    return _joined(x, whole, _log_near_one(excess) * math.log10(math.e), LOG10_2)


def log1p(x: Lanes) -> Lanes:
    total = x + 1
    whole, excess = _split_normal(total)
    # What the sum has rounded away, scaled as the excess is.
    scale = x.from_bits((excess + 1).bits() - total.bits() + x.bits_of(1))
    excess += ((x - (total - 1)) * scale).unless(~(abs(x) < 2.0**x.fraction_bits), 0).unless(x <= -1, 0)
    return _joined(total, whole, _log_near_one(excess), LN_2).unless(x.equals(0), x)


def _log_of_sum(x: Lanes, above_one: Lanes) -> Lanes:
    """`log1p(above_one)`, which tends to `log(2 * x)` and is not used where it might overflow."""
    is_large = x > 2.0 ** (x.fraction_bits + 3)
    return log1p(above_one.unless(is_large, x)) + x.like(0).unless(is_large, math.log(2))


def asinh(x: Lanes) -> Lanes:
    size, square = abs(x), x * x
    return _log_of_sum(size, size + square / ((square + 1).apply("sqrt") + 1)).apply("copysign", x)


def acosh(x: Lanes) -> Lanes:
    return _log_of_sum(x, (x - 1) + ((x - 1) * (x + 1)).apply("sqrt")).unless(x < 1, math.nan)


def atanh(x: Lanes) -> Lanes:
    size = abs(x)
    return (log1p((size + size) / (1 - size)) * 0.5).apply("copysign", x)


def pow(base: Lanes, power: Lanes) -> Lanes:
    """float32 goes through float64, so that a result which it can hold is exact. float64 has nothing wider."""
    if not base.is_single:
        return from_library("pow", base, power)
    size = abs(base)
    whole, excess = _split(size)
    logarithm = _outside(whole, size).widened().fma(math.log(2), _log_near_one(excess.widened(), 4))
    product = (logarithm * power.widened()).at_least(-110).at_most(90)
    exponent, excess = _reduced(product, product.bias, 6)
    scale = product.from_bits(exponent << product.fraction_bits)
    is_whole, half = power.apply("trunc").equals(power), power * 0.5
    is_one = power.equals(0) | base.equals(1) | (size.equals(1) & is_whole)
    result = excess.fma(scale, scale).narrowed(base).unless(is_one, 1)
    result = result.unless(is_whole & ~half.apply("trunc").equals(half), result.apply("copysign", base))
    return result.unless((base < 0) & (base > -math.inf) & ~is_whole, math.nan)


def _mills(size: Lanes) -> Lanes:
    """`normcdf(-size) * exp(size**2 / 2)`, as far as the first factor is not 0."""
    limit, terms = size.by_precision((14.5, 10), (38.7, 23))
    size = size.at_most(limit)
    inverse = 1 / (size + MILLS_SHIFT)
    series = fitted(coefficients.mills_rest, 0, limit / (limit + MILLS_SHIFT), terms)
    return (size * inverse).polynomial(series) * inverse


def normcdf(x: Lanes) -> Lanes:
    tail = exp(x * -0.5 * x) * _mills(abs(x))
    return tail.unless(x > 0, 1 - tail)


def erf(x: Lanes) -> Lanes:
    size = abs(x).at_most(6)
    square = size * size
    exponent, excess = _reduced(-square, x.bias + 1)
    scale = x.from_bits(exponent << x.fraction_bits)
    far = (-excess.fma(scale, scale)).fma(_mills(size * math.sqrt(2)), 1)
    near = size.fma(square.polynomial(fitted(coefficients.erf_rest, 0, 1, x.by_precision(7, 13))), size)
    return far.unless(size < 1, near).apply("copysign", x)
