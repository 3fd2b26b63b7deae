"""Softmax, its logarithm, and their gradients.

A `weigh` formula takes `(halves, scale)`, where `halves` are not positive, and gives a fixed multiple of
`exp(2 * halves * scale)`. Halves of scores are subtracted because their difference cannot overflow.
"""

import math
from typing import Any

import numpy as np

from nbtensor_ops import maths
from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.lines import FARTHEST_PREFETCH, Line, across_row, line_of, line_sum, line_tasks, row_line
from nbtensor_ops.cpu.memory import Buffer, cast
from nbtensor_ops.cpu.reductions import fold, padded
from nbtensor_ops.cpu.short_rows import SHORT, over_columns, whole_tiles
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import FLOAT32, FLOAT64, grain_for, kernel
from nbtensor_ops.language import Flat, FlatOut, Formula, Number, Real, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.layout import around
from nbtensor_ops.maths import fma, like, where
from nbtensor_ops.routines import AT_ONCE, Stage
from nbtensor_ops.simd import LANES, first_lanes, lane, load, prefetch, reinterpret, splat, store

# A tile's scores and results fit the first cache together.
_TILE_ELEMENTS = 2048
# The exponent field of the largest float32 weight, 2**32. With that head start, no weight need be subnormal.
_TOP_EXPONENT = 127 + 32
# Added to a float32, this leaves the nearest whole number plus `_TOP_EXPONENT` in the low bits.
_ROUNDER = 1.5 * 2**23 + _TOP_EXPONENT
_TWICE_LOG2_E = 2 / math.log(2)


@inline
def _larger(a: Number, b: Number) -> Number:
    """One instruction, which gives `b` if either is NaN."""
    return where(a > b, a, b)


@inline
def _float32_weights(halves: Number, scale: Real) -> Number:
    """Half the work of `exp`, which must allow for overflow and underflow. An exponent field of 0 gives 0."""
    rate = like(scale, scale * _TWICE_LOG2_E)
    halves = _larger(like(halves, like(scale, -_TOP_EXPONENT) / rate), halves)
    rounded = fma(halves, rate, _ROUNDER)
    rest = fma(halves, rate, _ROUNDER - rounded)
    # The polynomial of this degree that is nearest to 2**rest from -0.5 to 0.5, within 1e-7 of it.
    high = fma(fma(rest, 0.0013264733, 0.009671513), rest, 0.055507336)
    power = fma(fma(high, rest * rest, fma(rest, 0.24022242, 0.693147)), rest, 1)
    return power * reinterpret(power, reinterpret(np.int32(0), rounded) << 23)


@inline
def _float64_weights(halves: Number, scale: Real) -> Number:
    return maths.exp(halves * (scale + scale))


def _variant(dtype: DType) -> tuple[DType, Formula]:
    return dtype, _float64_weights if dtype == FLOAT64 else _float32_weights


_VARIANTS = [_variant(FLOAT32), _variant(FLOAT64)]


@inline
def _peaks(x: Flat, line: Line) -> Number:
    """These may miss a NaN, which reaches the result through the sum instead."""
    at, stop, step, width = line
    peaks = lowest = splat(x, -math.inf)
    while at < stop:
        count = min(stop - at, width)
        peaks, at = _larger(padded(load(x, at, count), count, lowest), peaks), at + step
    return peaks


@inline
def _halves(scores: Number, peak: Number) -> Number:
    return fma(scores, 0.5, peak * -0.5)


@inline
def _kept_weights(operands: Any, at: int, count: int) -> Number:
    """The terms of the denominator, which are kept in `out` if softmax itself is wanted."""
    x, out, peak, scale, logarithm, weigh, ahead = operands
    prefetch(x, at + ahead)
    prefetch(out, at if logarithm else at + ahead)
    weights = weigh(_halves(load(x, at, count), peak), scale)
    if not logarithm:
        store(out, at, count, weights)
    return padded(weights, count, like(weights, 0))


@inline
def _normalise(operands: Any, line: Line, totals: Number) -> None:
    """`totals` are as `_finished` gives them."""
    x, out, peak, scale, logarithm, _, _ = operands
    at, stop, step, width = line
    while at < stop:
        count = min(stop - at, width)
        if logarithm:
            results = fma(_halves(load(x, at, count), peak), scale + scale, -totals)
        else:
            results = load(out, at, count) * totals
        store(out, at, count, results)
        at += step


@inline
def _finished(totals: Number, scale: Real, logarithm: int, weigh: Formula) -> Number:
    """The reciprocals of sums of weights, or the logarithms of the sums of exponentials that they stand for."""
    return maths.log(totals / weigh(like(totals, 0), like(scale, 1))) if logarithm else 1 / totals


@kernel(_VARIANTS)
def _softmax_of_rows(
    lo: int, hi: int, x: Flat, length: int, scale: Real, logarithm: int, out: FlatOut, weigh: Formula
) -> None:
    """Each stage takes a tile of rows, whose latencies then overlap. A row's statistics are in one lane."""
    zero, tile = splat(x, 0), max(1, min(LANES, _TILE_ELEMENTS // length))
    ahead = min(tile * length, FARTHEST_PREFETCH)
    for first in range(lo, hi, tile):
        rows, peaks, totals = min(tile, hi - first), zero, zero
        for row in range(rows):
            peak = lane(fold(_larger, _peaks(x, row_line(first + row, length))), 0)
            peaks = where(first_lanes(row), peaks, splat(x, peak))
        for row in range(rows):
            operands = x, out, splat(x, lane(peaks, row)), scale, logarithm, weigh, ahead
            total = lane(fold(add, line_sum(_kept_weights, operands, row_line(first + row, length), zero)), 0)
            totals = where(first_lanes(row), totals, splat(x, total))
        totals = _finished(totals, scale, logarithm, weigh)
        for row in range(rows):
            operands = x, out, splat(x, lane(peaks, row)), scale, logarithm, weigh, ahead
            _normalise(operands, row_line(first + row, length), splat(x, lane(totals, row)))


@inline
def _raise_peaks(peaks: Number, scores: Number, _: int) -> Number:
    return _larger(scores, peaks)


@inline
def _add_weights(totals: Number, scores: Number, operands: Any) -> Number:
    peaks, scale, weigh = operands
    return totals + weigh(_halves(scores, peaks), scale)


@kernel(_VARIANTS)
def _softmax_of_short_rows(
    lo: int, hi: int, x: Flat, length: int, scale: Real, logarithm: int, out: FlatOut, weigh: Formula
) -> None:
    for first in range(lo, hi, LANES):
        rows, end = min(LANES, hi - first), hi * length
        peaks = over_columns(_raise_peaks, splat(x, -math.inf), 0, x, first, rows, length)
        totals = over_columns(_add_weights, splat(x, 0), (peaks, scale, weigh), x, first, rows, length)
        totals = _finished(totals, scale, logarithm, weigh)
        for row in range(rows):
            at, peak, total = (first + row) * length, splat(x, lane(peaks, row)), lane(totals, row)
            stop = at + length
            while at < stop:  # the next row overwrites what spills into it
                halves = _halves(load(x, at, end - at), peak)
                results = fma(halves, scale + scale, -total) if logarithm else weigh(halves, scale) * total
                store(out, at, end - at, results)
                at += LANES


@kernel(_VARIANTS)
def _softmax_of_columns(
    lo: int, hi: int, x: Flat, length: int, inner: int, scale: Real, logarithm: int, out: FlatOut, weigh: Formula
) -> None:
    for task in range(lo, hi):
        line = line_of(task, length, inner)
        operands = x, out, _peaks(x, line), scale, logarithm, weigh, LANES
        totals = line_sum(_kept_weights, operands, line, splat(x, 0))
        _normalise(operands, line, _finished(totals, scale, logarithm, weigh))


def softmax_into(on: Stage, out: Buffer, x: Buffer, axis: int, logarithm: bool, scale: float) -> None:
    """The steps of `softmax`, for float32 or float64."""
    (outer, length, inner), variant = around(x.shape, axis), _variant(x.dtype)
    if inner != 1:
        tasks = line_tasks(outer, length, inner, 4)
        on.launch(_softmax_of_columns[variant], *tasks, x, length, inner, scale, logarithm, out)
    elif length < SHORT:
        grain = whole_tiles(grain_for(4 * length + LANES))
        on.launch(_softmax_of_short_rows[variant], outer, grain, x, length, scale, logarithm, out)
    else:
        on.launch(_softmax_of_rows[variant], outer, grain_for(4 * length), x, length, scale, logarithm, out)


def softmax(x: Buffer, axis: int, logarithm: bool, scale: float = 1.0) -> Buffer:
    """Softmax, or its logarithm, of `x` times a positive `scale`, along `axis`."""
    if x.dtype == np.float16:  # the kernels keep their working in the result
        return cast(softmax(cast(x, FLOAT32), axis, logarithm, scale), x.dtype)
    out = empty(x.shape, x.dtype)
    softmax_into(AT_ONCE, out, x, axis, logarithm, scale)
    return out


@inline
def _shares(operands: Any, at: int, count: int) -> Number:
    grad, y, logarithm = operands
    return load(grad, at, count) if logarithm else load(grad, at, count) * load(y, at, count)


@kernel(_VARIANTS)
def _softmax_gradient(
    lo: int, hi: int, grad: Flat, y: Flat, length: int, inner: int, scale: Real, logarithm: int, out: FlatOut,
    weigh: Formula,
) -> None:  # fmt: skip
    zero, half = splat(y, 0), like(scale, 0.5)
    unit, ahead = 1 / weigh(zero, half), min(length, FARTHEST_PREFETCH) if inner == 1 else LANES
    for task in range(lo, hi):
        at, stop, step, width = line = line_of(task, length, inner)
        total = across_row(line_sum(_shares, (grad, y, logarithm), line, zero), inner)
        end = hi * length if inner == 1 else stop  # the next row overwrites what spills into it
        while at < stop:
            count = min(end - at, width)
            prefetch(grad, at + ahead)
            prefetch(y, at + ahead)
            heads, results = load(grad, at, count), load(y, at, count)
            slopes = fma(weigh(results, half) * unit, -total, heads) if logarithm else results * (heads - total)
            store(out, at, count, slopes * scale)
            at += step


def softmax_gradient_into(
    on: Stage, out: Buffer, grad: Buffer, y: Buffer, axis: int, logarithm: bool, scale: float
) -> None:
    """The steps of `softmax_gradient`."""
    (outer, length, inner), launch = around(y.shape, axis), _softmax_gradient[_variant(y.dtype)]
    on.launch(launch, *line_tasks(outer, length, inner, 3), grad, y, length, inner, scale, logarithm, out)


def softmax_gradient(grad: Buffer, y: Buffer, axis: int, logarithm: bool, scale: float) -> Buffer:
    """The gradient of the input of `softmax`, given that of its result `y`."""
    out = empty(y.shape, y.dtype)
    softmax_gradient_into(AT_ONCE, out, grad, y, axis, logarithm, scale)
    return out
