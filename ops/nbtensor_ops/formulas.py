"""Elementwise formulas, compiled for every device. See `maths` for the language.

A `*_slope` formula takes the gradient of the output and either the input `x` or the output `y`,
and gives the gradient of the input.
"""

import math

from nbtensor_ops import maths
from nbtensor_ops.language import Number, inline
from nbtensor_ops.maths import like, where


@inline
def negative(x: Number) -> Number:
    return -x


@inline
def absolute(x: Number) -> Number:
    return maths.fabs(x)


@inline
def sign(x: Number) -> Number:
    return where(x == x, like(x, x > 0) - like(x, x < 0), x)


@inline
def square(x: Number) -> Number:
    return x * x


@inline
def relu(x: Number) -> Number:
    return where(x < 0, like(x, 0), x)


@inline
def logical_not(x: Number) -> Number:
    return like(x, x == 0)


@inline
def round_half_away(x: Number) -> Number:
    whole = maths.trunc(x)
    return where(maths.fabs(x - whole) >= like(x, 0.5), whole + sign(x), whole)


@inline
def round_half_down(x: Number) -> Number:
    below = maths.floor(x)
    return where(x > below + like(x, 0.5), below + like(x, 1), below)


@inline
def reciprocal(x: Number) -> Number:
    return like(x, 1) / x


@inline
def rsqrt(x: Number) -> Number:
    return like(x, 1) / maths.sqrt(x)


@inline
def rcbrt(x: Number) -> Number:
    return like(x, 1) / maths.cbrt(x)


@inline
def cube(x: Number) -> Number:
    return x * x * x


@inline
def inverse_square(x: Number) -> Number:
    return square(reciprocal(x))


@inline
def half_power(x: Number) -> Number:
    """Unlike a square root, a power is positive at -0 and at minus infinity."""
    return where(x == like(x, -math.inf), -x, maths.sqrt(x + like(x, 0)))


@inline
def inverse_half_power(x: Number) -> Number:
    return reciprocal(half_power(x))


@inline
def degrees(x: Number) -> Number:
    return x * like(x, 180 / math.pi)


@inline
def radians(x: Number) -> Number:
    return x * like(x, math.pi / 180)


@inline
def sigmoid(x: Number) -> Number:
    return like(x, 1) / (like(x, 1) + maths.exp(-x))


@inline
def softrelu(x: Number) -> Number:
    return relu(x) + maths.log1p(maths.exp(-maths.fabs(x)))


@inline
def softsign(x: Number) -> Number:
    return where(maths.fabs(x) == like(x, math.inf), sign(x), x / (like(x, 1) + maths.fabs(x)))


def _formula_of(name: str) -> Number:
    primitive = getattr(maths, name)

    def formula(x: Number) -> Number:
        return primitive(x)

    formula.__name__ = formula.__qualname__ = name
    return inline(formula)


floor, ceil, trunc, sqrt, cbrt, erf = map(_formula_of, ("floor", "ceil", "trunc", "sqrt", "cbrt", "erf"))
exp, expm1, log, log1p, log2, log10 = map(_formula_of, ("exp", "expm1", "log", "log1p", "log2", "log10"))
sin, cos, tan, asin, acos, atan = map(_formula_of, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_formula_of, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))


@inline
def add(a: Number, b: Number) -> Number:
    return a + b


@inline
def subtract(a: Number, b: Number) -> Number:
    return a - b


@inline
def multiply(a: Number, b: Number) -> Number:
    return a * b


@inline
def divide(a: Number, b: Number) -> Number:
    return maths.divide(a, b)


@inline
def modulo(a: Number, b: Number) -> Number:
    """Takes the sign of `b`, and is 0 where `b` is."""
    rest = maths.fmod(a, b)
    rest = where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    return where(b == 0, like(a, 0), rest)


@inline
def power(a: Number, b: Number) -> Number:
    return maths.pow(a, b)


@inline
def hypot(a: Number, b: Number) -> Number:
    return maths.hypot(a, b)


@inline
def maximum(a: Number, b: Number) -> Number:
    return where((a >= b) | (a != a), a, b)


@inline
def minimum(a: Number, b: Number) -> Number:
    return where((a <= b) | (a != a), a, b)


@inline
def equal(a: Number, b: Number) -> Number:
    return like(a, a == b)


@inline
def not_equal(a: Number, b: Number) -> Number:
    return like(a, a != b)


@inline
def greater(a: Number, b: Number) -> Number:
    return like(a, a > b)


@inline
def greater_equal(a: Number, b: Number) -> Number:
    return like(a, a >= b)


@inline
def lesser(a: Number, b: Number) -> Number:
    return like(a, a < b)


@inline
def lesser_equal(a: Number, b: Number) -> Number:
    return like(a, a <= b)


@inline
def logical_and(a: Number, b: Number) -> Number:
    return like(a, (a != 0) & (b != 0))


@inline
def logical_or(a: Number, b: Number) -> Number:
    return like(a, (a != 0) | (b != 0))


@inline
def logical_xor(a: Number, b: Number) -> Number:
    return like(a, (a != 0) ^ (b != 0))


@inline
def masked(x: Number, flag: Number) -> Number:
    """`x` where `flag` is set, else 0, even if `x` is infinite."""
    return where(flag != 0, x, like(x, 0))


@inline
def square_slope(grad: Number, x: Number) -> Number:
    return (grad + grad) * x


@inline
def relu_slope(grad: Number, y: Number) -> Number:
    return where(y > 0, grad, like(grad, 0))


@inline
def sigmoid_slope(grad: Number, y: Number) -> Number:
    return grad * y * (like(y, 1) - y)


@inline
def tanh_slope(grad: Number, y: Number) -> Number:
    return grad * (like(y, 1) - y * y)


@inline
def sigmoid_input_slope(grad: Number, x: Number) -> Number:
    """Far from 0 the output is rounded to 1, and no longer tells the slope."""
    decay = maths.exp(-maths.fabs(x))
    total = like(x, 1) + decay
    return grad * (decay / (total * total))


@inline
def tanh_input_slope(grad: Number, x: Number) -> Number:
    return grad * sigmoid_input_slope(like(x, 4), x + x)


@inline
def softrelu_slope(grad: Number, x: Number) -> Number:
    return grad * sigmoid(x)


UNARY = (
    *(negative, absolute, sign, square, relu, logical_not, round_half_away, round_half_down, reciprocal, rsqrt, rcbrt),
    *(degrees, radians, sigmoid, softrelu, softsign, floor, ceil, trunc, sqrt, cbrt, erf, exp, expm1, log, log1p),
    *(log2, log10, sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, asinh, acosh, atanh),
    *(cube, inverse_square, half_power, inverse_half_power),
)
BINARY = (
    *(add, subtract, multiply, divide, modulo, power, hypot, maximum, minimum, equal, not_equal, greater),
    *(greater_equal, lesser, lesser_equal, logical_and, logical_or, logical_xor, masked),
    *(square_slope, relu_slope, sigmoid_slope, tanh_slope, sigmoid_input_slope, tanh_input_slope, softrelu_slope),
)
# The others need floating-point numbers.
FOR_INTEGERS = frozenset(
    {negative, absolute, sign, square, relu, logical_not, *BINARY}
    - {power, hypot, sigmoid_input_slope, tanh_input_slope, softrelu_slope}
)
