"""Laying out the windows of images as columns, and adding columns back into images."""

import math

import numpy as np

from nbtensor_ops.cpu.memory import Buffer, empty
from nbtensor_ops.cpu.vision.grids import evens, fill_run
from nbtensor_ops.kernel import INT64, grain_for, kernel
from nbtensor_ops.language import Flat, FlatOut, IdRows, inline
from nbtensor_ops.layout import Shape
from nbtensor_ops.simd import LANES, load, splat, store
from nbtensor_ops.windows import Window, geometry

# The rows of `geometry`. Its last column has the product of the others.
_SIZE, _OUT, _KERNEL, _STRIDE, _DILATE, _PAD = range(6)
_ALL = 3


@inline
def _reach(table: IdRows, axis: int, tap: int) -> tuple[int, int, int]:
    """The range of windows whose `tap` is on the image, and where that of window 0 would be."""
    origin, step = tap * table[_DILATE, axis] - table[_PAD, axis], table[_STRIDE, axis]
    stop = max(0, min(table[_OUT, axis], (table[_SIZE, axis] - origin + step - 1) // step))
    return min(stop, max(0, (step - 1 - origin) // step)), stop, origin


@inline
def _rows(table: IdRows, plane: int, tap: int) -> tuple[int, int, int, int, int]:
    """A tap's box on the image: its first pixel, its place among the columns, and its layers, rows and columns."""
    width, area = table[_KERNEL, 2], table[_KERNEL, 1] * table[_KERNEL, 2]
    front, back, z = _reach(table, 0, tap // area)
    top, bottom, y = _reach(table, 1, tap % area // width)
    left, right, x = _reach(table, 2, tap % width)
    z, y, x = z + front * table[_STRIDE, 0], y + top * table[_STRIDE, 1], x + left * table[_STRIDE, 2]
    pixel = plane * table[_SIZE, _ALL] + (z * table[_SIZE, 1] + y) * table[_SIZE, 2] + x
    place = (plane * table[_KERNEL, _ALL] + tap) * table[_OUT, _ALL]
    place += (front * table[_OUT, 1] + top) * table[_OUT, 2] + left
    return pixel, place, back - front, bottom - top if right > left else 0, right - left


@inline
def _offsets(table: IdRows, layer: int, row: int) -> tuple[int, int]:
    """How far a row of such a box is from its first, on the image and among the columns."""
    on_image = (layer * table[_STRIDE, 0] * table[_SIZE, 1] + row * table[_STRIDE, 1]) * table[_SIZE, 2]
    return on_image, (layer * table[_OUT, 1] + row) * table[_OUT, 2]


@kernel(())
def _unfold(lo: int, hi: int, x: Flat, table: IdRows, out: FlatOut) -> None:
    taps, length, step, zero = table[_KERNEL, _ALL], table[_OUT, _ALL], table[_STRIDE, 2], splat(x, 0)
    for task in range(lo, hi):
        pixel, place, layers, rows, count = _rows(table, task // taps, task % taps)
        done = task * length
        for layer in range(layers):
            for row in range(rows):
                source, target = _offsets(table, layer, row)
                source, target = source + pixel, target + place
                fill_run(out, done, target, zero)
                if step == 1:
                    for i in range(0, count, LANES):
                        store(out, target + i, count - i, load(x, source + i, count - i))
                elif step == 2:
                    for i in range(0, count, LANES):
                        at = source + 2 * i
                        pairs = load(x, at, x.size - at), load(x, at + LANES, x.size - at - LANES)
                        store(out, target + i, count - i, evens(*pairs))
                else:
                    for i in range(count):
                        out[target + i] = x[source + i * step]
                done = target + count
        fill_run(out, done, (task + 1) * length, zero)


@kernel(())
def _fold(lo: int, hi: int, columns: Flat, table: IdRows, out: FlatOut) -> None:
    size, step = table[_SIZE, _ALL], table[_STRIDE, 2]
    for plane in range(lo, hi):
        fill_run(out, plane * size, (plane + 1) * size, splat(out, 0))
        for tap in range(table[_KERNEL, _ALL]):
            pixel, place, layers, rows, count = _rows(table, plane, tap)
            for layer in range(layers):
                for row in range(rows):
                    target, source = _offsets(table, layer, row)
                    target, source = target + pixel, source + place
                    if step == 1:
                        for i in range(0, count, LANES):
                            total = load(out, target + i, count - i) + load(columns, source + i, count - i)
                            store(out, target + i, count - i, total)
                    else:
                        for i in range(count):
                            out[target + i * step] += columns[source + i]


def unfold(x: Buffer, window: Window, out_size: Shape) -> Buffer:
    """(batch, channels * taps, windows), for `out_size` windows on each plane of `x`."""
    out = empty((len(x), x.shape[1] * math.prod(window.kernel), math.prod(out_size)), x.dtype)
    table = np.array(geometry(x.shape[2:], out_size, window), INT64)
    _unfold[x.dtype](len(out) * out.shape[1], grain_for(out.shape[2]), x, table, out)
    return out


def fold(columns: Buffer, window: Window, out_size: Shape, size: Shape) -> Buffer:
    """The transpose of `unfold`, onto planes of `size`."""
    taps, table = math.prod(window.kernel), np.array(geometry(size, out_size, window), INT64)
    out = empty((len(columns), columns.shape[1] // taps, *size), columns.dtype)
    _fold[out.dtype](len(out) * out.shape[1], grain_for(taps * columns.shape[2]), columns, table, out)
    return out
