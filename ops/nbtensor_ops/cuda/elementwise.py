"""Formulas applied to every element, with broadcasting."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from nbtensor_ops import activation_formulas, formulas, fused_formulas, parametric_formulas
from nbtensor_ops.backend import DType
from nbtensor_ops.cuda.kernel import DTYPES, FLOATS, kernel, pack_for, packed
from nbtensor_ops.cuda.language import AXES, Flat, FlatOut, Packs, PacksOut, Real, Sizes, element, own_tasks, replaced
from nbtensor_ops.cuda.memory import broadcast, cast, copy, empty
from nbtensor_ops.cuda.runtime.buffer import Buffer, Scalar
from nbtensor_ops.cuda.strided import as_sizes, offsets_of
from nbtensor_ops.kernel import INT64
from nbtensor_ops.language import Formula
from nbtensor_ops.layout import Shape, broadcast_layout

UNARY = (*formulas.UNARY, *activation_formulas.UNARY)
BINARY = (*formulas.BINARY, *formulas.FOR_FLOAT16, *activation_formulas.BINARY, *fused_formulas.BINARY)
# Arithmetic on the other integers, and on bool, goes through int64 copies.
_INTEGERS = (np.dtype("int32"), INT64, np.dtype("uint64"))


# Which operand of a binary formula is a Scalar.
_NEITHER, _LEFT, _RIGHT = range(3)
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103
_ONE_AXIS = as_sizes([(2**62, 1, 1)])


def _dtypes_of(formula: Formula) -> Iterable[DType]:
    return (*FLOATS, *_INTEGERS) if formula in formulas.FOR_INTEGERS else FLOATS


def is_narrow(dtype: DType) -> bool:
    """Whether arithmetic on `dtype` needs int64 copies."""
    return dtype.kind != "f" and dtype not in _INTEGERS


@kernel([(*key, formula) for formula in UNARY for key in packed(_dtypes_of(formula))])
def _unary(tasks: int, x: Packs, out: PacksOut, formula: Formula) -> None:
    for i in own_tasks(tasks):
        pack = x[i]
        for k in range(len(pack)):
            pack = replaced(pack, k, formula(pack[k]))
        out[i] = pack


@kernel([(*key, formula) for formula in BINARY for key in packed(_dtypes_of(formula))])
def _binary(
    tasks: int, a: Packs, b: Packs, out: PacksOut, sizes: Sizes, a_steps: Sizes, b_steps: Sizes,
    side: int, number: Real, formula: Formula,
) -> None:  # fmt: skip
    for i in own_tasks(tasks):
        at_a, at_b = offsets_of(i, sizes, a_steps, b_steps)
        left = element(a, number) if side == _LEFT else a[at_a]
        right = element(b, number) if side == _RIGHT else b[at_b]
        for k in range(len(left)):
            left = replaced(left, k, formula(left[k], right[k]))
        out[i] = left


@kernel([(*key, formula) for formula in parametric_formulas.ALL for key in packed(FLOATS)])
def _parametric(tasks: int, a: Packs, b: Packs, out: PacksOut, first: Real, second: Real, formula: Formula) -> None:
    for i in own_tasks(tasks):
        left, right = a[i], b[i]
        for k in range(len(left)):
            left = replaced(left, k, formula(left[k], right[k], first, second))
        out[i] = left


@kernel(DTYPES)
def _select(tasks: int, flags: Flat, a: Flat, b: Flat, out: FlatOut) -> None:
    for i in own_tasks(tasks):
        out[i] = a[i] if flags[i] != 0 else b[i]


@kernel(DTYPES)
def _add_up(tasks: int, a: Flat, b: Flat, c: Flat, d: Flat, count: int, out: FlatOut) -> None:
    for i in own_tasks(tasks):
        total = a[i] + b[i]
        if count > 2:
            total += c[i]
        if count > 3:
            total += d[i]
        out[i] = total


def unary(formula: Formula, x: Buffer) -> Buffer:
    """`formula` of each element."""
    if is_narrow(x.dtype):
        return cast(unary(formula, cast(x, INT64)), x.dtype)
    out, pack = empty(x.shape, x.dtype), pack_for(x.size, x)
    _unary[x.dtype, pack, formula](x.size // pack, x, out)
    return out


def prepare_unary(formula: Formula, shape: Shape, dtype: DType) -> Callable[[Buffer], Buffer]:
    """`unary`, giving a buffer of `shape`."""
    return lambda x: unary(formula, x).reshape(shape)


def _with_scalar(formula: Formula, x: Buffer, side: int, number: Any) -> Buffer:
    out, pack = empty(x.shape, x.dtype), pack_for(x.size, x)
    _binary[x.dtype, pack, formula](x.size // pack, x, x, out, *_ONE_AXIS, side, number)
    return out


def prepare_with_number(
    formula: Formula, shape: Shape, dtype: DType, is_reversed: bool
) -> Callable[[Buffer, float], Buffer]:
    """`formula` of floats and a number, which is the first operand if `is_reversed`. It is not rounded to float16."""
    return lambda x, number: _with_scalar(formula, x, _LEFT if is_reversed else _RIGHT, _held(number, dtype))


def _held(number: float, dtype: DType) -> float:
    """`number` as a launch can pass it: infinite if it is too large for the type that `dtype` is computed in."""
    return math.copysign(math.inf, number) if dtype.itemsize < 8 and abs(number) >= _FLOAT32_OVERFLOW else number


def prepare_parametric(
    formula: Formula, shape: Shape, dtype: DType
) -> Callable[[Buffer, Buffer, float, float], Buffer]:
    """One of `parametric_formulas`, of two buffers of floats of `shape` and two numbers."""

    def apply(a: Buffer, b: Buffer, first: float, second: float) -> Buffer:
        out, pack = empty(shape, dtype), pack_for(a.size, a, b)
        _parametric[dtype, pack, formula](a.size // pack, a, b, out, _held(first, dtype), _held(second, dtype))
        return out

    return apply


def prepare_binary(
    formula: Formula, a_shape: Shape, b_shape: Shape, dtype: DType
) -> Callable[[Buffer, Buffer], Buffer]:
    """`binary`, with the work that depends only on shapes done once."""
    if is_narrow(dtype):
        wide = prepare_binary(formula, a_shape, b_shape, INT64)
        return lambda a, b: cast(wide(cast(a, INT64), cast(b, INT64)), dtype)
    shape = np.broadcast_shapes(a_shape, b_shape)
    sizes, strides = broadcast_layout(shape, a_shape, b_shape)
    if len(sizes) > AXES:
        flat = prepare_binary(formula, shape, shape, dtype)
        return lambda a, b: flat(broadcast(a.reshape(a_shape), shape), broadcast(b.reshape(b_shape), shape))
    axes = list(zip(sizes, *strides, strict=True))[::-1]
    run, count = axes[0][0] if axes and axes[0][1:] == (1, 1) else 1, math.prod(shape)

    @functools.cache
    def layout(pack: int) -> list[Shape]:
        outer = [(size, a // pack, b // pack) for size, a, b in axes[1:]]
        return as_sizes(axes if pack == 1 else [(run // pack, 1, 1), *outer])

    def apply(a: Buffer, b: Buffer) -> Buffer:
        if type(a) is Scalar:
            return _with_scalar(formula, b, _LEFT, a.value)
        if type(b) is Scalar:
            return _with_scalar(formula, a, _RIGHT, b.value)
        out, pack = empty(shape, dtype), pack_for(run, a, b)
        _binary[dtype, pack, formula](count // pack, a, b, out, *layout(pack), _NEITHER, 0)
        return out

    return apply


_recent_binary = functools.lru_cache(256)(prepare_binary)


def binary(formula: Formula, a: Buffer, b: Buffer) -> Buffer:
    """`formula` of each pair of elements of two buffers of one dtype, broadcast together."""
    return _recent_binary(formula, a.shape, b.shape, a.dtype)(a, b)


def scalar(value: Any, dtype: DType) -> Scalar:
    """A number as one operand of `binary`."""
    return Scalar(value, dtype)


def select(flags: Buffer, a: Buffer, b: Buffer) -> Buffer:
    """`a` where `flags` is not zero, else `b`. All have one shape and dtype."""
    out = empty(a.shape, a.dtype)
    _select[a.dtype](a.size, flags, a, b, out)
    return out


def add_all(terms: Sequence[Buffer]) -> Buffer:
    """The sum, from left to right, of buffers of one shape and dtype."""
    if len(terms) == 1:
        return copy(terms[0])
    out, waiting = empty(terms[0].shape, terms[0].dtype), list(terms)
    while len(waiting) > 1:
        _add_up[out.dtype](out.size, *(waiting[:4] * 2)[:4], min(len(waiting), 4), out)
        waiting[:4] = [out]
    return out
