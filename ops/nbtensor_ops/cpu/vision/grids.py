"""Padded copies of planes, from which kernels read windows with no test for the border."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.kernel import FLOAT32, INT64, grain_for, kernel
from nbtensor_ops.language import Flat, FlatOut, IdRows, Number, inline
from nbtensor_ops.launcher import empty, get_num_threads
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import where
from nbtensor_ops.simd import LANES, first_lanes, load, permute, splat, store

_EVENS, _ODDS = tuple(range(0, 2 * LANES, 2)), tuple(range(1, 2 * LANES, 2))
_ZIPPED = tuple(i // 2 + i % 2 * LANES for i in range(LANES))
_SHARES_PER_THREAD = 32
# Planes that are a multiple of this long compete for a few sets of the cache.
CLASHING_PITCH = 256


def shares_of(tasks: int, cost: int) -> int:
    """Into how many runs to cut tasks that each touch about `cost` elements.

    A kernel that needs scratch memory ranges over these shares, and uses the scratch of its first one for all.
    """
    return min(-(-tasks // grain_for(cost)), _SHARES_PER_THREAD * get_num_threads())


@inline
def tasks_in(lo: int, hi: int, shares: int, tasks: int) -> range:
    """The tasks of the shares from `lo` to `hi`."""
    return range(lo * tasks // shares, hi * tasks // shares)


@inline
def fill_run(out: FlatOut, start: int, stop: int, filler: Number) -> None:
    """Write a vector's value to the elements from `start` to `stop`."""
    while start < stop:
        store(out, start, stop - start, filler)
        start += LANES


@inline
def evens(low: Number, high: Number) -> Number:
    """The even lanes of one vector, then of another."""
    return permute(low, high, _EVENS)


@inline
def odds(low: Number, high: Number) -> Number:
    """The odd lanes of one vector, then of another."""
    return permute(low, high, _ODDS)


@inline
def zipped(a: Number, b: Number) -> Number:
    """The first halves of two vectors, a lane from each in turn."""
    return permute(a, b, _ZIPPED)


@inline
def clear_grids(out: FlatOut, start: int, stop: int, filler: Number) -> None:
    """`fill_run` for whole vectors."""
    while start < stop:
        store(out, start, LANES, filler)
        start += LANES


@inline
def _copy_rows(x: Flat, source: int, boxes: IdRows, box: int, out: FlatOut, target: int, filler: Number) -> None:
    """Rows go in order and in whole vectors, so the surplus of each falls on padding or on a row still to come."""
    rows, count, down, target_down, step = boxes[box, 3], boxes[box, 4], boxes[box, 7], boxes[box, 8], boxes[box, 9]
    last = (count - 1) & -LANES
    kept, latest = first_lanes(count - last), x.size - step * (last + LANES)
    while rows:
        i, is_inside = 0, source <= latest
        if is_inside and step == 1:
            while i < last:
                store(out, target + i, LANES, load(x, source + i, LANES))
                i += LANES
            store(out, target + i, LANES, where(kept, load(x, source + i, LANES), filler))
        elif is_inside and step == 2:
            while i <= last:
                value = evens(load(x, source + 2 * i, LANES), load(x, source + 2 * i + LANES, LANES))
                store(out, target + i, LANES, value if i < last else where(kept, value, filler))
                i += LANES
        else:
            at = source
            while at < source + count * step:
                out[target + i] = x[at]
                at, i = at + step, i + 1
        source, target, rows = source + down, target + target_down, rows - 1


@inline
def copy_plane(x: Flat, plane: int, boxes: IdRows, out: FlatOut, start: int, filler: Number) -> None:
    """Copy the plane at the flat index `plane` into the grids at `start`, whose padding already holds `filler`."""
    for box in range(len(boxes)):
        for layer in range(boxes[box, 2]):
            source = plane + boxes[box, 0] + layer * boxes[box, 5]
            _copy_rows(x, source, boxes, box, out, start + boxes[box, 1] + layer * boxes[box, 6], filler)


@kernel([FLOAT32])
def _copy_planes(lo: int, hi: int, x: Flat, size: int, boxes: IdRows, pitch: int, out: FlatOut) -> None:
    for plane in range(lo, hi):
        clear_grids(out, plane * pitch, (plane + 1) * pitch, splat(out, 0))
        copy_plane(x, plane * size, boxes, out, plane * pitch, splat(out, 0))


class Grids:
    """Where planes of `size` go in grids of `shape`, which take every `stride`-th element. All have three axes.

    A plane has a grid for each choice from `starts`, which lists for each axis the positions that one begins at.
    `boxes` has a row for each grid that meets the plane: the first element in both, the layers, rows and columns to
    copy, the steps in both from layer to layer and from row to row, and the step in the plane between columns.
    """

    def __init__(self, size: Shape, starts: Sequence[Sequence[int]], stride: Shape, shape: Shape) -> None:
        self.plane_size, self.volume = math.prod(size), math.prod(shape)
        self.steps = steps = (shape[1] * shape[2], shape[2], 1)
        axes, moves = [], []
        for length, begins, step, count, pitch, grid_pitch in zip(
            size, starts, stride, shape, (size[1] * size[2], size[2], 1), steps, strict=True
        ):
            spans = [(at, max(-(at // step), 0), min((length - 1 - at) // step + 1, count)) for at in begins]
            axes.append([((at + first * step) * pitch, first * grid_pitch, stop - first) for at, first, stop in spans])
            moves += [min(step, length) * pitch, grid_pitch]
        boxes = [
            (z[0] + y[0] + x[0], number * self.volume + z[1] + y[1] + x[1], z[2], y[2], x[2], *moves[:5])
            for number, (z, y, x) in enumerate(itertools.product(*axes))
            if min(z[2], y[2], x[2]) > 0
        ]
        self.boxes = np.array(boxes, INT64).reshape(-1, 10)
        # How far apart the grids of two planes lie. A vector that starts in one stays clear of the next.
        pitch = (math.prod(map(len, starts)) * self.volume + 2 * LANES - 2) // LANES * LANES
        self.pitch = pitch if pitch % CLASHING_PITCH else pitch + LANES

    def of(self, x: Buffer) -> Buffer:
        """The grids of every plane, padded with zeros."""
        planes = len(x) * x.shape[1]
        out = empty((planes * self.pitch,), x.dtype)
        _copy_planes[x.dtype](planes, grain_for(2 * self.pitch), x, self.plane_size, self.boxes, self.pitch, out)
        return out
