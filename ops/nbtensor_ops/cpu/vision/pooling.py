"""Max pooling, on float32 or float64 data of shape (batch, channels, *spatial).

A window's choice is the row-major number of its tap, kept in the data's dtype, or -1 for none.
"""

import functools
import math

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.vision.sliding import sweep_of
from nbtensor_ops.kernel import grain_for, kernel
from nbtensor_ops.language import IdRows, Ids, Real, Rows, RowsOut
from nbtensor_ops.launcher import empty
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import where
from nbtensor_ops.simd import LANES, load, splat, store
from nbtensor_ops.windows import Window


@kernel()
def _max_pool(
    lo: int, hi: int, x: Rows, offsets: Ids, vectors: IdRows, lowest: Real, out: RowsOut, choices: RowsOut
) -> None:
    for plane in range(lo, hi):
        for vector in range(len(vectors)):
            source, target, count = vectors[vector, 0], vectors[vector, 1], vectors[vector, 2]
            best, choice = splat(x, lowest), splat(x, -1)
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
    A window with nothing above `lowest` gives `lowest` and no choice.
    """
    sweep = sweep_of(x.shape[2:], window, out_size, 1)
    out, choices = (empty((*x.shape[:2], sweep.result_size), x.dtype) for _ in range(2))
    grids, grain = _planes(sweep.grids(x, -math.inf)), grain_for(8 * len(sweep.offsets) * len(sweep.vectors))
    _max_pool[x.dtype](len(grids), grain, grids, sweep.offsets, sweep.vectors, lowest, _planes(out), _planes(choices))
    shape = (*x.shape[:2], *out_size)
    return sweep.trim(out).reshape(shape), sweep.trim(choices).reshape(shape)


@functools.lru_cache(maxsize=64)
def _positions(size: Shape, window: Window, out_size: Shape) -> tuple[Buffer, Buffer]:
    """The position in a plane of each window's first tap, and of each tap from there."""
    corners = taps = np.zeros(1, np.int64)
    for length, count, kernel_size, stride, dilate, pad in zip(size, out_size, *window, strict=True):
        corners = np.add.outer(corners * length, np.arange(count) * stride - pad).ravel()
        taps = np.add.outer(taps * length, np.arange(kernel_size) * dilate).ravel()
    return corners, taps


@kernel()
def _scatter_chosen(lo: int, hi: int, y: Rows, choices: Rows, corners: Ids, taps: Ids, out: RowsOut) -> None:
    size = out.shape[1]
    for plane in range(lo, hi):
        for i in range(0, size, LANES):
            store(out, (plane, i), size - i, splat(out, 0))
        for i in range(len(corners)):
            if choices[plane, i] >= 0:
                out[plane, corners[i] + taps[int(choices[plane, i])]] += y[plane, i]


def scatter_chosen(y: Buffer, choices: Buffer, window: Window, size: Shape) -> Buffer:
    """Zeros of shape (batch, channels, *size), with each element of `y` added where its window chose."""
    out = empty((*y.shape[:2], *size), y.dtype)
    planes, positions = _planes(out), _positions(size, window, y.shape[2:])
    _scatter_chosen[y.dtype](
        len(planes), grain_for(2 * math.prod(size)), _planes(y), _planes(choices), *positions, planes
    )
    return out


@kernel()
def _gather_chosen(lo: int, hi: int, x: Rows, choices: Rows, corners: Ids, taps: Ids, out: RowsOut) -> None:
    for plane in range(lo, hi):
        for i in range(len(corners)):
            out[plane, i] = x[plane, corners[i] + taps[int(choices[plane, i])]] if choices[plane, i] >= 0 else 0


def gather_chosen(x: Buffer, choices: Buffer, window: Window) -> Buffer:
    """The element of `x` that each window chose, or zero for no choice, in the shape of `choices`."""
    out = empty(choices.shape, x.dtype)
    planes, positions = _planes(out), _positions(x.shape[2:], window, choices.shape[2:])
    _gather_chosen[x.dtype](
        len(planes), grain_for(4 * planes.shape[1]), _planes(x), _planes(choices), *positions, planes
    )
    return out
