"""The circular functions and their inverses, on `Lanes`. See `elementary`."""

import math

from nbtensor_ops.compiler import coefficients
from nbtensor_ops.compiler.coefficients import HALF_PI, fitted, in_parts
from nbtensor_ops.compiler.lanes import Lanes, or_from_library

_SQUARED_EIGHTH_TURN = 0.625  # a little over, for rounding
_TAN_SIXTEENTH_TURN = math.sqrt(2) - 1


def _quarter_turns(x: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Words whose low bits count the quarter turns in `x`, the sine and cosine of the rest, and where `x` is too large.

    Beyond that size, the count's products with the parts of a quarter turn would be rounded.
    """
    count_bits, parts = x.by_precision((15, 5), (26, 4))
    rounder = 1.5 * 2**x.fraction_bits
    shifted = x.fma(2 / math.pi, rounder)
    count, rest = shifted - rounder, x
    for part in in_parts(HALF_PI, x.fraction_bits + 1 - count_bits, parts):
        rest = count.fma(-part, rest)
    square, terms = rest * rest, x.by_precision(3, 6)
    sine = (rest * square).fma(square.polynomial(fitted(coefficients.sin_rest, 0, _SQUARED_EIGHTH_TURN, terms)), rest)
    cosine = square.polynomial((1, -0.5, *fitted(coefficients.cos_rest, 0, _SQUARED_EIGHTH_TURN, terms)))
    return shifted.bits(), sine, cosine, abs(x) > 1.5 * 2**count_bits


def _negated_by_bit(x: Lanes, words: Lanes, bit: int) -> Lanes:
    return x.from_bits(x.bits() ^ ((words >> bit) << (x.width - 1)))


def _turned(turns: Lanes, sine: Lanes, cosine: Lanes) -> Lanes:
    """The sine of an angle that is `turns` quarter turns further on."""
    return _negated_by_bit(sine.unless((turns << (sine.width - 1)) < 0, cosine), turns, 1)


def _with_sign_of(result: Lanes, x: Lanes) -> Lanes:
    """An odd function of `x`, from its value at `abs(x)`."""
    return _negated_by_bit(result, x.bits(), x.width - 1)


def sin(x: Lanes) -> Lanes:
    turns, sine, cosine, is_huge = _quarter_turns(abs(x))
    return or_from_library(_with_sign_of(_turned(turns, sine, cosine), x), is_huge, "sin", x)


def cos(x: Lanes) -> Lanes:
    turns, sine, cosine, is_huge = _quarter_turns(x)
    return or_from_library(_turned(turns + 1, sine, cosine), is_huge, "cos", x)


def tan(x: Lanes) -> Lanes:
    turns, sine, cosine, is_huge = _quarter_turns(abs(x))
    is_odd = (turns << (x.width - 1)) < 0
    ratio = sine.unless(is_odd, -cosine) / cosine.unless(is_odd, sine)
    return or_from_library(_with_sign_of(ratio, x), is_huge, "tan", x)


def atan(x: Lanes) -> Lanes:
    """The angle from the nearest of 0, an eighth and a quarter of a turn."""
    size = abs(x)
    is_low, is_high = size < _TAN_SIXTEENTH_TURN, size > 1 / _TAN_SIXTEENTH_TURN
    slope = (size - 1).unless(is_low, size).unless(is_high, -1) / (size + 1).unless(is_low, 1).unless(is_high, size)
    square = slope * slope
    series = square.polynomial(fitted(coefficients.atan_rest, 0, _TAN_SIXTEENTH_TURN**2, x.by_precision(5, 11)))
    quarters = x.like(0.5).unless(is_low, 0).unless(is_high, 1)
    return _plus_quarters((slope * square).fma(series, slope), quarters).apply("copysign", x)


def _plus_quarters(angle: Lanes, quarters: Lanes) -> Lanes:
    high, low = in_parts(HALF_PI, angle.fraction_bits + 1, 2)
    return quarters.fma(high, quarters.fma(low, angle))


def _half_or_whole_angle(x: Lanes) -> tuple[Lanes, Lanes]:
    """Where `abs(x)` is over a half, and there half of its `acos`. Elsewhere its `asin`."""
    size = abs(x)
    is_high = size > 0.5
    square = (x * x).unless(is_high, size.fma(-0.5, 0.5))
    sine = size.unless(is_high, square.apply("sqrt"))
    series = square.polynomial(fitted(coefficients.asin_rest, 0, 0.25, x.by_precision(5, 13)))
    return is_high, (sine * square).fma(series, sine)


def asin(x: Lanes) -> Lanes:
    is_high, angle = _half_or_whole_angle(x)
    return angle.unless(is_high, _plus_quarters(angle * -2, x.like(1))).apply("copysign", x)


def acos(x: Lanes) -> Lanes:
    is_high, angle = _half_or_whole_angle(x)
    quarters = x.like(1).unless(is_high, x.like(0).unless(x < 0, 2))
    return _plus_quarters(_with_sign_of(angle * x.like(-1).unless(is_high, 2), x), quarters)
