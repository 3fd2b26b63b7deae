"""Windows that keep the channels apart: depthwise convolution and max pooling.

They do little work for each number that they read, so they go through the output in order, a row at a time.
A tile is up to six adjacent pixels that have the same taps on the input.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.vision.channels_last.tiles import (
    PIXELS,
    Finish,
    finish_tile,
    in_two_axes,
    spaced,
    start_tile,
    taps_on_input,
    with_defaults,
)
from nbtensor_ops.kernel import FLOAT32, INT64, grain_for, kernel
from nbtensor_ops.language import Cube, Flat, FlatOut, IdRows, Number, Real, Rows, inline
from nbtensor_ops.launcher import producer
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import fma, where
from nbtensor_ops.simd import LANES, load, splat, store
from nbtensor_ops.windows import Window

# The rows of the table `axes`, which has a column for each spatial axis.
SIZE, OUT_SIZE, KERNEL, STRIDE, DILATE, PAD = range(6)


@inline
def taps_at(axes: IdRows, axis: int, position: int) -> tuple[int, int, int]:
    """For an output `position`: where its first tap on the input lies, which tap that is, and how many follow."""
    start, gap = position * axes[STRIDE, axis] - axes[PAD, axis], axes[DILATE, axis]
    first, count = taps_on_input(start, axes[SIZE, axis], axes[KERNEL, axis], gap)
    return start + first * gap, first, count


@inline
def _sum_taps(data: Any, filters: Any, taps: Any, columns: int, sums: Any, lanes: int, is_single: bool) -> Any:
    (x, sources, x_at), (w, w_at), (rows, start, end, x_row, x_column, w_row) = data, filters, taps
    s0, s1, s2, s3, s4, s5 = sums
    for row in range(rows):
        for column in range(columns):
            at, weights = x_at + start + column * x_column, load(w, (w_at + row * w_row + column) * LANES, LANES)
            s0 = fma(load(x, sources[0] + at, lanes), weights, s0)
            if not is_single:
                s1 = fma(load(x, sources[1] + at, lanes), weights, s1)
                s2 = fma(load(x, sources[2] + at, lanes), weights, s2)
                s3 = fma(load(x, sources[3] + at, lanes), weights, s3)
                s4 = fma(load(x, sources[4] + at, lanes), weights, s4)
                s5 = fma(load(x, sources[5] + at, lanes), weights, s5)
        start += x_row if start + x_row < end else x_row - end
    return s0, s1, s2, s3, s4, s5


@inline
def _apply_panels(x: Flat, filters: Any, tile: Any, taps: Any, columns: int, finish: Any, is_single: bool) -> None:
    (w, w_at), (sources, targets, count), channels = filters, tile, finish[0].shape[1]
    for panel in range(len(w)):
        column = panel * LANES
        data, lanes, weights = (x, sources, column), channels - column, (w, panel * w.shape[1] + w_at)
        sums, usual = start_tile(finish[0], column, lanes), 2 if is_single else 3
        if lanes >= LANES and columns == usual:  # unrolled for windows of three columns
            sums = _sum_taps(data, weights, taps, usual, sums, LANES, is_single)
        elif lanes >= LANES:
            sums = _sum_taps(data, weights, taps, columns, sums, LANES, is_single)
        else:
            sums = _sum_taps(data, weights, taps, columns, sums, lanes, is_single)
        finish_tile(sums, targets, 1 if is_single else count, column, lanes, finish)


@inline
def convolve_row(data: Any, w: Cube, axes: IdRows, tap_row: int, tap_rows: int, target: int, finish: Any) -> None:
    """One row of the output, from `target` on.

    `data` is `(x, origin, start, end)`. The rows of the input begin `start` after `origin`, and wrap around at `end`.
    """
    (x, origin, start, end), channels, width, column = data, finish[0].shape[1], axes[OUT_SIZE, 1], 0
    span = (axes[KERNEL, 1] - 1) * axes[DILATE, 1]
    overhanging = min((axes[SIZE, 1] + axes[PAD, 1] - span - 1) // axes[STRIDE, 1] + 1, width)
    taps = tap_rows, start, end, axes[DILATE, 0] * axes[SIZE, 1] * channels, axes[DILATE, 1] * channels, axes[KERNEL, 1]
    while column < width:
        left, tap_column, tap_columns = taps_at(axes, 1, column)
        count = min(PIXELS, overhanging - column) if tap_columns == axes[KERNEL, 1] else 1
        sources = spaced(origin + left * channels, axes[STRIDE, 1] * channels, count)
        tile = sources, spaced(target + column * channels, channels, count), count
        filters = w, tap_row * axes[KERNEL, 1] + tap_column
        if count == 1:
            _apply_panels(x, filters, tile, taps, tap_columns, finish, True)
        else:
            _apply_panels(x, filters, tile, taps, tap_columns, finish, False)
        column += count


@kernel([FLOAT32])
def _convolve(
    lo: int, hi: int, x: Flat, w: Cube, terms: Rows, residual: Flat, slopes: Flat, low: Real, high: Real,
    axes: IdRows, out: FlatOut,
) -> None:  # fmt: skip
    finish, line = (terms, residual, slopes, low, high, out), axes[SIZE, 1] * terms.shape[1]
    for row in range(lo, hi):
        top, tap_row, tap_rows = taps_at(axes, 0, row % axes[OUT_SIZE, 0])
        data = x, row // axes[OUT_SIZE, 0] * axes[SIZE, 0] * line, top * line, axes[SIZE, 0] * line
        convolve_row(data, w, axes, tap_row, tap_rows, row * axes[OUT_SIZE, 1] * terms.shape[1], finish)


@inline
def _largest(x: Flat, at: int, lanes: int, taps: Any) -> Number:
    rows, columns, line, channels = taps
    best, faults = splat(x, -math.inf), splat(x, 0)
    for row in range(rows):
        for column in range(columns):
            value = load(x, at + row * line + column * channels, lanes)
            best, faults = where(value > best, value, best), where(value != value, value, faults)
    return where(faults != faults, faults, best)


@kernel([FLOAT32])
def _max_pool(lo: int, hi: int, x: Flat, channels: int, lowest: Real, axes: IdRows, out: FlatOut) -> None:
    width, line = axes[OUT_SIZE, 1], axes[SIZE, 1] * channels
    for row in range(lo, hi):
        top, _, tap_rows = taps_at(axes, 0, row % axes[OUT_SIZE, 0])
        start = (row // axes[OUT_SIZE, 0] * axes[SIZE, 0] + top) * line
        for column in range(width):
            left, _, tap_columns = taps_at(axes, 1, column)
            source, target = start + left * channels, (row * width + column) * channels
            taps = tap_rows, tap_columns, line, channels
            for channel in range(0, channels, LANES):
                lanes = channels - channel
                best = _largest(x, source + channel, lanes, taps) if tap_rows * tap_columns else splat(x, lowest)
                store(out, target + channel, lanes, best)


def axes_table(shape: Shape, window: Window, out_shape: Shape) -> Buffer:
    """The `axes` that the kernels take."""
    shape, window, size = in_two_axes(shape, window, out_shape[1:-1])
    return np.array([shape[1:3], size, *window], INT64)


def _prepare(
    launch: Callable[..., int], shape: Shape, window: Window, out_shape: Shape, fixed: tuple[Any, ...]
) -> Callable[..., Buffer]:
    grain = grain_for(math.prod(out_shape[-2:]) * (math.prod(window.kernel) // 4 + 1))
    fixed = (*fixed, axes_table(shape, window, out_shape))
    return producer(launch, math.prod(out_shape[:-2]), grain, fixed, out_shape, FLOAT32)


def prepare_depthwise(shape: Shape, window: Window, out_shape: Shape, finish: Finish) -> Callable[..., Buffer]:
    """A function of data of `shape`, filters packed as one group, and the inputs of `finish`."""
    produce = _prepare(_convolve[FLOAT32], shape, window, out_shape, (finish.low, finish.high))
    return with_defaults(produce, [(finish, shape[-1])])


def prepare_max_pool(shape: Shape, window: Window, out_shape: Shape, lowest: float) -> Callable[[Buffer], Buffer]:
    """The largest element of each window, which has no dilation. A NaN wins, and an empty window gives `lowest`."""
    return _prepare(_max_pool[FLOAT32], shape, window, out_shape, (shape[-1], lowest))
