"""The memory layout in which windows slide, for convolution and pooling.

Each input plane is padded, and split into one grid for each phase of the stride. A tap is then a
fixed offset, and neighbouring outputs read neighbouring elements, so kernels load whole vectors
straight from the grids and no matrix of patches is ever built.
"""

import functools
import itertools
import math
from typing import Annotated, Any

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.kernel import grain_for, kernel
from nbtensor_ops.language import Argument, IdRows, Number, Real, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import where
from nbtensor_ops.simd import LANES, first_lanes, load, rotate, splat, store
from nbtensor_ops.windows import Window, three_axes

Volumes = Annotated[Any, Argument(None, 4)]
VolumesOut = Annotated[Any, Argument(None, 4, writes=True)]

_ORIGIN = np.zeros((1, 3), np.int64)


@inline
def _evens(vector: Number) -> Number:
    """The even lanes, in the first half. The compiler merges these moves into a permutation."""
    for kept in range(1, LANES // 2):
        vector = where(first_lanes(kept), vector, rotate(vector, 1))
    return vector


@inline
def _copy_run(x: Volumes, source: int, step: int, out: VolumesOut, target: int, count: int) -> None:
    if step == 1:
        for i in range(0, count, LANES):
            store(out, target + i, count - i, load(x, source + i, count - i))
    elif step == 2:
        for i in range(0, count, LANES):
            at, left = source + 2 * i, 2 * (count - i) - 1
            low, high = _evens(load(x, at, left)), _evens(load(x, at + LANES, left - LANES))
            store(out, target + i, count - i, where(first_lanes(LANES // 2), low, rotate(high, 8)))
    else:
        for i in range(count):
            out[target + i] = x[source + step * i]


@kernel()
def _resample(
    lo: int, hi: int, x: Volumes, starts: IdRows, step_z: int, step_y: int, step_x: int, fill: Real, out: VolumesOut
) -> None:
    """Each plane of `x` gives a grid of `out` for each row of `starts`."""
    _, depth, height, width = x.shape
    _, layers, rows, columns = out.shape
    filler = splat(out, fill)
    for grid in range(lo, hi):
        plane, phase = divmod(grid, len(starts))
        left = starts[phase, 2]
        first = min(max((step_x - 1 - left) // step_x, 0), columns)
        stop = min(max((width + step_x - 1 - left) // step_x, first), columns)
        for layer in range(layers):
            z = starts[phase, 0] + layer * step_z
            for row in range(rows):
                y = starts[phase, 1] + row * step_y
                target = ((grid * layers + layer) * rows + row) * columns
                filled_from = 0
                if 0 <= z < depth and 0 <= y < height:
                    for i in range(0, first, LANES):
                        store(out, target + i, first - i, filler)
                    source = ((plane * depth + z) * height + y) * width + left + first * step_x
                    _copy_run(x, source, step_x, out, target + first, stop - first)
                    filled_from = stop
                for i in range(filled_from, columns, LANES):
                    store(out, target + i, columns - i, filler)


def _regrid(x: Buffer, size: Shape, starts: Buffer, stride: Shape, grid: Shape, fill: float) -> Buffer:
    """The grids of `x`, whose planes have `size`, as (batch, channels, elements)."""
    batch, channels = x.shape[:2]
    out = empty((batch * channels * len(starts), *grid), x.dtype)
    planes = x.reshape(batch * channels, *size)
    _resample[x.dtype](len(out), grain_for(2 * math.prod(grid)), planes, starts, *stride, fill, out)
    return out.reshape(batch, channels, len(starts) * math.prod(grid))


class Sweep:
    """How one window visits `channels` planes of `size`, to give planes of `out_size`.

    `offsets` has the position of every tap of every channel, from the window's first element.
    `vectors` has a row for each run of at most LANES outputs: that first element, the position in
    a result plane, and the count. Where rows are short, runs cross them: result planes then have
    the pitch of the grids, and `trim` and `widen` drop and add the surplus.
    """

    def __init__(self, size: Shape, window: Window, out_size: Shape, channels: int) -> None:
        window = window.in_three_axes()
        self._size, self._out, self._stride = three_axes(size), three_axes(out_size), window.stride
        reaches = zip(self._out, window.spans(), window.stride, strict=True)
        self._grid = grid = tuple(count + (span - 1) // step for count, span, step in reaches)
        pitch, volume = (grid[1] * grid[2], grid[2], 1), math.prod(grid)

        taps = np.array(list(itertools.product(*map(range, window.kernel))), np.int64) * window.dilate
        shifts, remainders = np.divmod(taps, window.stride)
        phases, phase_of_tap = np.unique(remainders, axis=0, return_inverse=True)
        self._starts = np.ascontiguousarray(phases - window.pad)
        self._reads_in_place = grid == self._size and window.stride == (1, 1, 1) and not any(window.pad)
        within_channel = phase_of_tap.ravel() * volume + shifts @ pitch
        self.offsets = np.add.outer(np.arange(channels) * len(phases) * volume, within_channel).ravel()

        layers, rows, columns = self._out
        extent = (layers - 1) * pitch[0] + (rows - 1) * pitch[1] + columns
        # Trimming a vector costs about as much as a dozen taps.
        crossing_cost = -(-extent // LANES) * (len(self.offsets) + 12)
        if grid[1:] == self._out[1:] or crossing_cost < layers * rows * -(-columns // LANES) * len(self.offsets):
            self._result = (layers, *grid[1:])
            sources = targets = np.arange(0, extent, LANES)
            counts = extent - sources
        else:
            self._result = self._out
            z, y, x = np.mgrid[:layers, :rows, :columns:LANES].reshape(3, -1)
            sources, targets, counts = z * pitch[0] + y * pitch[1] + x, (z * rows + y) * columns + x, columns - x
        self.vectors = np.stack([sources, targets, np.minimum(counts, LANES)], axis=1)
        self.result_size = math.prod(self._result)

    def grids(self, x: Buffer, fill: float = 0.0) -> Buffer:
        """The input as kernels read it, with `fill` for padding. It may share the memory of `x`."""
        if self._reads_in_place:
            return x.reshape(*x.shape[:2], math.prod(self._size))
        return _regrid(x, self._size, self._starts, self._stride, self._grid, fill)

    def trim(self, result: Buffer) -> Buffer:
        """Output planes from result planes."""
        return (
            result if self._result == self._out else _regrid(result, self._result, _ORIGIN, (1, 1, 1), self._out, 0.0)
        )

    def widen(self, out: Buffer) -> Buffer:
        """Result planes from output planes, with zeros in the surplus."""
        return out if self._result == self._out else _regrid(out, self._out, _ORIGIN, (1, 1, 1), self._result, 0.0)


sweep_of = functools.lru_cache(maxsize=256)(Sweep)
