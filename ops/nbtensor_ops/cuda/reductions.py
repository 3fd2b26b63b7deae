"""Reductions along axes. Every sum has a fixed order."""

import math
from collections.abc import Callable

import numpy as np

from nbtensor_ops.backend import DType
from nbtensor_ops.cuda.elementwise import binary, is_narrow, scalar
from nbtensor_ops.cuda.kernel import DTYPES, kernel, team_for
from nbtensor_ops.cuda.language import Flat, FlatOut, IdsOut, Real, fold, lane_in, split, strided, team_tasks
from nbtensor_ops.cuda.memory import cast, copy, empty
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.runtime.device import current
from nbtensor_ops.formulas import add, divide, maximum, minimum, multiply
from nbtensor_ops.kernel import FLOAT32, FLOAT64, INT64
from nbtensor_ops.language import Formula
from nbtensor_ops.layout import Shape, around, runs_of_axes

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


def _widened(x: Buffer) -> Buffer:
    return cast(x, FLOAT32) if x.dtype == np.float16 else x


def _rounded(x: Buffer, dtype: DType) -> Buffer:
    return x if x.dtype == dtype else cast(x, dtype)


def prepare_reduce(
    formula: Formula, shape: Shape, dtype: DType, axes: tuple[int, ...], new_shape: Shape, divisor: int = 1
) -> Callable[[Buffer], Buffer]:
    """`reduce`, a division of floats and a reshape."""

    def run(x: Buffer) -> Buffer:
        total = reduce(formula, _widened(x), axes).reshape(new_shape)
        return _rounded(total if divisor == 1 else binary(divide, total, scalar(divisor, total.dtype)), dtype)

    return run


def reduce_product(a: Buffer, b: Buffer, axes: tuple[int, ...]) -> Buffer:
    """The sum of `a * b` over the sorted `axes`, which stay as size 1. `b` is broadcast to the shape of `a`."""
    return _rounded(reduce(add, binary(multiply, _widened(a), _widened(b)), axes), a.dtype)


def square_sums(x: Buffer, axes: tuple[int, ...]) -> Buffer:
    """The float64 sums of the squares of floats over the sorted `axes`, which stay as size 1."""
    x = _widened(x) if x.dtype == np.float16 else _rounded(x, FLOAT64)
    return _rounded(reduce_product(x, x, axes), FLOAT64)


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
