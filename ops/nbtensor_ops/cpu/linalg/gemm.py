"""Dense matrix products on our own thread pool: the choice of a route for each shape.

BLAS is as fast alone, but its threads keep spinning after a product and starve the kernels that follow.
"""

import functools
from collections.abc import Callable

import numpy as np

from nbtensor_ops import formulas
from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.linalg.blocks import prepare_blocks, stretch_for
from nbtensor_ops.cpu.linalg.epilogue import with_separate_epilogue
from nbtensor_ops.cpu.linalg.packing import size_when_packed
from nbtensor_ops.cpu.linalg.thin import prepare_inner_products, prepare_paired_rows, prepare_weighted_rows
from nbtensor_ops.cpu.linalg.zero_skipping import is_worth_sampling, skipping_zeros
from nbtensor_ops.cpu.memory import Buffer, cast
from nbtensor_ops.cpu.movement.runs import fill_all
from nbtensor_ops.cpu.reductions import prepare_reduce
from nbtensor_ops.kernel import FLOAT32, FLOATS
from nbtensor_ops.launcher import empty
from nbtensor_ops.layout import Shape
from nbtensor_ops.products import NO_EPILOGUE, Epilogue, Product, product_of, stacked_shapes
from nbtensor_ops.routines import chained, routine
from nbtensor_ops.simd import LANES
from nbtensor_ops.summation import TERMS_PER_BLOCK

# Up to this many rows or columns, a factor is a few vectors.
_MOST_VECTORS = 2
# Up to this many rows of the result, or of an outer product, are summed as the right factor streams past.
_MOST_WEIGHTED_SUMS = 4
_MOST_OUTER_ROWS = 32
# The tiles add one stretch after another to the result, which would drift in a longer span.
_LONGEST_SPAN = 1 << 16
# A result this small has too few blocks to share, so threads share the depth, in spans of at least `_SHORTEST_SPAN`.
_SMALL_RESULT = 1 << 14
_SHORTEST_SPAN = 1024
_SPANS = 16
# A larger packed copy would cost much memory, and be read from it no faster than the factor itself is.
_MOST_PACKED_BYTES = 16 << 20


def _is_inner(product: Product) -> bool:
    _, rows, depth, columns, transpose_a, transpose_b = product
    has_depth_last = (not transpose_a or rows == 1) and (transpose_b or columns == 1)
    return has_depth_last and min(rows, columns) <= _MOST_VECTORS and (depth > 1 or rows == columns == 1)


def _is_weighted_sum(product: Product) -> bool:
    _, rows, depth, columns, transpose_a, transpose_b = product
    if columns == 1:
        return transpose_a or depth == 1
    return columns >= LANES and (
        rows <= _MOST_OUTER_ROWS if depth == 1 else rows <= _MOST_WEIGHTED_SUMS and not transpose_b
    )


def _span(product: Product) -> int:
    """How much of the depth goes into each of the results that are then added. It must not follow the threads."""
    stack, rows, depth, columns = product[:4]
    spans = -(-depth // _LONGEST_SPAN)
    if stack * rows * columns <= _SMALL_RESULT and depth >= 2 * _SHORTEST_SPAN:
        spans = max(spans, min(_SPANS, depth // (2 * _SHORTEST_SPAN) * 2))
    return -(-depth // spans)


def _prepare_floats(
    product: Product, dtype: DType, shape: Shape, epilogue: Epilogue, is_packed: bool
) -> Callable[..., Buffer]:
    stack, rows, depth, columns = product[:4]
    is_inner = _is_inner(product)
    is_weighted_sum = not is_inner and _is_weighted_sum(product)
    if is_inner:
        span = min(depth, _LONGEST_SPAN)
    else:
        span = -(-depth // -(-depth // TERMS_PER_BLOCK)) if is_weighted_sum else _span(product)
    spans = -(-depth // span)
    own_shape, own_epilogue = (shape, epilogue) if spans == 1 else ((spans, stack * rows * columns), NO_EPILOGUE)
    if is_weighted_sum:
        multiply, own_epilogue = prepare_weighted_rows(product, span, dtype, own_shape), NO_EPILOGUE
    elif is_inner and rows == columns == spans == 1 and epilogue == NO_EPILOGUE:
        multiply = prepare_paired_rows(stack, depth, dtype, shape)
    elif is_inner:
        multiply = prepare_inner_products(product, span, dtype, own_shape, own_epilogue)
    else:
        if depth == 1:
            product = Product(stack, rows, depth, columns, False, False)
        multiply = prepare_blocks(product, span, dtype, own_shape, own_epilogue, is_packed)
        if spans == 1 and is_worth_sampling(product, dtype):
            multiply = skipping_zeros(
                multiply, product, stretch_for(depth, product.transpose_a, dtype), shape, epilogue
            )
    if spans > 1:
        multiply = chained(multiply, prepare_reduce(formulas.add, own_shape, dtype, (0,), shape))
    return multiply if own_epilogue is epilogue else with_separate_epilogue(multiply, epilogue, columns, dtype)


def _multiply_integers(product: Product, shape: Shape, a: Buffer, b: Buffer) -> Buffer:
    (a_shape, b_shape), out = stacked_shapes(product), empty(shape, a.dtype)
    a, b, stacked = a.reshape(a_shape), b.reshape(b_shape), out.reshape(product.stack, product.rows, product.columns)
    np.matmul(a.mT if product.transpose_a else a, b.mT if product.transpose_b else b, out=stacked)
    return out


def prepare_matmul(
    product: Product, dtype: DType, shape: Shape, epilogue: Epilogue = NO_EPILOGUE, is_packed: bool = False
) -> Callable[..., Buffer]:
    """A function of the two factors, then the bias and the residual if there are any, that gives a buffer of `shape`.

    Only the sizes of the buffers matter. With `is_packed` the right factor comes from `pack_factor`, which needs a
    `packed_size` above 0 and changes no bit of the result. float16 is computed in float32 and rounded once.
    """
    if 0 in shape:
        return lambda *inputs: empty(shape, dtype)
    if dtype.kind != "f":
        return functools.partial(_multiply_integers, product, shape)
    if dtype not in FLOATS:
        wide = prepare_matmul(product, FLOAT32, shape, epilogue)
        return lambda *inputs: cast(wide(*[cast(x, FLOAT32) for x in inputs]), dtype)
    if not product.depth:
        nothing = routine(lambda on, out, a, b: fill_all(out, 0, on), shape, dtype)
        return with_separate_epilogue(nothing, epilogue, product.columns, dtype)
    return _prepare_floats(product, dtype, shape, epilogue, is_packed)


def packed_size(product: Product, dtype: DType) -> int:
    """The size of the right factor after `pack_factor`, or 0 if keeping such a copy would gain little."""
    stack, rows, depth, columns = product[:4]
    if stack != 1 or not rows or dtype not in FLOATS or _is_inner(product) or _is_weighted_sum(product):
        return 0
    if is_worth_sampling(product, dtype):  # skipping zeros gains more, and so many rows repay packing anyway
        return 0
    size = size_when_packed(depth, columns)
    return size if size * dtype.itemsize <= _MOST_PACKED_BYTES else 0


def order_of_sums(product: Product, dtype: DType) -> int | None:
    """How `prepare_matmul` sums each element: in stretches of so many terms, or with 0 as an `inner_product`.

    None if it adds up spans.
    """
    depth = product.depth
    if _is_inner(product):
        return 0 if depth <= _LONGEST_SPAN else None
    if _is_weighted_sum(product):
        return depth if depth <= TERMS_PER_BLOCK else None
    return stretch_for(depth, product.transpose_a, dtype) if _span(product) == depth else None


@functools.lru_cache(256)
def _recent_matmul(
    a_shape: Shape, b_shape: Shape, transpose_a: bool, transpose_b: bool, dtype: DType
) -> Callable[..., Buffer]:
    product = product_of(a_shape, b_shape, transpose_a, transpose_b)
    return prepare_matmul(product, dtype, (*a_shape[:-2], product.rows, product.columns))


def matmul(a: Buffer, b: Buffer, transpose_a: bool = False, transpose_b: bool = False) -> Buffer:
    """The product of two matrices, or of two equally long stacks of them."""
    return _recent_matmul(a.shape, b.shape, transpose_a, transpose_b, a.dtype)(a, b)
