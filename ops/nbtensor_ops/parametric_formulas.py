"""Formulas that take one or two numbers beside their arrays, compiled for every device. See `formulas`.

Each takes two elements and two numbers, and ignores those that it does not need.
"""

from nbtensor_ops import activation_formulas, maths
from nbtensor_ops.language import Number, inline
from nbtensor_ops.maths import like, where


@inline
def clip(x: Number, unused: Number, low: Number, high: Number) -> Number:
    raised = where(x < low, like(x, low), x)
    return where(raised > high, like(x, high), raised)


@inline
def clip_slope(grad: Number, x: Number, low: Number, high: Number) -> Number:
    return where((x >= low) & (x <= high), grad, like(grad, 0))


@inline
def leaky(x: Number, unused: Number, slope: Number, spare: Number) -> Number:
    return activation_formulas.prelu(x, like(x, slope))


@inline
def leaky_slope(grad: Number, x: Number, slope: Number, spare: Number) -> Number:
    return where(x > 0, grad, grad * slope)


@inline
def elu(x: Number, unused: Number, alpha: Number, scale: Number) -> Number:
    """With its two constants, this is also SELU."""
    return scale * where(x > 0, x, alpha * maths.expm1(x))


@inline
def elu_slope(grad: Number, x: Number, alpha: Number, scale: Number) -> Number:
    return grad * scale * where(x > 0, like(x, 1), alpha * maths.exp(x))


@inline
def hard_sigmoid(x: Number, unused: Number, alpha: Number, beta: Number) -> Number:
    return clip(x * alpha + beta, x, like(alpha, 0), like(alpha, 1))


@inline
def hard_sigmoid_slope(grad: Number, y: Number, alpha: Number, beta: Number) -> Number:
    return where((y > 0) & (y < 1), grad * alpha, like(grad, 0))


@inline
def smooth_l1(x: Number, unused: Number, curvature: Number, spare: Number) -> Number:
    size, half = maths.fabs(x), like(x, 0.5)
    return where(size * curvature > 1, size - half / curvature, half * curvature * x * x)


@inline
def smooth_l1_slope(grad: Number, x: Number, curvature: Number, spare: Number) -> Number:
    return grad * clip(x * curvature, x, like(curvature, -1), like(curvature, 1))


SLOPES = {
    clip: clip_slope,
    leaky: leaky_slope,
    elu: elu_slope,
    hard_sigmoid: hard_sigmoid_slope,
    smooth_l1: smooth_l1_slope,
}
ALL = (*SLOPES, *SLOPES.values())
