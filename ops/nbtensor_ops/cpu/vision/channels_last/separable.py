"""A depthwise convolution, the 1x1 one after it, and perhaps a 1x1 one before it, in one pass.

The images between them are the largest in such a network, and moving them to and from memory takes longer than
the arithmetic. Here only a ring of a few rows exists. The sums are those of the separate kernels, bit for bit.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.vision.channels_last.dense import sum_taps
from nbtensor_ops.cpu.vision.channels_last.depthwise import (
    DILATE,
    KERNEL,
    OUT_SIZE,
    SIZE,
    axes_table,
    convolve_row,
    taps_at,
)
from nbtensor_ops.cpu.vision.channels_last.tiles import (
    HALF,
    PIXELS,
    Finish,
    finish_tile,
    prefetch_tile,
    spaced,
    start_tile,
    with_defaults,
)
from nbtensor_ops.kernel import FLOAT32, kernel
from nbtensor_ops.language import Cube, Flat, FlatOut, IdRows, Real, Rows, inline
from nbtensor_ops.launcher import empty, get_num_threads
from nbtensor_ops.layout import Shape
from nbtensor_ops.simd import LANES, load, store
from nbtensor_ops.summation import TERMS_PER_BLOCK
from nbtensor_ops.windows import Window

# The weights and the ring must fit in the second-level cache together.
_CACHED_ELEMENTS = 96 << 10
# A shorter row cannot fill its tiles.
_LEAST_COLUMNS = 8
_LEAST_ROWS, _AMPLE_ROWS = 4, 28
_NO_LAYER = (np.zeros(0, FLOAT32),) * 4


@inline
def _multiply_row(x: Flat, source: int, pixels: int, w: Cube, target: int, finish: Any, is_far: bool) -> None:
    """A 1x1 convolution of adjacent pixels. `is_far` says that the output is not in the cache yet."""
    depth, filters = w.shape[1], finish[0].shape[1]
    taps = 1, 1, depth, depth, 0, 0, 0
    while pixels:
        count = (pixels - 1) // ((pixels - 1) // PIXELS + 1) + 1 if pixels < 3 * PIXELS else PIXELS  # even at the end
        data, targets = (x, spaced(source, depth, count), 0), spaced(target, filters, count)
        for panel in range(len(w)):
            column, weights = panel * LANES, (w, panel * depth)
            start = start_tile(finish[0], column, filters - column)
            if is_far:
                prefetch_tile(targets, column, finish)
            if filters - column <= HALF:
                sums = sum_taps(data, weights, taps, (start, start), PIXELS, HALF, False)[0]
            elif count == PIXELS:
                sums = sum_taps(data, weights, taps, (start, start), PIXELS, LANES, False)[0]
            elif count == 5:
                sums = sum_taps(data, weights, taps, (start, start), 5, LANES, False)[0]
            else:
                sums = sum_taps(data, weights, taps, (start, start), 4, LANES, False)[0]
            finish_tile(sums, targets, count, column, filters - column, finish)
        source, target, pixels = source + count * depth, target + count * filters, pixels - count


@kernel([FLOAT32])
def _convolve(
    lo: int, hi: int, x: Flat,
    w0: Cube, terms0: Rows, residual0: Flat, slopes0: Flat,
    w1: Cube, terms1: Rows, residual1: Flat, slopes1: Flat,
    w2: Cube, terms2: Rows, residual2: Flat, slopes2: Flat,
    low0: Real, high0: Real, low1: Real, high1: Real, low2: Real, high2: Real,
    axes: IdRows, rows: int, parts: int, scratch: FlatOut, scratch_again: Flat, out: FlatOut,
) -> None:  # fmt: skip
    """Each of the `parts` of the output's `rows` has its own share of `scratch`: the ring, and then one more row.

    Reading that as `scratch_again` gives all three layers buffers of the same types, so their code is typed once.
    """
    first = terms0, residual0, slopes0, low0, high0, scratch
    middle = terms1, residual1, slopes1, low1, high1, scratch
    last = terms2, residual2, slopes2, low2, high2, out
    (height, width), out_width = (axes[SIZE, 0], axes[SIZE, 1]), axes[OUT_SIZE, 1]
    line, span = width * terms1.shape[1], (axes[KERNEL, 0] - 1) * axes[DILATE, 0] + 1
    for part in range(lo, hi):
        ring, done = part * (len(scratch) // parts), 0
        for row in range(rows * part // parts, rows * (part + 1) // parts):
            top, tap_row, tap_rows = taps_at(axes, 0, row % axes[OUT_SIZE, 0])
            image = row // axes[OUT_SIZE, 0] * height
            for y in range(max(top, done - image), top + (tap_rows - 1) * axes[DILATE, 0] + 1):
                target, done = ring + y % span * line, image + y + 1
                if len(w0):
                    _multiply_row(x, (image + y) * width * w0.shape[1], width, w0, target, first, False)
                else:
                    for at in range(0, line, LANES):
                        store(scratch, target + at, line - at, load(x, (image + y) * line + at, line - at))
            data, result = (scratch_again, ring, top % span * line, span * line), ring + span * line
            convolve_row(data, w1, axes, tap_row, tap_rows, result, middle)
            _multiply_row(scratch_again, result, out_width, w2, row * out_width * terms2.shape[1], last, True)


def _scratch_size(wide: Shape, window: Window, out_shape: Shape) -> int:
    return -(-(window.spans()[0] * wide[-2] + out_shape[-2]) * wide[-1] // LANES) * LANES


def pays_to_join(depth: int, wide: Shape, window: Window, out_shape: Shape) -> bool:
    """Whether to use this kernel. `wide` is the depthwise layer's input, made from `depth` channels, or 0 if given."""
    if max(depth, wide[-1]) > TERMS_PER_BLOCK or window.dilate[0] > 1 or out_shape[2] < _LEAST_COLUMNS:
        return False
    held = (depth + out_shape[-1]) * wide[-1] + _scratch_size(wide, window, out_shape)
    return held <= _CACHED_ELEMENTS < 2 * math.prod(wide)


def prepare_separable(
    shape: Shape, window: Window, channels: int, out_shape: Shape, finishes: Sequence[Finish]
) -> Callable[..., Buffer]:
    """A function of data of `shape` and the other inputs of two or three layers.

    There are two spatial axes, the rows have no dilation, and only the last layer may have a residual.
    """
    wide, rows, launch = (*shape[:-1], channels), math.prod(out_shape[:-2]), _convolve[FLOAT32]
    axes, size = axes_table(wide, window, out_shape), _scratch_size(wide, window, out_shape)
    bounds = [bound for finish in (Finish(), *finishes)[-3:] for bound in (finish.low, finish.high)]
    missing = _NO_LAYER if len(finishes) == 2 else ()

    def run(x: Buffer, *inputs: Buffer) -> Buffer:
        # Each part computes some rows of its neighbour's again, but several for a thread even out their speeds.
        threads = get_num_threads()
        parts = min(threads * min(rows // (threads * _AMPLE_ROWS) or 1, 4), rows // _LEAST_ROWS or 1)
        scratch, out = empty((parts * size,), FLOAT32), empty(out_shape, FLOAT32)
        launch(parts, 1, x, *missing, *inputs, *bounds, axes, rows, parts, scratch, scratch, out)
        return out

    return with_defaults(run, list(zip(finishes, (channels, channels, out_shape[-1])[-len(finishes) :], strict=True)))
