"""Convolution, its transpose and its weight gradient, as direct kernels on the layout of `sliding`.

All take float32 or float64. Data is (batch, channels, *spatial), and a weight is
(filters, channels / groups, *window.kernel). Filter `f` belongs to group `f // (filters / groups)`,
and reads that group's run of channels. A weight with a single tap may stand for every tap of a larger window.

Padding is left out of every sum. The tiles multiply by its zeros instead, which differs only where that gives NaN,
so `direct` computes such elements again.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from nbtensor_ops.cpu.linalg.gemm import add_products
from nbtensor_ops.cpu.memory import Buffer, cast, copy, row_width
from nbtensor_ops.cpu.reductions import fold, reduce
from nbtensor_ops.cpu.vision.direct import is_finite, sum_directly
from nbtensor_ops.cpu.vision.sliding import Sweep, sweep_of
from nbtensor_ops.cpu.vision.tables import remembered
from nbtensor_ops.direct_windows import convolution_geometry, data_element, output_element, weight_element
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import FLOAT64, FLOATS, grain_for, kernel
from nbtensor_ops.language import Constant, Cube, CubeOut, Flat, IdRows, Ids, Number, Rows, inline
from nbtensor_ops.launcher import empty, zeros
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import fma
from nbtensor_ops.simd import lane, load, register_count, splat, store
from nbtensor_ops.windows import Window

# The register tiles: filters by two vectors of outputs, and for the weight gradient filters by taps.
_TILE_FILTERS = 8
_TILE_SIDE = 4
# The weight gradient is summed in blocks of this many vectors, which stay in the cache.
_VECTORS_PER_BLOCK = 96
_MAX_PARTIAL_SUMS = 1 << 21
# A float32 sum drifts as it grows, so these bound how many terms one register takes. Wide layers pay for shorter
# runs with a pass over the output for each, and so have the larger bound.
_MOST_VECTORS_PER_BLOCK = 4096
_TAPS_PER_RUN = 1 << 10
_MOST_TILE_TAPS = 1 << 15
# Each phase of a transposed convolution is a call of its own.
_MOST_PHASES = 4096
_BYTES_PER_PHASE = 1024

Four = tuple[Number, Number, Number, Number]


@inline
def _has_room(x: Cube) -> bool:
    """Whether the sums of a whole tile stay in registers. If not, it is computed in quarters."""
    return register_count(x) >= 32


@inline
def _start(bias: Flat, row: int) -> Number:
    return splat(bias, bias[row]) if len(bias) else splat(bias, 0)


@inline
def _four_starts(bias: Flat, first: int, last: int) -> Four:
    low = _start(bias, min(first, last)), _start(bias, min(first + 1, last))
    return low + (_start(bias, min(first + 2, last)), _start(bias, min(first + 3, last)))  # noqa: RUF005


@inline
def _four_weights(weight: Rows, first: int, last: int, tap: int) -> Four:
    low = weight[min(first, last), tap], weight[min(first + 1, last), tap]
    return low + (weight[min(first + 2, last), tap], weight[min(first + 3, last), tap])  # noqa: RUF005


@inline
def _store_four(out: CubeOut, image: int, first: int, last: int, vectors: IdRows, vector: int, sums: Four) -> None:
    for k in range(4):
        if first + k <= last:
            store(out, (image, first + k, vectors[vector, 1]), vectors[vector, 2], sums[k])


@inline
def _convolve_tile(inputs: Any, origin: int, image: int, first: int, last: int, left: int, right: int) -> None:
    """The filters from `first` at two vectors of outputs, or without room, four of them at the left one."""
    x, weight, bias, offsets, vectors, out = inputs
    at_a, count_a = origin + vectors[left, 0], vectors[left, 2]
    at_b, count_b = origin + vectors[right, 0], vectors[right, 2]
    a_low = b_low = _four_starts(bias, first, last)
    a_high = b_high = _four_starts(bias, first + 4, last)
    for tap in range(len(offsets)):
        a, low = load(x, at_a + offsets[tap], count_a), _four_weights(weight, first, last, tap)
        a_low = add_products(a, low, a_low)
        if _has_room(x):
            b, high = load(x, at_b + offsets[tap], count_b), _four_weights(weight, first + 4, last, tap)
            b_low = add_products(b, low, b_low)
            a_high, b_high = add_products(a, high, a_high), add_products(b, high, b_high)
    _store_four(out, image, first, last, vectors, left, a_low)
    if _has_room(x):
        _store_four(out, image, first, last, vectors, right, b_low)
        _store_four(out, image, first + 4, last, vectors, left, a_high)
        _store_four(out, image, first + 4, last, vectors, right, b_high)


@kernel()
def _convolve_tiles(
    lo: int, hi: int, x: Cube, weight: Rows, bias: Flat, offsets: Ids, vectors: IdRows, groups: int, out: CubeOut
) -> None:
    """A tile that overhangs repeats its last filter or vector."""
    filters, channels = len(weight) // groups, x.shape[1] // groups
    tiles, pairs = (filters + _TILE_FILTERS - 1) // _TILE_FILTERS, (len(vectors) + 1) // 2
    inputs = x, weight, bias, offsets, vectors, out
    for task in range(lo, hi):
        rest, tile = divmod(task, tiles)
        rest, pair = divmod(rest, pairs)
        image, group = divmod(rest, groups)
        first, last = group * filters + tile * _TILE_FILTERS, group * filters + filters - 1
        left, right = 2 * pair, min(2 * pair + 1, len(vectors) - 1)
        origin = rest * channels * x.shape[2]
        for vector in range(left, left + 1 if _has_room(x) else right + 1):
            for row in range(first, min(first + _TILE_FILTERS, last + 1), _TILE_FILTERS if _has_room(x) else 4):
                _convolve_tile(inputs, origin, image, row, last, vector, right)


@kernel()
def _convolve_planes(
    lo: int, hi: int, x: Cube, weight: Rows, bias: Flat, offsets: Ids, vectors: IdRows, groups: int, out: CubeOut
) -> None:
    """One filter at a time, for groups with too few to fill a tile, as in a depthwise convolution."""
    filters, channels = len(weight) // groups, x.shape[1] // groups
    for plane in range(lo, hi):
        image, row = divmod(plane, len(weight))
        origin = plane // filters * channels * x.shape[2]
        for left in range(0, len(vectors), 2):
            right = min(left + 1, len(vectors) - 1)
            at_a, count_a = origin + vectors[left, 0], vectors[left, 2]
            at_b, count_b = origin + vectors[right, 0], vectors[right, 2]
            sum_a = sum_b = _start(bias, row)
            for tap in range(len(offsets)):
                sum_a = fma(weight[row, tap], load(x, at_a + offsets[tap], count_a), sum_a)
                sum_b = fma(weight[row, tap], load(x, at_b + offsets[tap], count_b), sum_b)
            store(out, (image, row, vectors[left, 1]), count_a, sum_a)
            store(out, (image, row, vectors[right, 1]), count_b, sum_b)


def _sum_taps(sweep: Sweep, grids: Buffer, weight: Buffer, bias: Buffer | None, offsets: Buffer, groups: int) -> Buffer:
    """Result planes from the taps at `offsets`."""
    batch, filters, taps, vectors = len(grids), len(weight), len(offsets), len(sweep.vectors)
    out, is_thin = empty((batch, filters, sweep.result_size), grids.dtype), filters // groups <= 2
    if taps > (_TAPS_PER_RUN if is_thin else _MOST_TILE_TAPS):
        total, weight = zeros(out.shape, FLOAT64), weight.reshape(filters, taps)
        for start in range(0, taps, _TAPS_PER_RUN):
            run = slice(start, start + _TAPS_PER_RUN)
            part = _sum_taps(sweep, grids, copy(weight[:, run]), None if start else bias, offsets[run], groups)
            with np.errstate(all="ignore"):
                total += part
        return cast(total, out.dtype)
    arguments = grids, weight, empty((0,), out.dtype) if bias is None else bias, offsets, sweep.vectors, groups, out
    if is_thin:
        _convolve_planes[out.dtype](batch * filters, grain_for(4 * taps * vectors), *arguments)
    else:
        tiles = batch * groups * -(-vectors // 2) * -(-filters // groups // _TILE_FILTERS)
        _convolve_tiles[out.dtype](tiles, grain_for(16 * taps), *arguments)
    return out


def convolve(x: Buffer, weight: Buffer, bias: Buffer | None, window: Window, groups: int, out_size: Shape) -> Buffer:
    """`out[n, f, o] = bias[f] + sum(weight[f, c, k] * x[n, group's channel c, position of tap k at o])`.

    The result is (batch, filters, *out_size), with no size of 0 in `out_size`.
    """
    shape = (len(x), len(weight), *out_size)
    sweep = sweep_of(x.shape[2:], window, out_size, weight.shape[1]) if weight.shape[2:] == window.kernel else None
    if sweep is None:
        out = empty(shape, x.dtype)
    else:
        out = sweep.trim(_sum_taps(sweep, sweep.grids(x), weight, bias, sweep.offsets, groups)).reshape(shape)
        # A weight that spoils the result is not finite, and nor is the result: reading the smaller will do.
        if not sweep.meets_padding or (out.size < weight.size and is_finite(out)) or is_finite(weight):
            return out
    sizes = convolution_geometry(x.shape, shape, weight.shape, window, groups)
    return sum_directly(output_element, x, weight, bias, sizes, out, only_nan=sweep is not None)


class _Phase(NamedTuple):
    """Every stride-th output of a transposed convolution, which is a plain one with some taps reversed."""

    outputs: tuple[slice, ...]
    size: Shape
    taps: tuple[slice, ...]
    window: Window


@remembered(lambda phases: len(phases) * _BYTES_PER_PHASE)
def _phases(window: Window, out_size: Shape) -> list[_Phase] | None:
    """The phases that any tap reaches, unless there are too many."""
    if window.phase_count() > _MOST_PHASES:
        return None
    axes = []
    for size, period, kernel_size, stride, dilate, pad in zip(out_size, window.periods(), *window, strict=True):
        choices = []
        for first in range(min(kernel_size, period)):
            start, taps = (first * dilate - pad) % stride, range(first, kernel_size, period)
            if start < size:
                outputs, backwards = slice(start, None, stride), slice(taps[-1], None, -period)
                plain = len(taps), 1, dilate * period // stride, (taps[-1] * dilate - start - pad) // stride
                choices.append((outputs, len(range(start, size, stride)), backwards, *plain))
        axes.append(choices)
    fields = [list(zip(*choice, strict=True)) for choice in itertools.product(*axes)]
    return [_Phase(outputs, size, taps, Window(*plain)) for outputs, size, taps, *plain in fields]


def convolve_transposed(
    y: Buffer, weight: Buffer, bias: Buffer | None, window: Window, groups: int, out_size: Shape
) -> Buffer:
    """The adjoint of `convolve` in its data: `y` has a plane for each filter, and the result one for each channel.

    The result is (batch, channels, *out_size). It starts as `bias[channel]` or zero, and each
    `weight[f, c, k] * y[n, f, o]` is added at the position of tap `k` at `o`, unless that is padding.
    """
    filters, channels = len(weight) // groups, weight.shape[1]
    swapped = weight.reshape(groups, filters, *weight.shape[1:]).swapaxes(1, 2)

    def compute(phase: _Phase) -> Buffer:
        taps = copy(swapped[:, :, :, *phase.taps]).reshape(groups * channels, filters, *phase.window.kernel)
        return convolve(y, taps, bias, phase.window, groups, phase.size)

    shape = (len(y), groups * channels, *out_size)
    phases = _phases(window, out_size) if weight.shape[2:] == window.kernel else None
    if phases is None:
        sizes = convolution_geometry(shape, y.shape, weight.shape, window, groups)
        return sum_directly(data_element, y, weight, bias, sizes, empty(shape, y.dtype))
    if phases and phases[0].size == out_size:
        return compute(phases[0])
    has_gaps = len(phases) < math.prod(window.stride)
    out = (zeros if has_gaps and bias is None else empty)(shape, y.dtype)
    if has_gaps and bias is not None:
        out[...] = bias.reshape(len(bias), *[1] * len(out_size))
    for phase in phases:
        out[:, :, *phase.outputs] = compute(phase)
    return out


@inline
def _store_sums(out: CubeOut, block: int, row: int, last: int, tap: int, width: int, sums: Four) -> None:
    for k in range(4):
        if row <= last and k < width and tap + k < out.shape[2]:
            out[block, row, tap + k] = lane(fold(add, sums[k]), 0)


@inline
def _correlate_tile(inputs: Any, block: int, group: int, first: int, tap: int, height: int, width: int) -> None:
    """One block's sums for `height` filters from `first` and `width` taps from `tap`."""
    x, y, offsets, vectors, groups, out = inputs
    last, end = (group + 1) * (y.shape[1] // groups) - 1, len(offsets) - 1
    tap0, tap1 = offsets[tap], offsets[min(tap + 1, end)]
    tap2, tap3 = offsets[min(tap + 2, end)], offsets[min(tap + 3, end)]
    total, zero = len(x) * len(vectors), splat(x, 0)
    sums0 = sums1 = sums2 = sums3 = (zero, zero, zero, zero)
    start, stop = block * total // len(out), (block + 1) * total // len(out)
    for image in range(start // len(vectors), (stop - 1) // len(vectors) + 1):
        origin, before = (image * groups + group) * (x.shape[1] // groups) * x.shape[2], image * len(vectors)
        for vector in range(max(start - before, 0), min(stop - before, len(vectors))):
            at, target, count = origin + vectors[vector, 0], vectors[vector, 1], vectors[vector, 2]
            values = (
                load(x, at + tap0, count),
                load(x, at + tap1, count),
                load(x, at + tap2, count) if width > 2 else zero,
                load(x, at + tap3, count) if width > 2 else zero,
            )
            sums0 = add_products(load(y, (image, first, target), count), values, sums0)
            if height > 1:
                sums1 = add_products(load(y, (image, min(first + 1, last), target), count), values, sums1)
            if height > 2:
                sums2 = add_products(load(y, (image, min(first + 2, last), target), count), values, sums2)
                sums3 = add_products(load(y, (image, min(first + 3, last), target), count), values, sums3)
    _store_sums(out, block, first, last, tap, width, sums0)
    if height > 1:
        _store_sums(out, block, first + 1, last, tap, width, sums1)
    if height > 2:
        _store_sums(out, block, first + 2, last, tap, width, sums2)
        _store_sums(out, block, first + 3, last, tap, width, sums3)


@kernel([(dtype, height) for dtype in FLOATS for height in (1, _TILE_SIDE)])
def _correlate_blocks(
    lo: int, hi: int, x: Cube, y: Cube, offsets: Ids, vectors: IdRows, groups: int, out: CubeOut, height: Constant
) -> None:
    """`out[block]` is the weight gradient from one share of the batch's vectors. Tiles have `height` filters."""
    filters, inputs = y.shape[1] // groups, (x, y, offsets, vectors, groups, out)
    across, down = (len(offsets) - 1) // _TILE_SIDE + 1, (filters + height - 1) // height
    for task in range(lo, hi):
        rest, column = divmod(task, across)
        rest, tile = divmod(rest, down)
        block, group = divmod(rest, groups)
        first, first_tap = group * filters + tile * height, column * _TILE_SIDE
        if height == 1 or _has_room(x):
            _correlate_tile(inputs, block, group, first, first_tap, height, _TILE_SIDE)
            continue
        for tap in range(first_tap, min(first_tap + _TILE_SIDE, len(offsets)), 2):
            for row in range(first, min(first + height, (group + 1) * filters), 2):
                _correlate_tile(inputs, block, group, row, tap, 2, 2)


def _correlate(sweep: Sweep, x: Buffer, y: Buffer, groups: int) -> Buffer:
    filters, taps, vectors = y.shape[1], len(sweep.offsets), len(x) * len(sweep.vectors)
    blocks = min(vectors // _VECTORS_PER_BLOCK, _MAX_PARTIAL_SUMS // (filters * taps))
    blocks = max(blocks, -(-vectors // _MOST_VECTORS_PER_BLOCK))
    height = 1 if filters == groups else _TILE_SIDE
    tiles = blocks * groups * -(-filters // groups // height) * -(-taps // _TILE_SIDE)
    out = empty((blocks, filters, taps), x.dtype)
    arguments = sweep.grids(x), sweep.widen(y), sweep.offsets, sweep.vectors, groups, out
    _correlate_blocks[x.dtype, height](tiles, grain_for(16 * vectors // blocks), *arguments)
    return out if blocks == 1 else reduce(add, out, (0,))


def convolve_weight_gradient(x: Buffer, y: Buffer, window: Window, groups: int) -> Buffer:
    """The adjoint of `convolve` in its weight, whose shape the result has. `y` is shaped like the output.

    `out[f, c, k] = sum(y[n, f, o] * x[n, group's channel c, position of tap k at o])` over `n` and `o`.
    """
    shape = (y.shape[1], x.shape[1] // groups, *window.kernel)
    if not (len(x) and row_width(x) and row_width(y)):
        return zeros(shape, x.dtype)
    sweep = sweep_of(x.shape[2:], window, y.shape[2:], shape[1])
    if sweep is None:
        out = empty(shape, x.dtype)
    else:
        out = _correlate(sweep, x, y, groups).reshape(shape)
        suspects = (out,) if out.size < x.size + y.size else (x, y)
        if not (sweep.meets_padding or sweep.has_surplus) or all(map(is_finite, suspects)):
            return out
        # A sum that is truly NaN stops at the term that makes it so, and so the images that may hold one go first.
        order = sorted(range(len(x)), key=lambda image: is_finite(x[image]) and is_finite(y[image]))
        x, y = x[order], y[order]
    sizes = convolution_geometry(x.shape, y.shape, shape, window, groups)
    return sum_directly(weight_element, x, y, None, sizes, out, only_nan=sweep is not None)
