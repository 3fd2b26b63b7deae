"""Copies between two strided walks, which move data as words and transpose it through shared memory."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor_ops.backend import DType
from nbtensor_ops.cuda.kernel import DTYPES, kernel
from nbtensor_ops.cuda.language import (
    AXES,
    PACK,
    Flat,
    FlatOut,
    Packs,
    PacksOut,
    Sizes,
    block_barrier,
    block_memory,
    lane_in,
    own_tasks,
    split,
    team_tasks,
)
from nbtensor_ops.cuda.runtime.buffer import Buffer, flat_view
from nbtensor_ops.cuda.runtime.device import current
from nbtensor_ops.language import inline
from nbtensor_ops.layout import Shape
from nbtensor_ops.walks import Axis, Walk, merged_axes

# A tile has this many words for each thread of a block, which is enough to repay finding the tile.
_PER_THREAD = 8
# Kernels that only move data see it as words of these many bytes, whatever its dtype.
_WORDS = {size: (np.dtype(f"u{size}"), 1) for size in (1, 2, 4, 8)} | {16: (np.dtype("uint32"), PACK)}
WORDS = list(_WORDS.values())


def as_words(run: int, *buffers: Buffer) -> tuple[tuple[DType, int], int, list[Buffer]]:
    """For buffers that move in runs of `run` elements: the widest word's key, the words in a run, and views."""
    run *= buffers[0].dtype.itemsize
    size = math.gcd(16, run, *[x.address for x in buffers])
    return _WORDS[size], run // size, [flat_view(x, _WORDS[size][0]) for x in buffers]


@inline
def offsets_of(index: int, sizes: Sizes, a_strides: Sizes, b_strides: Sizes) -> tuple[int, int]:
    """Where two strided arrays hold the element at a flat `index`. Axes run from the innermost out."""
    a = b = 0
    for axis in range(AXES):
        if index < sizes[axis]:
            return a + index * a_strides[axis], b + index * b_strides[axis]
        index, at = split(index, sizes[axis])
        a, b = a + at * a_strides[axis], b + at * b_strides[axis]
    return a, b


def as_sizes(axes: Sequence[Sequence[int]]) -> list[Shape]:
    """The arguments of `offsets_of` for (size, stride, stride) triples, innermost first."""
    return list(zip(*axes, *[(1, 0, 0)] * (AXES - len(axes)), strict=True))


@kernel(WORDS)
def _copy_strided(
    tasks: int, x: Packs, out: PacksOut, x_start: int, out_start: int, sizes: Sizes, x_steps: Sizes, out_steps: Sizes
) -> None:
    for i in own_tasks(tasks):
        source, target = offsets_of(i, sizes, x_steps, out_steps)
        out[out_start + target] = x[x_start + source]


@kernel(DTYPES)
def _add_strided(
    tasks: int, x: Flat, out: FlatOut, x_start: int, out_start: int, sizes: Sizes, x_steps: Sizes, out_steps: Sizes
) -> None:
    for i in own_tasks(tasks):
        source, target = offsets_of(i, sizes, x_steps, out_steps)
        out[out_start + target] = out[out_start + target] + x[x_start + source]


@kernel(WORDS)
def _copy_tiles(
    tasks: int, lanes: int, x: Packs, out: PacksOut, x_start: int, out_start: int, sizes: Sizes, x_steps: Sizes,
    out_steps: Sizes, rows: int, columns: int, row_step: int, column_step: int, row_bits: int, column_bits: int,
) -> None:  # fmt: skip
    """Transpose a matrix at each position of `sizes`. Its rows are contiguous in `x`, and its columns in `out`."""
    tile, lane = block_memory(x), lane_in(lanes)
    height, width = 1 << row_bits, 1 << column_bits
    rows_at_once, columns_at_once = lanes >> column_bits, lanes >> row_bits
    pitch = width + 1  # so that the words of a column lie in different banks of shared memory
    for task in team_tasks(tasks, lanes):
        rest, across = split(task, (columns + width - 1) >> column_bits)
        matrix, down = split(rest, (rows + height - 1) >> row_bits)
        top, left = down << row_bits, across << column_bits
        source, target = offsets_of(matrix, sizes, x_steps, out_steps)
        source, target = x_start + source + top * row_step + left, out_start + target + left * column_step + top
        own_rows, own_columns = min(rows - top, height), min(columns - left, width)
        # Places past the edge read a word again: with no branch, all the loads can be under way at once.
        row, column = lane >> column_bits, lane & (width - 1)
        at, place = source + min(column, own_columns - 1) + min(row, own_rows - 1) * row_step, row * pitch + column
        remaining = own_rows - row
        for _ in range(_PER_THREAD):
            tile[place] = x[at]
            remaining, place = remaining - rows_at_once, place + rows_at_once * pitch
            at += rows_at_once * row_step if remaining > 0 else 0
        block_barrier()
        row, column = lane & (height - 1), lane >> row_bits
        at, place = target + column * column_step + row, row * pitch + column
        remaining = own_columns - column if row < own_rows else 0
        for _ in range(_PER_THREAD):
            if remaining <= 0:
                break
            out[at] = tile[place]
            remaining, place = remaining - columns_at_once, place + columns_at_once
            at += columns_at_once * column_step
        block_barrier()


def _by_tiles(key: tuple[DType, int], axes: list[Axis]) -> tuple[Callable[..., None], list[Axis]] | None:
    """If `axes` transpose matrices that fill their tiles well enough: a launch, and the axes that are left to it."""
    along_rows = next((axis for axis in axes[1:] if axis[1] == 1), None)
    if along_rows is None or axes[0][2] != 1 or axes[0][1] in (0, 1):
        return None
    (rows, row_step, _), (columns, _, column_step), device = axes[0], along_rows, current()
    # A tile is a warp wide, unless the matrix is too narrow or too low for that.
    bits = (_PER_THREAD * device.block).bit_length() - 1
    column_bits = min((columns - 1).bit_length(), max(device.warp.bit_length() - 1, bits - (rows - 1).bit_length()))
    longest = device.block.bit_length() - 1  # a thread keeps its column while reading, and its row while writing
    column_bits = min(max(column_bits, bits - longest), longest)
    row_bits = bits - column_bits
    tiles = -(-rows >> row_bits) * -(-columns >> column_bits)
    if 4 * rows * columns < tiles << bits:
        return None
    matrix = rows, columns, row_step, column_step, row_bits, column_bits

    def launch(matrices: int, *arguments: Any) -> None:
        _copy_tiles[key](matrices * tiles, device.block, *arguments, *matrix)

    return launch, [axis for axis in axes[1:] if axis is not along_rows]


def _launch_strided(launch: Callable[..., Any], axes: list[Axis], buffers: list[Buffer], starts: list[int]) -> None:
    inner, outer = axes[:AXES], axes[AXES:]
    for position in itertools.product(*(range(size) for size, _, _ in outer)):
        at = [
            start + sum(i * axis[k] for i, axis in zip(position, outer, strict=True))
            for k, start in enumerate(starts, 1)
        ]
        launch(math.prod(size for size, _, _ in inner), *buffers, *at, *as_sizes(inner))


def copy_strided(shape: Shape, x: Buffer, reading: Walk, out: Buffer, writing: Walk) -> None:
    """Copy an array of `shape` between two walks that share no element."""
    if 0 in shape:
        return
    axes, starts, run = merged_axes(shape, reading, writing), [reading[0], writing[0]], 1
    if axes and axes[0][1:] == (1, 1):
        run = math.gcd(16 // x.dtype.itemsize, axes[0][0], *starts, *(step for axis in axes[1:] for step in axis[1:]))
    key, per_run, words = as_words(run, x, out)
    if (unit := run // per_run) > 1:
        axes = [(axes[0][0] // unit, 1, 1), *((size, a // unit, b // unit) for size, a, b in axes[1:])]
        starts = [start // unit for start in starts]
    axes = [axis for axis in axes if axis[0] > 1]
    launch, axes = _by_tiles(key, axes) or (_copy_strided[key], axes)
    _launch_strided(launch, axes, words, starts)


def add_strided(shape: Shape, x: Buffer, reading: Walk, out: Buffer, writing: Walk) -> None:
    """`copy_strided` that adds to what is there."""
    if 0 not in shape:
        _launch_strided(
            _add_strided[out.dtype], merged_axes(shape, reading, writing), [x, out], [reading[0], writing[0]]
        )
