"""Filters in the order that the kernels read them: panels of LANES, each of shape (taps * channels, LANES)."""

import math

from nbtensor_ops.cpu.memory import Buffer, transpose
from nbtensor_ops.launcher import zeros
from nbtensor_ops.layout import Shape
from nbtensor_ops.simd import LANES


def packed_shape(shape: Shape, groups: int) -> Shape:
    """The shape of what `pack_filters` makes of a weight of `shape`."""
    return groups * -(-shape[0] // groups // LANES), math.prod(shape[1:]), LANES


def pack_filters(weight: Buffer, groups: int) -> Buffer:
    """A (filters, *kernel, channels) weight in panels. Zeros fill up the last panel of each group."""
    (panels, depth, _), share = packed_shape(weight.shape, groups), len(weight) // groups
    if share % LANES:
        filled = zeros((groups, panels // groups * LANES, depth), weight.dtype)
        filled[:, :share] = weight.reshape(groups, share, depth)
        weight = filled
    return transpose(weight.reshape(panels, LANES, depth), (0, 2, 1))
