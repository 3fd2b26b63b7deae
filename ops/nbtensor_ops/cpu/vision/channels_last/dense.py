"""Convolutions whose filters read many channels.

The output is cut into regions whose pixels all have the same taps on the input, so no sum meets the padding, and
the order of a pixel's terms depends on its place in the image alone. A tile is any six successive pixels of a
region, even from different images. A band of panels stays in the second-level cache while the tiles pass over it.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.vision.channels_last.tiles import (
    HALF,
    PIXELS,
    Finish,
    finish_tile,
    in_two_axes,
    prefetch_tile,
    repeated,
    spaced,
    start_tile,
    taps_on_input,
    with_defaults,
)
from nbtensor_ops.kernel import FLOAT32, INT64, kernel
from nbtensor_ops.language import Cube, Flat, FlatOut, IdRows, Ids, Number, Real, Rows, inline
from nbtensor_ops.launcher import producer
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import fma, like, where
from nbtensor_ops.simd import LANES, first_lanes, load, prefetch, register_count, splat
from nbtensor_ops.summation import TERMS_PER_BLOCK
from nbtensor_ops.windows import Window

# Blocks of terms are simply added up, which would drift in a deeper sum.
MAX_DEPTH = 256 * TERMS_PER_BLOCK
_WEIGHTS_PER_BAND = 40 << 10
_PRODUCTS_PER_CHUNK = 1 << 20


@inline
def _add_products(x: Flat, sources: Any, at: int, weights: Number, sums: Any, height: int) -> Any:
    s0, s1, s2, s3, s4, s5 = sums
    s0, s1 = fma(x[sources[0] + at], weights, s0), fma(x[sources[1] + at], weights, s1)
    s2, s3 = fma(x[sources[2] + at], weights, s2), fma(x[sources[3] + at], weights, s3)
    if height > 4:
        s4 = fma(x[sources[4] + at], weights, s4)
    if height > 5:
        s5 = fma(x[sources[5] + at], weights, s5)
    return s0, s1, s2, s3, s4, s5


@inline
def _lower_halves(sums: Any) -> Any:
    """Where a vector takes two registers, this lets the compiler drop the work on the second."""
    kept, zero = first_lanes(HALF), like(sums[0], 0)
    s0, s1, s2 = where(kept, sums[0], zero), where(kept, sums[1], zero), where(kept, sums[2], zero)
    return s0, s1, s2, where(kept, sums[3], zero), where(kept, sums[4], zero), where(kept, sums[5], zero)


@inline
def _add_term(x: Flat, sources: Any, at: int, w: Cube, term: int, sums: Any, height: int, width: int) -> Any:
    first, second = _add_products(x, sources, at, load(w, term * LANES, LANES), sums[0], height), sums[1]
    if width > LANES:
        second = _add_products(x, sources, at, load(w, (term + w.shape[1]) * LANES, LANES), second, height)
    return _lower_halves(first) if width == HALF else first, second


@inline
def _added(a: Any, b: Any) -> Any:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3], a[4] + b[4], a[5] + b[5]


@inline
def sum_taps(data: Any, filters: Any, taps: Any, sums: Any, height: int, width: int, is_long: bool) -> Any:
    """The sums of a tile for `width` filters: half a panel, one or two. A run is a series of adjacent terms."""
    (x, sources, x_at), (w, w_at) = data, filters
    rows, runs, length, stretch, x_row, x_run, w_row = taps
    zeros = repeated(splat(x, -0.0))  # adding this changes no number, not even a zero's sign
    totals, pending = (zeros, zeros), 0
    veil = len(x) >> 62  # 0, but unknown to the compiler, which would otherwise advance a pointer for each pixel
    for row in range(rows):
        for run in range(runs):
            done = 0
            while True:
                count = min(stretch, length - done) if is_long else length
                if is_long and pending + count > TERMS_PER_BLOCK:
                    totals = _added(totals[0], sums[0]), _added(totals[1], sums[1])
                    sums, pending = (zeros, zeros), 0
                source, term = x_at + row * x_row + run * x_run + done, w_at + row * w_row + run * length + done
                for k in range(0, count - 1, 2):
                    prefetch(x, 2 * sources[5] - sources[4] + source + PIXELS * k)  # about what the next tile reads
                    at = (source + k) ^ veil
                    sums = _add_term(x, sources, at, w, term + k, sums, height, width)
                    sums = _add_term(x, sources, at + 1, w, term + k + 1, sums, height, width)
                if count & 1:
                    sums = _add_term(x, sources, (source + count - 1) ^ veil, w, term + count - 1, sums, height, width)
                done, pending = done + count, pending + count
                if done == length:
                    break
    return (_added(totals[0], sums[0]), _added(totals[1], sums[1])) if is_long else sums


@inline
def _apply_panels(layer: Any, band: Any, tile: Any, taps: Any, height: int, is_long: bool) -> None:
    (x, w, panels, finish), (panel, stop, w_at), (sources, targets, count) = layer, band, tile
    while panel < stop:
        column, lanes, channel = panels[panel, 0], panels[panel, 1], panels[panel, 2]
        data, filters = (x, sources, channel), (w, panel * w.shape[1] + w_at)
        start = start_tile(finish[0], column, lanes)
        prefetch_tile(targets, column, finish)
        if register_count(x) >= 16 and panel + 1 < stop and panels[panel + 1, 2] == channel:
            more = panels[panel + 1, 1]
            starts = start, start_tile(finish[0], column + LANES, more)
            sums = sum_taps(data, filters, taps, starts, height, 2 * LANES, is_long)
            finish_tile(sums[1], targets, count, column + LANES, more, finish)
            panel += 1
        elif lanes <= HALF:
            sums = sum_taps(data, filters, taps, (start, start), height, HALF, is_long)
        else:
            sums = sum_taps(data, filters, taps, (start, start), height, LANES, is_long)
        finish_tile(sums[0], targets, count, column, lanes, finish)
        panel += 1


@inline
def _apply_band(layer: Any, band: Any, sources: Any, targets: Any, count: int, taps: Any) -> None:
    """`_apply_panels`, compiled for each case. Under four pixels would be no quicker, as each sum waits for itself."""
    if count == PIXELS and layer[1].shape[1] <= TERMS_PER_BLOCK:
        _apply_panels(layer, band, (sources, targets, PIXELS), taps, PIXELS, False)
    elif count == PIXELS:
        _apply_panels(layer, band, (sources, targets, PIXELS), taps, PIXELS, True)
    elif count == 5:
        _apply_panels(layer, band, (sources, targets, 5), taps, 5, True)
    else:
        _apply_panels(layer, band, (sources, targets, 4), taps, 4, True)


@inline
def _next_pixel(place: Any, extent: Any, steps: Ids, moves: bool) -> Any:
    """The `place` after this one in a region: its offsets in the input and the output, its row and its column."""
    (source, target, row, column), (height, width) = place, extent
    if not moves:
        return place
    if column + 1 < width:
        return source + steps[2], target + steps[5], row, column + 1
    source, target = source - column * steps[2], target - column * steps[5]
    if row + 1 < height:
        return source + steps[1], target + steps[4], row + 1, 0
    return source - row * steps[1] + steps[0], target - row * steps[4] + steps[3], 0, 0


@inline
def _take_tile(p0: Any, extent: Any, steps: Ids, count: int) -> Any:
    """The sources and targets of `count` pixels from a place on, and the next place. A short tile repeats its last."""
    if count == PIXELS and p0[3] + PIXELS < extent[1]:
        after = p0[0] + PIXELS * steps[2], p0[1] + PIXELS * steps[5], p0[2], p0[3] + PIXELS
        return spaced(p0[0], steps[2], PIXELS), spaced(p0[1], steps[5], PIXELS), after
    p1 = _next_pixel(p0, extent, steps, count > 1)
    p2 = _next_pixel(p1, extent, steps, count > 2)
    p3 = _next_pixel(p2, extent, steps, count > 3)
    p4 = _next_pixel(p3, extent, steps, count > 4)
    p5 = _next_pixel(p4, extent, steps, count > 5)
    sources, targets = (p0[0], p1[0], p2[0], p3[0], p4[0], p5[0]), (p0[1], p1[1], p2[1], p3[1], p4[1], p5[1])
    return sources, targets, _next_pixel(p5, extent, steps, True)


@kernel([FLOAT32])
def _convolve(
    lo: int, hi: int, x: Flat, w: Cube, terms: Rows, residual: Flat, slopes: Flat, low: Real, high: Real,
    regions: IdRows, steps: Ids, panels: IdRows, band_size: int, out: FlatOut,
) -> None:  # fmt: skip
    """The range counts the tiles of one band after another."""
    finish, tiles = (terms, residual, slopes, low, high, out), regions[len(regions) - 1, 1]
    while lo < hi:
        panel, tile, r = lo // tiles * band_size, lo % tiles, 0
        while regions[r, 1] <= tile:
            r += 1
        stop, extent = min(tile + hi - lo, regions[r, 1]), (regions[r, 4], regions[r, 5])
        band = panel, min(panel + band_size, len(panels)), regions[r, 8]
        taps = regions[r, 9], regions[r, 10], regions[r, 11], regions[r, 12], steps[6], steps[7], steps[8]
        least, taller, index = regions[r, 2], regions[r, 3], tile - regions[r, 0]
        pixel = index * least + min(index, taller)
        image, row, column = pixel // extent[1] // extent[0], pixel // extent[1] % extent[0], pixel % extent[1]
        source = regions[r, 6] + image * steps[0] + row * steps[1] + column * steps[2]
        place = source, regions[r, 7] + image * steps[3] + row * steps[4] + column * steps[5], row, column
        for i in range(index, index + stop - tile):
            count = least + (i < taller)
            sources, targets, place = _take_tile(place, extent, steps, count)
            _apply_band((x, w, panels, finish), band, sources, targets, count, taps)
        lo += stop - tile


def _intervals(length: int, count: int, taps: int, step: int, gap: int, pad: int) -> list[tuple[int, ...]]:
    """Along one axis, the outputs with the same taps: the first, how many, their first tap, and how many taps."""
    # An interval ends where a tap enters or leaves the input.
    ends = {min(max(-((tap * gap - pad - edge) // step), 0), count) for tap in range(taps) for edge in (0, length)}
    return [
        (first, stop - first, *taps_on_input(first * step - pad, length, taps, gap))
        for first, stop in itertools.pairwise(sorted({0, count, *ends}))
    ]


@functools.lru_cache(16)  # a layer is planned again for each operator that joins it
def _tables(shape: Shape, window: Window, out_size: Shape, filters: int, groups: int) -> tuple[Buffer, Buffer, Buffer]:
    """The `regions`, `steps` and `panels` of `_convolve`. None grows with the images."""
    (batch, height, width, channels), (_, stride, dilate, pad) = shape, window
    line, depth, share = width * channels, channels // groups, filters // groups
    steps = [height * line, stride[0] * line, stride[1] * channels]
    steps += [math.prod(out_size) * filters, out_size[1] * filters, filters]
    steps += [dilate[0] * line, dilate[1] * channels, window.kernel[1] * depth]
    regions, tiles = [], 0
    for down, across in itertools.product(*map(_intervals, (height, width), out_size, *window)):
        (row, rows, tap_row, tap_rows), (column, columns, tap_column, tap_columns) = down, across
        pixels = batch * rows * columns
        count = -(-pixels // PIXELS)
        source = row * steps[1] + tap_row * steps[6] - pad[0] * line
        source += column * steps[2] + tap_column * steps[7] - pad[1] * channels
        starts = source, row * steps[4] + column * filters, tap_row * steps[8] + tap_column * depth
        runs, length = (1, tap_columns * depth) if steps[7] == depth and tap_columns else (tap_columns, depth)
        taps = tap_rows, runs, length, -(-length // -(-length // TERMS_PER_BLOCK))
        regions.append((tiles, tiles + count, *divmod(pixels, count), rows, columns, *starts, *taps))
        tiles += count
    panels = [
        (group * share + first, min(LANES, share - first), group * depth)
        for group in range(groups)
        for first in range(0, share, LANES)
    ]
    return np.array(regions, INT64), np.array(steps, INT64), np.array(panels, INT64)


def prepare_dense(shape: Shape, window: Window, out_shape: Shape, groups: int, finish: Finish) -> Callable[..., Buffer]:
    """A function of data of `shape`, packed filters and the inputs of `finish`. No size may be zero."""
    filters, depth = out_shape[-1], math.prod(window.kernel) * shape[-1] // groups
    regions, steps, panels = _tables(*in_two_axes(shape, window, out_shape[1:-1]), filters, groups)
    bands = -(-len(panels) // max(_WEIGHTS_PER_BAND // (depth * LANES), 1))
    band_size = -(-len(panels) // bands)
    size, grain = -(-len(panels) // band_size) * int(regions[-1, 1]), _PRODUCTS_PER_CHUNK // (PIXELS * LANES)
    fixed = finish.low, finish.high, regions, steps, panels, band_size
    produce = producer(_convolve[FLOAT32], size, grain // (band_size * (depth + 8)) + 1, fixed, out_shape, FLOAT32)
    return with_defaults(produce, [(finish, filters)])
