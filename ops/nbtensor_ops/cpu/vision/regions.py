"""Pooling over cells of images, whose pixels are the rows of a matrix and whose channels are its columns."""

from typing import NamedTuple

from nbtensor_ops.backend import HostArray
from nbtensor_ops.kernel import grain_for, kernel
from nbtensor_ops.language import Flat, IdRows, IdRowsOut, Ids, Rows, RowsOut
from nbtensor_ops.maths import fma, where
from nbtensor_ops.simd import LANES, load, splat, store

# A thread adds gradients to this many channels, so that no two threads add to one number.
_CHANNELS_PER_TASK = 4 * LANES


class Taps(NamedTuple):
    """Weighted sums of pixels. A tap has an offset and a weight.

    A row of `cells` holds a pixel and two ranges of taps. Each pair of a tap from the first range and one from the
    second reads the pixel at the sum of the three positions, with the product of the two weights.
    """

    cells: HostArray
    offsets: HostArray
    weights: HostArray

    def cost(self) -> int:
        """About how many pixels a cell reads."""
        sample = self.cells[:: len(self.cells) // 61 + 1]
        return int(((sample[:, 2] - sample[:, 1]) * (sample[:, 4] - sample[:, 3])).sum()) // max(len(sample), 1) + 1


@kernel(())
def _sum_cells(lo: int, hi: int, x: Rows, cells: IdRows, offsets: Ids, weights: Flat, out: RowsOut) -> None:
    channels = x.shape[1]
    for cell in range(lo, hi):
        for at in range(0, channels, LANES):
            total = splat(x, 0)
            for i in range(cells[cell, 1], cells[cell, 2]):
                start, line = cells[cell, 0] + offsets[i], splat(x, 0)
                for j in range(cells[cell, 3], cells[cell, 4]):
                    line = fma(load(x, (start + offsets[j], at), channels - at), splat(x, weights[j]), line)
                total = fma(line, splat(x, weights[i]), total)
            store(out, (cell, at), channels - at, total)


def sum_cells(x: HostArray, taps: Taps, out: HostArray) -> None:
    """Write each cell's sum to its row of `out`."""
    grain = grain_for(taps.cost() * max(x.shape[1], LANES))
    _sum_cells[x.dtype](len(out), grain, x, taps.cells, taps.offsets, taps.weights.astype(x.dtype), out)


@kernel(())
def _spread_cells(lo: int, hi: int, grad: Rows, cells: IdRows, offsets: Ids, weights: Flat, out: RowsOut) -> None:
    end = min(hi * _CHANNELS_PER_TASK, grad.shape[1])
    for cell in range(len(cells)):
        for i in range(cells[cell, 1], cells[cell, 2]):
            for j in range(cells[cell, 3], cells[cell, 4]):
                pixel, weight = cells[cell, 0] + offsets[i] + offsets[j], splat(grad, weights[i] * weights[j])
                for at in range(lo * _CHANNELS_PER_TASK, end, LANES):
                    total = fma(load(grad, (cell, at), end - at), weight, load(out, (pixel, at), end - at))
                    store(out, (pixel, at), end - at, total)


def spread_cells(grad: HostArray, taps: Taps, out: HostArray) -> None:
    """Add the gradient of `sum_cells` to `out`, cell by cell in order."""
    tasks, grain = -(-grad.shape[1] // _CHANNELS_PER_TASK), grain_for(taps.cost() * len(grad) * _CHANNELS_PER_TASK)
    _spread_cells[grad.dtype](tasks, grain, grad, taps.cells, taps.offsets, taps.weights.astype(grad.dtype), out)


@kernel(())
def _largest_in_cells(lo: int, hi: int, x: Rows, cells: IdRows, width: int, out: RowsOut, pixels: IdRowsOut) -> None:
    channels = x.shape[1]
    for cell in range(lo, hi):
        corner, rows, columns = cells[cell, 0], cells[cell, 1], cells[cell, 2]
        for at in range(0, channels, LANES):
            best, found = load(x, (corner, at), channels - at if rows * columns else 0), splat(pixels, corner)
            for row in range(rows):
                for pixel in range(corner + row * width, corner + row * width + columns):
                    values = load(x, (pixel, at), channels - at)
                    is_better = (values > best) | (values != values)
                    best, found = where(is_better, values, best), where(is_better, splat(pixels, pixel), found)
            store(out, (cell, at), channels - at, best)
            store(pixels, (cell, at), channels - at, found)


def largest_in_cells(x: HostArray, cells: HostArray, width: int, out: HostArray, pixels: HostArray) -> None:
    """Write the first maximum of each cell and channel, and its pixel. A cell without pixels gives zeros.

    A row of `cells` holds the top left pixel, and the numbers of rows and columns. An image has `width` columns.
    """
    cost = int((cells[:, 1] * cells[:, 2]).sum()) // max(len(cells), 1) + 1
    _largest_in_cells[x.dtype](len(cells), grain_for(cost * max(x.shape[1], LANES)), x, cells, width, out, pixels)
