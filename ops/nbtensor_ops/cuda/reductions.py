"""Reductions, softmax and ordering along axes. Every sum has a fixed order."""

import math
from collections.abc import Callable

import numpy as np

from nbtensor_ops import maths
from nbtensor_ops.backend import DType
from nbtensor_ops.cuda.elementwise import is_narrow
from nbtensor_ops.cuda.kernel import DTYPES, FLOATS, kernel, team_for
from nbtensor_ops.cuda.language import Flat, FlatOut, IdsOut, Real, element, fold, lane_in, split, strided, team_tasks
from nbtensor_ops.cuda.memory import cast, copy, empty
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.runtime.device import current
from nbtensor_ops.formulas import add, maximum, minimum, multiply
from nbtensor_ops.kernel import FLOAT32, INT64
from nbtensor_ops.language import Constant, Formula
from nbtensor_ops.layout import Shape, around, runs_of_axes
from nbtensor_ops.summation import settle_when_due

_REDUCERS = (add, multiply, maximum, minimum)
_WIDE = [dtype for dtype in DTYPES if not is_narrow(dtype)]


@kernel([(dtype, formula) for dtype in _WIDE if dtype != np.float16 for formula in _REDUCERS])
def _reduce_spans(
    tasks: int, lanes: int, x: Flat, out: FlatOut, neutral: Real, length: int, inner: int, span: int, spans: int,
    combine: Formula,
) -> None:  # fmt: skip
    for task in team_tasks(tasks, lanes):
        line, column = split(task, inner)
        outer, part = split(line, spans)
        total = neutral
        for i in strided(part * span + lane_in(lanes), min(part * span + span, length), lanes):
            total = combine(total, x[(outer * length + i) * inner + column])
        total = fold(combine, total, lanes)
        if lane_in(lanes) == 0:
            out[task] = total


def reduce(formula: Formula, x: Buffer, axes: tuple[int, ...]) -> Buffer:
    """Combine the sorted `axes` of `x` with add, multiply, maximum or minimum, leaving them size 1."""
    if not axes:
        return copy(x)
    if x.dtype == np.float16 or is_narrow(x.dtype):
        return cast(reduce(formula, cast(x, FLOAT32 if x.dtype.kind == "f" else INT64), axes), x.dtype)
    low, high = (-math.inf, math.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    shape, neutral = x.shape, (0, 1, low, high)[_REDUCERS.index(formula)]
    for start, stop in runs_of_axes(shape, axes):
        (outer, length, inner), spans = around(shape, start, stop), 0
        while spans != 1:
            lanes = team_for(length, inner)
            span = lanes * current().span
            spans = -(-length // span) or 1
            out = empty((outer, spans, inner), x.dtype)
            _reduce_spans[x.dtype, formula](out.size, lanes, x, out, neutral, length, inner, span, spans)
            x, length = out, spans
        shape = (*shape[:start], *[1] * (stop - start), *shape[stop:])
    return x.reshape(shape)


def prepare_reduce(
    formula: Formula, shape: Shape, dtype: DType, axes: tuple[int, ...], new_shape: Shape
) -> Callable[[Buffer], Buffer]:
    """`reduce` and a reshape."""
    return lambda x: reduce(formula, x, axes).reshape(new_shape)


@kernel([(dtype, logarithm) for dtype in FLOATS for logarithm in (False, True)])
def _softmax(tasks: int, lanes: int, x: Flat, out: FlatOut, length: int, inner: int, logarithm: Constant) -> None:
    for task in team_tasks(tasks, lanes):
        outer, column = split(task, inner)
        own = strided((outer * length + lane_in(lanes)) * inner + column, (outer + 1) * length * inner, lanes * inner)
        peak, total, recent, pending = element(x, -math.inf), element(x, 0), element(x, 0), 0
        for at in own:
            peak = maximum(peak, x[at])
        peak = fold(maximum, peak, lanes)
        for at in own:
            total, recent, pending = settle_when_due(total, recent + maths.exp(x[at] - peak), pending)
        total = fold(add, total + recent, lanes)
        for at in own:
            out[at] = x[at] - peak - maths.log(total) if logarithm else maths.exp(x[at] - peak) / total


def softmax(x: Buffer, axis: int, logarithm: bool) -> Buffer:
    """Softmax, or its logarithm, along `axis`."""
    (outer, length, inner), out = around(x.shape, axis), empty(x.shape, x.dtype)
    _softmax[x.dtype, logarithm](outer * inner, team_for(length, inner), x, out, length, inner)
    return out


@kernel([(dtype, formula) for dtype in _WIDE for formula in (maximum, minimum)])
def _arg_extreme(tasks: int, lanes: int, x: Flat, out: IdsOut, length: int, inner: int, combine: Formula) -> None:
    for task in team_tasks(tasks, lanes):
        outer, column = split(task, inner)
        start = outer * length * inner + column
        best, first = x[start], length
        for i in strided(lane_in(lanes), length, lanes):
            best = combine(best, x[start + i * inner])
        best = fold(combine, best, lanes)
        for i in strided(lane_in(lanes), length, lanes):
            value = x[start + i * inner]
            if value == best or value != value:
                first = min(first, i)
        first = fold(minimum, first, lanes)
        if lane_in(lanes) == 0:
            out[task] = first


def arg_extreme(x: Buffer, axis: int, largest: bool) -> Buffer:
    """The int64 position of the first largest or smallest element along `axis`, which stays as size 1."""
    outer, length, inner = around(x.shape, axis)
    if not length:
        raise ValueError("an empty axis has no largest or smallest element")
    x, out = cast(x, INT64) if is_narrow(x.dtype) else x, empty((*x.shape[:axis], 1, *x.shape[axis + 1 :]), INT64)
    _arg_extreme[x.dtype, maximum if largest else minimum](
        outer * inner, team_for(length, inner), x, out, length, inner
    )
    return out
