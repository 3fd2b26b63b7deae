"""Formulas applied to every element, with broadcasting."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor_ops import activation_formulas, formulas, fused_formulas
from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.memory import Buffer, broadcast, copy
from nbtensor_ops.kernel import FLOATS, INT64, kernel
from nbtensor_ops.language import Flat, FlatOut, Formula, Ids
from nbtensor_ops.launcher import empty, producer
from nbtensor_ops.layout import Shape, broadcast_layout
from nbtensor_ops.maths import where
from nbtensor_ops.simd import LANES, load, splat, store

_GRAIN = 16384
_MAX_AXES = 4
_UNARY = (*formulas.UNARY, *activation_formulas.UNARY)
_BINARY = (*formulas.BINARY, *activation_formulas.BINARY, *fused_formulas.BINARY)
_INDEX_ARITHMETIC = (formulas.add, formulas.subtract, formulas.multiply, formulas.divide)


@kernel([(dtype, formula) for dtype in FLOATS for formula in _UNARY])
def _unary(lo: int, hi: int, x: Flat, out: FlatOut, formula: Formula) -> None:
    for i in range(lo, hi, LANES):
        store(out, i, hi - i, formula(load(x, i, hi - i)))


@kernel(
    [(dtype, formula) for dtype in FLOATS for formula in _BINARY] + [(INT64, formula) for formula in _INDEX_ARITHMETIC]
)
def _binary(lo: int, hi: int, a: Flat, b: Flat, layout: Ids, out: FlatOut, formula: Formula) -> None:
    """`layout` holds four sizes, then four strides for each operand."""
    outer, column = lo // layout[3], lo % layout[3]
    outer, row = outer // layout[2], outer % layout[2]
    a_moves, b_moves = layout[7] != 0, layout[11] != 0
    while lo < hi:
        first, second = outer // layout[1], outer % layout[1]
        a_start, b_start = first * layout[4] + second * layout[5], first * layout[8] + second * layout[9]
        while lo < hi and row < layout[2]:
            at_a = a_start + row * layout[6] + column * layout[7]
            at_b = b_start + row * layout[10] + column * layout[11]
            count = min(layout[3] - column, hi - lo)
            for i in range(0, count, LANES):
                left = load(a, at_a + i, count - i) if a_moves else splat(a, a[at_a])
                right = load(b, at_b + i, count - i) if b_moves else splat(b, b[at_b])
                store(out, lo + i, count - i, formula(left, right))
            lo, row, column = lo + count, row + 1, 0
        outer, row = outer + 1, 0


@kernel()
def _select(lo: int, hi: int, flags: Flat, a: Flat, b: Flat, out: FlatOut) -> None:
    for i in range(lo, hi, LANES):
        store(out, i, hi - i, where(load(flags, i, hi - i) != 0, load(a, i, hi - i), load(b, i, hi - i)))


@kernel()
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


def prepare_unary(formula: Formula, shape: Shape, dtype: DType) -> Callable[[Buffer], Buffer]:
    """`unary`, with the work that depends only on shapes done once."""
    return producer(_unary[dtype, formula], math.prod(shape), _GRAIN, (), shape, dtype)


def prepare_binary(
    formula: Formula, a_shape: Shape, b_shape: Shape, dtype: DType
) -> Callable[[Buffer, Buffer], Buffer]:
    """`binary`, with the work that depends only on shapes done once."""
    shape = a_shape if a_shape == b_shape else np.broadcast_shapes(a_shape, b_shape)
    sizes, strides = broadcast_layout(shape, a_shape, b_shape)
    if len(sizes) > _MAX_AXES:
        flat = prepare_binary(formula, shape, shape, dtype)
        return lambda a, b: flat(broadcast(a, shape), broadcast(b, shape))
    return producer(_binary[dtype, formula], math.prod(shape), _GRAIN, (_pack_layout(sizes, strides),), shape, dtype)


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
