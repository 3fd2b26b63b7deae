"""Formulas of PReLU and GELU, compiled for every device. See `formulas`.

A `*_derivative` formula takes the arguments of its function and gives the derivative for the first.
"""

from nbtensor_ops import maths
from nbtensor_ops.formulas import masked
from nbtensor_ops.language import Number, inline
from nbtensor_ops.maths import like, where


@inline
def prelu(x: Number, slope: Number) -> Number:
    return where(x > 0, x, x * slope)


@inline
def prelu_derivative(x: Number, slope: Number) -> Number:
    return where(x > 0, like(x, 1), slope)


@inline
def gelu(x: Number) -> Number:
    share = maths.normcdf(x)
    return masked(x, share) * share  # 0 at an infinite x too


@inline
def gelu_slope(grad: Number, x: Number) -> Number:
    density = maths.normpdf(x)
    return grad * (maths.normcdf(x) + masked(x, density) * density)


UNARY = (gelu,)
BINARY = (prelu, prelu_derivative, gelu_slope)
