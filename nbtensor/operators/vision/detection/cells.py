"""Which pixels each cell of a region of interest reads. This is where regions are checked, so kernels need not.

Pixels are numbered by image, group of channels, row and column. Cells are numbered by region, row and column.
Coordinates keep the dtype of the regions, so that they round as in MXNet.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nbtensor.core.arguments import Shape
from nbtensor.core.errors import InvalidArgument, OutOfRange
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.vision.regions import Taps

_FARTHEST = 2**31
_SAMPLES_PER_BLOCK = 1 << 16


class Layout(NamedTuple):
    """The sizes of the images, and how regions lie on them.

    A region has `cells` rows and columns of cells. The channels come in `groups` rows and columns of groups, and a cell
    reads the group at its own place. A cell has `samples` points along each axis, or if that is not positive, about one
    for each pixel. With `aligned`, whole coordinates are the corners of pixels instead of their centres.
    """

    images: int
    height: int
    width: int
    cells: Shape
    scale: float
    groups: Shape = (1, 1)
    samples: int = -1
    aligned: bool = False

    @property
    def pixels(self) -> int:
        """How many there are in all."""
        return self.images * self.groups[0] * self.groups[1] * self.height * self.width


class _Lines(NamedTuple):
    """Taps along one axis. Those of row or column `n` of all regions' cells are from `bounds[n]` to `bounds[n + 1]`."""

    bounds: HostArray
    pixels: HostArray
    weights: HostArray


def _checked(layout: Layout, rois: HostArray) -> tuple[HostArray, HostArray]:
    """Each region's image, which is negative for padding, and the other columns (n, regions), with zeros for that."""
    images = np.trunc(rois[:, 0])
    if (wrong := np.flatnonzero(~(images < layout.images))).size:
        raise OutOfRange(f"row {wrong[0]} of rois names image {rois[wrong[0], 0]:g} in a batch of {layout.images}")
    columns = np.where(images >= 0, rois[:, 1:].T, 0)
    if (wrong := np.flatnonzero(~(abs(columns) * layout.scale < _FARTHEST).all(0))).size:
        raise InvalidArgument(
            f"row {wrong[0]} of rois is {rois[wrong[0]].tolist()}, but scaled coordinates must be numbers within 2**31"
        )
    return images.clip(-1).astype(np.int64), columns


def _rounded(x: HostArray) -> HostArray:
    """To whole numbers, with halves going away from zero."""
    whole = np.trunc(x)
    return whole + np.trunc(2 * (x - whole))


def _runs(counts: HostArray) -> tuple[HostArray, HostArray]:
    """For runs of these lengths one after another, each element's run and its place in that."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - (counts.cumsum() - counts)[runs]


def _bounds(counts: HostArray) -> HostArray:
    return np.concatenate([[0], counts.cumsum()])


def _crossed(layout: Layout, images: HostArray, down: _Lines, across: _Lines) -> Taps:
    """The taps of cells whose weights are a product of one for the row and one for the column."""
    (rows, columns), (group_rows, group_columns) = layout.cells, layout.groups
    row, column = np.indices(layout.cells, sparse=True)
    groups = row * group_rows // rows * group_columns + column * group_columns // columns
    cells = np.empty((len(images), rows, columns, 5), np.int64)
    cells[..., 0] = (images[:, None, None] * (group_rows * group_columns) + groups) * (layout.height * layout.width)
    for end, part in enumerate((slice(-1), slice(1, None))):
        cells[..., 1 + end] = down.bounds[part].reshape(-1, rows, 1)
        cells[..., 3 + end] = across.bounds[part].reshape(-1, 1, columns) + len(down.pixels)
    cells[images < 0] = 0
    offsets = np.concatenate([down.pixels * layout.width, across.pixels])
    return Taps(cells.reshape(-1, 5), offsets, np.concatenate([down.weights, across.weights]))


class _Samples(NamedTuple):
    """Evenly spaced points along one axis of cells. Each field has an entry for every row or column of cells."""

    starts: HostArray
    lengths: HostArray
    counts: HostArray
    # Only `kept` points from `firsts` on can be on the image, which bounds the work for a region of any size.
    firsts: HostArray
    kept: HostArray

    def at(self, lines: HostArray, places: HostArray) -> HostArray:
        """The coordinates of some of the kept points."""
        numbers = (self.firsts[lines] + places).astype(self.starts.dtype)
        return self.starts[lines] + (numbers + 0.5) * self.lengths[lines] / self.counts[lines]


def _samples(
    starts: HostArray, lengths: HostArray, cells: int, samples: int, low: HostArray | float, high: HostArray | float
) -> _Samples:
    """The points of regions that are cut into `cells`, less those that are well outside `low` to `high`."""
    lengths = np.repeat(lengths[:, None] / cells, cells, 1)
    starts = starts[:, None] + np.arange(cells, dtype=starts.dtype) * lengths
    counts = np.full_like(lengths, samples) if samples > 0 else np.ceil(lengths)
    density = counts.astype(np.float64) / lengths
    firsts = np.fmin(np.fmax(np.floor((low - 1 - starts) * density), 0), counts).astype(np.int64)
    ends = np.fmax(np.fmin(np.ceil((high + 1 - starts) * density), counts), firsts).astype(np.int64)
    return _Samples(*[part.reshape(-1) for part in (starts, lengths, counts, firsts, ends - firsts)])


def _neighbours(points: HostArray, size: int) -> tuple[HostArray, HostArray]:
    """The two pixels (n, 2) around each point, and their weights. Both are 0 beyond a pixel's width off the image."""
    inside = points.clip(0, size - 1)
    below = np.floor(inside)
    share, is_near = inside - below, (points >= -1) & (points <= size)
    pixels = np.stack([below, below + 1], -1).astype(np.int64).clip(0, size - 1)
    return pixels, np.stack([(1 - share) * is_near, share * is_near], -1)


def _interpolated(starts: HostArray, lengths: HostArray, cells: int, samples: int, size: int) -> _Lines:
    points = _samples(starts, lengths, cells, samples, -1, size)
    lines, places = _runs(points.kept)
    pixels, weights = _neighbours(points.at(lines, places), size)
    is_used = weights != 0
    # Neighbouring points share pixels, which are then read once.
    keys, merged = np.unique((lines[:, None] * size + pixels)[is_used], return_inverse=True)
    weights = np.bincount(merged, weights[is_used], len(keys)) / points.counts[keys // size]
    return _Lines(np.searchsorted(keys, np.arange(len(points.kept) + 1) * size), keys % size, weights)


def aligned_taps(layout: Layout, rois: HostArray) -> Iterator[Taps]:
    """Each cell is the mean of evenly spaced points, each interpolated between four pixels."""
    images, corners = _checked(layout, rois)
    corners = corners * layout.scale - (0.5 if layout.aligned else 0)
    sizes = corners[2:] - corners[:2]
    if not layout.aligned:
        sizes = np.maximum(sizes, 1)
    elif (wrong := np.flatnonzero((sizes < 0).any(0))).size:
        raise InvalidArgument(f"row {wrong[0]} of rois is {rois[wrong[0]].tolist()}, which has a negative side")
    down = _interpolated(corners[1], sizes[1], layout.cells[0], layout.samples, layout.height)
    across = _interpolated(corners[0], sizes[0], layout.cells[1], layout.samples, layout.width)
    yield _crossed(layout, images, down, across)


def _spans(edges: HostArray, size: int) -> tuple[HostArray, HostArray]:
    """The first of the pixels that each cell touches, and their number, given the edges (regions, cells + 1)."""
    firsts, ends = (part.clip(0, size).astype(np.int64) for part in (np.floor(edges[:, :-1]), np.ceil(edges[:, 1:])))
    return firsts, ends - firsts


def _edges(lengths: HostArray, cells: int) -> HostArray:
    return np.arange(cells + 1, dtype=lengths.dtype) * (lengths[:, None] / cells)


def averaging_taps(layout: Layout, rois: HostArray) -> Iterator[Taps]:
    """Each cell is the mean of the pixels that it touches. The corners are rounded before they are scaled."""
    images, corners = _checked(layout, rois)
    starts, ends = _rounded(corners[:2]) * layout.scale, (_rounded(corners[2:]) + 1) * layout.scale
    sizes, axes = np.maximum(ends - starts, 0.1), []
    for axis, cells, size in zip((1, 0), layout.cells, (layout.height, layout.width), strict=True):
        firsts, counts = (part.reshape(-1) for part in _spans(_edges(sizes[axis], cells) + starts[axis, :, None], size))
        lines, places = _runs(counts)
        axes.append(_Lines(_bounds(counts), firsts[lines] + places, 1 / counts[lines]))
    yield _crossed(layout, images, *axes)


def rectangles(layout: Layout, rois: HostArray) -> HostArray:
    """Each cell's first pixel and its numbers of rows and columns. The corners are rounded after they are scaled."""
    images, corners = _checked(layout, np.where(rois[:, :1] >= layout.images, -1, rois))
    corners = _rounded(corners * layout.scale)
    sizes, starts = np.maximum(corners[2:] - corners[:2] + 1, 1), corners[:2, :, None].astype(np.float64)
    top, rows = _spans(_edges(sizes[1], layout.cells[0]) + starts[1], layout.height)
    left, columns = _spans(_edges(sizes[0], layout.cells[1]) + starts[0], layout.width)
    first = ((images[:, None] * layout.height + top) * layout.width)[..., None] + left[:, None]
    cells = np.stack(np.broadcast_arrays(first, rows[..., None], columns[:, None]), -1)
    cells[(images[:, None, None] < 0) | (cells[..., 1] * cells[..., 2] == 0)] = 0
    return cells.reshape(-1, 3)


def rotated_taps(layout: Layout, rois: HostArray) -> Iterator[Taps]:
    """`aligned_taps` for a centre, a size and an angle. Every point has taps of its own, so they come in blocks."""
    images, columns = _checked(layout, rois)
    (x, y), (widths, heights) = columns[:2] * layout.scale, np.maximum(columns[2:4] * layout.scale, 1)
    angles = np.radians(columns[4].astype(np.float64)).astype(x.dtype)
    cos, sin = np.cos(angles), np.sin(angles)
    # The image lies within `reach` of its middle, which is here in each region's own axes.
    dx, dy, reach = layout.width / 2 - x, layout.height / 2 - y, np.hypot(layout.width + 2, layout.height + 2) / 2
    down, across = (
        _samples(-sizes / 2, sizes, cells, layout.samples, middle[:, None] - reach, middle[:, None] + reach)
        for sizes, cells, middle in zip(
            (heights, widths), layout.cells, (dx * sin + dy * cos, dx * cos - dy * sin), strict=True
        )
    )
    region, row, column = np.indices((len(rois), *layout.cells)).reshape(3, -1)
    row, column = region * layout.cells[0] + row, region * layout.cells[1] + column
    counts = down.kept[row] * across.kept[column] * (images[region] >= 0)
    cuts = np.flatnonzero(np.diff(counts.cumsum() // _SAMPLES_PER_BLOCK)) + 1
    for start, stop in itertools.pairwise([0, *cuts, len(counts)]):
        cell, places = _runs(counts[start:stop])
        own, own_row, own_column = (part[start:stop][cell] for part in (region, row, column))
        below, beside = np.divmod(places, across.kept[own_column])
        v, u = down.at(own_row, below), across.at(own_column, beside)
        rows, row_weights = _neighbours(v * cos[own] - u * sin[own] + y[own], layout.height)
        pixels, weights = _neighbours(u * cos[own] + v * sin[own] + x[own], layout.width)
        row_weights /= (down.counts[own_row] * across.counts[own_column])[:, None]
        weights = np.stack([row_weights[:, i] * weights[:, j] for i in (0, 1) for j in (0, 1)], -1)
        pixels = np.stack([rows[:, i] * layout.width + pixels[:, j] for i in (0, 1) for j in (0, 1)], -1)
        is_used = weights != 0
        bounds = _bounds(is_used.reshape(-1))[4 * _bounds(counts[start:stop])] + 1
        # The first range of each cell is tap 0, which changes nothing.
        firsts = images[region[start:stop]] * (layout.height * layout.width)
        cells = np.stack(np.broadcast_arrays(firsts, 0, 1, bounds[:-1], bounds[1:]), -1)
        yield Taps(cells, np.concatenate([[0], pixels[is_used]]), np.concatenate([[1], weights[is_used]]))
