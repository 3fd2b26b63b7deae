"""Short chains as one formula: a sum and an activation, as after a layer's bias, or a weight that also masks."""

from nbtensor_ops import formulas
from nbtensor_ops.language import Number, inline
from nbtensor_ops.maths import like, where


@inline
def add_relu(a: Number, b: Number) -> Number:
    return formulas.relu(a + b)


@inline
def add_sigmoid(a: Number, b: Number) -> Number:
    return formulas.sigmoid(a + b)


@inline
def add_tanh(a: Number, b: Number) -> Number:
    return formulas.tanh(a + b)


@inline
def weighted(x: Number, weight: Number) -> Number:
    """`x * weight`, but 0 for a weight of 0 even if `x` is NaN or infinite."""
    return where(weight != 0, x * weight, like(x, 0))


@inline
def spared(x: Number, weight: Number) -> Number:
    """`x`, but 0 if it is NaN or infinite and has a weight of 0."""
    return where((weight != 0) | (x - x == 0), x, like(x, 0))


AFTER_ADD = {formulas.relu: add_relu, formulas.sigmoid: add_sigmoid, formulas.tanh: add_tanh}
BINARY = (*AFTER_ADD.values(), weighted, spared)
