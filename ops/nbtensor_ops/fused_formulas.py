"""A sum followed by an activation, as one formula: a layer's bias, or a residual connection."""

from nbtensor_ops import formulas
from nbtensor_ops.language import Number, inline


@inline
def add_relu(a: Number, b: Number) -> Number:
    return formulas.relu(a + b)


@inline
def add_sigmoid(a: Number, b: Number) -> Number:
    return formulas.sigmoid(a + b)


@inline
def add_tanh(a: Number, b: Number) -> Number:
    return formulas.tanh(a + b)


AFTER_ADD = {formulas.relu: add_relu, formulas.sigmoid: add_sigmoid, formulas.tanh: add_tanh}
BINARY = tuple(AFTER_ADD.values())
