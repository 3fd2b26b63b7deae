"""The parts of optimizer steps that are more than a rule for one element: lengths, and noise. See `updates`."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from nbtensor_ops import maths, random_bits, update_rules
from nbtensor_ops.cuda.kernel import FLOATS, kernel
from nbtensor_ops.cuda.language import (
    Flat,
    FlatOut,
    Ids,
    Real,
    Reals,
    Role,
    WorkingFlat,
    computed_as,
    element,
    own_tasks,
    split,
    strided,
)
from nbtensor_ops.cuda.memory import empty, row_width, to_host
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.updates import WideFlatOut, chosen_rows
from nbtensor_ops.dtypes import BFLOAT16
from nbtensor_ops.kernel import FLOAT32, FLOAT64
from nbtensor_ops.language import Formula, inline
from nbtensor_ops.random_bits import STRIDE
from nbtensor_ops.rounding import HALF_ROUNDINGS, rounding_for, unrounded

_TERMS_PER_THREAD = 16

WideFlat = Annotated[Any, Role("buffer", "wide")]


@inline
def _place_in_table(position: int, is_lazy: int, rows: Ids, width: int) -> int:
    if not is_lazy:
        return position
    i, column = split(position, width)
    at: int = rows[i] * width + column
    return at


@kernel([*itertools.product(FLOATS, update_rules.DIRECTIONS), (BFLOAT16, update_rules.lamb_direction)])
def _lengths(
    tasks: int, size: int, is_lazy: int, rows: Ids, width: int, grad: WorkingFlat, weight: Flat, s0: WideFlat,
    s1: WideFlat, has_states: int, lengths: WideFlatOut, common: Reals, own: Reals, direction: Formula,
) -> None:  # fmt: skip
    """Each thread measures a few elements. `hypot` cannot overflow on the way, and so needs no float64."""
    for task in own_tasks(tasks):
        of_weight = of_direction = element(lengths, 0)
        for position in strided(task, size, tasks):
            at = _place_in_table(position, is_lazy, rows, width)
            w = weight[at]
            step = direction(w, grad[position], s0[at] if has_states else w, s1[at] if has_states else w, common + own)
            of_weight, of_direction = maths.hypot(of_weight, w), maths.hypot(of_direction, step)
        lengths[task], lengths[tasks + task] = of_weight, of_direction


def step_lengths(
    direction: Formula, rows: Buffer | None, grad: Buffer, weight: Buffer, states: Sequence[Buffer],
    hyper: Sequence[float],
) -> tuple[float, float]:  # fmt: skip
    """The norms of the part of `weight` that `update` would step, and of one of `DIRECTIONS` there. Writes nothing."""
    if not grad.size:
        return 0.0, 0.0
    tasks, wide = -(-grad.size // _TERMS_PER_THREAD), computed_as(weight.dtype)
    lengths, (s0, s1) = empty((2, tasks), wide), states or [empty((0,), wide)] * 2
    where = *chosen_rows(rows), row_width(weight)
    _lengths[weight.dtype, direction](
        tasks,
        grad.size,
        *where,
        grad,
        weight,
        s0,
        s1,
        bool(states),
        lengths,
        hyper[:4],
        hyper[4 : update_rules.HYPERPARAMETERS],
    )
    if tasks > 1:
        return step_lengths(update_rules.raw_gradient, None, lengths[1:], lengths[:1], (), hyper)
    of_weight, of_direction = to_host(lengths).ravel().tolist()
    return of_weight, of_direction


@kernel([(*key, random_bits.normal) for key in ((FLOAT32, unrounded), (FLOAT64, unrounded), *HALF_ROUNDINGS)])
def _langevin(
    tasks: int, is_lazy: int, rows: Ids, width: int, grad: WorkingFlat, weight: FlatOut, key: int, first_draw: int,
    digits: int, lr: Real, wd: Real, rescale: Real, clip: Real, deviation: Real, rounding_key: int,
    rounded: Formula, draw: Formula,
) -> None:  # fmt: skip
    for task in own_tasks(tasks):
        at = _place_in_table(task, is_lazy, rows, width)
        noise = draw(lr, key, np.uint64(first_draw + task) * STRIDE, digits)
        new = update_rules.langevin(weight[at], grad[task], noise, (lr, wd, rescale, clip, deviation))
        weight[at] = rounded(new, at, rounding_key)


def langevin_step(
    rows: Buffer | None, grad: Buffer, weight: Buffer, key: int, first_draw: int, hyper: Sequence[float]
) -> None:
    """`update` by the rule `langevin`. Element `n` of `grad` has the normal draw `first_draw + n` of `key` as noise."""
    launch = _langevin[weight.dtype, rounding_for(weight.dtype), random_bits.normal]
    numbers = np.finfo(computed_as(weight.dtype)).nmant + 1, *hyper[:5], update_rules.rounding_key(hyper)
    launch(grad.size, *chosen_rows(rows), row_width(weight), grad, weight, key, first_draw, *numbers)
