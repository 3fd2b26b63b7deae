"""A transposed convolution with few channels, as a plain one with a filter for each channel and phase of the stride.

Along an axis, output `i` has the phase `(i + pad) % stride`, and takes every stride-th tap from that one on.
Zeros fill up the phases that have fewer taps than others.
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from nbtensor_ops.cpu.memory import Buffer, copy
from nbtensor_ops.cpu.vision.grids import zipped
from nbtensor_ops.cpu.vision.tables import remembered
from nbtensor_ops.kernel import FLOAT32, INT64, grain_for, kernel
from nbtensor_ops.language import Argument, Flat, IdRows, inline
from nbtensor_ops.launcher import zeros
from nbtensor_ops.layout import Shape
from nbtensor_ops.simd import LANES, load, store
from nbtensor_ops.windows import Window, three_axes

VolumesOut = Annotated[Any, Argument(None, 4, writes=True)]

# How many times the zeros may multiply the taps.
_MOST_FILLING = 64


@inline
def _weave_row(x: Flat, source: int, between: int, step: int, lead: int, out: Any, target: int, stop: int) -> None:
    """Write one row from its phases, which lie `between` apart. Whole vectors may reach on to `stop`."""
    width, i = out.shape[3], 0
    if step > 2:
        for phase in range(step):
            at, i = source + phase * between + (phase < lead), phase - lead + step * (phase < lead)
            while i < width:
                out[target + i] = x[at]
                at, i = at + 1, i + step
        return
    even, odd = source + lead * between, source + (1 if lead else between)
    while i < width:
        value = load(x, even, len(x) - even)
        if step == 2:
            value = zipped(value, load(x, odd, len(x) - odd))
        store(out, target + i, stop - target - i, value)
        even, odd, i = even + (LANES >> (step - 1)), odd + LANES // 2, i + LANES


@kernel([FLOAT32])
def _interleave(lo: int, hi: int, x: Flat, axes: IdRows, out: VolumesOut) -> None:
    """The rows of `axes` are the strides, the phases of the first output, and the size of a phase."""
    _, depth, height, width = out.shape
    step_z, step_y, step_x, rows, columns = axes[0, 0], axes[0, 1], axes[0, 2], axes[2, 1], axes[2, 2]
    between = axes[2, 0] * rows * columns
    for plane in range(lo, hi):
        stop = (plane + 1) * depth * height * width
        for z in range(depth):
            layer, phase = (z + axes[1, 0]) // step_z, (z + axes[1, 0]) % step_z
            first, phase = (plane * step_z + phase) * step_y * step_x * between + layer * rows * columns, axes[1, 1]
            for y in range(height):
                target = ((plane * depth + z) * height + y) * width
                _weave_row(x, first + phase * step_x * between, between, step_x, axes[1, 2], out, target, stop)
                first, phase = (first, phase + 1) if phase + 1 < step_y else (first + columns, 0)


class Phases(NamedTuple):
    """The plain convolution's `window` and `size`, and how it derives from the transposed one."""

    window: Window
    size: Shape
    stride: Shape
    # The shape of a filter with its zeros, and where the taps are in it.
    filled: Shape
    taps: tuple[slice, ...]
    axes: Buffer

    def weight(self, weight: Buffer, groups: int) -> Buffer:
        """The plain convolution's weight."""
        (filters, channels), rank = weight.shape[:2], len(self.size)
        if self.filled != weight.shape[2:]:
            given, weight = weight, zeros((filters, channels, *self.filled), weight.dtype)
            weight[:, :, *self.taps] = given
        pairs = [count for pair in zip(self.window.kernel, self.stride, strict=True) for count in pair]
        split = weight.reshape(groups, filters // groups, channels, *pairs)
        moved = split.transpose(0, 2, *range(4, 3 + 2 * rank, 2), 1, *range(3, 3 + 2 * rank, 2))
        backwards: tuple[Any, ...] = (..., *[slice(None, None, -1)] * rank)
        return copy(moved[backwards]).reshape(-1, filters // groups, *self.window.kernel)

    def interleave(self, result: Buffer, out: Buffer) -> None:
        """Write `out` from the plain convolution's result."""
        volumes = out.reshape(-1, *three_axes(out.shape[2:]))
        _interleave[out.dtype](len(volumes), grain_for(2 * volumes[0].size), result, self.axes, volumes)


@remembered(lambda _: 0)
def phases_of(window: Window, out_size: Shape) -> Phases | None:
    """The `Phases`, unless their weight would be almost all zeros."""
    fields = []
    for length, span, taps, stride, dilate, pad in zip(out_size, window.spans(), *window, strict=True):
        count, kept, spread = (taps, dilate, 1) if stride == 1 else (-(-span // stride), 1, dilate)
        plain, size = (count, 1, kept, (count - 1) * kept - pad // stride), (length - 1 + pad % stride) // stride + 1
        fields.append((size, count * stride, slice(0, (taps - 1) * spread + 1, spread), pad % stride, *plain))
    sizes, filled, places, leads, *plains = zip(*fields, strict=True)
    if math.prod(filled) > _MOST_FILLING * math.prod(window.kernel):
        return None
    axes = np.array([three_axes(window.stride), three_axes(leads, 0), three_axes(sizes)], INT64)
    return Phases(Window(*plains), sizes, window.stride, filled, places, axes)
