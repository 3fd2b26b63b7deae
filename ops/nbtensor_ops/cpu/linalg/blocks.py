"""Dense products in blocks that fit the caches, in one launch.

A task owns a block of the result. For each stretch of the depth it packs its part of the right factor into strips,
which stay in the second-level cache, while a few rows of the left factor at a time pass over them from the first.
The order of a sum depends on the stretch and the span alone, so the blocks may follow the number of threads.
"""

import functools
from collections.abc import Callable
from typing import Any

from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.linalg.epilogue import NOTHING, finish_block, in_kernel_order, kernel_arguments
from nbtensor_ops.cpu.linalg.packing import PANEL, pack_strips
from nbtensor_ops.cpu.linalg.tiles import TILE_ROWS, multiply_strip, strip_width, tile_height
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.kernel import kernel
from nbtensor_ops.language import Flat, FlatOut, Real, inline
from nbtensor_ops.launcher import available_cores, empty, get_num_threads, producer
from nbtensor_ops.layout import Shape
from nbtensor_ops.products import Epilogue, Product
from nbtensor_ops.routines import Stage, routine
from nbtensor_ops.simd import LANES, load, prefetch, store

# How the kernel gets at a factor: in place, along its rows or across them; through a copy of each piece, plain or
# transposed; or packed beforehand.
_AS_STORED, _ACROSS, _COPIED, _FLIPPED, _PACKED = range(5)

# The longest stretch, and the most that is packed of the right factor at once. A transposed left factor is packed
# again for each block across, so its blocks are wider and shallower.
_STRETCH_BYTES, _BLOCK_BYTES = 2048, 128 << 10
_FLIPPED_STRETCH_BYTES, _FLIPPED_BLOCK_BYTES = 1024, 256 << 10
# A factor this small stays in the first-level cache, whatever its strides.
_NEAR_BYTES = 16 << 10
# Enough rows to repay packing, and few enough that a block of the result stays cached between stretches.
_MOST_ROWS = 170 * TILE_ROWS
# The rows of a transposed left factor that are packed at once: whole tiles, and whole cache lines.
_BAND = 8 * TILE_ROWS
# Packing a band moves this many lanes at once. The surplus is overwritten, or lands in the room after a tile's part.
_MOVE = 8
_STEPS_PER_RUN = 8
# Multiplications that are worth waking a second thread for, and that are worth a further part for each thread.
_SHARED_WORK = 1 << 18
_PART_WORK = 1 << 23
_CORES = available_cores()


@inline
def _pack_band(a: Flat, at: int, a_step: int, rows: int, depth: int, out: FlatOut, to: int) -> None:
    """Copy `rows` columns of `a`, so that each tile finds its numbers for one step beside those for the next."""
    for first in range(0, depth, _STEPS_PER_RUN):
        row, count, source = 0, min(_STEPS_PER_RUN, depth - first), at + first * a_step
        is_whole = count == _STEPS_PER_RUN and source + (count - 1) * a_step + rows + _MOVE <= a.size
        while row < rows:
            height = tile_height(rows - row)
            target = to + row * (depth + _MOVE) + first * height
            if is_whole:
                for k in range(_STEPS_PER_RUN):
                    prefetch(a, source + row + (k + 2 * _STEPS_PER_RUN) * a_step + height)
                    store(out, target + k * height, _MOVE, load(a, source + row + k * a_step, _MOVE))
            else:
                for k in range(count):
                    store(out, target + k * height, _MOVE, load(a, source + row + k * a_step, height))
            row += height


@inline
def _multiply_band(left: Any, right: Any, depth: int, target: Any, size: Any, ending: Any, upcoming: Any) -> Any:
    """The tiles take turns to prefetch the two `upcoming` streams. Returns what is left of those."""
    (a, a_at, a_row, a_step), (b, b_at, b_step, b_column), (out, at, columns, column, accumulate) = left, right, target
    (rows, width), (epilogue, is_due), (near, far), strip, row = size, ending, upcoming, strip_width(out), 0
    while row < rows:
        height = tile_height(rows - row)
        # A packed band has no `a_step` of its own: each tile's is its height.
        tile = (a, a_at + row * a_row, a_row, a_step) if a_step else (a, a_at + row * (depth + _MOVE), 1, height)
        for j in range(0, width, strip):
            place, count = (out, at + row * columns + j, columns, accumulate), min(strip, width - j)
            multiply_strip(tile, (b, b_at + j * b_column, b_step, near), depth, place, height, count, True)
            near, far = far, (near[0], near[1] + depth * near[2], near[2])
        if is_due:
            finish_block(epilogue, out, at + row * columns, height, width, column, columns)
        row += height
    return near, far


@kernel()
def _multiply(
    lo: int, hi: int, scratch: FlatOut, packed: Flat, a: Flat, b: Flat, bias: Flat, residual: Flat,
    low: Real, high: Real, steps: int, stack: int, rows: int, depth: int, columns: int, span: int, stretch: int,
    a_form: int, b_form: int, a_pace: int, b_pace: int,
    block_rows: int, block_columns: int, tasks: int, parts: int, out: FlatOut,
) -> None:  # fmt: skip
    """The range is of `parts`, each of which is some of the tasks and has its share of `scratch`.

    `packed` is `scratch` again, with the type of the factors that it stands in for. While a piece of each factor
    is multiplied, the piece that follows it in memory is prefetched at that factor's `pace`.
    """
    epilogue, strip, own = (bias, residual, low, high, steps), strip_width(out), scratch.size // parts * lo
    across, down = (columns + block_columns - 1) // block_columns, (rows + block_rows - 1) // block_rows
    task, band_at = tasks * lo // parts, own + (stretch * block_columns if b_form in (_COPIED, _FLIPPED) else 0)
    piece, first, column = task // (across * down), task // across % down * block_rows, task % across * block_columns
    matrix, start = piece % stack, piece // stack * span
    a_row, a_step = (depth, 1) if a_form == _AS_STORED else (1, rows)
    for _ in range(task, tasks * hi // parts):
        last, width = min(first + block_rows, rows), min(block_columns, columns - column)
        a_start, b_start, stop = matrix * rows * depth, matrix * depth * columns, min(start + span, depth)
        for k in range(start, stop, stretch):
            terms = min(stretch, stop - k)
            b_at = b_start + (column * depth + k if b_form == _FLIPPED else k * columns + column)
            a_after = a_start + first * a_row + k * a_step + (last - first) * terms
            upcoming = (a, a_after, a_pace), (b, b_at + width * terms, b_pace)
            if b_form == _AS_STORED:
                right = b, b_at, columns, 1
            elif b_form == _PACKED:
                right = b, column * depth + k * strip, strip, depth
            else:
                source = b, b_at, depth if b_form == _FLIPPED else columns, b_form == _FLIPPED
                pack_strips(source, terms, width, scratch, own)
                right = packed, own, strip, terms
            band = _BAND if a_form == _FLIPPED else block_rows
            ending = epilogue, steps != NOTHING and k + terms == stop
            for row in range(first, last, band):
                height, a_at = min(band, last - row), a_start + row * a_row + k * a_step
                left = a, a_at, a_row, a_step
                if a_form == _FLIPPED:
                    _pack_band(a, a_at, a_step, height, terms, scratch, band_at)
                    left = packed, band_at, 0, 0
                target = out, (piece * rows + row) * columns + column, columns, column, k > start
                upcoming = _multiply_band(left, right, terms, target, (height, width), ending, upcoming)
        column += width
        if column == columns:
            first, column = last, 0
        if first == rows:
            piece, first = piece + 1, 0
            matrix, start = (matrix + 1, start) if matrix + 1 < stack else (0, start + span)


@kernel()
def _report_strip_width(lo: int, hi: int, sample: Flat) -> int:
    return strip_width(sample)


@functools.cache
def strip_width_for(dtype: DType) -> int:
    """`strip_width` in the kernels that are in use."""
    return _report_strip_width[dtype](1, 0, empty((1,), dtype))


def even_share(size: int, count: int, unit: int) -> int:
    """The least multiple of `unit` of which `count` cover `size`."""
    return -(-size // (count * unit)) * unit


def stretch_for(depth: int, transpose_a: bool, dtype: DType) -> int:
    """How many terms are summed on their own before they join the total: all, or else whole panels."""
    longest = (_FLIPPED_STRETCH_BYTES if transpose_a else _STRETCH_BYTES) // dtype.itemsize
    return depth if depth <= longest else even_share(depth, -(-depth // longest), PANEL)


def _cut(pieces: int, rows: int, columns: int, across: int, wanted: int, is_shared: bool) -> tuple[int, int]:
    """How many blocks to have down and across, so that the tasks divide evenly into about `wanted` parts.

    `is_shared` says that the right factor is packed already, and small enough to stay in every thread's cache.
    """
    down = -(-rows // _MOST_ROWS)
    while pieces * down * across % wanted and pieces * down * across < 4 * wanted:
        # A cut across the rows packs the right factor once more, and one across the columns reads the left again.
        if (is_shared or rows * across >= columns * down) and rows >= (down + 1) * TILE_ROWS:
            down += 1
        elif columns >= (across + 1) * LANES:
            across += 1
        else:
            break
    return down, across


def _forms(product: Product, stretch: int, dtype: DType) -> tuple[int, int]:
    """How the kernel gets at each factor. It reads one in place if a stretch of it is small."""
    _, rows, _, columns, transpose_a, transpose_b = product
    near = _NEAR_BYTES // (stretch * dtype.itemsize)
    a_form = _AS_STORED if not transpose_a else _ACROSS if rows <= max(near, LANES) else _FLIPPED
    is_b_near = columns <= max(near, strip_width_for(dtype)) or max(rows, stretch) <= TILE_ROWS
    return a_form, _FLIPPED if transpose_b else _AS_STORED if is_b_near and not columns % LANES else _COPIED


def _paces(product: Product, stretch: int, rows: int, columns: int, strip: int) -> tuple[int, int]:
    """For each factor, how far a step of a tile prefetches, if the next block needs the very next piece; else 0."""
    stack, all_rows, depth, all_columns, transpose_a, transpose_b = product
    is_tall, is_wide, is_deep = rows < all_rows, columns < all_columns, stretch < depth
    rows, columns = min(rows, all_rows), min(columns, all_columns)
    turns = max(-(-rows // TILE_ROWS) * -(-columns // strip) // 2, 1)
    a_follows = not (is_tall or is_wide) and (transpose_a if is_deep else stack > 1)
    b_follows = not is_tall and (not (transpose_b or is_wide) if is_deep else transpose_b if is_wide else stack > 1)
    return a_follows * min(-(-rows // turns), LANES), b_follows * min(-(-columns // turns), LANES)


def prepare_blocks(
    product: Product, span: int, dtype: DType, shape: Shape, epilogue: Epilogue, is_packed: bool
) -> Callable[..., Buffer]:
    """The products of each `span` of the depth, one after the other in a buffer of `shape`."""
    stack, rows, depth, columns = sizes = product[:4]
    pieces, stretch = -(-depth // span) * stack, stretch_for(span, product.transpose_a, dtype)
    (a_form, b_form), strip = _forms(product, stretch, dtype), strip_width_for(dtype)
    work = stack * (rows + TILE_ROWS) * (depth + LANES) * max(columns, LANES)  # with the cost of packing and storing
    # A plan outlives a change in the number of threads.
    threads = min(max(_CORES, get_num_threads()), work // _SHARED_WORK) or 1
    block = (_FLIPPED_BLOCK_BYTES if a_form == _FLIPPED else _BLOCK_BYTES) // dtype.itemsize
    widest = max(block // (max(stretch, PANEL) * PANEL), 1) * PANEL
    down, across = _cut(pieces, rows, columns, -(-columns // widest), threads, is_packed and depth * columns <= block)
    block_rows, block_columns = even_share(rows, down, TILE_ROWS), even_share(columns, across, strip)
    tasks = pieces * -(-rows // block_rows) * -(-columns // block_columns)
    parts = threads * min(work // (threads * _PART_WORK) + 1, 8)
    parts = tasks if tasks < 2 * parts and threads > 1 else parts
    room = 0 if is_packed or b_form == _AS_STORED else stretch * block_columns
    room += (stretch + _MOVE) * _BAND if a_form == _FLIPPED else 0
    paces = _paces(product, stretch, block_rows, block_columns, strip)
    routes = (a_form, _PACKED, 0, 0) if is_packed else (a_form, b_form, *paces)
    fixed = *kernel_arguments(epilogue, dtype), *sizes, span, stretch, *routes, block_rows, block_columns, tasks, parts
    launch, grain, nothing = _multiply[dtype], int(parts > 1 or threads == 1), empty((0,), dtype)

    def steps(on: Stage, out: Buffer, *inputs: Buffer) -> None:
        scratch = on.temporary((parts, room), dtype)
        on.launch(launch, parts, grain, scratch, scratch, *inputs, *fixed, out)
        on.release(scratch)

    if room:
        return in_kernel_order(routine(steps, shape, dtype), epilogue, dtype)
    produce = producer(launch, parts, grain, fixed, shape, dtype)
    return in_kernel_order(functools.partial(produce, nothing, nothing), epilogue, dtype)
