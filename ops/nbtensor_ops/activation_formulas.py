"""Formulas of the activations and losses that have a bend, compiled for every device. See `formulas`.

A `*_derivative` formula takes the arguments of its function and gives the derivative for the first.
"""

import math

from nbtensor_ops import maths
from nbtensor_ops.formulas import masked
from nbtensor_ops.language import Number, inline
from nbtensor_ops.maths import like, where

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


@inline
def prelu(x: Number, slope: Number) -> Number:
    return where(x > 0, x, x * slope)


@inline
def prelu_derivative(x: Number, slope: Number) -> Number:
    return where(x > 0, like(x, 1), slope)


@inline
def elu(x: Number, alpha: Number) -> Number:
    return where(x > 0, x, alpha * maths.expm1(x))


@inline
def elu_derivative(x: Number, alpha: Number) -> Number:
    return where(x > 0, like(x, 1), alpha * maths.exp(x))


@inline
def selu(x: Number) -> Number:
    return like(x, SELU_SCALE) * elu(x, like(x, SELU_ALPHA))


@inline
def selu_slope(grad: Number, x: Number) -> Number:
    return grad * like(x, SELU_SCALE) * elu_derivative(x, like(x, SELU_ALPHA))


@inline
def gelu(x: Number) -> Number:
    share = maths.normcdf(x)
    return masked(x, share) * share  # 0 at an infinite x too


@inline
def gelu_slope(grad: Number, x: Number) -> Number:
    density = like(x, NORMAL_PEAK) * maths.exp(x * like(x, -0.5) * x)  # as in `normcdf`, which shares it
    return grad * (maths.normcdf(x) + masked(x, density) * density)


@inline
def saturate(x: Number) -> Number:
    return where(x < 0, like(x, 0), where(x > 1, like(x, 1), x))


@inline
def smooth_l1(x: Number, curvature: Number) -> Number:
    size, half = maths.fabs(x), like(x, 0.5)
    return where(size * curvature > 1, size - half / curvature, half * curvature * x * x)


UNARY = (selu, gelu, saturate)
BINARY = (prelu, prelu_derivative, elu, elu_derivative, selu_slope, gelu_slope, smooth_l1)
