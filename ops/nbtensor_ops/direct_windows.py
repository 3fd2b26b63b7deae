"""Convolution and pooling one element at a time, as scalar code that is compiled for both devices.

These visit only the taps that lie on the input. They are slow, but no stride, padding or dilation adds to their cost,
and padding never meets an infinity. Buffers take flat indices, and each function gives the element at index `i`.
"""

import math
from typing import Any

from nbtensor_ops.language import Number, inline
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import like, where
from nbtensor_ops.windows import Geometry, Window, geometry


def convolution_geometry(x: Shape, y: Shape, weight: Shape, window: Window, groups: int) -> list[Shape]:
    """The `geometry` of a convolution from data of shape `x` to `y`, then its images, channels, filters and groups."""
    size, out_size, taps, *steps = geometry(x[2:], y[2:], window)
    return [size, out_size, (*taps[:3], math.prod(weight[2:])), *steps, (x[0], x[1], y[1], groups)]


@inline
def clamped(x: Number, low: Number, high: Number) -> Number:
    """`x` within bounds. NaN and the sign of a zero are kept."""
    x = where(x < low, like(x, low), x)
    return where(x > high, like(x, high), x)


@inline
def _coordinates(index: int, sizes: Any) -> tuple[int, int, int]:
    return index // (sizes[1] * sizes[2]), index // sizes[2] % sizes[1], index % sizes[2]


@inline
def _position(z: int, y: int, x: int, sizes: Any) -> int:
    return (z * sizes[1] + y) * sizes[2] + x


@inline
def _inside(origin: int, step: int, count: int, length: int) -> range:
    """Those `k` below `count` for which `origin + k * step` is a position in `length`."""
    return range(max(-(origin // step), 0), min((length - 1 - origin) // step + 1, count))


@inline
def _origins(index: Any, steps: Any, pad: Any) -> tuple[int, int, int]:
    return index[0] * steps[0] - pad[0], index[1] * steps[1] - pad[1], index[2] * steps[2] - pad[2]


@inline
def _add(total: Number, excess: Number, term: Number) -> tuple[Number, Number]:
    """Kahan's summation: `excess` is what rounding has added to `total`, or zero once that is not finite."""
    term = term - excess
    new = total + term
    excess = (new - total) - term
    return new, excess if excess - excess == excess - excess else like(new, 0)


@inline
def output_element(x: Any, weight: Any, total: Number, i: int, shape: Geometry) -> Number:
    """`total` plus an element of a convolution."""
    size, out_size, taps, stride, dilate, pad, (_, channels, filters, groups) = shape
    image, row, width = i // out_size[3] // filters, i // out_size[3] % filters, channels // groups
    corner, excess = _origins(_coordinates(i % out_size[3], out_size), stride, pad), like(total, 0)
    layers = _inside(corner[0], dilate[0], taps[0], size[0])
    rows = _inside(corner[1], dilate[1], taps[1], size[1])
    columns = _inside(corner[2], dilate[2], taps[2], size[2])
    for channel in range(width):
        plane = (image * channels + row // (filters // groups) * width + channel) * size[3]
        for a in layers:
            for b in rows:
                line = plane + _position(corner[0] + a * dilate[0], corner[1] + b * dilate[1], corner[2], size)
                for c in columns:
                    tap = (row * width + channel) * taps[3] + (_position(a, b, c, taps) if taps[3] > 1 else 0)
                    total, excess = _add(total, excess, weight[tap] * x[line + c * dilate[2]])
                if total != total:  # this keeps a model that has diverged quick
                    return total
    return total


@inline
def _covering(at: Any, axis: int, shape: Geometry) -> range:
    """The outputs along `axis` whose windows span the position `at`."""
    _, out_size, taps, stride, dilate, pad, _ = shape
    reach = (taps[axis] - 1) * dilate[axis]
    return _inside(reach - at[axis] - pad[axis], stride[axis], out_size[axis], reach + 1)


@inline
def data_element(y: Any, weight: Any, total: Number, i: int, shape: Geometry) -> Number:
    """`total` plus an element of a transposed convolution."""
    size, out_size, taps, stride, dilate, pad, (_, channels, filters, groups) = shape
    image, channel, width = i // size[3] // channels, i // size[3] % channels, channels // groups
    at, first, excess = _coordinates(i % size[3], size), channel // width * (filters // groups), like(total, 0)
    layers, rows, columns = _covering(at, 0, shape), _covering(at, 1, shape), _covering(at, 2, shape)
    for a in layers:
        for b in rows:
            for c in columns:
                corner = _origins((a, b, c), stride, pad)
                down, along, across = at[0] - corner[0], at[1] - corner[1], at[2] - corner[2]
                if down % dilate[0] or along % dilate[1] or across % dilate[2]:
                    continue
                tap = _position(down // dilate[0], along // dilate[1], across // dilate[2], taps) if taps[3] > 1 else 0
                for row in range(first, first + filters // groups):
                    value = y[(image * filters + row) * out_size[3] + _position(a, b, c, out_size)]
                    total, excess = _add(total, excess, weight[(row * width + channel % width) * taps[3] + tap] * value)
    return total


@inline
def weight_element(x: Any, y: Any, total: Number, i: int, shape: Geometry) -> Number:
    """`total` plus an element of the gradient of a convolution's weight."""
    size, out_size, taps, stride, dilate, pad, (images, channels, filters, groups) = shape
    width = channels // groups
    row = i // taps[3] // width
    channel = row // (filters // groups) * width + i // taps[3] % width
    corner, excess = _origins(_coordinates(i % taps[3], taps), dilate, pad), like(total, 0)
    layers = _inside(corner[0], stride[0], out_size[0], size[0])
    rows = _inside(corner[1], stride[1], out_size[1], size[1])
    columns = _inside(corner[2], stride[2], out_size[2], size[2])
    for image in range(images):
        plane, out_plane = (image * channels + channel) * size[3], (image * filters + row) * out_size[3]
        for a in layers:
            for b in rows:
                line = plane + _position(corner[0] + a * stride[0], corner[1] + b * stride[1], corner[2], size)
                for c in columns:
                    term = y[out_plane + _position(a, b, c, out_size)] * x[line + c * stride[2]]
                    total, excess = _add(total, excess, term)
                if total != total:
                    return total
    return total


@inline
def largest(x: Any, plane: int, output: Any, lowest: Number, shape: Geometry) -> tuple[Number, int]:
    """The largest element in the window at the coordinates `output`, and its position in the plane.

    A window that lies wholly outside the plane gives `lowest` and -1. It has no dilation.
    """
    size, _, taps, stride, _, pad = shape
    corner, best, choice = _origins(output, stride, pad), lowest, -1
    for a in range(max(corner[0], 0), min(corner[0] + taps[0], size[0])):
        for b in range(max(corner[1], 0), min(corner[1] + taps[1], size[1])):
            line = _position(a, b, 0, size)
            for at in range(line + max(corner[2], 0), line + min(corner[2] + taps[2], size[2])):
                value = x[plane * size[3] + at]
                if value > best or value != value or choice < 0:
                    best, choice = value, at
    return best, choice
