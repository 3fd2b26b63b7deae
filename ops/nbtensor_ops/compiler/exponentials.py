"""Exponentials, logarithms and their relatives, on `Lanes`. See `elementary`."""

import math
from decimal import Decimal

from nbtensor_ops.compiler import coefficients
from nbtensor_ops.compiler.coefficients import (
    ERFINV_CENTRE,
    ERFINV_SHIFT,
    LN_2,
    LOG10_2,
    MILLS_SHIFT,
    TWO_THIRDS,
    fitted,
    in_parts,
)
from nbtensor_ops.compiler.lanes import Lanes

_HALF_LN_2 = 0.3467  # a little over, for rounding
_LOG_RANGE = 0.02944  # of the square of (m - 1) / (m + 1), for m within a factor of the root of 2 from 1
_HEADROOM = 64  # doublings that keep the normal density from being subnormal until the last product


def _reduced(x: Lanes, offset: int, terms: int = 0) -> tuple[Lanes, Lanes]:
    """For `exp(x) = 2**n * (1 + excess)`: words whose low bits hold `n + offset`, and the excess."""
    rounder = 1.5 * 2**x.fraction_bits + offset  # a sum with this has no fraction
    shifted = x.fma(1 / math.log(2), rounder)
    whole, rest = shifted - rounder, x
    for part in in_parts(LN_2, x.fraction_bits - 11, 2):
        rest = whole.fma(-part, rest)
    series = rest.polynomial(fitted(coefficients.exp_rest, -_HALF_LN_2, _HALF_LN_2, terms or x.by_precision(5, 10)))
    return shifted.bits(), (rest * rest).fma(series, rest)


def _factors(x: Lanes, exponent: Lanes) -> tuple[Lanes, Lanes]:
    """A power of two, from words with twice the bias, as two factors. They reach subnormals and infinity."""
    half = (exponent >> 1) << x.fraction_bits
    return x.from_bits(half), x.from_bits((exponent << x.fraction_bits) - half)


def _scaled_exp(x: Lanes, doublings: int = 0) -> Lanes:
    """`exp(x) * 2**doublings`, for an `x` that does not vanish."""
    exponent, excess = _reduced(x.at_most(x.by_precision(90, 711)), 2 * x.bias + doublings)
    first, second = _factors(x, exponent)
    return excess.fma(first, first) * second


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


def _single_power(whole: Lanes, excess: Lanes, power: Lanes) -> Lanes:
    logarithm = whole.widened().fma(math.log(2), _log_near_one(excess.widened(), 4))
    product = (logarithm * power.widened()).at_least(-110).at_most(90)
    exponent, excess = _reduced(product, product.bias, 6)
    scale = product.from_bits(exponent << product.fraction_bits)
    return excess.fma(scale, scale).narrowed(power)


def _long_log(whole: Lanes, excess: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """A float64 logarithm roughly, and then to about 63 bits as its first 26 and the rest."""
    inverse, divisor = 1 / (excess + 2), (excess + 2).cut(26)
    head = (excess * inverse).cut(13)
    tail = head.fma((divisor - 2) - excess, (-head).fma(divisor, excess)) * inverse
    ratio, cube = head + tail, head * head * head
    square = ratio * ratio
    (ln_2, ln_2_rest), (two_thirds, two_thirds_rest) = in_parts(LN_2, 41, 2), in_parts(TWO_THIRDS, 13, 2)
    small = ratio * square * square * square.polynomial(fitted(coefficients.log_far_rest, 0, _LOG_RANGE, 8))
    small = tail.fma(head.fma(ratio + head, square).fma(2 / 3, 2), cube.fma(two_thirds_rest, small))
    rough = whole.fma(math.log(2), head.fma(2, cube.fma(two_thirds, small)))
    first = rough.cut(26)
    return rough, first, cube.fma(two_thirds, head.fma(2, whole.fma(ln_2, -first))) + whole.fma(ln_2_rest, small)


def _double_power(whole: Lanes, excess: Lanes, power: Lanes) -> Lanes:
    rough, first, second = _long_log(whole, excess)
    high, low = power.cut(26) * first, (power - power.cut(26)).fma(first, power * second)
    rounder, (ln_2, ln_2_rest) = 1.5 * 2**52 + 2 * power.bias, in_parts(LN_2, 41, 2)
    shifted = high.fma(1 / math.log(2), rounder)
    high, low = (shifted - rounder).fma(-ln_2, high), (shifted - rounder).fma(-ln_2_rest, low)
    rest = high + low
    series = rest.polynomial(fitted(coefficients.exp_rest, -_HALF_LN_2, _HALF_LN_2, 11))
    growth = (rest + 1) + ((1 - (rest + 1)) + rest + (rest * rest).fma(series, (high - rest) + low))
    first, second = _factors(power, shifted.bits())
    product = rough * power
    return (product * math.inf).at_least(0).unless(abs(product) < 750, growth * first * second)


def pow(base: Lanes, power: Lanes) -> Lanes:
    """The logarithm has more digits than the dtype, so that a result which that can hold is exact."""
    size = abs(base)
    whole, excess = _split(size)
    result = (_single_power if base.is_single else _double_power)(_outside(whole, size), excess, power)
    is_whole, half = power.apply("trunc").equals(power), power * 0.5
    result = result.unless(power.equals(0) | base.equals(1) | (size.equals(1) & is_whole), 1)
    result = result.unless(is_whole & ~half.apply("trunc").equals(half), result.apply("copysign", base))
    return result.unless((base < 0) & (base > -math.inf) & ~is_whole, math.nan)


def _normal_reach(x: Lanes) -> float:
    """Beyond this, the normal density is 0."""
    return 14.5 if x.is_single else 38.7


def _mills(size: Lanes, factor: float = 1) -> Lanes:
    """`factor * normcdf(-size) * exp(size**2 / 2)`, within the reach."""
    inverse, reach = 1 / (size + MILLS_SHIFT), _normal_reach(size)
    series = fitted(coefficients.mills_rest, 0, reach / (reach + MILLS_SHIFT), size.by_precision(10, 23))
    return (size * inverse).polynomial([factor * coefficient for coefficient in series]) * inverse


def _raised_bell(x: Lanes) -> Lanes:
    """`exp(-x**2 / 2) * 2**_HEADROOM`. It takes fewer steps than `exp`, as the square is rounded anyway."""
    square, rounder = x * x, 1.5 * 2**x.fraction_bits + _HEADROOM
    shifted = square.fma(-0.5 / math.log(2), rounder)
    series = 1, 1, *fitted(coefficients.exp_rest, -_HALF_LN_2, _HALF_LN_2, x.by_precision(5, 10))
    rest = (shifted - rounder).fma(2 * math.log(2), square)
    growth = rest.polynomial([coefficient * (-0.5) ** k for k, coefficient in enumerate(series)])
    bell = x.from_bits(growth.bits() + (shifted.bits() << x.fraction_bits))
    return bell.unless(~(abs(x) < _normal_reach(x)), 0)


def normpdf(x: Lanes) -> Lanes:
    return (_raised_bell(x) * (2.0**-_HEADROOM / math.sqrt(2 * math.pi))).unless(~x.equals(x), x)


def normcdf(x: Lanes) -> Lanes:
    tail = _raised_bell(x) * _mills(abs(x).at_most(_normal_reach(x)), 2.0**-_HEADROOM)
    return tail.unless(x > 0, 1 - tail)


def erf(x: Lanes) -> Lanes:
    size = abs(x).at_most(6)
    square = size * size
    exponent, excess = _reduced(-square, x.bias + 1)
    scale = x.from_bits(exponent << x.fraction_bits)
    far = (-excess.fma(scale, scale)).fma(_mills(size * math.sqrt(2)), 1)
    near = size.fma(square.polynomial(fitted(coefficients.erf_rest, 0, 1, x.by_precision(7, 13))), size)
    return far.unless(size < 1, near).apply("copysign", x)


def erfinv(x: Lanes) -> Lanes:
    size, (deepest, terms) = abs(x), x.by_precision((16, 15), (36.1, 40))
    root = (ERFINV_SHIFT - log((1 - size) * (1 + size))).apply("sqrt")
    ends = (1 / math.sqrt(ERFINV_SHIFT + depth) - ERFINV_CENTRE for depth in (deepest, 0))
    series = (1 / root - ERFINV_CENTRE).polynomial(fitted(coefficients.erfinv_rest, *ends, terms))
    return x * (series * root).unless(size.equals(1), math.inf)
