"""Optimizer steps, each one pass over the weight, the gradient and the state."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.lookup.grouping import NO_IDS
from nbtensor_ops.cpu.lookup.indexing import prefetch_row
from nbtensor_ops.cpu.memory import Buffer, row_width
from nbtensor_ops.cpu.reductions import fold
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import FLOAT32, FLOATS, Launch, grain_for, kernel
from nbtensor_ops.language import (
    Constant,
    Flat,
    FlatOut,
    Formula,
    Ids,
    Real,
    Rows,
    RowsOut,
    WideFlatOut,
    WideRowsOut,
    WorkingFlat,
    WorkingRows,
    inline,
)
from nbtensor_ops.maths import fma
from nbtensor_ops.rounding import HALF_ROUNDINGS, rounding_for, unrounded
from nbtensor_ops.simd import LANES, lane, load, prefetch, scalar, splat, store
from nbtensor_ops.update_rules import HYPERPARAMETERS, STATE_COUNTS, clipped, rounding_key, row_adagrad

_DENSE_SPAN = 1024
_ELEMENTS_AHEAD = 768
_NUMBERS_AHEAD = 48
_NO_STATE = np.empty(0, FLOAT32)


@inline
def _prefetch_tables(tables: Any, at: int, states: int) -> None:
    prefetch(tables[0], at)
    if states > 0:
        prefetch(tables[1], at)
    if states > 1:
        prefetch(tables[2], at)
    if states > 2:
        prefetch(tables[3], at)


@inline
def _update_numbers(
    lo: int, hi: int, rows: Ids, grad: Flat, tables: Any, h: Any, key: int, rule: Formula, states: int, rounded: Formula
) -> None:
    weight, s0, s1, s2 = tables
    for i in range(lo, hi):
        _prefetch_tables(tables, rows[min(i + _NUMBERS_AHEAD, len(rows) - 1)], states)
        at = rows[i]
        w = weight[at]
        new = rule(w, grad[i], s0[at] if states > 0 else w, s1[at] if states > 1 else w, s2[at] if states > 2 else w, h)
        weight[at] = rounded(new[0], at, key)
        if states > 0:
            s0[at] = new[1]
        if states > 1:
            s1[at] = new[2]
        if states > 2:
            s2[at] = new[3]


@inline
def _update_range(
    lo: int, hi: int, rows: Ids, grad: Flat, tables: Any, h: Any, key: int, rule: Formula, states: int, rounded: Formula
) -> None:
    """Ranges over `rows`, or without any over fixed spans of the whole weight."""
    weight, s0, s1, s2 = tables
    width = weight.shape[1] if len(rows) else _DENSE_SPAN
    if width == 1:
        _update_numbers(lo, hi, rows, grad, tables, h, key, rule, states, rounded)
        return
    distance = 2 + _ELEMENTS_AHEAD // (width + LANES)
    for i in range(lo, hi):
        start, count, ahead = i * width, min(width, grad.size - i * width), i * width + _ELEMENTS_AHEAD
        if len(rows):
            start, ahead = rows[i] * width, rows[min(i + distance, len(rows) - 1)] * width
        if width % LANES:  # the row may end in one more cache line
            _prefetch_tables(tables, ahead + width - 1, states)
        for j in range(0, count, LANES):
            # Spread among the arithmetic, prefetches do not queue for the memory.
            _prefetch_tables(tables, ahead + j, states)
            at, n = start + j, count - j
            w = load(weight, at, n)
            v0, v1 = load(s0, at, n) if states > 0 else w, load(s1, at, n) if states > 1 else w
            w, v0, v1, v2 = rule(w, load(grad, i * width + j, n), v0, v1, load(s2, at, n) if states > 2 else w, h)
            store(weight, at, n, rounded(w, at, key))
            if states > 0:
                store(s0, at, n, v0)
            if states > 1:
                store(s1, at, n, v1)
            if states > 2:
                store(s2, at, n, v2)


@kernel([(dtype, rule, states) for dtype in FLOATS for rule, states in STATE_COUNTS.items()])
def _update(
    lo: int, hi: int, rows: Ids, grad: Flat, weight: RowsOut, s0: RowsOut, s1: RowsOut, s2: RowsOut,
    lr: Real, wd: Real, rescale: Real, clip: Real, a: Real, b: Real, c: Real, d: Real,
    rule: Formula, states: Constant,
) -> None:  # fmt: skip
    h = lr, wd, rescale, clip, a, b, c, d
    _update_range(lo, hi, rows, grad, (weight, s0, s1, s2), h, 0, rule, states, unrounded)


@kernel([(dtype, *rule, rounded) for dtype, rounded in HALF_ROUNDINGS for rule in STATE_COUNTS.items()])
def _update_half(
    lo: int, hi: int, rows: Ids, grad: WorkingFlat, weight: RowsOut, s0: WideRowsOut, s1: WideRowsOut, s2: WideRowsOut,
    lr: Real, wd: Real, rescale: Real, clip: Real, a: Real, b: Real, c: Real, d: Real, key: float,
    rule: Formula, states: Constant, rounded: Formula,
) -> None:  # fmt: skip
    h = lr, wd, rescale, clip, a, b, c, d
    _update_range(lo, hi, rows, grad, (weight, s0, s1, s2), h, int(key), rule, states, rounded)


def step_kernel(rule: Formula, weight: Any, states: Sequence[Any], hyper: Sequence[Any]) -> tuple[Launch, Any]:
    """The kernel of a step on buffers or on a recording's places, and its arguments after the weight."""
    dtype: DType = weight.dtype
    if rule is row_adagrad:
        if dtype.itemsize > 2:
            return _update_by_row[dtype], (*states, *hyper[:5])
        return _update_half_by_row[dtype, rounding_for(dtype)], (*states, *hyper[:5], rounding_key(hyper))
    if dtype.itemsize > 2:
        return _update[dtype, rule, len(states)], (*(*states, weight, weight, weight)[:3], *hyper[:HYPERPARAMETERS])
    arguments = *(*states, _NO_STATE, _NO_STATE, _NO_STATE)[:3], *hyper[:HYPERPARAMETERS], rounding_key(hyper)
    return _update_half[dtype, rule, len(states), rounding_for(dtype)], arguments


def update(
    rule: Formula, rows: Buffer | None, grad: Buffer, weight: Buffer, states: Sequence[Buffer], hyper: Sequence[float]
) -> None:
    """Apply `rule` in place: to the distinct `rows`, one for each row of `grad`, or else to all."""
    if rows is None:
        rows, size, grain = NO_IDS, -(-grad.size // _DENSE_SPAN), 16
    else:
        size, grain = len(rows), grain_for(2 * row_width(weight) + 16)
    launch, arguments = step_kernel(rule, weight, states, hyper)
    launch(size, grain, rows, grad, weight, *arguments)


@inline
def _update_rows(
    lo: int, hi: int, rows: Ids, grad: Rows, weight: RowsOut, history: FlatOut, h: Any, key: int, rounded: Formula
) -> None:
    rescale, clip = h[2], h[3]
    width = weight.shape[1]
    for i in range(lo, hi):
        row = rows[i] if len(rows) else i
        if len(rows):
            prefetch_row(weight, rows[min(i + 6, len(rows) - 1)])
        squares = splat(grad, 0)
        for j in range(0, width, LANES):
            g = clipped(rescale * load(grad, (i, j), width - j), clip)
            squares = fma(g, g, squares)
        total = history[row] + lane(fold(add, squares), 0) / scalar(grad, width)
        history[row] = total
        for j in range(0, width, LANES):
            w, g = load(weight, (row, j), width - j), load(grad, (i, j), width - j)
            store(weight, (row, j), width - j, rounded(row_adagrad(w, g, total, h), row * width + j, key))


@kernel()
def _update_by_row(
    lo: int, hi: int, rows: Ids, grad: Rows, weight: RowsOut, history: FlatOut,
    lr: Real, wd: Real, rescale: Real, clip: Real, epsilon: Real,
) -> None:  # fmt: skip
    _update_rows(lo, hi, rows, grad, weight, history, (lr, wd, rescale, clip, epsilon), 0, unrounded)


@kernel(HALF_ROUNDINGS)
def _update_half_by_row(
    lo: int, hi: int, rows: Ids, grad: WorkingRows, weight: RowsOut, history: WideFlatOut,
    lr: Real, wd: Real, rescale: Real, clip: Real, epsilon: Real, key: float, rounded: Formula,
) -> None:  # fmt: skip
    _update_rows(lo, hi, rows, grad, weight, history, (lr, wd, rescale, clip, epsilon), int(key), rounded)


def update_by_row(rows: Buffer | None, grad: Buffer, weight: Buffer, history: Buffer, hyper: Sequence[float]) -> None:
    """Row-wise AdaGrad in place, with one element of `history` for each row. See `update`."""
    launch, arguments = step_kernel(row_adagrad, weight, [history], hyper)
    launch(len(grad), grain_for(2 * row_width(weight) + 16), NO_IDS if rows is None else rows, grad, weight, *arguments)
