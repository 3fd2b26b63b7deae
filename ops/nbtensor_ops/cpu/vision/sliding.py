"""The memory layout in which windows slide, for convolution and pooling.

Each input plane is padded, and split into one grid for each phase of the stride. A tap is then a
fixed offset, and neighbouring outputs read neighbouring elements, so kernels load whole vectors
straight from the grids and no matrix of patches is ever built.
"""

import math
from typing import Annotated, Any

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.vision.tables import remembered
from nbtensor_ops.kernel import FLOAT32, grain_for, kernel
from nbtensor_ops.language import Argument, IdRows, Number, Real, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import where
from nbtensor_ops.simd import LANES, first_lanes, load, rotate, splat, store
from nbtensor_ops.windows import Window, suits_grids, three_axes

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
        self._grid = grid = window.grid(self._out)
        pitch, volume = (grid[1] * grid[2], grid[2], 1), math.prod(grid)

        starts, phase_of_tap, shift_of_tap = [], np.zeros(1, np.int64), np.zeros(1, np.int64)
        for taps, stride, dilate, pad, step in zip(*window, pitch, strict=True):
            shifts, remainders = np.divmod(np.arange(taps) * dilate, stride)
            phases, numbers = np.unique(remainders, return_inverse=True)
            starts.append(phases - pad)
            phase_of_tap = np.add.outer(phase_of_tap * len(phases), numbers).ravel()
            shift_of_tap = np.add.outer(shift_of_tap, shifts * step).ravel()
        self._starts = np.stack(np.meshgrid(*starts, indexing="ij"), axis=-1).reshape(-1, 3)
        self._reads_in_place = grid == self._size and window.stride == (1, 1, 1) and not any(window.pad)
        within_channel = phase_of_tap * volume + shift_of_tap
        self.offsets = np.add.outer(np.arange(channels) * len(self._starts) * volume, within_channel).ravel()
        axes = zip(self._size, self._out, window.spans(), window.stride, window.pad, strict=True)
        self.meets_padding = any(
            pad > 0 or (count - 1) * step + span - pad > length for length, count, span, step, pad in axes
        )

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
        self.has_surplus = self._result != self._out
        self.table_bytes = self._starts.nbytes + self.offsets.nbytes + self.vectors.nbytes

    def grids(self, x: Buffer, fill: float = 0.0) -> Buffer:
        """The input as kernels read it, with `fill` for padding. It may share the memory of `x`."""
        if self._reads_in_place:
            return x.reshape(*x.shape[:2], math.prod(self._size))
        return _regrid(x, self._size, self._starts, self._stride, self._grid, fill)

    def trim(self, result: Buffer) -> Buffer:
        """Output planes from result planes."""
        return _regrid(result, self._result, _ORIGIN, (1, 1, 1), self._out, 0.0) if self.has_surplus else result

    def widen(self, out: Buffer) -> Buffer:
        """Result planes from output planes, with zeros in the surplus."""
        return _regrid(out, self._out, _ORIGIN, (1, 1, 1), self._result, 0.0) if self.has_surplus else out


@remembered(lambda sweep: sweep.table_bytes)
def sweep_of(size: Shape, window: Window, out_size: Shape, channels: int) -> Sweep | None:
    """The `Sweep`, unless its grids would hold almost nothing but padding."""
    if not suits_grids(size, window, out_size):
        return None
    empty(out_size, FLOAT32)  # a result that cannot be held fails here, before its tables fill the memory
    return Sweep(size, window, out_size, channels)
