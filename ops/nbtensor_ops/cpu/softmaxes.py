"""Softmax, its logarithm, and their gradients."""

import math
from typing import Any

import numpy as np

from nbtensor_ops import maths
from nbtensor_ops.cpu.lines import Line, across_row, line_of, line_sum, line_tasks, row_line
from nbtensor_ops.cpu.memory import Buffer, cast
from nbtensor_ops.cpu.reductions import fold, padded
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import FLOAT32, grain_for, kernel
from nbtensor_ops.language import Flat, FlatOut, Number, Real, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.layout import around
from nbtensor_ops.maths import fma, like, where
from nbtensor_ops.simd import LANES, first_lanes, lane, load, splat, store

# A tile's scores and results fit the first cache together.
_TILE_ELEMENTS = 2048


@inline
def _larger(a: Number, b: Number) -> Number:
    """One instruction, as it may drop a NaN. That reaches the result through the sum instead."""
    return where(a > b, a, b)


@inline
def _peaks(x: Flat, line: Line) -> Number:
    at, stop, step, width = line
    peaks = lowest = splat(x, -math.inf)
    while at < stop:
        count = min(stop - at, width)
        peaks, at = _larger(padded(load(x, at, count), count, lowest), peaks), at + step
    return peaks


@inline
def _exponents(scores: Number, peak: Number, scale: Real) -> Number:
    """`(scores - peak) * scale`. The difference of halves cannot overflow."""
    return fma(scores, 0.5, peak * -0.5) * (scale + scale)


@inline
def _weights(operands: Any, at: int, count: int) -> Number:
    """The terms of the denominator, which are kept in `out` if softmax itself is wanted."""
    x, out, peak, scale, logarithm = operands
    weights = maths.exp(_exponents(load(x, at, count), peak, scale))
    if not logarithm:
        store(out, at, count, weights)
    return padded(weights, count, like(weights, 0))


@inline
def _factors(totals: Number, logarithm: int) -> Number:
    return maths.log(totals) if logarithm else 1 / totals


@inline
def _finish(operands: Any, line: Line, factor: Number) -> None:
    x, out, peak, scale, logarithm = operands
    at, stop, step, width = line
    while at < stop:
        count = min(stop - at, width)
        results = _exponents(load(x, at, count), peak, scale) - factor if logarithm else load(out, at, count) * factor
        store(out, at, count, results)
        at += step


@kernel()
def _softmax_of_rows(lo: int, hi: int, x: Flat, length: int, scale: Real, logarithm: int, out: FlatOut) -> None:
    """Each stage takes a tile of rows, whose latencies then overlap. A row's statistics are in one lane."""
    zero, tile = splat(x, 0), max(1, min(LANES, _TILE_ELEMENTS // length))
    # Short rows would leave most lanes of `exp` idle, so it takes their tile as a whole.
    packs = length < 2 * LANES and length != LANES
    for first in range(lo, hi, tile):
        rows, peaks, totals = min(tile, hi - first), zero, zero
        end = (first + rows) * length
        for row in range(rows):
            line = row_line(first + row, length)
            peak = splat(x, lane(fold(_larger, _peaks(x, line)), 0))
            peaks = where(first_lanes(row), peaks, peak)
            if packs:
                for at in range(line[0], line[1], LANES):  # the next row overwrites what spills into it
                    store(out, at, end - at, _exponents(load(x, at, end - at), peak, scale))
        if packs:
            for at in range(first * length, end, LANES):
                store(out, at, end - at, maths.exp(load(out, at, end - at)))
        for row in range(rows):
            line = row_line(first + row, length)
            if packs:
                total = load(out, line[0], length)
                if length > LANES:
                    total += load(out, line[0] + LANES, length - LANES)
            else:
                total = line_sum(_weights, (x, out, splat(x, lane(peaks, row)), scale, logarithm), line, zero)
            totals = where(first_lanes(row), totals, splat(x, lane(fold(add, total), 0)))
        factors = _factors(totals, logarithm)
        for row in range(rows):
            operands = x, out, splat(x, lane(peaks, row)), scale, logarithm
            _finish(operands, row_line(first + row, length), splat(x, lane(factors, row)))


@kernel()
def _softmax_of_columns(
    lo: int, hi: int, x: Flat, length: int, inner: int, scale: Real, logarithm: int, out: FlatOut
) -> None:
    for task in range(lo, hi):
        line = line_of(task, length, inner)
        operands = x, out, _peaks(x, line), scale, logarithm
        _finish(operands, line, _factors(line_sum(_weights, operands, line, splat(x, 0)), logarithm))


def softmax(x: Buffer, axis: int, logarithm: bool, scale: float = 1.0) -> Buffer:
    """Softmax, or its logarithm, of `x` times a positive `scale`, along `axis`."""
    if x.dtype == np.float16:  # the kernels keep their working in the result
        return cast(softmax(cast(x, FLOAT32), axis, logarithm, scale), x.dtype)
    (outer, length, inner), out = around(x.shape, axis), empty(x.shape, x.dtype)
    if inner == 1 and length:
        _softmax_of_rows[x.dtype](outer, grain_for(4 * (length + LANES)), x, length, scale, logarithm, out)
    else:
        _softmax_of_columns[x.dtype](*line_tasks(outer, length, inner, 4), x, length, inner, scale, logarithm, out)
    return out


@inline
def _shares(operands: Any, at: int, count: int) -> Number:
    grad, y, logarithm = operands
    return load(grad, at, count) if logarithm else load(grad, at, count) * load(y, at, count)


@kernel()
def _softmax_gradient(
    lo: int, hi: int, grad: Flat, y: Flat, length: int, inner: int, scale: Real, logarithm: int, out: FlatOut
) -> None:
    for task in range(lo, hi):
        at, stop, step, width = line = line_of(task, length, inner)
        total = across_row(line_sum(_shares, (grad, y, logarithm), line, splat(y, 0)), inner)
        while at < stop:
            count = min(stop - at, width)
            heads, results = load(grad, at, count), load(y, at, count)
            slopes = heads - maths.exp(results) * total if logarithm else results * (heads - total)
            store(out, at, count, slopes * scale)
            at += step


def softmax_gradient(grad: Buffer, y: Buffer, axis: int, logarithm: bool, scale: float) -> Buffer:
    """The gradient of the input of `softmax`, given that of its result `y`."""
    (outer, length, inner), out = around(y.shape, axis), empty(y.shape, y.dtype)
    _softmax_gradient[y.dtype](*line_tasks(outer, length, inner, 3), grad, y, length, inner, scale, logarithm, out)
    return out
