"""The copy between two strided arrays, in tiles that threads share.

A tile spans two axes, `down` and `across`. A table turns a task's number into the place of its tile.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor_ops.backend import DType, HostArray
from nbtensor_ops.cpu.movement.runs import (
    GRAIN,
    TILE,
    WORD_OF_SIZE,
    WORDS,
    as_words,
    copy_column,
    copy_runs,
    divided,
    fill_run,
    word_producer,
)
from nbtensor_ops.kernel import INT64, kernel
from nbtensor_ops.language import Flat, FlatOut, IdRows, Ids, inline
from nbtensor_ops.layout import Shape
from nbtensor_ops.routines import AT_ONCE, Stage
from nbtensor_ops.simd import LANES, load, load_columns, permute, store
from nbtensor_ops.walks import Axis, Walk, merged_axes, strides_of

_BACKWARDS = tuple(reversed(range(LANES)))
# A tile's extent along an axis on which every element has a cache line to itself. Lines that lie a multiple of
# `_ALIASING_STEP` apart compete for a few sets of the cache, so a tile that comes back to them takes fewer.
_FAR_EXTENT, _ALIASED_EXTENT, _ALIASING_STEP = 128, 16, 256
# Finding a tile costs about as much as copying this many elements.
_SMALL_TILE = 256


@inline
def _locate(task: int, places: Any, tile: Any) -> tuple[int, int, int, int]:
    """Where a tile starts in the source and the target, and its numbers of rows and columns."""
    source, target, rows, columns = places[0, 1], places[0, 2], places[0, 3], places[0, 4]
    for axis in range(1, len(places)):
        task, at = divided(task, places[axis, 0])
        source, target = source + at * places[axis, 1], target + at * places[axis, 2]
        rows, columns = rows - at * places[axis, 3], columns - at * places[axis, 4]
    return source, target, min(rows, tile[0]), min(columns, tile[3])


@inline
def _turn(x: Any, source: int, x_across: int, out: Any, target: int, out_down: int, rows: int, columns: int) -> None:
    """Copy a tile whose rows are the source's columns. Each store fills a cache line, so strides cannot evict it."""
    for first_column in range(0, columns, LANES):
        column = min(first_column, columns - LANES)
        for first_row in range(0, rows, 4):
            row = min(first_row, rows - 4)
            a, b, c, d = load_columns(x, source + column * x_across + row, x_across)
            at = target + row * out_down + column
            store(out, at, LANES, a)
            store(out, at + out_down, LANES, b)
            store(out, at + 2 * out_down, LANES, c)
            store(out, at + 3 * out_down, LANES, d)


@kernel(WORDS)
def _copy_tiles(lo: int, hi: int, x: Flat, places: IdRows, tile: Ids, out: FlatOut) -> None:
    x_down, out_down, x_across, out_across = tile[1], tile[2], tile[4], tile[5]
    for task in range(lo, hi):
        source, target, rows, columns = _locate(task, places, tile)
        if out_across == 1 and x_across == 1:
            copy_runs(x, source, x_down, out, target, out_down, rows, columns)
        elif out_across == 1 and x_across == 0:
            for row in range(rows):
                fill_run(out, target + row * out_down, columns, x[source + row * x_down])
        elif out_across == 1 and x_across == -1 and columns >= LANES:
            for row in range(rows):
                for first in range(0, columns, LANES):
                    column = min(first, columns - LANES)
                    run = load(x, source + row * x_down - column - (LANES - 1), LANES)
                    store(out, target + row * out_down + column, LANES, permute(run, run, _BACKWARDS))
        elif out_across == 1 and x_down == 1 and columns >= LANES and rows >= 4:
            _turn(x, source, x_across, out, target, out_down, rows, columns)
        else:
            for row in range(rows):
                copy_column(x, source + row * x_down, x_across, out, target + row * out_down, out_across, columns)


@kernel()
def _add_tiles(lo: int, hi: int, x: Flat, places: IdRows, tile: Ids, out: FlatOut) -> None:
    x_down, out_down, x_across, out_across = tile[1], tile[2], tile[4], tile[5]
    for task in range(lo, hi):
        source, target, rows, columns = _locate(task, places, tile)
        for _ in range(rows):
            if out_across == 1 and x_across == 1:
                for i in range(0, columns, LANES):
                    left = columns - i
                    store(out, target + i, left, load(out, target + i, left) + load(x, source + i, left))
            else:
                for column in range(columns):
                    out[target + column * out_across] += x[source + column * x_across]
            source, target = source + x_down, target + out_down


def _tile_axes(axes: list[Axis]) -> tuple[Axis, Axis]:
    """Remove the axes `down` and `across` from `axes`, and return them."""
    across = axes.pop(0)
    size, x_step, out_step = across
    fitting = [axis for axis in axes if axis[0] * size >= _SMALL_TILE]
    if abs(x_step) > 1:  # an axis along which the source is contiguous uses the rest of each line that is read
        fitting = [axis for axis in axes if axis[1] == 1 and max(size, axis[0]) >= LANES] or fitting
    down = fitting[0] if fitting else max(axes)
    axes.remove(down)
    has_vectors = out_step == 1 and x_step in (0, 1) and size >= 4
    return (across, down) if size < min(LANES, down[0]) and not has_vectors else (down, across)


def _extent(axis: Axis, is_turned: bool) -> int:
    step = max(1, abs(axis[1]), abs(axis[2]))
    least = _FAR_EXTENT if is_turned or step % _ALIASING_STEP else _ALIASED_EXTENT
    return min(axis[0], max(least, TILE // step // LANES * LANES))


def _distance(place: tuple[int, ...]) -> int:
    """Tasks follow each other along the axis that moves least in either buffer, and so share cache lines."""
    return min(abs(place[1] or place[2]), abs(place[2]))


def _tiling(shape: Shape, reading: Walk, writing: Walk) -> tuple[int, int, tuple[HostArray, HostArray]]:
    """The number of tiles, the grain, and the kernels' `places` and `tile`, for a shape that is not empty."""
    axes = merged_axes(shape, reading, writing)
    axes += [(1, 0, 0)] * (2 - len(axes))
    down, across = _tile_axes(axes)
    is_turned = down[1] == across[2] == 1 and abs(across[1]) > 1 and down[0] >= 4
    width = _extent(across, is_turned)
    height = min(_extent(down, is_turned), GRAIN // width)
    # A count of tiles; then how far each moves in the source, in the target, down and across.
    places = [(*axis, 0, 0) for axis in axes]
    if width < across[0]:
        places.append((-(-across[0] // width), width * across[1], width * across[2], 0, width))
    if height < down[0]:
        places.append((-(-down[0] // height), height * down[1], height * down[2], height, 0))
    places.sort(key=_distance)
    origin = (1, reading[0], writing[0], down[0], across[0])
    tables = np.array([origin, *places], INT64), np.array((height, *down[1:], width, *across[1:]), INT64)
    return math.prod([place[0] for place in places]), GRAIN // (height * width), tables


def prepare_gather(shape: Shape, reading: Walk, dtype: DType) -> Callable[[HostArray], HostArray]:
    """A function that gives a contiguous copy of a strided array within its argument."""
    return word_producer(_copy_tiles, *_tiling(shape, reading, (0, strides_of(shape))), shape, dtype)


def prepare_put(
    shape: Shape, reading: Walk, writing: Walk, dtype: DType, accumulate: bool, on: Stage = AT_ONCE
) -> Callable[[Any, Any], Any]:
    """A function that copies or adds a strided array within one buffer to another, which must not overlap it."""
    count, grain, tables = _tiling(shape, reading, writing)
    word = dtype if accumulate else WORD_OF_SIZE[dtype.itemsize]
    launch = (_add_tiles if accumulate else _copy_tiles)[word]
    if word == dtype:
        return lambda x, out: on.launch(launch, count, grain, x, *tables, out)
    return lambda x, out: on.launch(launch, count, grain, as_words(x), *tables, as_words(out))
