"""The memory layout in which a vector holds neighbouring windows, for pooling and for convolutions with few filters.

Each input plane is padded, and split into one grid for each phase of the stride. A tap is then a
fixed offset, and neighbouring outputs read neighbouring elements, so kernels load whole vectors
straight from the grids and no matrix of patches is ever built.
"""

import math

import numpy as np

from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.vision.grids import Grids
from nbtensor_ops.cpu.vision.tables import lattice, remembered
from nbtensor_ops.launcher import empty
from nbtensor_ops.layout import Shape
from nbtensor_ops.simd import LANES
from nbtensor_ops.windows import Window, suits_grids, three_axes


def runs_of_outputs(window: Window, out_size: Shape) -> Shape:
    """The layers, rows and columns of an output plane, where rows that abut in the grids count as one."""
    layers, rows, columns = three_axes(out_size)
    _, height, width = three_axes(window.grid(out_size))
    if width != columns:
        return layers, rows, columns
    return (layers, 1, rows * columns) if height != rows else (1, 1, layers * rows * columns)


class Sweep:
    """How one window visits `channels` planes of `size`, to give planes of `out_size`.

    `offsets` has the position of every tap of every channel, from the window's first element.
    `vectors` has a row for each run of at most LANES outputs: that first element, the position in
    the output plane, and the count. Kernels read whole vectors, whatever the count.
    """

    def __init__(self, size: Shape, window: Window, out_size: Shape, channels: int) -> None:
        self.meets_padding, self.out_size = window.meets_padding(size, out_size), math.prod(out_size)
        layers, rows, columns = runs_of_outputs(window, out_size)
        window = window.in_three_axes()
        starts = [
            [tap * dilate % stride - pad for tap in range(min(taps, period))]
            for period, taps, stride, dilate, pad in zip(window.periods(), *window, strict=True)
        ]
        self.grids = grids = Grids(three_axes(size), starts, window.stride, window.grid(three_axes(out_size)))

        axes, between_phases = [], grids.volume * math.prod(map(len, starts))
        for begins, step, count, stride, dilate, _ in zip(starts, grids.steps, *window, strict=True):
            taps, between_phases = np.arange(count), between_phases // len(begins)
            axes.append(taps % len(begins) * between_phases + taps * dilate // stride * step)
        self.offsets = lattice(np.arange(channels) * grids.pitch, *axes)

        firsts = np.arange(0, columns, LANES)
        vectors = np.empty((layers * rows, len(firsts), 3), np.int64)
        vectors[..., 0] = (
            lattice(np.arange(layers) * grids.steps[0], np.arange(rows) * grids.steps[1])[:, None] + firsts
        )
        vectors[..., 1] = np.arange(0, self.out_size, columns)[:, None] + firsts
        vectors[..., 2] = np.minimum(columns - firsts, LANES)
        self.vectors = vectors.reshape(-1, 3)
        self.table_bytes = grids.boxes.nbytes + self.offsets.nbytes + self.vectors.nbytes

    def scratch(self, shares: int, planes: int, dtype: DType) -> Buffer:
        """For each share of a kernel's tasks, room for the grids of some planes."""
        return empty((shares, planes * self.grids.pitch), dtype)


@remembered(lambda sweep: sweep.table_bytes)
def sweep_of(size: Shape, window: Window, out_size: Shape, channels: int) -> Sweep | None:
    """The `Sweep`, unless its grids would hold almost nothing but padding."""
    if not suits_grids(size, window, out_size):
        return None
    return Sweep(size, window, out_size, channels)
