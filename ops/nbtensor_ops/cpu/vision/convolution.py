"""Convolution, its transpose and its weight gradient: the choice of a route for each.

All take float32 or float64. Data is (batch, channels, *spatial), and a weight is
(filters, channels / groups, *window.kernel). Filter `f` belongs to group `f // (filters / groups)`,
and reads that group's run of channels. A weight with a single tap may stand for every tap of a larger window.

Vectors hold either filters (`filter_lanes`) or neighbouring outputs (`position_lanes`), whichever wastes fewer lanes.
The choice depends on the shapes alone.

Padding is left out of every sum. The tiles multiply by its zeros instead, which differs only where that gives NaN,
so `direct` computes such elements again.
"""

import math

import numpy as np

from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.reductions import reduce
from nbtensor_ops.cpu.vision.direct import is_finite, sum_directly
from nbtensor_ops.cpu.vision.filter_lanes import MOST_TERMS, forward_product, gradient_product, transposed_product
from nbtensor_ops.cpu.vision.phases import Phases, phases_of
from nbtensor_ops.cpu.vision.position_lanes import MOST_SINGLE_FILTERS, TILE_FILTERS, correlate, sum_taps
from nbtensor_ops.cpu.vision.sliding import runs_of_outputs, sweep_of
from nbtensor_ops.cpu.vision.tables import remembered
from nbtensor_ops.direct_windows import convolution_geometry, data_element, output_element, weight_element
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import FLOATS
from nbtensor_ops.launcher import empty, zeros
from nbtensor_ops.layout import Shape
from nbtensor_ops.simd import LANES
from nbtensor_ops.windows import MOST_PHASES, UNBOUNDED, Bounds, Window

# What a vector of products takes in `position_lanes`, where one in `filter_lanes` takes 1.
_TILE_COST = 1.4
_SINGLE_COST = 2.4

_NO_BIAS: dict[DType, Buffer] = {dtype: np.zeros(0, dtype) for dtype in FLOATS}


@remembered(lambda _: 0)
def _suits_filter_lanes(filters: int, window: Window, out_size: Shape, is_gradient: bool) -> bool:
    """Whether `filter_lanes` is the quicker route for this many filters in a group."""
    columns = runs_of_outputs(window, out_size)[2]
    cost = filters * _SINGLE_COST if is_gradient else -(-filters // TILE_FILTERS) * TILE_FILTERS * _TILE_COST
    return filters > MOST_SINGLE_FILTERS and columns * -(-filters // LANES) <= -(-columns // LANES) * cost


def _convolve_into(
    out: Buffer, x: Buffer, weight: Buffer, bias: Buffer, window: Window, groups: int, bounds: Bounds
) -> None:
    size, out_size, filters, channels = x.shape[2:], out.shape[2:], len(weight) // groups, weight.shape[1]
    terms, has_every_tap = weight[0].size, weight.size and weight.shape[2:] == window.kernel
    is_wide = _suits_filter_lanes(filters, window, out_size, False)
    is_begun = True
    if has_every_tap and is_wide and (product := forward_product(size, window, out_size, channels)):
        panels, is_spoiled = product.pack(weight, groups, filters, terms, (filters * terms, 0))
        product.multiply(x, panels, groups, bias, bounds, out)
    elif has_every_tap and (sweep := sweep_of(size, window, out_size, channels)):
        sum_taps(sweep, x, weight, bias, groups, bounds, out)
        is_spoiled = sweep.meets_padding and not is_finite(weight)
    else:
        is_begun = is_spoiled = False
    if is_spoiled or not is_begun:
        sizes = convolution_geometry(x.shape, out.shape, weight.shape, window, groups)
        sum_directly(output_element, x, weight, bias, sizes, out, is_begun, bounds)


def convolve(
    x: Buffer, weight: Buffer, bias: Buffer | None, window: Window, groups: int, out_size: Shape,
    bounds: Bounds = UNBOUNDED,
) -> Buffer:  # fmt: skip
    """`out[n, f, o] = bias[f] + sum(weight[f, c, k] * x[n, group's channel c, position of tap k at o])`, within bounds.

    The result is (batch, filters, *out_size), with no size of 0 in `out_size`.
    """
    out = empty((len(x), len(weight), *out_size), x.dtype)
    if out.size:
        _convolve_into(out, x, weight, _NO_BIAS[x.dtype] if bias is None else bias, window, groups, bounds)
    return out


def _convolve_phases(out: Buffer, y: Buffer, weight: Buffer, bias: Buffer, phases: Phases, groups: int) -> None:
    count = math.prod(phases.stride)
    result = out if count == 1 else empty((len(y), out.shape[1] * count, *phases.size), y.dtype)
    _convolve_into(result, y, phases.weight(weight, groups), bias.repeat(count), phases.window, groups, UNBOUNDED)
    if count > 1:
        phases.interleave(result, out)


@remembered(lambda _: 0)
def _suits_channel_lanes(channels: int, window: Window, size: Shape) -> bool:
    """`_suits_filter_lanes` for a transposed convolution, whose phases are about as large as its input."""
    ones = (1,) * len(size)
    plain = Window(window.kernel, ones, window.dilate, window.pad)
    return window.phase_count() <= MOST_PHASES and _suits_filter_lanes(channels, plain, size, False)


def convolve_transposed(
    y: Buffer, weight: Buffer, bias: Buffer | None, window: Window, groups: int, out_size: Shape
) -> Buffer:
    """The adjoint of `convolve` in its data: `y` has a plane for each filter, and the result one for each channel.

    The result is (batch, channels, *out_size). It starts as `bias[channel]` or zero, and each
    `weight[f, c, k] * y[n, f, o]` is added at the position of tap `k` at `o`, unless that is padding.
    """
    filters, channels, taps = len(weight) // groups, weight.shape[1], math.prod(window.kernel)
    out, bias = empty((len(y), groups * channels, *out_size), y.dtype), _NO_BIAS[y.dtype] if bias is None else bias
    if not out.size:
        return out
    has_every_tap, is_begun = weight.size and weight.shape[2:] == window.kernel, True
    is_wide = has_every_tap and filters * taps <= MOST_TERMS and _suits_channel_lanes(channels, window, y.shape[2:])
    if is_wide and (product := transposed_product(y.shape[2:], window, out_size, filters)):
        panels, is_spoiled = product.pack(weight, groups, channels, taps, (filters * channels * taps, channels * taps))
        product.multiply(y, panels, groups, bias, UNBOUNDED, out)
    elif has_every_tap and (phases := phases_of(window, out_size)):
        _convolve_phases(out, y, weight, bias, phases, groups)
        is_spoiled = phases.filled != window.kernel and not is_finite(y)
    else:
        is_begun = is_spoiled = False
    if is_spoiled or not is_begun:
        sizes = convolution_geometry(out.shape, y.shape, weight.shape, window, groups)
        sum_directly(data_element, y, weight, bias, sizes, out, is_begun)
    return out


def convolve_weight_gradient(x: Buffer, y: Buffer, window: Window, groups: int) -> Buffer:
    """The adjoint of `convolve` in its weight, whose shape the result has. `y` is shaped like the output.

    `out[f, c, k] = sum(y[n, f, o] * x[n, group's channel c, position of tap k at o])` over `n` and `o`.
    """
    shape, filters, no_bias = (
        (y.shape[1], x.shape[1] // groups, *window.kernel),
        y.shape[1] // groups,
        _NO_BIAS[x.dtype],
    )
    if not (x.size and y.size):
        return zeros(shape, x.dtype)
    is_wide, is_begun = _suits_filter_lanes(filters, window, y.shape[2:], True), True
    if is_wide and (product := gradient_product(x.shape, window, y.shape, groups)):
        out, plane = empty(shape, x.dtype), math.prod(y.shape[2:])
        panels, is_spoiled = product.pack(y, groups, filters, plane, (filters * plane, y.shape[1] * plane))
        product.multiply(x, panels, groups, no_bias, UNBOUNDED, out[None])
    elif sweep := sweep_of(x.shape[2:], window, y.shape[2:], 1):
        out = reduce(add, correlate(sweep, x, y, groups), (0,)).reshape(shape)
        is_spoiled = not is_finite(out)
    else:
        out, is_begun = empty(shape, x.dtype), False
    if is_begun:
        if not is_spoiled:
            return out
        # A sum that is truly NaN stops at the term that makes it so, and so the images that may hold one go first.
        order = sorted(range(len(x)), key=lambda image: is_finite(x[image]) and is_finite(y[image]))
        x, y = x[order], y[order]
    sizes = convolution_geometry(x.shape, y.shape, shape, window, groups)
    sum_directly(weight_element, x, y, no_bias, sizes, out, is_begun)
    return out
