"""Max pooling, on float32 or float64 data of shape (batch, channels, *spatial). Windows have no dilation.

Where `chooses_taps` holds, a window's choice is the row-major number of its tap, kept in the data's dtype, or -1 for
its first element. Otherwise it is an int64 position in the plane, or -1 for none.
"""

import math
from typing import Any

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.vision.direct import max_pool_directly
from nbtensor_ops.cpu.vision.sliding import sweep_of
from nbtensor_ops.cpu.vision.tables import remembered
from nbtensor_ops.kernel import FLOATS, INT64, grain_for, kernel
from nbtensor_ops.language import Constant, IdRows, Ids, Rows, RowsOut, inline
from nbtensor_ops.launcher import empty, zeros
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import where
from nbtensor_ops.simd import LANES, load, splat, store
from nbtensor_ops.windows import Window, chooses_taps, geometry

_chooses_taps = remembered(lambda _: 0)(chooses_taps)


@kernel()
def _max_pool(lo: int, hi: int, x: Rows, offsets: Ids, vectors: IdRows, out: RowsOut, choices: RowsOut) -> None:
    for plane in range(lo, hi):
        for vector in range(len(vectors)):
            source, target, count = vectors[vector, 0], vectors[vector, 1], vectors[vector, 2]
            best, choice = splat(x, -math.inf), splat(x, -1)
            for tap in range(len(offsets)):
                value = load(x, (plane, source + offsets[tap]), count)
                wins = (value > best) | (value != value)
                best, choice = where(wins, value, best), where(wins, splat(x, tap), choice)
            store(out, (plane, target), count, best)
            store(choices, (plane, target), count, choice)


def _planes(x: Buffer) -> Buffer:
    return x.reshape(x.shape[0] * x.shape[1], math.prod(x.shape[2:]))


def max_pool(x: Buffer, window: Window, out_size: Shape, lowest: float) -> tuple[Buffer, Buffer]:
    """The largest element of each window, and its choice; both are (batch, channels, *out_size).

    Padding is never chosen. The first of equal elements wins, and a NaN beats everything before it.
    A window that holds no element gives `lowest` and no choice.
    """
    sweep = _chooses_taps(x.shape[2:], window, out_size) and sweep_of(x.shape[2:], window, out_size, 1)
    if not sweep:
        return max_pool_directly(x, window, out_size, lowest)
    out, choices = (empty((*x.shape[:2], sweep.result_size), x.dtype) for _ in range(2))
    grids, grain = _planes(sweep.grids(x, -math.inf)), grain_for(8 * len(sweep.offsets) * len(sweep.vectors))
    _max_pool[x.dtype](len(grids), grain, grids, sweep.offsets, sweep.vectors, _planes(out), _planes(choices))
    shape = (*x.shape[:2], *out_size)
    return sweep.trim(out).reshape(shape), sweep.trim(choices).reshape(shape)


@remembered(lambda tables: tables[1].nbytes)
def _tap_tables(size: Shape, window: Window, out_size: Shape) -> tuple[Buffer, Buffer]:
    """The `geometry`, and the position in a plane of each tap from the first."""
    taps = np.zeros(1, np.int64)
    for length, kernel_size in zip(size, window.kernel, strict=True):
        taps = np.add.outer(taps * length, np.arange(kernel_size)).ravel()
    return np.array(geometry(size, out_size, window), INT64), taps


@inline
def _move(planes: Any, plane: int, output: int, position: int, scatters: int) -> None:
    source, out = planes
    if scatters:
        out[plane, position] += source[plane, output]
    else:
        out[plane, output] = source[plane, position]


@kernel([(dtype, scatters) for dtype in FLOATS for scatters in (False, True)])
def _follow_taps(
    lo: int, hi: int, source: Rows, choices: Rows, shape: IdRows, taps: Ids, out: RowsOut, scatters: Constant
) -> None:
    height, width, rows, columns = shape[0, 1], shape[0, 2], shape[1, 1], shape[1, 2]
    step_z, step_y, step_x = shape[3, 0], shape[3, 1], shape[3, 2]
    front, top, left = -shape[5, 0], -shape[5, 1], -shape[5, 2]
    for plane in range(lo, hi):
        for i in range(0, out.shape[1] if scatters else 0, LANES):
            store(out, (plane, i), out.shape[1] - i, splat(out, 0))
        for layer in range(shape[1, 0]):
            for row in range(rows):
                z, y, first = front + layer * step_z, top + row * step_y, (layer * rows + row) * columns
                for column in range(columns):
                    x, tap = left + column * step_x, int(choices[plane, first + column])
                    if tap >= 0:
                        position = (z * height + y) * width + x + taps[tap]
                    else:
                        position = (max(z, 0) * height + max(y, 0)) * width + max(x, 0)
                    _move((source, out), plane, first + column, position, scatters)


@kernel([(dtype, scatters) for dtype in FLOATS for scatters in (False, True)])
def _follow_positions(lo: int, hi: int, source: Rows, positions: IdRows, out: RowsOut, scatters: Constant) -> None:
    for plane in range(lo, hi):
        for i in range(positions.shape[1]):
            if positions[plane, i] >= 0:
                _move((source, out), plane, i, positions[plane, i], scatters)


def _follow(source: Buffer, choices: Buffer, window: Window, size: Shape, scatters: bool) -> Buffer:
    shape, key = (*source.shape[:2], *size) if scatters else choices.shape, (source.dtype, scatters)
    work = len(source) * source.shape[1], grain_for(2 * math.prod(size)), _planes(source), _planes(choices)
    if choices.dtype == INT64:
        out = zeros(shape, source.dtype)
        _follow_positions[key](*work, _planes(out))
    else:
        out = empty(shape, source.dtype)
        _follow_taps[key](*work, *_tap_tables(size, window, choices.shape[2:]), _planes(out))
    return out


def scatter_chosen(y: Buffer, choices: Buffer, window: Window, size: Shape) -> Buffer:
    """Zeros of shape (batch, channels, *size), with each element of `y` added where its window chose."""
    return _follow(y, choices, window, size, True)


def gather_chosen(x: Buffer, choices: Buffer, window: Window) -> Buffer:
    """The element of `x` that each window chose, or zero for no choice, in the shape of `choices`."""
    return _follow(x, choices, window, x.shape[2:], False)
