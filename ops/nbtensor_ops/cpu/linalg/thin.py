"""Products with a vector or two, which read the other factor once and so gain nothing from packing it.

Like `blocks`, these kernels sum each `span` of the depth into a result of its own.
"""

from collections.abc import Callable
from typing import Any

from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.linalg.epilogue import NOTHING, finish_block, in_kernel_order, kernel_arguments
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.reductions import inner_product
from nbtensor_ops.kernel import grain_for, kernel
from nbtensor_ops.language import Flat, FlatOut, Real, inline
from nbtensor_ops.launcher import producer
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import fma
from nbtensor_ops.products import Epilogue, Product
from nbtensor_ops.routines import rearranged
from nbtensor_ops.simd import LANES, load, splat, store

# The sums for this many columns stay in the first-level cache, beside four rows of the right factor.
_COLUMNS_PER_TASK = 1024


@kernel()
def _inner_products(
    lo: int, hi: int, a: Flat, b: Flat, bias: Flat, residual: Flat, low: Real, high: Real, steps: int,
    stack: int, rows: int, depth: int, columns: int, span: int, out: FlatOut,
) -> None:  # fmt: skip
    """`a @ b.T`. A task is one row of the factor that has more of them."""
    longer = max(rows, columns)
    piece, first = lo // longer, lo % longer
    matrix, k = piece % stack, piece // stack * span
    while lo < hi:
        count, terms = min(longer - first, hi - lo), min(span, depth - k)
        row, column, height, width = (first, 0, count, columns) if rows >= columns else (0, first, rows, count)
        a_at, b_at = (matrix * rows + row) * depth + k, (matrix * columns + column) * depth + k
        at, i, j = (piece * rows + row) * columns + column, 0, 0
        for _ in range(height * width):
            out[at + i * columns + j] = inner_product(a, a_at + i * depth, b, b_at + j * depth, terms)
            if rows >= columns:
                i, j = (i, j + 1) if j + 1 < width else (i + 1, 0)
            else:
                i, j = (i + 1, j) if i + 1 < height else (0, j + 1)
        if steps != NOTHING:
            finish_block((bias, residual, low, high, steps), out, at, height, width, column, columns)
        lo, piece, first = lo + count, piece + 1, 0
        matrix, k = (matrix + 1, k) if matrix + 1 < stack else (0, k + span)


@kernel()
def _paired_rows(lo: int, hi: int, a: Flat, b: Flat, depth: int, out: FlatOut) -> None:
    for row in range(lo, hi):
        out[row] = inner_product(a, row * depth, b, row * depth, depth)


def prepare_paired_rows(stack: int, depth: int, dtype: DType, shape: Shape) -> Callable[..., Buffer]:
    """The inner product of each row of one factor with the same row of the other."""
    return producer(_paired_rows[dtype], stack, grain_for(depth), (depth,), shape, dtype)


def prepare_inner_products(
    product: Product, span: int, dtype: DType, shape: Shape, epilogue: Epilogue
) -> Callable[..., Buffer]:
    """For factors that are both stored with the depth last."""
    stack, rows, depth, columns = sizes = product[:4]
    tasks, grain = -(-depth // span) * stack * max(rows, columns), grain_for(min(rows, columns) * (span + LANES) // 4)
    fixed = *kernel_arguments(epilogue, dtype), *sizes, span
    return in_kernel_order(producer(_inner_products[dtype], tasks, grain, fixed, shape, dtype), epilogue, dtype)


@inline
def _add_rows(left: Any, right: Any, out: FlatOut, at: int, width: int, count: int, is_first: bool) -> None:
    """Add `count` rows of the right factor, which is 1 or 4, each times its number from the left one."""
    (a, a_at, a_step), (b, b_at, b_step) = left, right
    x0 = x1 = x2 = x3 = splat(a, a[a_at])
    if count > 1:
        x1, x2, x3 = splat(a, a[a_at + a_step]), splat(a, a[a_at + 2 * a_step]), splat(a, a[a_at + 3 * a_step])
    for j in range(0, width, LANES):
        rest = width - j
        total = fma(x0, load(b, b_at + j, rest), splat(a, 0) if is_first else load(out, at + j, rest))
        if count > 1:
            total = fma(x1, load(b, b_at + b_step + j, rest), total)
            total = fma(x2, load(b, b_at + 2 * b_step + j, rest), total)
            total = fma(x3, load(b, b_at + 3 * b_step + j, rest), total)
        store(out, at + j, rest, total)


@kernel()
def _weighted_rows(
    lo: int, hi: int, a: Flat, b: Flat, stack: int, rows: int, depth: int, columns: int, span: int,
    a_row: int, a_step: int, out: FlatOut,
) -> None:  # fmt: skip
    blocks = (columns + _COLUMNS_PER_TASK - 1) // _COLUMNS_PER_TASK
    piece, column = lo // blocks, lo % blocks * _COLUMNS_PER_TASK
    matrix, start = piece % stack, piece // stack * span
    for _ in range(lo, hi):
        k, stop, width = start, min(start + span, depth), min(_COLUMNS_PER_TASK, columns - column)
        while k < stop:
            count, right = 4 if stop - k >= 4 else 1, (b, (matrix * depth + k) * columns + column, columns)
            for row in range(rows):
                left = a, matrix * rows * depth + row * a_row + k * a_step, a_step
                _add_rows(left, right, out, (piece * rows + row) * columns + column, width, count, k == start)
            k += count
        column += width
        if column == columns:
            piece, column = piece + 1, 0
            matrix, start = (matrix + 1, start) if matrix + 1 < stack else (0, start + span)


def prepare_weighted_rows(product: Product, span: int, dtype: DType, shape: Shape) -> Callable[..., Buffer]:
    """For a large factor that is stored with the depth first. A span is one running sum, so it must be short."""
    stack, rows, depth, columns = sizes = product[:4]
    if columns == 1 < rows:  # a column lies in memory as its transpose does
        transposed = prepare_weighted_rows(Product(stack, 1, depth, rows, False, False), span, dtype, shape)
        return rearranged(transposed, lambda a, b: (b, a))
    tasks = -(-depth // span) * stack * -(-columns // _COLUMNS_PER_TASK)
    grain = grain_for(rows * span * min(columns + LANES, _COLUMNS_PER_TASK))
    fixed = *sizes, span, *((1, rows) if product.transpose_a else (depth, 1))
    return producer(_weighted_rows[dtype], tasks, grain, fixed, shape, dtype)
