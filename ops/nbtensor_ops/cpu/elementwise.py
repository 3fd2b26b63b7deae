"""Formulas applied to every element, with broadcasting."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor_ops import activation_formulas, formulas, fused_formulas, parametric_formulas
from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.memory import Buffer, broadcast, copy
from nbtensor_ops.dtypes import FLOAT16
from nbtensor_ops.kernel import FLOATS, INT64, kernel
from nbtensor_ops.language import Flat, FlatOut, Formula, Ids, Real, inline
from nbtensor_ops.launcher import empty, producer
from nbtensor_ops.layout import Shape, broadcast_layout
from nbtensor_ops.maths import where
from nbtensor_ops.simd import LANES, load, splat, store

_GRAIN = 16384
_MAX_AXES = 4
_SHORT_ROW, _MANY_ROWS = 100, 2000
_UNARY = (*formulas.UNARY, *activation_formulas.UNARY)
_BINARY = (*formulas.BINARY, *activation_formulas.BINARY, *fused_formulas.BINARY)
_ARITHMETIC = (formulas.add, formulas.subtract, formulas.multiply, formulas.divide)
_ON_IDS = (*_ARITHMETIC, formulas.lesser, formulas.greater)


@kernel([(dtype, formula) for dtype in FLOATS for formula in _UNARY])
def _unary(lo: int, hi: int, x: Flat, out: FlatOut, formula: Formula) -> None:
    for i in range(lo, hi, LANES):
        store(out, i, hi - i, formula(load(x, i, hi - i)))


@inline
def _place_of(position: int, layout: Ids) -> tuple[int, int, int, int, int]:
    """The column, row and plane of an element of the result, and where its row starts in each operand."""
    if position < layout[3]:
        return position, 0, 0, 0, 0
    rows, column = position // layout[3], position % layout[3]
    planes, row = rows // layout[2], rows % layout[2]
    block, plane = planes // layout[1], planes % layout[1]
    at_a = block * layout[4] + plane * layout[5] + row * layout[6]
    return column, row, plane, at_a, block * layout[8] + plane * layout[9] + row * layout[10]


@inline
def _next_plane(plane: int, at_a: int, at_b: int, layout: Ids) -> tuple[int, int, int]:
    """From just past the last row of a plane."""
    at_a, at_b = at_a + layout[5] - layout[2] * layout[6], at_b + layout[9] - layout[2] * layout[10]
    if plane + 1 < layout[1]:
        return plane + 1, at_a, at_b
    return 0, at_a + layout[4] - layout[1] * layout[5], at_b + layout[8] - layout[1] * layout[9]


@inline
def _operand(x: Flat, start: int, column: int, moves: int, count: int) -> Any:
    return load(x, start + column, count) if moves else splat(x, x[start])


@kernel([(dtype, formula) for dtype in FLOATS for formula in _BINARY] + [(INT64, formula) for formula in _ON_IDS])
def _binary(lo: int, hi: int, a: Flat, b: Flat, layout: Ids, out: FlatOut, formula: Formula) -> None:
    """`layout` holds four sizes, then four strides for each operand.

    The last vector of a row runs on into the next rows, which then overwrite it. Short rows thus need no masks.
    """
    rows, width, a_step, a_moves, b_step, b_moves = layout[2], layout[3], layout[6], layout[7], layout[10], layout[11]
    column, row, plane, at_a, at_b = _place_of(lo, layout)
    start = lo - column
    while start < hi:
        last = min(width, hi - start) - LANES
        while column < last:
            left, right = _operand(a, at_a, column, a_moves, LANES), _operand(b, at_b, column, b_moves, LANES)
            store(out, start + column, LANES, formula(left, right))
            column += LANES
        left = _operand(a, at_a, column, a_moves, len(a) - at_a - column)
        right = _operand(b, at_b, column, b_moves, len(b) - at_b - column)
        store(out, start + column, hi - start - column, formula(left, right))
        start, column, row, at_a, at_b = start + width, 0, row + 1, at_a + a_step, at_b + b_step
        if row == rows:
            row, (plane, at_a, at_b) = 0, _next_plane(plane, at_a, at_b, layout)


@kernel([(dtype, formula) for dtype in FLOATS for formula in _ARITHMETIC])
def _with_number(lo: int, hi: int, x: Flat, number: Real, is_reversed: int, out: FlatOut, formula: Formula) -> None:
    other = splat(x, number)
    for i in range(lo, hi, LANES):
        own = load(x, i, hi - i)
        store(out, i, hi - i, formula(other, own) if is_reversed else formula(own, other))


@kernel([(dtype, formula) for dtype in FLOATS for formula in parametric_formulas.ALL])
def _parametric(lo: int, hi: int, a: Flat, b: Flat, first: Real, second: Real, out: FlatOut, formula: Formula) -> None:
    for i in range(lo, hi, LANES):
        store(out, i, hi - i, formula(load(a, i, hi - i), load(b, i, hi - i), first, second))


@kernel()
def _select(lo: int, hi: int, flags: Flat, a: Flat, b: Flat, out: FlatOut) -> None:
    for i in range(lo, hi, LANES):
        store(out, i, hi - i, where(load(flags, i, hi - i) != 0, load(a, i, hi - i), load(b, i, hi - i)))


@kernel((*FLOATS, FLOAT16))
def _add_up(lo: int, hi: int, a: Flat, b: Flat, c: Flat, d: Flat, count: int, out: FlatOut) -> None:
    for i in range(lo, hi, LANES):
        total = load(a, i, hi - i) + load(b, i, hi - i)
        if count > 2:
            total += load(c, i, hi - i)
        if count > 3:
            total += load(d, i, hi - i)
        store(out, i, hi - i, total)


def _pack_layout(sizes: list[int], strides: list[list[int]]) -> Buffer:
    padding = _MAX_AXES - len(sizes)
    return np.array([[1] * padding + sizes, *([0] * padding + own for own in strides)], INT64)


# One endless row, by whether each operand moves along it.
_ONE_ROW = {(a, b): _pack_layout([2**62], [[a], [b]]) for a in (False, True) for b in (False, True)}


def prepare_unary(formula: Formula, shape: Shape, dtype: DType) -> Callable[[Buffer], Buffer]:
    """`unary`, with the work that depends only on shapes done once."""
    return producer(_unary[dtype, formula], math.prod(shape), _GRAIN, (), shape, dtype)


def _prepare_with_row(
    formula: Formula, shape: Shape, width: int, is_first: bool, dtype: DType
) -> Callable[[Buffer, Buffer], Buffer]:
    """One operand is a short row. Repeated a few times, it makes a long one of whole vectors."""
    tile = LANES * (32 // width + 1), width
    strides = [[0, 1], [math.prod(tile), 1]]
    layout = _pack_layout([math.prod(shape), math.prod(tile)], strides if is_first else strides[::-1])
    run = producer(_binary[dtype, formula], math.prod(shape), _GRAIN, (layout,), shape, dtype)
    if is_first:
        return lambda a, b: run(broadcast(a.reshape(width), tile), b)
    return lambda a, b: run(a, broadcast(b.reshape(width), tile))


def prepare_binary(
    formula: Formula, a_shape: Shape, b_shape: Shape, dtype: DType
) -> Callable[[Buffer, Buffer], Buffer]:
    """`binary`, with the work that depends only on shapes done once."""
    if a_shape == b_shape or not a_shape or not b_shape:
        shape = a_shape or b_shape
        layout = _ONE_ROW[a_shape == shape, b_shape == shape]
    else:
        shape = np.broadcast_shapes(a_shape, b_shape)
        sizes, strides = broadcast_layout(shape, a_shape, b_shape)
        if len(sizes) > _MAX_AXES:
            flat = prepare_binary(formula, shape, shape, dtype)
            return lambda a, b: flat(broadcast(a, shape), broadcast(b, shape))
        if (
            len(sizes) == 2
            and sorted(strides) == [[0, 1], [sizes[1], 1]]
            and sizes[1] < _SHORT_ROW
            and sizes[0] > _MANY_ROWS
        ):
            return _prepare_with_row(formula, shape, sizes[1], strides[0][0] == 0, dtype)
        layout = _pack_layout(sizes, strides)
    return producer(_binary[dtype, formula], math.prod(shape), _GRAIN, (layout,), shape, dtype)


def prepare_with_number(
    formula: Formula, shape: Shape, dtype: DType, is_reversed: bool
) -> Callable[[Buffer, float], Buffer]:
    """`formula` of floats and a number, which is the first operand if `is_reversed`. It is not rounded to float16."""
    if formula in _ARITHMETIC or dtype not in FLOATS:
        return producer(_with_number[dtype, formula], math.prod(shape), _GRAIN, (is_reversed,), shape, dtype)
    # The rarer formulas are spared a second prebuilt kernel.
    if is_reversed:
        reversed_run = prepare_binary(formula, (), shape, dtype)
        return lambda x, number: reversed_run(scalar(number, dtype), x)
    run = prepare_binary(formula, shape, (), dtype)
    return lambda x, number: run(x, scalar(number, dtype))


def prepare_parametric(
    formula: Formula, shape: Shape, dtype: DType
) -> Callable[[Buffer, Buffer, float, float], Buffer]:
    """One of `parametric_formulas`, of two buffers of floats of `shape` and two numbers."""
    return producer(_parametric[dtype, formula], math.prod(shape), _GRAIN, (), shape, dtype)


def unary(formula: Formula, x: Buffer) -> Buffer:
    """`formula` of each element."""
    out = empty(x.shape, x.dtype)
    _unary[x.dtype, formula](x.size, _GRAIN, x, out)
    return out


_recent_binary = functools.lru_cache(256)(prepare_binary)


def binary(formula: Formula, a: Buffer, b: Buffer) -> Buffer:
    """`formula` of each pair of elements of two buffers of one dtype, broadcast together."""
    return _recent_binary(formula, a.shape, b.shape, a.dtype)(a, b)


def scalar(value: Any, dtype: DType) -> Buffer:
    """A number as an operand of `binary`."""
    return np.array(value, dtype)


def select(flags: Buffer, a: Buffer, b: Buffer) -> Buffer:
    """`a` where `flags` is not zero, else `b`. All have one shape and dtype."""
    out = empty(a.shape, a.dtype)
    _select[a.dtype](a.size, _GRAIN, flags, a, b, out)
    return out


def add_all(terms: Sequence[Buffer]) -> Buffer:
    """The sum, from left to right, of buffers of one shape and dtype."""
    total = terms[0]
    if len(terms) == 1:
        return copy(total)
    dtype, size, at, last = total.dtype, total.size, 1, len(terms) - 1
    out, add_up = empty(total.shape, dtype), _add_up[dtype]
    while at + 2 <= last:
        add_up(size, _GRAIN, total, terms[at], terms[at + 1], terms[at + 2], 4, out)
        total, at = out, at + 3
    if at <= last:
        add_up(size, _GRAIN, total, terms[at], terms[last], terms[last], last - at + 2, out)
    return out
