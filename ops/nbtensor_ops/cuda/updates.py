"""Optimizer steps, each one launch and one pass over the weight, the gradient and the state."""

from collections.abc import Sequence
from typing import Annotated, Any

from nbtensor_ops.cuda.kernel import kernel, pack_for, packed, team_for
from nbtensor_ops.cuda.language import (
    Ids,
    PacksOut,
    Real,
    Reals,
    Role,
    WidePacksOut,
    WorkingPacks,
    computed_as,
    element,
    fold,
    lane_in,
    own_tasks,
    replaced,
    split,
    strided,
    team_tasks,
)
from nbtensor_ops.cuda.memory import empty, row_width
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import FLOATS, INT64
from nbtensor_ops.language import Constant, Formula
from nbtensor_ops.maths import fma
from nbtensor_ops.rounding import HALF_ROUNDINGS, rounding_for, unrounded
from nbtensor_ops.update_rules import HYPERPARAMETERS, STATE_COUNTS, clipped, rounding_key, row_adagrad

WideFlatOut = Annotated[Any, Role("buffer", "wide", writes=True)]
# The dtype, the pack and the rounding of each kind of weight.
_WEIGHTS = [*((*key, unrounded) for key in packed(FLOATS)), *((dtype, 1, rounded) for dtype, rounded in HALF_ROUNDINGS)]


@kernel([(*key, rule, states) for key in _WEIGHTS for rule, states in STATE_COUNTS.items()])
def _update(
    tasks: int, is_lazy: int, rows: Ids, width: int, grad: WorkingPacks, weight: PacksOut,
    s0: WidePacksOut, s1: WidePacksOut, s2: WidePacksOut, common: Reals, own: Reals, key: int,
    rounded: Formula, rule: Formula, states: Constant,
) -> None:  # fmt: skip
    for task in own_tasks(tasks):
        at = task
        if is_lazy:
            i, column = split(task, width)
            at = rows[i] * width + column
        w, g = weight[at], grad[task]
        v0, v1, v2 = s0[at] if states > 0 else w, s1[at] if states > 1 else w, s2[at] if states > 2 else w
        for k in range(len(w)):
            new = rule(w[k], g[k], v0[k], v1[k], v2[k], common + own)
            w, v0 = replaced(w, k, rounded(new[0], at * len(w) + k, key)), replaced(v0, k, new[1])
            v1, v2 = replaced(v1, k, new[2]), replaced(v2, k, new[3])
        weight[at] = w
        if states > 0:
            s0[at] = v0
        if states > 1:
            s1[at] = v1
        if states > 2:
            s2[at] = v2


def chosen_rows(rows: Buffer | None) -> tuple[bool, Buffer]:
    """Whether a step is lazy, and its rows, as a kernel takes them."""
    return (False, empty((0,), INT64)) if rows is None else (True, rows)


def update(
    rule: Formula, rows: Buffer | None, grad: Buffer, weight: Buffer, states: Sequence[Buffer], hyper: Sequence[float]
) -> None:
    """Apply `rule` in place: to the distinct `rows`, one for each row of `grad`, or else to all."""
    width = grad.size if rows is None else row_width(weight)
    # Stands for the states that the rule does not use.
    spare = states[0] if states else weight if weight.dtype.itemsize > 2 else empty((0,), computed_as(weight.dtype))
    pack, padded = pack_for(width, grad, weight, *states), (*states, spare, spare, spare)[:3]
    launch = _update[weight.dtype, pack, rounding_for(weight.dtype), rule, len(states)]
    numbers = hyper[:4], hyper[4:HYPERPARAMETERS], rounding_key(hyper)
    launch(grad.size // pack, *chosen_rows(rows), width // pack, grad, weight, *padded, *numbers)


@kernel(_WEIGHTS)
def _update_by_row(
    tasks: int, lanes: int, is_lazy: int, rows: Ids, width: int, grad: WorkingPacks, weight: PacksOut,
    history: WideFlatOut, lr: Real, wd: Real, rescale: Real, clip: Real, epsilon: Real, key: int, rounded: Formula,
) -> None:  # fmt: skip
    for i in team_tasks(tasks, lanes):
        row = rows[i] if is_lazy else i
        squares, count = element(history, 0), element(history, width * len(element(grad, 0)))
        for column in strided(lane_in(lanes), width, lanes):
            g = grad[i * width + column]
            for k in range(len(g)):
                scaled = clipped(rescale * g[k], clip)
                squares = fma(scaled, scaled, squares)
        # Only the lane that writes the history reads it: a shuffle does not order memory accesses.
        previous = history[row] if lane_in(lanes) == 0 else element(history, 0)
        total = fold(add, previous, lanes) + fold(add, squares, lanes) / count
        if lane_in(lanes) == 0:
            history[row] = total
        for column in strided(lane_in(lanes), width, lanes):
            w, g = weight[row * width + column], grad[i * width + column]
            for k in range(len(w)):
                new = row_adagrad(w[k], g[k], total, (lr, wd, rescale, clip, epsilon))
                w = replaced(w, k, rounded(new, (row * width + column) * len(w) + k, key))
            weight[row * width + column] = w


def update_by_row(rows: Buffer | None, grad: Buffer, weight: Buffer, history: Buffer, hyper: Sequence[float]) -> None:
    """Row-wise AdaGrad in place, with one element of `history` for each row. See `update`."""
    pack = pack_for(row_width(weight), grad, weight)
    width = row_width(weight) // pack
    launch = _update_by_row[weight.dtype, pack, rounding_for(weight.dtype)]
    launch(
        len(grad), team_for(width), *chosen_rows(rows), width, grad, weight, history, *hyper[:5], rounding_key(hyper)
    )
