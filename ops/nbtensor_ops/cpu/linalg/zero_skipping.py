"""Dense products that skip the zeros of their left factor, which is half zeros after a ReLU or dropout.

A block of the right factor stays in the first-level cache, and each row of the left one adds up the rows of it that
its nonzeros pick. Every sum takes its terms in the order of the tiled product, so the two give the same numbers.
"""

from collections.abc import Callable
from typing import Any

from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.branching import stage_if
from nbtensor_ops.cpu.linalg.epilogue import NOTHING, finish_block, in_kernel_order, kernel_arguments
from nbtensor_ops.cpu.linalg.packing import PANEL, pack_panel, transpose_block
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.kernel import FLOAT32, INT64, kernel
from nbtensor_ops.language import Cube, CubeOut, Flat, FlatOut, IdRows, IdRowsOut, IdsOut, Real, Rows, RowsOut, inline
from nbtensor_ops.launcher import get_num_threads
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import fma
from nbtensor_ops.products import Epilogue, Product, stacked_shapes
from nbtensor_ops.routines import AT_ONCE, Stage, parts_of, reshaped, routine
from nbtensor_ops.simd import LANES, count_bits, lane_bits, load, lowest_bit, prefetch, splat, store

# A block has PANEL rows, one for each bit of a word, and up to this many vectors in a row: 24 KB.
_VECTORS = 6
_ROWS_PER_TASK = 256
_SAMPLES = 32
_LEAST_WORK = 1 << 23
# Bounds the extra memory, which is a copy of the left factor and up to one of the result.
_MAX_ELEMENTS = 1 << 23
# The tiled product is faster above this share of nonzeros.
_MAX_DENSITY = 0.65


@kernel([FLOAT32])
def _judge_sample(lo: int, hi: int, a: Flat, most: float, is_sparse: IdsOut) -> None:
    count = 0
    for sample in range(lo, hi):
        count += count_bits(lane_bits(load(a, sample * 2654435761 % (a.size // LANES) * LANES, LANES) != 0))
    is_sparse[0] = int(count < most)


def is_worth_sampling(product: Product, dtype: DType) -> bool:
    """Whether a product is large enough to gain from zeros in its left factor."""
    stack, rows, depth, columns = product[:4]
    if stack != 1 or rows < 2 * PANEL or depth < PANEL or columns < 2 * PANEL or dtype != FLOAT32:
        return False
    return rows * depth * columns >= _LEAST_WORK and rows * (depth + columns) <= _MAX_ELEMENTS


def has_enough_zeros(a: Buffer, on: Stage = AT_ONCE) -> Buffer:
    """A temporary flag that says whether a sample of `a` is sparse enough. A wrong guess costs only time."""
    flag: Buffer = on.temporary((1,), INT64)
    on.launch(_judge_sample[FLOAT32], _SAMPLES, 0, a, _MAX_DENSITY * _SAMPLES * LANES, flag)
    return flag


@kernel([FLOAT32])
def _pack_and_mark(lo: int, hi: int, a: Cube, transposed: int, panels: CubeOut, marks: IdRowsOut) -> None:
    """Cut the left factor into panels, and set a bit for each nonzero in a row of a panel."""
    depth = a.shape[1] if transposed else a.shape[2]
    for panel in range(lo, hi):
        pack_panel(panel, a, transposed, panels)
        for row in range(panels.shape[1]):
            word = 0
            for j in range(0, PANEL, LANES):
                word |= lane_bits(load(panels, (panel, row, j), depth - panel * PANEL - j) != 0) << j
            marks[panel, row] = word


@inline
def _pack_block(b: Rows, transposed: int, corner: Any, size: Any, out: FlatOut, to: int, step: int) -> bool:
    """Copy a block of the right factor, with zeros after its last column, and say whether it is all finite."""
    (k, column), (depth, width), stride = corner, size, b.shape[1]
    for j in range(0, width if transposed else 0, LANES):
        for i in range(0, depth, LANES):
            at = (column + j) * stride + k + i
            for row in range(LANES):
                prefetch(b, at + row * stride + PANEL)
            transpose_block(b, at, stride, width - j, depth - i, out, to + i * step + j, step)
    faults = 0
    for i in range(depth):
        for j in range(0, step, LANES):
            if transposed:
                values = load(out, to + i * step + j, width - j)
            else:
                prefetch(b, (k + i + PANEL, column + j))
                values = load(b, (k + i, column + j), width - j)
            store(out, to + i * step + j, LANES, values)
            faults |= lane_bits(values - values != 0)
    return faults == 0


@inline
def _add_rows(left: Any, right: Any, target: Any, width: int, vectors: int) -> None:
    (a, marks, panel, forced), (block, start), (out, first, last, column, accumulate) = left, right, target
    for row in range(first, last):
        at, a_at = row * out.shape[1] + column, (panel * a.shape[1] + row) * PANEL
        for j in range(vectors):
            prefetch(out, at + 2 * out.shape[1] + j * LANES)
        for j in range(0, PANEL, LANES):
            prefetch(a, a_at + 2 * PANEL + j)
        s0 = s1 = s2 = s3 = s4 = s5 = splat(out, 0)
        if accumulate:
            s0, s1 = load(out, at, width), load(out, at + LANES, width - LANES)
            s2, s3 = load(out, at + 2 * LANES, width - 2 * LANES), load(out, at + 3 * LANES, width - 3 * LANES)
            s4, s5 = load(out, at + 4 * LANES, width - 4 * LANES), load(out, at + 5 * LANES, width - 5 * LANES)
        word = marks[panel, row] | forced
        while word:
            k = lowest_bit(word)
            word &= word - 1
            x, b_at = a[a_at + k], start + k * vectors * LANES
            s0, s1 = fma(x, load(block, b_at, LANES), s0), fma(x, load(block, b_at + LANES, LANES), s1)
            s2, s3 = fma(x, load(block, b_at + 2 * LANES, LANES), s2), fma(x, load(block, b_at + 3 * LANES, LANES), s3)
            if vectors > 4:
                s4 = fma(x, load(block, b_at + 4 * LANES, LANES), s4)
            if vectors > 5:
                s5 = fma(x, load(block, b_at + 5 * LANES, LANES), s5)
        store(out, at, width, s0)
        store(out, at + LANES, width - LANES, s1)
        store(out, at + 2 * LANES, width - 2 * LANES, s2)
        store(out, at + 3 * LANES, width - 3 * LANES, s3)
        if vectors > 4:
            store(out, at + 4 * LANES, width - 4 * LANES, s4)
        if vectors > 5:
            store(out, at + 5 * LANES, width - 5 * LANES, s5)


@inline
def _add_block(left: Any, right: Any, target: Any, width: int) -> None:
    """`_add_rows`, compiled for each number of vectors, and apart for whole ones."""
    if width == 6 * LANES:
        _add_rows(left, right, target, 6 * LANES, 6)
    elif width == 5 * LANES:
        _add_rows(left, right, target, 5 * LANES, 5)
    elif width == 4 * LANES:
        _add_rows(left, right, target, 4 * LANES, 4)
    elif width > 5 * LANES:
        _add_rows(left, right, target, width, 6)
    elif width > 4 * LANES:
        _add_rows(left, right, target, width, 5)
    else:
        _add_rows(left, right, target, width, 4)


@kernel([FLOAT32])
def _multiply(
    lo: int, hi: int, a: Cube, marks: IdRows, b: Rows, transposed: int, stretch: int, bands: int,
    blocks: RowsOut, partial: RowsOut, bias: Flat, residual: Flat, low: Real, high: Real, steps: int, out: RowsOut,
) -> None:  # fmt: skip
    """A task is one of `bands` of rows, in a strip of columns. Stretches after the first are summed in `partial`."""
    rows, columns, depth = out.shape[0], out.shape[1], b.shape[1] if transposed else b.shape[0]
    vectors, strips = (columns + LANES - 1) // LANES, len(blocks) // bands
    for task in range(lo, hi):
        band, strip, start = task // strips, task % strips, task * blocks.shape[1]
        first, last, column = rows * band // bands, rows * (band + 1) // bands, vectors * strip // strips * LANES
        stop = vectors * (strip + 1) // strips * LANES
        width, step = min(stop, columns) - column, max(stop - column, 4 * LANES)
        for k in range(0, depth, PANEL):
            count = min(PANEL, depth - k)
            is_finite = _pack_block(b, transposed, (k, column), (count, width), blocks, start, step)
            left = a, marks, k // PANEL, 0 if is_finite else (2 << (count - 1)) - 1  # 0 * inf is not 0
            target = out if k < stretch else partial, first, last, column, k % stretch > 0
            _add_block(left, (blocks, start), target, width)
            if k >= stretch and ((k + count) % stretch == 0 or k + count == depth):
                for row in range(first, last):
                    for at in range(row * columns + column, row * columns + column + width, LANES):
                        rest = row * columns + column + width - at
                        store(out, at, rest, load(out, at, rest) + load(partial, at, rest))
        if steps != NOTHING:
            epilogue = bias, residual, low, high, steps
            finish_block(epilogue, out, first * columns + column, last - first, width, column, columns)


def _cut(rows: int, columns: int) -> tuple[int, int]:
    """The numbers of bands and of strips."""
    bands, strips, threads = -(-rows // _ROWS_PER_TASK), -(-columns // (_VECTORS * LANES)), get_num_threads()
    while bands * strips % threads and bands * strips < 4 * threads:  # a few tasks must divide evenly
        if columns >= (strips + 1) * 4 * LANES:
            strips += 1
        elif rows >= (bands + 1) * PANEL:
            bands += 1
        else:
            break
    return bands, strips


def skipping_zeros(
    tiled: Callable[..., Buffer], product: Product, stretch: int, shape: Shape, epilogue: Epilogue
) -> Callable[..., Buffer]:
    """`tiled`, except for a left factor with enough zeros. `stretch` is the whole depth, or else whole panels."""
    _, rows, depth, columns, transpose_a, transpose_b = product
    a_shape, b_shape = stacked_shapes(product)
    fixed = kernel_arguments(epilogue, FLOAT32)

    def multiply_nonzeros(on: Stage, out: Buffer, a: Buffer, b: Buffer, *terms: Buffer) -> None:
        count, (bands, strips), matrix = -(-depth // PANEL), _cut(rows, columns), reshaped(out, (rows, columns))
        panels, marks = on.temporary((count, rows, PANEL), FLOAT32), on.temporary((count, rows), INT64)
        on.launch(_pack_and_mark[FLOAT32], count, 1, reshaped(a, a_shape), transpose_a, panels, marks)
        blocks = on.temporary((bands * strips, PANEL * _VECTORS * LANES), FLOAT32)
        partial = on.temporary((rows if depth > stretch else 0, columns), FLOAT32)
        factors, rooms = (panels, marks, reshaped(b, b_shape[1:]), transpose_b), (blocks, partial)
        on.launch(_multiply[FLOAT32], bands * strips, 1, *factors, stretch, bands, *rooms, *terms, *fixed, matrix)
        on.release(panels, marks, *rooms)

    skipping = in_kernel_order(routine(multiply_nonzeros, shape, FLOAT32), epilogue, FLOAT32)
    routes = (True, parts_of(skipping)[0]), (False, parts_of(tiled)[0])

    def steps(on: Stage, out: Buffer, a: Buffer, *others: Buffer) -> None:
        is_sparse = has_enough_zeros(a, on)
        for wanted, route in routes:
            if stage := stage_if(on, is_sparse, wanted):
                route(stage, out, a, *others)
        on.release(is_sparse)

    return routine(steps, shape, FLOAT32)
