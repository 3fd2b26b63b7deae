"""Bias, residual and activation, applied to a part of a product while it is still in the cache."""

import functools
from collections.abc import Callable
from typing import Any

from nbtensor_ops import formulas
from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.kernel import grain_for, kernel
from nbtensor_ops.language import Flat, FlatOut, Real, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.maths import where
from nbtensor_ops.products import NO_EPILOGUE, Epilogue
from nbtensor_ops.routines import Stage, parts_of, rearranged, routine
from nbtensor_ops.simd import LANES, load, splat, store

# What a kernel does after its sums. Each but the first includes the bias, the residual and the bounds.
NOTHING, _LINEAR, _GATED, _SIGMOID, _TANH = range(5)
_STEPS: dict[Any, int] = {None: _LINEAR, formulas.relu_slope: _GATED, formulas.sigmoid: _SIGMOID, formulas.tanh: _TANH}


@inline
def _finish_vector(epilogue: Any, out: FlatOut, at: int, count: int, column: int) -> None:
    bias, residual, low, high, steps = epilogue
    x = load(out, at, count)
    if bias.size:
        x += load(bias, column, count) if bias.size > 1 else splat(bias, bias[0])
    if residual.size:
        other = load(residual, at, count)
        x = formulas.relu_slope(x, other) if steps == _GATED else x + other
    x = where(x < low, splat(out, low), x)
    store(out, at, count, where(x > high, splat(out, high), x))


@inline
def finish_block(epilogue: Any, out: FlatOut, at: int, rows: int, width: int, column: int, columns: int) -> None:
    """Finish `rows` by `width` elements from `at` on, which lies in `column` of `columns`.

    `epilogue` is the bias and the residual, each empty if there is none, the two bounds, and the steps.
    """
    steps = epilogue[4]
    if columns == 1:
        rows, width = 1, rows
    whole = width // LANES * LANES
    for start in range(at, at + rows * columns, columns):
        for j in range(0, whole, LANES):
            _finish_vector(epilogue, out, start + j, LANES, column + j)
        if whole < width:
            _finish_vector(epilogue, out, start + whole, width - whole, column + whole)
        for j in range(0, width if steps > _GATED else 0, LANES):
            x = load(out, start + j, width - j)
            store(out, start + j, width - j, formulas.sigmoid(x) if steps == _SIGMOID else formulas.tanh(x))


@functools.lru_cache(64)
def kernel_arguments(epilogue: Epilogue, dtype: DType) -> tuple[Any, ...]:
    """What follows the given buffers in a kernel's `bias, residual, low, high, steps`. See `in_kernel_order`."""
    given = 2 if epilogue.has_residual else epilogue.has_bias
    steps = NOTHING if epilogue == NO_EPILOGUE else _STEPS[epilogue.activation]
    return *(empty((0,), dtype),) * (2 - given), epilogue.low, epilogue.high, steps


def in_kernel_order(run: Callable[..., Buffer], epilogue: Epilogue, dtype: DType) -> Callable[..., Buffer]:
    """`run`, which is given an empty bias if there is only a residual."""
    if epilogue.has_bias or not epilogue.has_residual:
        return run
    no_bias = empty((0,), dtype)
    return rearranged(run, lambda a, b, residual: (a, b, no_bias, residual))


@kernel()
def _finish(
    lo: int, hi: int, bias: Flat, residual: Flat, low: Real, high: Real, steps: int, columns: int, out: FlatOut
) -> None:
    finish_block((bias, residual, low, high, steps), out, lo * columns, hi - lo, columns, 0, columns)


def with_separate_epilogue(
    multiply: Callable[..., Buffer], epilogue: Epilogue, columns: int, dtype: DType
) -> Callable[..., Buffer]:
    """`multiply`, followed by a pass of its own for the epilogue."""
    if epilogue == NO_EPILOGUE:
        return multiply
    finish, grain, fixed = _finish[dtype], grain_for(columns), kernel_arguments(epilogue, dtype)
    multiply_into, shape, _ = parts_of(multiply)

    def steps(on: Stage, out: Buffer, a: Buffer, b: Buffer, *terms: Buffer) -> None:
        multiply_into(on, out, a, b)
        on.launch(finish, out.size // columns, grain, *terms, *fixed, columns, out)

    return in_kernel_order(routine(steps, shape, dtype), epilogue, dtype)
