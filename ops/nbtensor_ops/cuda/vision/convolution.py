"""Convolution, its transpose and its weight gradient, as GEMM on a matrix of patches.

The matrix has a row for each channel and tap, and a column for each image and output position.
Layouts are those of `cpu.vision.convolution`. As there, elements that padding may have made NaN are computed again.
"""

import math

from nbtensor_ops.cuda.elementwise import add_all
from nbtensor_ops.cuda.kernel import kernel
from nbtensor_ops.cuda.language import Flat, FlatOut, Real, Sizes, element, own_tasks, split
from nbtensor_ops.cuda.library import matmul
from nbtensor_ops.cuda.memory import empty, transpose, zeros
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.vision.sliding import input_under, output_over
from nbtensor_ops.direct_windows import clamped, convolution_geometry, data_element, output_element, weight_element
from nbtensor_ops.kernel import FLOATS
from nbtensor_ops.language import Formula
from nbtensor_ops.layout import Shape
from nbtensor_ops.windows import UNBOUNDED, Bounds, Window, geometry

_MAX_PATCH_ELEMENTS = 1 << 26
# Beyond this many for one image, a depthwise convolution, which uses each only once, does without patches.
_MAX_DEPTHWISE_PATCH_ELEMENTS = 1 << 28


@kernel([(dtype, formula) for dtype in FLOATS for formula in (output_element, data_element, weight_element)])
def _sum_directly(
    tasks: int, a: Flat, b: Flat, biases: int, bias: Flat, plane: int, only_nan: int, out: FlatOut,
    size: Sizes, out_size: Sizes, taps: Sizes, stride: Sizes, dilate: Sizes, pad: Sizes, counts: Sizes,
    formula: Formula,
) -> None:  # fmt: skip
    for i in own_tasks(tasks):
        if not only_nan or out[i] != out[i]:
            start = bias[split(split(i, plane)[0], biases)[1]] if biases else element(a, 0)
            out[i] = formula(a, b, start, i, (size, out_size, taps, stride, dilate, pad, counts))


def _directly(
    formula: Formula, a: Buffer, b: Buffer, bias: Buffer | None, sizes: list[Shape], out: Buffer, only_nan: bool
) -> None:
    start = (0, b) if bias is None else (len(bias), bias)
    _sum_directly[a.dtype, formula](out.size, a, b, *start, math.prod(out.shape[2:]), only_nan, out, *sizes)


def _needs_no_patches(weight: Buffer, window: Window, groups: int, out_size: Shape) -> bool:
    is_vast = len(weight) == groups and weight.size * math.prod(out_size) > _MAX_DEPTHWISE_PATCH_ELEMENTS
    return is_vast or weight.shape[2:] != window.kernel


def _batches(images: int, channels: int, window: Window, out_size: Shape) -> list[slice]:
    """Runs of images whose patches are few enough to hold at once."""
    step = _MAX_PATCH_ELEMENTS // (channels * math.prod(window.kernel) * math.prod(out_size) or 1) or 1
    return [slice(start, start + step) for start in range(0, images, step)]


@kernel(FLOATS)
def _unfold(
    tasks: int, x: Flat, patches: FlatOut, images: int, channels: int,
    size: Sizes, out_size: Sizes, taps: Sizes, stride: Sizes, dilate: Sizes, pad: Sizes,
) -> None:  # fmt: skip
    for i in own_tasks(tasks):
        rest, output = split(i, out_size[3])
        row, image = split(rest, images)
        channel, tap = split(row, taps[3])
        at = input_under(tap, output, (size, out_size, taps, stride, dilate, pad))
        patches[i] = x[(image * channels + channel) * size[3] + at] if at >= 0 else element(x, 0)


def _patches(x: Buffer, window: Window, groups: int, out_size: Shape) -> Buffer:
    images, channels = x.shape[:2]
    out = empty((groups, channels // groups * math.prod(window.kernel), images * math.prod(out_size)), x.dtype)
    _unfold[x.dtype](out.size, x, out, images, channels, *geometry(x.shape[2:], out_size, window))
    return out


def _by_group(x: Buffer, groups: int) -> Buffer:
    """A stack with a matrix for each group of rows."""
    return x.reshape(groups, len(x) // groups, math.prod(x.shape[1:]))


def _by_filter(y: Buffer, groups: int) -> Buffer:
    return _by_group(transpose(y, (1, 0, *range(2, y.ndim))), groups)


@kernel(FLOATS)
def _to_images(
    tasks: int, product: Flat, has_bias: int, bias: Flat, out: FlatOut, images: int, filters: int, size: int
) -> None:
    for i in own_tasks(tasks):
        plane, at = split(i, size)
        image, row = split(plane, filters)
        out[i] = product[(row * images + image) * size + at] + (bias[row] if has_bias else element(bias, 0))


@kernel(FLOATS)
def _clamp(tasks: int, low: Real, high: Real, out: FlatOut) -> None:
    for i in own_tasks(tasks):
        out[i] = clamped(out[i], low, high)


def convolve(
    x: Buffer, weight: Buffer, bias: Buffer | None, window: Window, groups: int, out_size: Shape,
    bounds: Bounds = UNBOUNDED,
) -> Buffer:  # fmt: skip
    """`bias[f] + sum(weight[f, c, k] * x[n, group's channel c, position of tap k at o])`, within bounds."""
    out, start = empty((len(x), len(weight), *out_size), x.dtype), (False, weight) if bias is None else (True, bias)
    is_direct = _needs_no_patches(weight, window, groups, out_size)
    for batch in () if is_direct else _batches(len(x), x.shape[1], window, out_size):
        product, part = matmul(_by_group(weight, groups), _patches(x[batch], window, groups, out_size)), out[batch]
        _to_images[x.dtype](part.size, product, *start, part, len(part), len(weight), math.prod(out_size))
    if is_direct or any(window.pad):
        sizes = convolution_geometry(x.shape, out.shape, weight.shape, window, groups)
        _directly(output_element, x, weight, bias, sizes, out, not is_direct)
    if bounds != UNBOUNDED:
        _clamp[x.dtype](out.size, *bounds, out)
    return out


@kernel(FLOATS)
def _fold_patches(
    tasks: int, patches: Flat, has_bias: int, bias: Flat, out: FlatOut, images: int, channels: int,
    size: Sizes, out_size: Sizes, taps: Sizes, stride: Sizes, dilate: Sizes, pad: Sizes,
) -> None:  # fmt: skip
    """Each position collects from the windows over it, so nothing is added concurrently."""
    for i in own_tasks(tasks):
        plane, position = split(i, size[3])
        image, channel = split(plane, channels)
        total = bias[channel] if has_bias else element(bias, 0)
        for tap in range(taps[3]):
            output = output_over(tap, position, (size, out_size, taps, stride, dilate, pad))
            if output >= 0:
                total += patches[((channel * taps[3] + tap) * images + image) * out_size[3] + output]
        out[i] = total


def convolve_transposed(
    y: Buffer, weight: Buffer, bias: Buffer | None, window: Window, groups: int, out_size: Shape
) -> Buffer:
    """The adjoint of `convolve` in its data: `y` has a plane for each filter, and the result one for each channel."""
    channels, shape = weight.shape[1] * groups, geometry(out_size, y.shape[2:], window)
    out, start = empty((len(y), channels, *out_size), y.dtype), (False, weight) if bias is None else (True, bias)
    if _needs_no_patches(weight, window, groups, y.shape[2:]):
        sizes = convolution_geometry(out.shape, y.shape, weight.shape, window, groups)
        _directly(data_element, y, weight, bias, sizes, out, False)
        return out
    for batch in _batches(len(y), channels, window, y.shape[2:]):
        patches, part = matmul(_by_group(weight, groups), _by_filter(y[batch], groups), True), out[batch]
        _fold_patches[y.dtype](part.size, patches, *start, part, len(part), channels, *shape)
    return out


def convolve_weight_gradient(x: Buffer, y: Buffer, window: Window, groups: int) -> Buffer:
    """The adjoint of `convolve` in its weight, whose shape the result has. `y` is shaped like the output."""
    shape, total = (y.shape[1], x.shape[1] // groups, *window.kernel), None
    for batch in _batches(len(x), x.shape[1], window, y.shape[2:]):
        term = matmul(_by_filter(y[batch], groups), _patches(x[batch], window, groups, y.shape[2:]), False, True)
        total = term if total is None else add_all([total, term])
    if total is None:
        return zeros(shape, x.dtype)
    out = total.reshape(shape)
    if any(window.pad):
        _directly(weight_element, x, y, None, convolution_geometry(x.shape, y.shape, shape, window, groups), out, True)
    return out
