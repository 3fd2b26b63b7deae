"""Reductions along axes."""

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np

from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.elementwise import binary
from nbtensor_ops.cpu.memory import Buffer, cast, full
from nbtensor_ops.cpu.short_rows import SHORT, over_columns, whole_tiles
from nbtensor_ops.formulas import add, maximum, minimum, multiply
from nbtensor_ops.kernel import FLOAT32, FLOAT64, FLOATS, INT64, grain_for, kernel
from nbtensor_ops.language import Argument, Flat, FlatOut, Formula, Ids, Number, inline
from nbtensor_ops.launcher import producer
from nbtensor_ops.layout import Shape, broadcast_layout
from nbtensor_ops.maths import fma, like, where
from nbtensor_ops.routines import chained
from nbtensor_ops.simd import LANES, convert, first_lanes, lane, load, rotate, splat, store
from nbtensor_ops.summation import TERMS_PER_BLOCK, settle

_Float32Out = Annotated[Any, Argument("float32", 1, writes=True)]
_Float64Out = Annotated[Any, Argument("float64", 1, writes=True)]

# Long axes are reduced in fixed blocks, level by level: parallel, accurate and repeatable.
_VECTORS_PER_BLOCK = 256
# The totals of so many columns stay in the first cache while their rows go by.
_COLUMNS_PER_TASK = 1024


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


@inline
def padded(vector: Number, count: int, filler: Number) -> Number:
    """`vector`, with `filler` in the lanes from `count` on."""
    return vector if count >= LANES else where(first_lanes(count), vector, filler)


# The terms that can be reduced, in the type of `model`.
@inline
def _element(model: Number, a: Flat, a_at: int, b: Flat, b_at: int, count: int) -> Number:
    return convert(model, load(a, a_at, count))


@inline
def _product(model: Number, a: Flat, a_at: int, b: Flat, b_at: int, count: int) -> Number:
    return convert(model, load(a, a_at, count)) * convert(model, load(b, b_at, count))


@inline
def _square(model: Number, a: Flat, a_at: int, b: Flat, b_at: int, count: int) -> Number:
    terms = convert(model, load(a, a_at, count))
    return terms * terms


@inline
def _starts(layout: Ids, line: int) -> tuple[int, int]:
    """Where a line starts in each operand. Lines are numbered along two axes."""
    if layout[4] == 1:
        return line * layout[5], line * layout[6]
    first, second = line // layout[4], line % layout[4]
    return first * layout[5] + second * layout[7], first * layout[6] + second * layout[8]


@inline
def _along_rows(
    lo: int, hi: int, a: Flat, b: Flat, neutral: Number, layout: Ids, out: FlatOut, combine: Formula, term: Formula
) -> None:
    """A task is one block of a row. `_prepare` describes `layout`."""
    length, block, blocks, divisor = layout[0], layout[1], layout[2], layout[3]
    for task in range(lo, hi):
        line, first = (task, 0) if blocks == 1 else (task // blocks, task % blocks * block)
        a_at, b_at = _starts(layout, line)
        even, odd, i, stop = neutral, neutral, first, min(first + block, length)
        while i + 2 * LANES <= stop:
            even = combine(even, term(neutral, a, a_at + i, b, b_at + i, LANES))
            odd = combine(odd, term(neutral, a, a_at + i + LANES, b, b_at + i + LANES, LANES))
            i += 2 * LANES
        while i < stop:
            even = combine(even, padded(term(neutral, a, a_at + i, b, b_at + i, stop - i), stop - i, neutral))
            i += LANES
        total = lane(fold(combine, combine(even, odd)), 0)
        if divisor == 1:
            out[task] = total
        else:
            out[task] = total / like(total, divisor)


@inline
def _down_columns(
    lo: int, hi: int, a: Flat, b: Flat, neutral: Number, layout: Ids, out: FlatOut, combine: Formula, term: Formula
) -> None:
    """A task is one block of some adjacent columns. It takes a few rows at a time, so that reads stay in order."""
    length, block, blocks, divisor = layout[0], layout[1], layout[2], layout[3]
    inner, a_step, b_step, reads_b = layout[9], layout[10], layout[11], layout[12]
    strips, together = (inner + _COLUMNS_PER_TASK - 1) // _COLUMNS_PER_TASK, max(8, _COLUMNS_PER_TASK // inner)
    spare = (LANES + inner - 1) // inner  # so many rows on, a whole vector is sure to end within its buffer
    for task in range(lo, hi):
        part, left = (task, 0) if strips == 1 else (task // strips, task % strips * _COLUMNS_PER_TASK)
        line, first = (part, 0) if blocks == 1 else (part // blocks, part % blocks * block)
        a_at, b_at = _starts(layout, line)
        top, stop, right = first, min(first + block, length), min(left + _COLUMNS_PER_TASK, inner)
        whole_rows = length - spare
        if a_at + length * a_step + LANES <= a.size and not reads_b:
            whole_rows = length
        elif reads_b and not b_step:
            whole_rows = 0
        while top < stop:
            bottom = min(top + together, stop)
            for column in range(left, right, LANES):
                count, at = right - column, part * inner + column
                even, odd = neutral if top == first else load(out, at, count), neutral
                a_from, b_from, i = a_at + column, b_at + column, top
                # Whole vectors are quicker, and what they bring from the next row is never stored.
                reach = bottom if count >= LANES else min(bottom, whole_rows)
                while i + 1 < reach:
                    even = combine(even, term(neutral, a, a_from + i * a_step, b, b_from + i * b_step, LANES))
                    i += 1
                    odd = combine(odd, term(neutral, a, a_from + i * a_step, b, b_from + i * b_step, LANES))
                    i += 1
                while i < bottom:
                    terms = term(neutral, a, a_from + i * a_step, b, b_from + i * b_step, count)
                    even, odd, i = odd, combine(even, terms), i + 1
                total = combine(even, odd)
                store(out, at, count, total if bottom < stop or divisor == 1 else total / divisor)
            top = bottom


@inline
def _take_column(total: Number, column: Number, combine: Formula) -> Number:
    return combine(total, convert(total, column))


@inline
def _plus_square(total: Number, x: Number) -> Number:
    return fma(x, x, total)


@inline
def _across_short_rows(
    lo: int, hi: int, a: Flat, b: Flat, neutral: Number, layout: Ids, out: FlatOut, combine: Formula, term: Formula
) -> None:
    """A task is one whole row of `a`. `combine` takes the elements as they are."""
    length, divisor = layout[0], layout[3]
    for first in range(lo, hi, LANES):
        total = over_columns(_take_column, neutral, combine, a, first, min(hi - first, LANES), length)
        store(out, first, hi - first, total if divisor == 1 else total / divisor)


_WALKS = (_along_rows, _down_columns, _across_short_rows)


@kernel(
    [(dtype, walk, combine, _element) for dtype in FLOATS for walk in _WALKS for combine in (add, maximum, minimum)]
    + [(dtype, walk, add, _product) for dtype in FLOATS for walk in _WALKS[:2]]
    + [(FLOAT64, walk, multiply, _element) for walk in _WALKS]
)
def _reduce_blocks(
    lo: int, hi: int, a: Flat, b: Flat, neutral: Flat, layout: Ids, out: FlatOut,
    walk: Formula, combine: Formula, term: Formula,
) -> None:  # fmt: skip
    walk(lo, hi, a, b, splat(out, neutral[0]), layout, out, combine, term)


@kernel([])
def _reduce_blocks_in_float32(
    lo: int, hi: int, a: Flat, b: Flat, neutral: Flat, layout: Ids, out: _Float32Out,
    walk: Formula, combine: Formula, term: Formula,
) -> None:  # fmt: skip
    walk(lo, hi, a, b, splat(out, neutral[0]), layout, out, combine, term)


@kernel([(FLOAT32, walk, add, _square) for walk in _WALKS[:2]] + [(FLOAT32, _WALKS[2], _plus_square, _element)])
def _reduce_blocks_in_float64(
    lo: int, hi: int, a: Flat, b: Flat, neutral: Flat, layout: Ids, out: _Float64Out,
    walk: Formula, combine: Formula, term: Formula,
) -> None:  # fmt: skip
    walk(lo, hi, a, b, splat(out, neutral[0]), layout, out, combine, term)


_WIDENING = {FLOAT32: _reduce_blocks_in_float32, FLOAT64: _reduce_blocks_in_float64}


@functools.cache
def _neutral(formula: Formula, dtype: DType) -> Buffer:
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array({add: 0, multiply: 1, maximum: low, minimum: high}[formula], dtype)


def _kept(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


class _Axis(NamedTuple):
    """A size, and the strides along it of the two operands and of the result."""

    size: int
    a: int
    b: int
    out: int


def _joined(axes: list[_Axis]) -> list[_Axis]:
    """As few axes as walk the same elements of both operands, and at least two."""
    joined: list[_Axis] = []
    for axis in axes:
        if joined and joined[-1][1:3] == (axis.a * axis.size, axis.b * axis.size):
            axis = axis._replace(size=joined.pop().size * axis.size)
        joined.append(axis)
    return joined + [_Axis(1, 0, 0, 0)] * (2 - len(joined))


def _prepare(
    combine: Formula, term: Formula, shapes: tuple[Shape, Shape, Shape], dtypes: tuple[DType, DType], new_shape: Shape,
    divisor: int = 1,
) -> Callable[..., Buffer] | None:  # fmt: skip
    """A function of the operands that `term` reads. None if the kernels cannot follow how the second is broadcast.

    `shapes` are those of the two operands and of the result, and `dtypes` those of the operands and of the result.
    This pass takes the last reduced axis, and leaves any others, and the totals of its blocks, to further passes.
    """
    (dtype, out_dtype), neutral = dtypes, _neutral(combine, dtypes[0])
    if 0 in shapes[0]:
        return lambda *operands: full(new_shape, out_dtype, neutral.item() if divisor else math.nan)
    sizes, strides = broadcast_layout(shapes[0], *shapes)
    axes = [*map(_Axis, sizes, *strides)] or [_Axis(1, 1, 1, 0)]
    if term is _product and not axes[-1].b:
        return None
    inner = axes.pop().size if axes[-1].out else 1
    reduced = [at for at, axis in enumerate(axes) if not axis.out]
    along = axes.pop(reduced[-1]) if reduced else _Axis(1, 0, 0, 0)
    first, second, *surplus = _joined(axes)
    if surplus:
        return None

    block = _VECTORS_PER_BLOCK * (LANES if inner == 1 else 1)
    blocks = -(-along.size // block)
    is_last = blocks == 1 and len(reduced) < 2
    lines, steps = (second.size, first.a, first.b, second.a, second.b), (along.a, along.b, term is _product)
    layout = np.array([along.size, block, blocks, divisor if is_last else 1, *lines, inner, *steps], INT64)
    tasks = first.size * second.size * blocks * -(-inner // _COLUMNS_PER_TASK)
    grain = grain_for(min(along.size, block) * min(inner, _COLUMNS_PER_TASK) + LANES)
    variant = _along_rows if inner == 1 else _down_columns, combine, term
    if inner == 1 and along.size < SHORT and term is not _product:
        variant, grain = (
            (_across_short_rows, _plus_square if term is _square else combine, _element),
            whole_tiles(grain),
        )
    launch = (_reduce_blocks if dtype == out_dtype else _WIDENING[out_dtype])[dtype, *variant]
    fixed = (neutral, layout) if term is _product else (neutral, neutral, layout)
    if is_last:
        return producer(launch, tasks, grain, fixed, new_shape, out_dtype)
    shape = *[axis.size for axis in axes], blocks, inner
    kept = *[axis.size if axis.out else 1 for axis in axes], 1, inner
    one_pass = producer(launch, tasks, grain, fixed, shape, out_dtype)
    rest = _prepare(combine, _element, (shape, (), kept), (out_dtype, out_dtype), new_shape, divisor)
    assert rest is not None
    return chained(one_pass, rest)


def prepare_reduce(
    formula: Formula, shape: Shape, dtype: DType, axes: tuple[int, ...], new_shape: Shape, divisor: int = 1
) -> Callable[[Buffer], Buffer]:
    """`reduce`, a division of floats and a reshape, with the work that depends only on shapes done once."""
    widens = dtype == np.float16 and formula in (add, multiply)
    dtypes = dtype, FLOAT32 if widens else dtype
    run = _prepare(formula, _element, (shape, (), _kept(shape, axes)), dtypes, new_shape, divisor)
    assert run is not None
    return (lambda x: cast(run(x), dtype)) if widens else run


@functools.lru_cache(256)
def _recent_reduce(formula: Formula, shape: Shape, dtype: DType, axes: tuple[int, ...]) -> Callable[[Buffer], Buffer]:
    return prepare_reduce(formula, shape, dtype, axes, _kept(shape, axes))


def reduce(formula: Formula, x: Buffer, axes: tuple[int, ...]) -> Buffer:
    """Combine the sorted `axes` of `x` with add, multiply, maximum or minimum, leaving them size 1."""
    return _recent_reduce(formula, x.shape, x.dtype, axes)(x)


@functools.lru_cache(256)
def _recent_products(
    term: Formula, shape: Shape, b_shape: Shape, dtypes: tuple[DType, DType], axes: tuple[int, ...]
) -> Callable[..., Buffer] | None:
    kept = _kept(shape, axes)
    return _prepare(add, term, (shape, b_shape, kept), dtypes, kept)


def reduce_product(a: Buffer, b: Buffer, axes: tuple[int, ...]) -> Buffer:
    """The sum of `a * b` over the sorted `axes`, which stay as size 1. `b` is broadcast to the shape of `a`."""
    dtype = FLOAT32 if a.dtype == np.float16 else a.dtype
    if run := _recent_products(_product, a.shape, b.shape, (a.dtype, dtype), axes):
        total = run(a, b)
    else:
        factors = (a, b) if dtype == a.dtype else (cast(a, FLOAT32), cast(b, FLOAT32))
        total = reduce(add, binary(multiply, *factors), axes)
    return total if total.dtype == a.dtype else cast(total, a.dtype)


def square_sums(x: Buffer, axes: tuple[int, ...]) -> Buffer:
    """The float64 sums of the squares of floats over the sorted `axes`, which stay as size 1."""
    if x.dtype == FLOAT64:
        return reduce_product(x, x, axes)
    run = _recent_products(_square, x.shape, (), (x.dtype, FLOAT64), axes)
    assert run is not None
    return run(x)
