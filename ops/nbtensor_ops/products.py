"""What describes a dense matrix product, on every device."""

import math
from typing import NamedTuple

from nbtensor_ops.language import Formula
from nbtensor_ops.layout import Shape


class Product(NamedTuple):
    """`stack` products of a `(rows, depth)` matrix and a `(depth, columns)` one, either of them stored transposed."""

    stack: int
    rows: int
    depth: int
    columns: int
    transpose_a: bool
    transpose_b: bool


class Epilogue(NamedTuple):
    """What follows a product of floats, in this order. Each step rounds as it would in a pass of its own.

    The bias has a number for each column, and the residual one for each element. The bounds keep NaN.
    The activation is `formulas.sigmoid` or `formulas.tanh`. On the CPU it may be `formulas.relu_slope`, with no bounds,
    which takes the residual as its second argument instead of having it added.
    """

    has_bias: bool = False
    has_residual: bool = False
    low: float = -math.inf
    high: float = math.inf
    activation: Formula | None = None


NO_EPILOGUE = Epilogue()


def product_of(a_shape: Shape, b_shape: Shape, transpose_a: bool, transpose_b: bool) -> Product:
    """The product over the last two axes of arrays whose other axes agree."""
    rows, depth = a_shape[:-3:-1] if transpose_a else a_shape[-2:]
    return Product(math.prod(a_shape[:-2]), rows, depth, b_shape[-2 if transpose_b else -1], transpose_a, transpose_b)


def stacked_shapes(product: Product) -> tuple[Shape, Shape]:
    """The shapes in which the two factors are stored, each with an axis for the stack."""
    stack, rows, depth, columns, transpose_a, transpose_b = product
    return (
        (stack, depth, rows) if transpose_a else (stack, rows, depth),
        (stack, columns, depth) if transpose_b else (stack, depth, columns),
    )
