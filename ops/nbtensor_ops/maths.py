"""The primitives that formulas are written in. Each takes scalars or vectors and keeps the dtype.

The bodies say what each means and run where nothing is compiled; each compiler has its own
translation. Python's literals widen float32 scalars to float64, so formulas wrap them in `like`.
"""

import math
from typing import Any

import numpy as np

from nbtensor_ops.language import Number

NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


def like(model: Number, value: Any) -> Number:
    """`value`, a number or a condition, in the type of `model`."""
    return type(model)(value)


def where(condition: Any, if_true: Number, if_false: Number) -> Number:
    """Choose without branching. Both alternatives have one type."""
    return if_true if condition else if_false


def fma(a: Number, b: Number, c: Number) -> Number:
    """`a * b + c`, rounded once where the processor can."""
    return a * b + c


def divide(a: Number, b: Number) -> Number:
    """`a / b`. Integers round towards zero, and give 0 for a divisor of 0."""
    if isinstance(a, np.integer):
        return (a - np.fmod(a, b)) // b if b else type(a)(0)
    return np.divide(a, b)


def bits_of(x: Number) -> Number:
    """The uint32 that holds a float32."""
    return np.float32(x).view(np.uint32)


def from_bits(bits: Number) -> Number:
    """The float32 that the last 32 bits of an integer hold."""
    return np.uint32(int(bits) % 2**32).view(np.float32)


def lane_numbers(model: Number) -> Number:
    """The number of each lane of `model`, as uint32. A scalar is lane 0."""
    return np.uint32(0)


def erf(x: Number) -> Number:
    """The error function."""
    return type(x)(math.erf(x))


def normcdf(x: Number) -> Number:
    """The share of the standard normal distribution that lies below `x`, accurate where that is near 0."""
    return type(x)(math.erfc(float(x) * -math.sqrt(0.5)) / 2)


def normpdf(x: Number) -> Number:
    """The density of the standard normal distribution."""
    return np.exp(x * type(x)(-0.5) * x) * type(x)(NORMAL_PEAK)


def erfinv(x: Number) -> Number:
    """The inverse of `erf`."""
    from scipy import special  # slow to import

    return special.erfinv(x)


def lgamma(x: Number) -> Number:
    """The logarithm of the gamma function's magnitude."""
    from scipy import special

    return special.gammaln(abs(x) if np.isinf(x) else x)  # at -inf, C and CUDA give +inf


def _from_numpy(name: str) -> Any:
    ufunc = getattr(np, "abs" if name == "fabs" else name)

    def primitive(*numbers: Number) -> Number:
        return ufunc(*numbers)

    primitive.__name__ = primitive.__qualname__ = name
    return primitive


# These carry the names that they have in C.
fabs, floor, ceil, trunc, rint = map(_from_numpy, ("fabs", "floor", "ceil", "trunc", "rint"))
sqrt, cbrt, pow, fmod, hypot = map(_from_numpy, ("sqrt", "cbrt", "pow", "fmod", "hypot"))
exp, expm1, log, log1p, log2, log10 = map(_from_numpy, ("exp", "expm1", "log", "log1p", "log2", "log10"))
sin, cos, tan, asin, acos, atan = map(_from_numpy, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_from_numpy, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
