"""Bilinear samples of images at arbitrary points, and their gradients. Pixels outside an image count as zeros.

Images are (batch, channels, layers, height, width). `points` is (batch, 2 or 3, count): the x and y of each point, and
perhaps a factor for its sample. `layers` has the layer of each point, or is empty for layer 0. A tile of points is
located once, in vectors, and then serves many channels. A coordinate that is NaN gives NaN, and touches no pixel.
"""

from typing import Annotated, Any

import numpy as np

from nbtensor_ops.cpu.memory import Buffer, cast, empty, zeros
from nbtensor_ops.kernel import FLOAT64, INT64, grain_for, kernel
from nbtensor_ops.language import Argument, Cube, CubeOut, Ids, Number, inline
from nbtensor_ops.maths import floor, like, where
from nbtensor_ops.simd import LANES, convert, load, scalar, splat, stack, store

_TILE = 256
_ALL_CORNERS = 15
# One task adds all the terms of this many planes, so no sum depends on the threads.
_PLANES_PER_TASK = 4
_Totals = Annotated[Any, Argument("float64", 3, writes=True)]

# The rows of a tile's numbers: the weight of each corner, the fractions along x and y, and the point's factor.
_TOP_LEFT, _TOP_RIGHT, _LOW_LEFT, _LOW_RIGHT, _ACROSS, _DOWN, _FACTOR, _NUMBERS = range(0, 8 * _TILE, _TILE)
# Its places are the position of each top left corner, and then a bit for each corner that is on the image.
_PLACES = 2 * _TILE


@inline
def _split(position: Number, length: int, frame: Ids) -> tuple[Number, Number]:
    """The pixel at or before each position, and the fraction beyond it."""
    if frame[3] and length > 1:
        position = (position + 1) * ((length - 1) / 2)
    elif frame[3]:  # all of a normalised axis is its one pixel, even infinity
        position = where(position == position, like(position, 0), position)
    before, beyond = like(position, -2), like(position, 2 * length)  # off the image, but fit for an integer
    position = where(position < before, before, where(position > beyond, beyond, position))
    pixel = floor(position)
    return convert(frame, where(pixel == pixel, pixel, before)), position - pixel


@inline
def _locate(
    points: Cube, layers: Ids, frame: Ids, image: int, start: int, count: int, places: Any, numbers: Any
) -> None:
    depth, height, width = frame[0], frame[1], frame[2]
    for at in range(0, count, LANES):
        column, across = _split(load(points, (image, 0, start + at), count - at), width, frame)
        row, down = _split(load(points, (image, 1, start + at), count - at), height, frame)
        factor = load(points, (image, 2, start + at), count - at) if points.shape[1] > 2 else splat(points, 1)
        layer = load(layers, start + at, count - at) if len(layers) else splat(frame, 0)
        sides = like(row, (column >= 0) & (column < width)) + 2 * like(row, (column >= -1) & (column < width - 1))
        ends = like(row, (row >= 0) & (row < height)) + 4 * like(row, (row >= -1) & (row < height - 1))
        store(places, at, LANES, (layer * height + row) * width + column)
        store(places, _TILE + at, LANES, where((layer >= 0) & (layer < depth), sides * ends, splat(frame, 0)))
        top, low = (1 - down) * factor, down * factor
        store(numbers, _TOP_LEFT + at, LANES, top * (1 - across))
        store(numbers, _TOP_RIGHT + at, LANES, top * across)
        store(numbers, _LOW_LEFT + at, LANES, low * (1 - across))
        store(numbers, _LOW_RIGHT + at, LANES, low * across)
        store(numbers, _ACROSS + at, LANES, across)
        store(numbers, _DOWN + at, LANES, down)
        store(numbers, _FACTOR + at, LANES, factor)


@inline
def _corners(x: Cube, at: int, width: int, present: int) -> tuple[Number, Number, Number, Number]:
    if present == _ALL_CORNERS:
        return x[at], x[at + 1], x[at + width], x[at + width + 1]
    zero = scalar(x, 0)
    return (
        x[at] if present & 1 else zero,
        x[at + 1] if present & 2 else zero,
        x[at + width] if present & 4 else zero,
        x[at + width + 1] if present & 8 else zero,
    )


@kernel(())
def _sample(lo: int, hi: int, x: Cube, points: Cube, layers: Ids, frame: Ids, out: CubeOut) -> None:
    places, numbers, (_, channels, total), width = stack(frame, _PLACES), stack(x, _NUMBERS), out.shape, frame[2]
    tiles = (total + _TILE - 1) // _TILE
    for task in range(lo, hi):
        image, start = task // tiles, task % tiles * _TILE
        count = min(_TILE, total - start)
        _locate(points, layers, frame, image, start, count, places, numbers)
        for plane in range(image * channels, (image + 1) * channels):
            source, target = plane * x.shape[2], plane * total + start
            for i in range(count):
                a, b, c, d = _corners(x, source + places[i], width, places[_TILE + i])
                top = a * numbers[_TOP_LEFT + i] + b * numbers[_TOP_RIGHT + i]
                out[target + i] = top + (c * numbers[_LOW_LEFT + i] + d * numbers[_LOW_RIGHT + i])


@kernel(())
def _spread(lo: int, hi: int, grad: Cube, points: Cube, layers: Ids, frame: Ids, out: _Totals) -> None:
    places, numbers, (_, channels, total), width = stack(frame, _PLACES), stack(grad, _NUMBERS), grad.shape, frame[2]
    blocks = (channels + _PLANES_PER_TASK - 1) // _PLANES_PER_TASK
    for task in range(lo, hi):
        image, first = task // blocks, task % blocks * _PLANES_PER_TASK
        for start in range(0, total, _TILE):
            count = min(_TILE, total - start)
            _locate(points, layers, frame, image, start, count, places, numbers)
            for plane in range(image * channels + first, image * channels + min(first + _PLANES_PER_TASK, channels)):
                source, target = plane * total + start, plane * out.shape[2]
                for i in range(count):
                    head, at, present = grad[source + i], target + places[i], places[_TILE + i]
                    if present & 1:
                        out[at] += head * numbers[_TOP_LEFT + i]
                    if present & 2:
                        out[at + 1] += head * numbers[_TOP_RIGHT + i]
                    if present & 4:
                        out[at + width] += head * numbers[_LOW_LEFT + i]
                    if present & 8:
                        out[at + width + 1] += head * numbers[_LOW_RIGHT + i]


@kernel(())
def _slopes(lo: int, hi: int, x: Cube, grad: Cube, points: Cube, layers: Ids, frame: Ids, out: CubeOut) -> None:
    places, numbers, (_, channels, total), width = stack(frame, _PLACES), stack(x, _NUMBERS), grad.shape, frame[2]
    tiles = (total + _TILE - 1) // _TILE
    x_unit, y_unit = ((width - 1) / 2, (frame[1] - 1) / 2) if frame[3] else (1.0, 1.0)
    for task in range(lo, hi):
        image, start = task // tiles, task % tiles * _TILE
        count = min(_TILE, total - start)
        _locate(points, layers, frame, image, start, count, places, numbers)
        # The corners' weights make way for the sums of the corners over the channels.
        for at in range(0, _ACROSS, LANES):
            store(numbers, at, LANES, splat(x, 0))
        for plane in range(image * channels, (image + 1) * channels):
            source, heads = plane * x.shape[2], plane * total + start
            for i in range(count):
                a, b, c, d = _corners(x, source + places[i], width, places[_TILE + i])
                head = grad[heads + i]
                numbers[_TOP_LEFT + i] += head * a
                numbers[_TOP_RIGHT + i] += head * b
                numbers[_LOW_LEFT + i] += head * c
                numbers[_LOW_RIGHT + i] += head * d
        for at in range(0, count, LANES):
            top_left, top_right = load(numbers, _TOP_LEFT + at, LANES), load(numbers, _TOP_RIGHT + at, LANES)
            low_left, low_right = load(numbers, _LOW_LEFT + at, LANES), load(numbers, _LOW_RIGHT + at, LANES)
            across, down = load(numbers, _ACROSS + at, LANES), load(numbers, _DOWN + at, LANES)
            factor = load(numbers, _FACTOR + at, LANES)
            top, low = top_left * (1 - across) + top_right * across, low_left * (1 - across) + low_right * across
            along_x = (top_right - top_left) * (1 - down) + (low_right - low_left) * down
            store(out, (image, 0, start + at), count - at, along_x * factor * x_unit)
            store(out, (image, 1, start + at), count - at, (low - top) * factor * y_unit)
            if out.shape[1] > 2:
                store(out, (image, 2, start + at), count - at, top * (1 - down) + low * down)


def _frame(size: tuple[int, ...], is_normalised: bool) -> Buffer:
    """What kernels know of the images: their layers, height and width, and whether coordinates are normalised."""
    return np.array([*size, is_normalised], INT64)


def _tile_tasks(points: Buffer, channels: int) -> tuple[int, int]:
    return len(points) * -(-points.shape[2] // _TILE), grain_for(4 * _TILE * (channels + 1))


def sample(x: Buffer, points: Buffer, layers: Buffer, is_normalised: bool) -> Buffer:
    """The samples, as (batch, channels, count). Normalised coordinates run from -1 to 1, and others count pixels."""
    out = empty((*x.shape[:2], points.shape[2]), x.dtype)
    _sample[x.dtype](*_tile_tasks(points, x.shape[1]), x, points, layers, _frame(x.shape[2:], is_normalised), out)
    return out


def image_gradient(grad: Buffer, points: Buffer, layers: Buffer, is_normalised: bool, size: tuple[int, ...]) -> Buffer:
    """The gradient of `sample` for images of `size`. It is summed in float64, since any number of points may meet."""
    totals, tasks = zeros((*grad.shape[:2], *size), FLOAT64), len(grad) * -(-grad.shape[1] // _PLANES_PER_TASK)
    grain = grain_for(4 * _PLANES_PER_TASK * points.shape[2])
    _spread[grad.dtype](tasks, grain, grad, points, layers, _frame(size, is_normalised), totals)
    return totals if grad.dtype == FLOAT64 else cast(totals, grad.dtype)


def point_gradient(x: Buffer, grad: Buffer, points: Buffer, layers: Buffer, is_normalised: bool) -> Buffer:
    """The gradient of `sample` for `points`."""
    out, frame = empty(points.shape, x.dtype), _frame(x.shape[2:], is_normalised)
    _slopes[x.dtype](*_tile_tasks(points, x.shape[1]), x, grad, points, layers, frame, out)
    return out
