"""The parts of optimizer steps that are more than a rule for one element: lengths, and noise. See `updates`."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from nbtensor_ops import random_bits, update_rules
from nbtensor_ops.cpu.lookup.grouping import NO_IDS
from nbtensor_ops.cpu.memory import Buffer, row_width
from nbtensor_ops.cpu.reductions import fold
from nbtensor_ops.cpu.sampling import FIRST_PLACES, Places, digits_of, places_from
from nbtensor_ops.dtypes import HALVES, computing_dtype
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import FLOAT32, FLOAT64, FLOATS, grain_for, kernel
from nbtensor_ops.language import Argument, Constant, Flat, FlatOut, Formula, Ids, Real, WorkingFlat, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.maths import fma
from nbtensor_ops.rounding import HALF_ROUNDINGS, rounding_for, unrounded
from nbtensor_ops.simd import LANES, convert, lane, load, prefetch, splat, store

_SPAN = 4096
_ROWS_AHEAD = 4
# Brings any float64 whose square overflows or vanishes into range.
_RESCUE = 2.0**600

WideFlat = Annotated[Any, Argument("float32", 1)]
SumsOut = Annotated[Any, Argument("float64", 2, writes=True)]


def _as_rows(rows: Buffer | None, weight: Buffer) -> tuple[Buffer, int]:
    """The ids and the width of the rows to step. Without ids, they are consecutive spans."""
    return (NO_IDS, _SPAN) if rows is None else (rows, max(row_width(weight), 1))


@inline
def _row_start(rows: Ids, i: int, width: int) -> int:
    return (rows[min(i, len(rows) - 1)] if len(rows) else i) * width


@inline
def _add_squares(
    lo: int, hi: int, rows: Ids, width: int, tables: Any, h: Any, scale: float, sums: SumsOut, direction: Formula
) -> None:
    """Ranges over groups of rows, each with about a span of elements and a column of `sums`."""
    grad, weight, s0, s1 = tables
    group = max(_SPAN // width, 1)
    for task in range(lo, hi):
        of_weight = of_direction = splat(sums, 0)
        for i in range(task * group, min((task + 1) * group, (len(grad) + width - 1) // width)):
            start, count = _row_start(rows, i, width), min(width, len(grad) - i * width)
            ahead = _row_start(rows, i + _ROWS_AHEAD, width) if len(rows) else start + _SPAN // 8
            for j in range(0, count, LANES):
                prefetch(weight, ahead + j)
                prefetch(s0, ahead + j)
                prefetch(s1, ahead + j)
                at, n = start + j, count - j
                w = load(weight, at, n)
                step = direction(w, load(grad, i * width + j, n), load(s0, at, n), load(s1, at, n), h)
                wide_weight, wide_step = convert(sums, w) * scale, convert(sums, step) * scale
                of_weight, of_direction = (
                    fma(wide_weight, wide_weight, of_weight),
                    fma(wide_step, wide_step, of_direction),
                )
        sums[0, task], sums[1, task] = lane(fold(add, of_weight), 0), lane(fold(add, of_direction), 0)


@kernel([(dtype, direction) for dtype in FLOATS for direction in update_rules.DIRECTIONS])
def _squares(
    lo: int, hi: int, rows: Ids, width: int, grad: Flat, weight: Flat, s0: Flat, s1: Flat, scale: float, sums: SumsOut,
    lr: Real, wd: Real, rescale: Real, clip: Real, a: Real, b: Real, c: Real, d: Real, direction: Formula,
) -> None:  # fmt: skip
    h = lr, wd, rescale, clip, a, b, c, d
    _add_squares(lo, hi, rows, width, (grad, weight, s0, s1), h, scale, sums, direction)


@kernel([(dtype, update_rules.lamb_direction) for dtype in HALVES])
def _half_squares(
    lo: int, hi: int, rows: Ids, width: int, grad: WorkingFlat, weight: Flat, s0: WideFlat, s1: WideFlat, scale: float,
    sums: SumsOut, lr: Real, wd: Real, rescale: Real, clip: Real, a: Real, b: Real, c: Real, d: Real,
    direction: Formula,
) -> None:  # fmt: skip
    h = lr, wd, rescale, clip, a, b, c, d
    _add_squares(lo, hi, rows, width, (grad, weight, s0, s1), h, scale, sums, direction)


def step_lengths(
    direction: Formula, rows: Buffer | None, grad: Buffer, weight: Buffer, states: Sequence[Buffer],
    hyper: Sequence[float],
) -> tuple[float, float]:  # fmt: skip
    """The norms of the part of `weight` that `update` would step, and of one of `DIRECTIONS` there. Writes nothing."""
    (rows, width), (s0, s1) = _as_rows(rows, weight), states or (weight, weight)
    launch = (_squares if s0.itemsize == weight.itemsize else _half_squares)[weight.dtype, direction]
    tasks = -(-grad.size // (max(_SPAN // width, 1) * width))
    sums = empty((2, tasks), FLOAT64)

    def lengths(scale: float) -> list[float]:
        launch(tasks, 4, rows, width, grad, weight, s0, s1, scale, sums, *hyper[: update_rules.HYPERPARAMETERS])
        with np.errstate(over="ignore"):
            return [math.sqrt(total) / scale for total in sums.sum(1).tolist()]

    found = lengths(1)
    for at, length in enumerate(found if weight.dtype == FLOAT64 else ()):
        if length < 2.0**-450 or length == math.inf:
            found[at] = lengths(_RESCUE if length < 1 else 1 / _RESCUE)[at]
    return found[0], found[1]


@kernel(
    [*((dtype, unrounded, digits_of(dtype)) for dtype in FLOATS), *((*x, digits_of(FLOAT32)) for x in HALF_ROUNDINGS)]
)
def _langevin(
    lo: int, hi: int, rows: Ids, width: int, grad: WorkingFlat, weight: FlatOut, key: int, first_draw: int,
    places: Places, lr: Real, wd: Real, rescale: Real, clip: Real, deviation: Real, rounding_key: int,
    rounded: Formula, digits: Constant,
) -> None:  # fmt: skip
    for i in range(lo, hi):
        start, count = _row_start(rows, i, width), min(width, len(grad) - i * width)
        ahead = _row_start(rows, i + _ROWS_AHEAD, width)
        for j in range(0, count, LANES):
            prefetch(weight, ahead + j)
            w, g = load(weight, start + j, count - j), load(grad, i * width + j, count - j)
            noise = random_bits.normal(w, key, places_from(places, first_draw + i * width + j), digits)
            new = update_rules.langevin(w, g, noise, (lr, wd, rescale, clip, deviation))
            store(weight, start + j, count - j, rounded(new, start + j, rounding_key))


def langevin_step(
    rows: Buffer | None, grad: Buffer, weight: Buffer, key: int, first_draw: int, hyper: Sequence[float]
) -> None:
    """`update` by the rule `langevin`. Element `n` of `grad` has the normal draw `first_draw + n` of `key` as noise."""
    rows, width = _as_rows(rows, weight)
    launch = _langevin[weight.dtype, rounding_for(weight.dtype), digits_of(computing_dtype(weight.dtype))]
    count, grain = -(-grad.size // width), grain_for(4 * max(width, LANES))
    launch(
        count,
        grain,
        rows,
        width,
        grad,
        weight,
        key,
        first_draw,
        FIRST_PLACES,
        *hyper[:5],
        update_rules.rounding_key(hyper),
    )
