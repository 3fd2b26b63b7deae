"""Reductions, softmax and ordering along axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor_ops import formulas, maths
from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.memory import Buffer, cast, copy
from nbtensor_ops.formulas import add, maximum
from nbtensor_ops.kernel import FLOAT32, FLOATS, grain_for, kernel
from nbtensor_ops.language import Constant, Cube, CubeOut, Flat, FlatOut, Formula, Number, inline
from nbtensor_ops.launcher import empty, producer
from nbtensor_ops.layout import Shape, around, runs_of_axes
from nbtensor_ops.maths import fma, where
from nbtensor_ops.simd import LANES, first_lanes, lane, load, rotate, splat, store
from nbtensor_ops.summation import TERMS_PER_BLOCK, settle, settle_when_due

_REDUCERS = (formulas.add, formulas.multiply, formulas.maximum, formulas.minimum)
# Long axes are reduced in fixed blocks, level by level: parallel, accurate and repeatable.
_VECTORS_PER_BLOCK = 128


@inline
def fold(combine: Formula, vector: Number) -> Number:
    """All lanes combined, in every lane."""
    vector = combine(vector, rotate(vector, 8))
    vector = combine(vector, rotate(vector, 4))
    vector = combine(vector, rotate(vector, 2))
    return combine(vector, rotate(vector, 1))


@inline
def _plus_products(even: Number, a: Flat, a_at: int, b: Flat, b_at: int, count: int) -> Number:
    odd = splat(a, 0)
    for k in range(0, count, LANES):
        even, odd = odd, fma(load(a, a_at + k, count - k), load(b, b_at + k, count - k), even)
    return even + odd


@inline
def inner_product(a: Flat, a_at: int, b: Flat, b_at: int, count: int) -> Number:
    """The sum of the products of `count` elements of each buffer, from the flat indices `a_at` and `b_at` on."""
    total, block = splat(a, 0), TERMS_PER_BLOCK * LANES
    if count <= block:
        total = _plus_products(total, a, a_at, b, b_at, count)
    else:
        recent = total
        for k in range(0, count, block):
            total, recent = settle(total, _plus_products(recent, a, a_at + k, b, b_at + k, min(block, count - k)))
    return lane(fold(add, total), 0)


@kernel([(dtype, formula) for dtype in FLOATS for formula in _REDUCERS])
def _reduce_blocks(
    lo: int, hi: int, x: Flat, neutral: Flat, length: int, inner: int, block: int, out: FlatOut, combine: Formula
) -> None:
    blocks, strips = max(1, (length + block - 1) // block), (inner + LANES - 1) // LANES
    start = splat(x, neutral[0])
    for task in range(lo, hi):
        outer, part, column = task, 0, 0
        if blocks * strips > 1:
            outer, part, column = task // (blocks * strips), task // strips % blocks, task % strips * LANES
        total, stop, at = start, min(part * block + block, length), outer * length * inner + column
        if inner == 1:
            for i in range(part * block, stop, LANES):
                total = combine(total, where(first_lanes(stop - i), load(x, at + i, stop - i), start))
            out[outer * blocks + part] = lane(fold(combine, total), 0)
        else:
            for i in range(part * block, stop):
                total = combine(total, load(x, at + i * inner, inner - column))
            store(out, (outer * blocks + part) * inner + column, inner - column, total)


def _neutral(formula: Formula, dtype: np.dtype[Any]) -> Buffer:
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array((0, 1, low, high)[_REDUCERS.index(formula)], dtype)


def prepare_reduce(
    formula: Formula, shape: Shape, dtype: DType, axes: tuple[int, ...], new_shape: Shape
) -> Callable[[Buffer], Buffer]:
    """`reduce` and a reshape, with the work that depends only on shapes done once."""
    if dtype == np.float16:
        widened = prepare_reduce(formula, shape, FLOAT32, axes, new_shape)
        return lambda x: cast(widened(cast(x, FLOAT32)), dtype)
    if not axes:
        return lambda x: copy(x).reshape(new_shape)
    launch, neutral, passes = _reduce_blocks[dtype, formula], _neutral(formula, dtype), []
    for start, stop in runs_of_axes(shape, axes):
        outer, length, inner = around(shape, start, stop)
        block, blocks = _VECTORS_PER_BLOCK * (LANES if inner == 1 else 1), 0
        while blocks != 1:
            blocks = -(-length // block) or 1
            tasks, grain = outer * blocks * -(-inner // LANES), grain_for(min(length, block) * min(inner, LANES))
            passes.append(((launch, tasks, grain, (neutral, length, inner, block)), (outer, blocks, inner)))
            length = blocks
        shape = (*shape[:start], *[1] * (stop - start), *shape[stop:])
    first_passes = [producer(*work, out_shape, dtype) for work, out_shape in passes[:-1]]
    last_pass = producer(*passes[-1][0], new_shape, dtype)

    def run(x: Buffer) -> Buffer:
        for one_pass in first_passes:
            x = one_pass(x)
        return last_pass(x)

    return run if first_passes else last_pass


@functools.lru_cache(256)
def _recent_reduce(formula: Formula, shape: Shape, dtype: DType, axes: tuple[int, ...]) -> Callable[[Buffer], Buffer]:
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return prepare_reduce(formula, shape, dtype, axes, kept)


def reduce(formula: Formula, x: Buffer, axes: tuple[int, ...]) -> Buffer:
    """Combine the sorted `axes` of `x` with add, multiply, maximum or minimum, leaving them size 1."""
    return _recent_reduce(formula, x.shape, x.dtype, axes)(x)


@kernel([(dtype, logarithm) for dtype in FLOATS for logarithm in (False, True)])
def _softmax(lo: int, hi: int, x: Cube, out: CubeOut, logarithm: Constant) -> None:
    length, inner = x.shape[1], x.shape[2]
    strips = (inner + LANES - 1) // LANES
    along = inner == 1  # whether the lanes run along the axis or across it
    step, lowest = LANES if along else inner, splat(x, -math.inf)
    for task in range(lo, hi):
        outer, column = (task, 0) if strips == 1 else (task // strips, task % strips * LANES)
        start, stop = outer * length * inner + column, (outer + 1) * length * inner
        peak, total, recent, pending = lowest, splat(x, 0), splat(x, 0), 0
        for at in range(start, stop, step):
            count = stop - at if along else inner - column
            peak = maximum(peak, where(first_lanes(count), load(x, at, count), lowest))
        peak = fold(maximum, peak) if along else peak
        for at in range(start, stop, step):
            count = stop - at if along else inner - column
            weight = maths.exp(where(first_lanes(count), load(x, at, count) - peak, lowest))
            total, recent, pending = settle_when_due(total, recent + weight, pending)
            if not logarithm:
                store(out, at, count, weight)
        total = fold(add, total + recent) if along else total + recent
        total = maths.log(total) if logarithm else total
        for at in range(start, stop, step):
            count = stop - at if along else inner - column
            store(out, at, count, load(x, at, count) - peak - total if logarithm else load(out, at, count) / total)


def softmax(x: Buffer, axis: int, logarithm: bool) -> Buffer:
    """Softmax, or its logarithm, along `axis`."""
    outer, length, inner = cube = around(x.shape, axis)
    out = empty(cube, x.dtype)
    grain = grain_for(4 * length * min(inner, LANES))
    _softmax[x.dtype, logarithm](outer * -(-inner // LANES), grain, x.reshape(cube), out)
    return out.reshape(x.shape)


def arg_extreme(x: Buffer, axis: int, largest: bool) -> Buffer:
    """The int64 position of the first largest or smallest element along `axis`, which stays as size 1."""
    return np.ascontiguousarray((x.argmax if largest else x.argmin)(axis, keepdims=True))
