"""Functions of each element that ONNX lacks, written with those that it has."""

import math

import numpy as np

from nbtensor.core.arguments import FLOAT64
from nbtensor.onnx.graph import Value

_STIRLING_FROM = 12
_STIRLING_TERMS = (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
# `sqrt(-log(1 - x * x))` stays below this for any float64 under 1.
_DEEPEST_TAIL, _TAIL_DEGREE = 6.1, 40


def sign(x: Value) -> Value:
    """-1, 0, 1 or NaN."""
    return x.equals(x).where(x.op("Sign"), x)


def trunc(x: Value) -> Value:
    """Rounded towards zero."""
    return (x < 0).where(x.op("Ceil"), x.op("Floor"))


def round_half_away(x: Value) -> Value:
    """ONNX's Round sends halves to the even number."""
    whole = trunc(x)
    return (abs(x - whole) >= 0.5).where(whole + x.op("Sign"), whole)


def round_half_down(x: Value) -> Value:
    """MXNet's `rint`."""
    below = x.op("Floor")
    return (x - below > 0.5).where(below + 1, below)


def log1p(x: Value) -> Value:
    """In float64, a short series covers the numbers that the sum would round too much."""
    wide = x.astype(FLOAT64)
    return (abs(wide) < 1e-5).where(wide * (1 - wide * (0.5 - wide / 3)), (wide + 1).op("Log")).astype(x.dtype)


def expm1(x: Value) -> Value:
    """Like `log1p`."""
    wide = x.astype(FLOAT64)
    return (abs(wide) < 1e-5).where(wide * (1 + wide * (0.5 + wide / 6)), wide.op("Exp") - 1).astype(x.dtype)


def cbrt(x: Value) -> Value:
    """The real cube root."""
    return x.op("Sign") * abs(x).op("Pow", 1 / 3)


def hypot(a: Value, b: Value) -> Value:
    """Without squares that could overflow."""
    longer, shorter = abs(a).op("Max", abs(b)), abs(a).op("Min", abs(b))
    ratio = longer.equals(shorter).where(1, shorter / longer)
    return longer * (1 + ratio * ratio).op("Sqrt")


def divisor(x: Value) -> Value:
    """`x`, which as an integer must not be 0. That could kill the runtime's process."""
    return x if x.is_float else x.checked(~x.equals(0), "integer division by zero")


def modulo(a: Value, b: Value) -> Value:
    """Takes the sign of `b`, and for floats is 0 where `b` is."""
    if not a.is_float:
        return a.op("Mod", divisor(b))
    rest = a.op("Mod", b, fmod=1)
    return b.equals(0).where(0, (~rest.equals(0) & (rest < 0).op("Xor", b < 0)).where(rest + b, rest))


def log_gamma(x: Value) -> Value:
    """The logarithm of the gamma function's magnitude, by Stirling's series some steps on. Negative x are mirrored."""
    x = x.astype(FLOAT64)
    z = (x < 0).where(1 - x, x)
    far, series, passed = z + _STIRLING_FROM, x.graph.constant(0.0), z.op("Log")
    for term in _STIRLING_TERMS:
        series = series / (far * far) + term
    for step in range(1, _STIRLING_FROM):
        passed = passed + (z + step).op("Log")
    result = (far - 0.5) * far.op("Log") - far + math.log(2 * math.pi) / 2 + series / far - passed
    sine = abs(((x - x.op("Round")) * math.pi).op("Sin"))
    return x.op("IsInf").where(math.inf, (x < 0).where((math.pi / sine).op("Log") - result, result))


def gamma(x: Value) -> Value:
    """NaN at the negative whole numbers."""
    x = x.astype(FLOAT64)
    size, below = log_gamma(x).op("Exp"), x.op("Floor")
    return (x < 0).where(x.equals(below).where(math.nan, size * (1 + 2 * below.op("Mod", 2, fmod=1))), size)


def erfinv(x: Value) -> Value:
    """A Chebyshev series for `erfinv(x) / x`, which is smooth in `sqrt(-log(1 - x * x))`."""
    from scipy import special

    def ratios(depths: np.ndarray) -> np.ndarray:
        points = np.sqrt(-np.expm1(-(depths**2)))
        return np.asarray(special.erfcinv(np.exp(-(depths**2)) / (1 + points)) / points)

    terms = np.polynomial.Chebyshev.interpolate(ratios, _TAIL_DEGREE, (0, _DEEPEST_TAIL)).coef
    x = x.astype(FLOAT64)
    place = abs(((1 - x) * (1 + x)).op("Log")).op("Sqrt") * (2 / _DEEPEST_TAIL) - 1
    twice, last, before = place + place, x.graph.constant(0.0), x.graph.constant(0.0)
    for term in terms[:0:-1]:
        last, before = twice * last - before + term, last
    return x * abs(x).equals(1).where(math.inf, place * last - before + terms[0])
