"""Where the taps of a sliding window fall, for convolution and pooling."""

from nbtensor_ops.cuda.language import Sizes, split
from nbtensor_ops.language import inline
from nbtensor_ops.windows import Geometry


@inline
def coordinates(index: int, sizes: Sizes) -> tuple[int, int, int]:
    """The three coordinates of a position in a plane."""
    rest, x = split(index, sizes[2])
    z, y = split(rest, sizes[1])
    return z, y, x


@inline
def input_under(tap: int, output: int, shape: Geometry) -> int:
    """The position in a plane under a tap of the window at `output`, or -1 for padding."""
    size, out_size, kernel, stride, dilate, pad = shape
    taps, outputs, position = coordinates(tap, kernel), coordinates(output, out_size), 0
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
    taps, inputs, output = coordinates(tap, kernel), coordinates(position, size), 0
    for axis in range(3):
        corner = inputs[axis] + pad[axis] - taps[axis] * dilate[axis]
        at, rest = split(max(corner, 0), stride[axis])
        if corner < 0 or rest or at >= out_size[axis]:
            return -1
        output = output * out_size[axis] + at
    return output
