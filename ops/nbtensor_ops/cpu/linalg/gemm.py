"""Dense matrix products on our own thread pool.

BLAS is as fast alone, but its threads keep spinning after a product and starve the kernels that follow.
"""

import functools
from typing import Any

import numpy as np

from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.elementwise import add_all
from nbtensor_ops.cpu.linalg.packing import PANEL, pack_panel, pack_panels, transpose_stack
from nbtensor_ops.cpu.linalg.zero_skipping import multiply_nonzeros, pays_to_skip
from nbtensor_ops.cpu.memory import Buffer, cast
from nbtensor_ops.cpu.reductions import inner_product
from nbtensor_ops.kernel import FLOAT32, grain_for, kernel
from nbtensor_ops.language import Cube, CubeOut, Flat, FlatOut, Number, inline
from nbtensor_ops.launcher import empty, get_num_threads
from nbtensor_ops.maths import fma
from nbtensor_ops.simd import LANES, load, prefetch, register_count, splat, store

TILE_ROWS = 6
# A panel of this depth stays in the second-level cache while the rows pass over it.
_DEPTH = 512
# The tiles add one stretch after another to the result, which would drift in a deeper product.
_MAX_DEPTH = 256 * _DEPTH
_ROWS_PER_TASK = 16 * TILE_ROWS
_STEPS_AHEAD = 8
# A left operand this small stays in the cache, so it can be read again for each narrow panel.
_CACHED_ELEMENTS = 1 << 19
# From this size on, reading down the columns of a left operand misses the cache more than transposing it does.
_STRIDED_ELEMENTS = 1 << 17
_PRODUCTS_PER_CHUNK = 1 << 19


@inline
def add_products(x: Number, b: Any, sums: Any) -> Any:
    """Four sums, each plus `x` times its part of `b`."""
    return fma(x, b[0], sums[0]), fma(x, b[1], sums[1]), fma(x, b[2], sums[2]), fma(x, b[3], sums[3])


@inline
def _load_row(buffer: Flat, at: int, last: int, vectors: int) -> Any:
    """Up to four vectors, of which the last comes first and has `last` lanes."""
    return (
        load(buffer, at + (vectors - 1) * LANES, last),
        load(buffer, at, LANES * (vectors > 1)),
        load(buffer, at + LANES, LANES * (vectors > 2)),
        load(buffer, at + 2 * LANES, LANES * (vectors > 3)),
    )


@inline
def _store_row(out: FlatOut, at: int, last: int, vectors: int, sums: Any, accumulate: bool) -> None:
    if accumulate:
        old = _load_row(out, at, last, vectors)
        sums = old[0] + sums[0], old[1] + sums[1], old[2] + sums[2], old[3] + sums[3]
    store(out, at + (vectors - 1) * LANES, last, sums[0])
    store(out, at, LANES * (vectors > 1), sums[1])
    store(out, at + LANES, LANES * (vectors > 2), sums[2])
    store(out, at + 2 * LANES, LANES * (vectors > 3), sums[3])


@inline
def _tile(
    left: Any,
    right: Any,
    depth: int,
    target: Any,
    rows: int,
    column: int,
    last: int,
    vectors: int,
    height: int = TILE_ROWS,
) -> None:
    (a, at, a_row, a_step), (b, b_at, b_step), (out, out_at, out_row, accumulate) = left, right, target
    # Rows past the end repeat the last one, and are not stored.
    o1, o2, o3 = min(1, rows - 1) * a_row, min(2, rows - 1) * a_row, min(3, rows - 1) * a_row
    o4, o5 = min(4, rows - 1) * a_row, (rows - 1) * a_row
    zero = splat(out, 0)
    s0 = s1 = s2 = s3 = s4 = s5 = (zero, zero, zero, zero)
    for k in range(depth):
        row = _load_row(b, b_at + column + k * b_step, last, vectors)
        prefetch(b, b_at + column + (k + _STEPS_AHEAD) * b_step)
        s0, s1 = add_products(a[at], row, s0), add_products(a[at + o1], row, s1)
        if height > 2:
            s2, s3 = add_products(a[at + o2], row, s2), add_products(a[at + o3], row, s3)
        if height > 4:
            s4, s5 = add_products(a[at + o4], row, s4), add_products(a[at + o5], row, s5)
        at += a_step
    for i in range(rows):
        _store_row(out, out_at + column + i * out_row, last, vectors, s0, accumulate)
        s0, s1, s2, s3, s4 = s1, s2, s3, s4, s5


@inline
def _vectors_per_tile(buffer: Flat) -> int:
    return max(1, min(4, register_count(buffer) // 8))


@inline
def multiply_tile(left: Any, right: Any, depth: int, target: Any, rows: int, columns: int) -> None:
    """A product of 1 to TILE_ROWS rows, computed in registers.

    `left` is `(a, start, row stride, depth stride)`, `right` is `(b, start, depth stride)` and `target`
    is `(out, start, row stride, accumulate)`. The columns of `b` and `out` are contiguous.
    """
    widest = _vectors_per_tile(target[0])
    for column in range(0, columns, widest * LANES):
        rest = columns - column
        if rest >= widest * LANES and rows <= 2:
            _tile(left, right, depth, target, rows, column, LANES, widest, 2)
        elif rest >= widest * LANES and rows <= 4:
            _tile(left, right, depth, target, rows, column, LANES, widest, 4)
        elif rest >= widest * LANES:
            _tile(left, right, depth, target, rows, column, LANES, widest)
        elif widest > 2 and rest > 3 * LANES:
            _tile(left, right, depth, target, rows, column, rest - 3 * LANES, 4)
        elif widest > 2 and rest > 2 * LANES:
            _tile(left, right, depth, target, rows, column, rest - 2 * LANES, 3)
        elif widest > 1 and rest > LANES:
            _tile(left, right, depth, target, rows, column, rest - LANES, 2)
        else:
            _tile(left, right, depth, target, rows, column, rest, 1)


@inline
def _stretch(depth: int) -> int:
    """How many terms are summed on their own before they join the total. Whole panels, up to `_DEPTH`."""
    return ((depth - 1) // ((depth - 1) // _DEPTH + 1) // PANEL + 1) * PANEL


@inline
def _multiply_block(panel: int, block: int, a: Cube, transposed: int, b: Cube, is_packed: int, out: CubeOut) -> None:
    """One block of rows times one panel of columns."""
    rows, columns, depth, b_step = out.shape[1], out.shape[2], b.shape[1], b.shape[2]
    a_row, a_step = (1, a.shape[2]) if transposed else (depth, 1)
    panel_width = b_step if is_packed else PANEL
    panels, stretch = (columns + panel_width - 1) // panel_width, _stretch(depth)
    matrix, column, first_row = panel // panels, panel % panels * panel_width, block * _ROWS_PER_TASK
    b_at = panel * depth * b_step if is_packed else matrix * depth * b_step + column
    for k in range(0, depth, stretch):
        for row in range(first_row, min(first_row + _ROWS_PER_TASK, rows), TILE_ROWS):
            left = a, matrix * rows * depth + row * a_row + k * a_step, a_row, a_step
            target = out, (matrix * rows + row) * columns + column, columns, k > 0
            height, width = min(TILE_ROWS, rows - row), min(panel_width, columns - column)
            multiply_tile(left, (b, b_at + k * b_step, b_step), min(stretch, depth - k), target, height, width)


@kernel()
def _multiply(lo: int, hi: int, a: Cube, transposed: int, b: Cube, is_packed: int, out: CubeOut) -> None:
    blocks = (out.shape[1] + _ROWS_PER_TASK - 1) // _ROWS_PER_TASK
    for task in range(lo, hi):
        _multiply_block(task // blocks, task % blocks, a, transposed, b, is_packed, out)


@kernel()
def _pack_and_multiply(
    lo: int, hi: int, a: Cube, a_transposed: int, b: Cube, b_transposed: int, panels: CubeOut, out: CubeOut
) -> None:
    """Uses each panel while it is still in the cache of the thread that packed it."""
    for panel in range(lo, hi):
        pack_panel(panel, b, b_transposed, panels)
        for block in range((out.shape[1] + _ROWS_PER_TASK - 1) // _ROWS_PER_TASK):
            _multiply_block(panel, block, a, a_transposed, panels, 1, out)


@kernel()
def _report_tile_width(lo: int, hi: int, sample: Flat) -> int:
    return _vectors_per_tile(sample) * LANES


@functools.cache
def _tile_width(dtype: DType) -> int:
    """The columns in a tile, which depend on the instruction set that the kernels were compiled for."""
    return _report_tile_width[dtype](1, 0, empty((1,), dtype))


@kernel()
def _dot_rows(lo: int, hi: int, a: Cube, b: Cube, out: CubeOut) -> None:
    """`a @ b.T` for a few rows on either side, where packing would cost more than the product."""
    rows, columns, depth = out.shape[1], out.shape[2], a.shape[2]
    for task in range(lo, hi):
        matrix, i, j = task, 0, 0
        if rows * columns > 1:  # the divisions would take longer than a short product
            matrix, i, j = task // (rows * columns), task % rows, task // rows % columns
        out[matrix, i, j] = inner_product(a, (matrix * rows + i) * depth, b, (matrix * columns + j) * depth, depth)


def _multiply_in_halves(a: Buffer, b: Buffer, transpose_a: bool, transpose_b: bool) -> Buffer:
    """A deep product, as the sum of two that are half as deep. The factors may be strided."""
    a_axis, b_axis = -2 if transpose_a else -1, -1 if transpose_b else -2
    if a.shape[a_axis] <= _MAX_DEPTH:
        return matmul(np.ascontiguousarray(a), np.ascontiguousarray(b), transpose_a, transpose_b)
    halves = zip(np.array_split(a, 2, a_axis), np.array_split(b, 2, b_axis), strict=True)
    return add_all([_multiply_in_halves(left, right, transpose_a, transpose_b) for left, right in halves])


def matmul(a: Buffer, b: Buffer, transpose_a: bool = False, transpose_b: bool = False) -> Buffer:
    """The product of two matrices, or of two equally long stacks of them."""
    dtype = a.dtype
    if dtype == np.float16:
        return cast(matmul(cast(a, FLOAT32), cast(b, FLOAT32), transpose_a, transpose_b), dtype)
    rows, depth = a.shape[:-3:-1] if transpose_a else a.shape[-2:]
    columns = b.shape[-2 if transpose_b else -1]
    result = empty((*a.shape[:-2], rows, columns), dtype)
    if dtype.kind != "f" or not depth or not result.size:
        return np.matmul(a.mT if transpose_a else a, b.mT if transpose_b else b, out=result)
    if a.ndim == 2 and pays_to_skip(a, rows, depth, columns):
        multiply_nonzeros(a, transpose_a, b, transpose_b, _stretch(depth), result)
        return result
    a, b, out = (a[None], b[None], result[None]) if a.ndim == 2 else (a, b, result)
    if (not transpose_a or rows == 1) and (transpose_b or columns == 1) and min(rows, columns) < 3:
        _dot_rows[dtype](out.size, grain_for(depth), a.reshape(-1, rows, depth), b.reshape(-1, columns, depth), out)
        return result
    if depth > _MAX_DEPTH:
        return _multiply_in_halves(a, b, transpose_a, transpose_b).reshape(result.shape)
    packs = transpose_b or (columns > PANEL and rows > 2 * TILE_ROWS)
    if transpose_a and min(rows, columns) >= 2 * PANEL and rows * depth >= _STRIDED_ELEMENTS:
        a, transpose_a = transpose_stack(a), False
    width = _tile_width(dtype)
    panels = len(out) * -(-columns // width)
    if packs and rows * depth <= _CACHED_ELEMENTS and panels >= 4 * get_num_threads():
        grain, packed = _PRODUCTS_PER_CHUNK // (rows * width * depth) + 1, empty((panels, depth, width), dtype)
        _pack_and_multiply[dtype](panels, grain, a, transpose_a, b, transpose_b, packed, out)
        return result
    tasks = len(out) * -(-columns // PANEL) * -(-rows // _ROWS_PER_TASK)
    grain = (
        _PRODUCTS_PER_CHUNK // (max(min(rows, _ROWS_PER_TASK), TILE_ROWS) * max(min(columns, PANEL), LANES) * depth) + 1
    )
    _multiply[dtype](tasks, grain, a, transpose_a, pack_panels(b, transpose_b) if packs else b, packs, out)
    return result
