"""Softmax, its logarithm, and their gradients. A team takes each line along the axis."""

import math

from nbtensor_ops import maths
from nbtensor_ops.cuda.kernel import FLOATS, kernel, team_for
from nbtensor_ops.cuda.language import Flat, FlatOut, Real, element, fold, lane_in, split, strided, team_tasks
from nbtensor_ops.cuda.memory import empty
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.formulas import add, maximum
from nbtensor_ops.language import Constant, Number, inline
from nbtensor_ops.layout import around
from nbtensor_ops.maths import like
from nbtensor_ops.summation import settle_when_due

_VARIANTS = [(dtype, logarithm) for dtype in FLOATS for logarithm in (False, True)]


@inline
def _own_share(task: int, lanes: int, length: int, inner: int) -> range:
    outer, column = split(task, inner)
    return strided((outer * length + lane_in(lanes)) * inner + column, (outer + 1) * length * inner, lanes * inner)


@inline
def _exponent(score: Number, peak: Number, scale: Number) -> Number:
    """`(score - peak) * scale`. The difference of halves cannot overflow."""
    return (score * like(score, 0.5) - peak * like(score, 0.5)) * (scale + scale)


@kernel(_VARIANTS)
def _softmax(
    tasks: int, lanes: int, x: Flat, out: FlatOut, length: int, inner: int, scale: Real, logarithm: Constant
) -> None:
    for task in team_tasks(tasks, lanes):
        own = _own_share(task, lanes, length, inner)
        peak, total, recent, pending = element(x, -math.inf), element(x, 0), element(x, 0), 0
        for at in own:
            peak = maximum(peak, x[at])
        peak = fold(maximum, peak, lanes)
        for at in own:
            total, recent, pending = settle_when_due(total, recent + maths.exp(_exponent(x[at], peak, scale)), pending)
        total = fold(add, total + recent, lanes)
        for at in own:
            exponent = _exponent(x[at], peak, scale)
            out[at] = exponent - maths.log(total) if logarithm else maths.exp(exponent) / total


def softmax(x: Buffer, axis: int, logarithm: bool, scale: float = 1.0) -> Buffer:
    """Softmax, or its logarithm, of `x` times a positive `scale`, along `axis`."""
    (outer, length, inner), out = around(x.shape, axis), empty(x.shape, x.dtype)
    _softmax[x.dtype, logarithm](outer * inner, team_for(length, inner), x, out, length, inner, scale)
    return out


@kernel(_VARIANTS)
def _softmax_gradient(
    tasks: int, lanes: int, grad: Flat, y: Flat, out: FlatOut, length: int, inner: int, scale: Real, logarithm: Constant
) -> None:
    for task in team_tasks(tasks, lanes):
        own = _own_share(task, lanes, length, inner)
        total, recent, pending = element(y, 0), element(y, 0), 0
        for at in own:
            share = grad[at] if logarithm else grad[at] * y[at]
            total, recent, pending = settle_when_due(total, recent + share, pending)
        total = fold(add, total + recent, lanes)
        for at in own:
            out[at] = (grad[at] - maths.exp(y[at]) * total if logarithm else y[at] * (grad[at] - total)) * scale


def softmax_gradient(grad: Buffer, y: Buffer, axis: int, logarithm: bool, scale: float) -> Buffer:
    """The gradient of the input of `softmax`, given that of its result `y`."""
    (outer, length, inner), out = around(y.shape, axis), empty(y.shape, y.dtype)
    _softmax_gradient[y.dtype, logarithm](outer * inner, team_for(length, inner), grad, y, out, length, inner, scale)
    return out
