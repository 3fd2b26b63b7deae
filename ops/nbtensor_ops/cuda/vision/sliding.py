"""Where the taps of a sliding window fall, for convolution and pooling."""

from typing import Any

from nbtensor_ops.cuda.language import Sizes, split
from nbtensor_ops.language import inline
from nbtensor_ops.layout import Shape
from nbtensor_ops.windows import Window, three_axes

# The six tuples that `geometry` gives.
Geometry = Any


def geometry(size: Shape, out_size: Shape, window: Window) -> list[Shape]:
    """The sizes of an input and an output plane, then the window's fields, each as `Sizes`."""
    fields = (three_axes(size), three_axes(out_size), *window.in_three_axes())
    return [(*field, field[0] * field[1] * field[2]) for field in fields]


@inline
def _coordinates(index: int, sizes: Sizes) -> tuple[int, int, int]:
    rest, x = split(index, sizes[2])
    z, y = split(rest, sizes[1])
    return z, y, x


@inline
def input_under(tap: int, output: int, shape: Geometry) -> int:
    """The position in a plane under a tap of the window at `output`, or -1 for padding."""
    size, out_size, kernel, stride, dilate, pad = shape
    taps, outputs, position = _coordinates(tap, kernel), _coordinates(output, out_size), 0
    for axis in range(3):
        at = outputs[axis] * stride[axis] + taps[axis] * dilate[axis] - pad[axis]
        if at < 0 or at >= size[axis]:
            return -1
        position = position * size[axis] + at
    return position


@inline
def output_over(tap: int, position: int, shape: Geometry) -> int:
    """The output whose window has `tap` on `position`, or -1 for none."""
    size, out_size, kernel, stride, dilate, pad = shape
    taps, inputs, output = _coordinates(tap, kernel), _coordinates(position, size), 0
    for axis in range(3):
        corner = inputs[axis] + pad[axis] - taps[axis] * dilate[axis]
        at, rest = split(max(corner, 0), stride[axis])
        if corner < 0 or rest or at >= out_size[axis]:
            return -1
        output = output * out_size[axis] + at
    return output
