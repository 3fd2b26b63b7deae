"""Padded copies of planes, from which kernels read windows with no test for the border."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.kernel import INT64, grain_for, kernel
from nbtensor_ops.language import Flat, FlatOut, IdRows, Number, inline
from nbtensor_ops.launcher import empty, get_num_threads
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import where
from nbtensor_ops.simd import LANES, first_lanes, load, permute, splat, store

_EVENS = tuple(range(0, 2 * LANES, 2))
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
def _every(x: Flat, at: int, step: int) -> Number:
    """A vector of elements that lie 1 or 2 apart."""
    low = load(x, at, x.size - at)
    return low if step == 1 else permute(low, load(x, at + LANES, x.size - at - LANES), _EVENS)


@inline
def _copy_rows(
    x: Flat, source: int, step: int, boxes: IdRows, box: int, out: FlatOut, target: int, stop: int, filler: Number
) -> None:
    """Rows go in order and in whole vectors, so the surplus of each falls on padding or on a row still to come."""
    rows, count, down, target_down = boxes[box, 3], boxes[box, 4], boxes[box, 7], boxes[box, 8]
    last = (count - 1) & -LANES
    kept = first_lanes(count - last)
    while rows:
        i = 0
        while i < last:
            store(out, target + i, LANES, _every(x, source + step * i, step))
            i += LANES
        store(out, target + last, stop - target - last, where(kept, _every(x, source + step * last, step), filler))
        source, target, rows = source + down, target + target_down, rows - 1


@inline
def copy_plane(x: Flat, plane: int, boxes: IdRows, out: FlatOut, start: int, stop: int, filler: Number) -> None:
    """Copy the plane at the flat index `plane` into grids from `start` to `stop`, whose padding holds `filler`."""
    for box in range(len(boxes)):
        step = boxes[box, 9]
        for layer in range(boxes[box, 2]):
            source = plane + boxes[box, 0] + layer * boxes[box, 5]
            target = start + boxes[box, 1] + layer * boxes[box, 6]
            if step == 1:
                _copy_rows(x, source, 1, boxes, box, out, target, stop, filler)
            elif step == 2:
                _copy_rows(x, source, 2, boxes, box, out, target, stop, filler)
            else:
                for row in range(boxes[box, 3]):
                    at, to, i = source + row * boxes[box, 7], target + row * boxes[box, 8], boxes[box, 4]
                    while i:
                        out[to] = x[at]
                        at, to, i = at + step, to + 1, i - 1


@kernel()
def _copy_planes(lo: int, hi: int, x: Flat, size: int, boxes: IdRows, pitch: int, out: FlatOut) -> None:
    for plane in range(lo, hi):
        start, stop = plane * pitch, (plane + 1) * pitch
        fill_run(out, start, stop + LANES if stop + LANES == len(out) else stop, splat(out, 0))
        copy_plane(x, plane * size, boxes, out, start, stop, splat(out, 0))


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
        used = math.prod(map(len, starts)) * self.volume
        # How far apart the grids of two planes lie.
        self.pitch = used if used % CLASHING_PITCH else used + LANES

    def of(self, x: Buffer) -> Buffer:
        """The grids of every plane, padded with zeros, and then a vector of zeros."""
        planes = len(x) * x.shape[1]
        out = empty((planes * self.pitch + LANES,), x.dtype)
        _copy_planes[x.dtype](planes, grain_for(2 * self.pitch), x, self.plane_size, self.boxes, self.pitch, out)
        return out
