"""Optimizer steps, each one pass over the weight, the gradient and the state."""

from collections.abc import Sequence
from typing import Annotated, Any

from nbtensor_ops.cpu.lookup.grouping import NO_IDS
from nbtensor_ops.cpu.lookup.indexing import prefetch_row
from nbtensor_ops.cpu.memory import Buffer, row_width
from nbtensor_ops.cpu.reductions import fold
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import FLOATS, grain_for, kernel
from nbtensor_ops.language import Argument, Constant, Flat, FlatOut, Formula, Ids, Real, Rows, RowsOut, inline
from nbtensor_ops.maths import fma
from nbtensor_ops.simd import LANES, lane, load, prefetch, scalar, splat, store
from nbtensor_ops.update_rules import STATE_COUNTS, clipped, row_adagrad

_DENSE_SPAN = 1024
_ELEMENTS_AHEAD = 768
_NUMBERS_AHEAD = 48

# The state of a float16 weight.
WideFlatOut = Annotated[Any, Argument("float32", 1, writes=True)]
WideRowsOut = Annotated[Any, Argument("float32", 2, writes=True)]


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
def _update_numbers(lo: int, hi: int, rows: Ids, grad: Flat, tables: Any, h: Any, rule: Formula, states: int) -> None:
    weight, s0, s1, s2 = tables
    for i in range(lo, hi):
        _prefetch_tables(tables, rows[min(i + _NUMBERS_AHEAD, len(rows) - 1)], states)
        at = rows[i]
        new = rule(weight[at], grad[i], s0[at], s1[at], s2[at], h)
        weight[at] = new[0]
        if states > 0:
            s0[at] = new[1]
        if states > 1:
            s1[at] = new[2]
        if states > 2:
            s2[at] = new[3]


@inline
def _update_range(lo: int, hi: int, rows: Ids, grad: Flat, tables: Any, h: Any, rule: Formula, states: int) -> None:
    """Ranges over `rows`, or without any over fixed spans of the whole weight."""
    weight, s0, s1, s2 = tables
    width = weight.shape[1] if len(rows) else _DENSE_SPAN
    if width == 1:
        _update_numbers(lo, hi, rows, grad, tables, h, rule, states)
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
            w, v0, v1, v2 = rule(
                load(weight, at, n), load(grad, i * width + j, n), load(s0, at, n), load(s1, at, n), load(s2, at, n), h
            )
            store(weight, at, n, w)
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
    _update_range(lo, hi, rows, grad, (weight, s0, s1, s2), (lr, wd, rescale, clip, a, b, c, d), rule, states)


@kernel(())
def _update_half(
    lo: int, hi: int, rows: Ids, grad: Flat, weight: RowsOut, s0: WideRowsOut, s1: WideRowsOut, s2: WideRowsOut,
    lr: Real, wd: Real, rescale: Real, clip: Real, a: Real, b: Real, c: Real, d: Real,
    rule: Formula, states: Constant,
) -> None:  # fmt: skip
    _update_range(lo, hi, rows, grad, (weight, s0, s1, s2), (lr, wd, rescale, clip, a, b, c, d), rule, states)


def update(
    rule: Formula, rows: Buffer | None, grad: Buffer, weight: Buffer, states: Sequence[Buffer], hyper: Sequence[float]
) -> None:
    """Apply `rule` in place: to the distinct `rows`, one for each row of `grad`, or else to all."""
    if rows is None:
        rows, size, grain = NO_IDS, -(-grad.size // _DENSE_SPAN), 16
    else:
        size, grain = len(rows), grain_for(2 * row_width(weight) + 16)
    spare = states[0] if states else weight  # stands for the states that the rule does not use
    launch = (_update if spare.itemsize == weight.itemsize else _update_half)[weight.dtype, rule, len(states)]
    launch(size, grain, rows, grad, weight, *(*states, spare, spare, spare)[:3], *hyper)


@inline
def _update_rows(lo: int, hi: int, rows: Ids, grad: Rows, weight: RowsOut, history: FlatOut, h: Any) -> None:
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
            store(weight, (row, j), width - j, row_adagrad(w, g, total, h))


@kernel()
def _update_by_row(
    lo: int, hi: int, rows: Ids, grad: Rows, weight: RowsOut, history: FlatOut,
    lr: Real, wd: Real, rescale: Real, clip: Real, epsilon: Real,
) -> None:  # fmt: skip
    _update_rows(lo, hi, rows, grad, weight, history, (lr, wd, rescale, clip, epsilon))


@kernel(())
def _update_half_by_row(
    lo: int, hi: int, rows: Ids, grad: Rows, weight: RowsOut, history: WideFlatOut,
    lr: Real, wd: Real, rescale: Real, clip: Real, epsilon: Real,
) -> None:  # fmt: skip
    _update_rows(lo, hi, rows, grad, weight, history, (lr, wd, rescale, clip, epsilon))


def update_by_row(rows: Buffer | None, grad: Buffer, weight: Buffer, history: Buffer, hyper: Sequence[float]) -> None:
    """Row-wise AdaGrad in place, with one element of `history` for each row. See `update`."""
    grain = grain_for(2 * row_width(weight) + 16)
    launch = (_update_by_row if history.itemsize == weight.itemsize else _update_half_by_row)[weight.dtype]
    launch(len(grad), grain, NO_IDS if rows is None else rows, grad, weight, history, *hyper[:5])
