"""What the kernels share: tiles of six pixels by a panel of LANES filters, and what is done to their sums."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor_ops.activation_formulas import prelu
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.kernel import FLOAT32
from nbtensor_ops.language import Number, Rows, inline
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import fma, where
from nbtensor_ops.simd import LANES, load, prefetch, splat, store
from nbtensor_ops.windows import Window

PIXELS = 6
HALF = LANES // 2

_NOTHING = np.zeros(0, FLOAT32)
_NEUTRAL_TERMS = np.array([[0], [1], [0]], FLOAT32)


class Finish(NamedTuple):
    """What follows a convolution in its own pass, in this order. The flags say which further inputs it takes.

    `terms` has three rows: each sum starts from the first, is multiplied by the second, and has the third added.
    The `residual` has the shape of the output. `slopes`, one or one for each filter, multiply what is not positive.
    Last, values are limited to the range from `low` to `high`.
    """

    terms: bool = False
    residual: bool = False
    slopes: bool = False
    low: float = -math.inf
    high: float = math.inf


def with_defaults(run: Callable[..., Buffer], layers: Sequence[tuple[Finish, int]]) -> Callable[..., Buffer]:
    """`run` as a function of the inputs that exist, given the `Finish` and the number of filters of each layer.

    `run` itself takes the data, and then the packed filters, terms, residual and slopes of each layer.
    """
    absent = []
    for layer, (finish, filters) in enumerate(layers):
        terms = _NOTHING if finish.terms else _NEUTRAL_TERMS.repeat(filters, 1)
        absent += [(4 * layer + 2 + at, x) for at, x in enumerate((terms, _NOTHING, _NOTHING)) if not finish[at]]

    def complete_and_run(*inputs: Buffer) -> Buffer:
        arguments = list(inputs)
        for at, default in absent:
            arguments.insert(at, default)
        return run(*arguments)

    return complete_and_run


def in_two_axes(shape: Shape, window: Window, out_size: Shape) -> tuple[Shape, Window, Shape]:
    """The geometry of a convolution, with one spatial axis taken as a single row."""
    if len(out_size) == 2:
        return shape, window, out_size
    return (shape[0], 1, *shape[1:]), Window(*[field[1:] for field in window.in_three_axes()]), (1, *out_size)


@inline
def taps_on_input(start: int, length: int, taps: int, gap: int) -> tuple[int, int]:
    """The first tap, and how many, of a window that begins at `start` on an axis of `length`."""
    first = 0 if start >= 0 else (gap - 1 - start) // gap
    stop = taps if start + (taps - 1) * gap < length else (length - start + gap - 1) // gap
    return first, max(stop - first, 0)


@inline
def spaced(first: int, step: int, count: int) -> Any:
    """The offsets of a tile's pixels. A short tile repeats its last."""
    last = count - 1
    second, third, fourth = first + min(1, last) * step, first + min(2, last) * step, first + min(3, last) * step
    return first, second, third, fourth, first + min(4, last) * step, first + last * step


@inline
def repeated(vector: Number) -> Any:
    """A tile with the same vector for each pixel."""
    return vector, vector, vector, vector, vector, vector


@inline
def _finish_pixel(total: Number, at: int, lanes: int, vectors: Any, buffers: Any, flags: Any) -> None:
    (scale, shift, slope, low, high), (residual, out) = vectors, buffers
    value = fma(total, scale, shift)
    if flags[0]:
        value += load(residual, at, lanes)
    if flags[1]:
        value = prelu(value, slope)
    value = where(value < low, low, value)  # NaN passes both
    store(out, at, lanes, where(value > high, high, value))


@inline
def _finish_pixels(sums: Any, targets: Any, count: int, column: int, lanes: int, finish: Any, flags: Any) -> None:
    terms, residual, slopes, low, high, out = finish
    slope = splat(out, 0)
    if flags[1]:
        slope = splat(out, slopes[0]) if len(slopes) == 1 else load(slopes, column, lanes)
    scale, shift = load(terms, (1, column), lanes), load(terms, (2, column), lanes)
    vectors, buffers = (scale, shift, slope, splat(out, low), splat(out, high)), (residual, out)
    _finish_pixel(sums[0], targets[0] + column, lanes, vectors, buffers, flags)
    if count > 1:  # the targets of a short tile repeat its last pixel, whose sums the first four always have
        _finish_pixel(sums[1], targets[1] + column, lanes, vectors, buffers, flags)
        _finish_pixel(sums[2], targets[2] + column, lanes, vectors, buffers, flags)
        _finish_pixel(sums[3], targets[3] + column, lanes, vectors, buffers, flags)
    if count > 4:
        _finish_pixel(sums[4], targets[4] + column, lanes, vectors, buffers, flags)
    if count > 5:
        _finish_pixel(sums[5], targets[5] + column, lanes, vectors, buffers, flags)


@inline
def start_tile(terms: Rows, column: int, lanes: int) -> Any:
    """The sums of a tile before its first term."""
    return repeated(load(terms, (0, column), lanes))


@inline
def _prefetch_pixels(buffer: Any, targets: Any, column: int) -> None:
    prefetch(buffer, targets[0] + column)
    prefetch(buffer, targets[1] + column)
    prefetch(buffer, targets[2] + column)
    prefetch(buffer, targets[3] + column)
    prefetch(buffer, targets[4] + column)
    prefetch(buffer, targets[5] + column)


@inline
def prefetch_tile(targets: Any, column: int, finish: Any) -> None:
    """Start loading what `finish_tile` will touch for the six pixels after these."""
    column += PIXELS * finish[0].shape[1]
    _prefetch_pixels(finish[5], targets, column)
    if len(finish[1]):
        _prefetch_pixels(finish[1], targets, column)


@inline
def finish_tile(sums: Any, targets: Any, count: int, column: int, lanes: int, finish: Any) -> None:
    """Store `count` pixels, `column` after their `targets`. `finish` is (terms, residual, slopes, low, high, out)."""
    has_residual, has_slopes = len(finish[1]) > 0, len(finish[2]) > 0
    # The common cases are compiled apart, without branches.
    if lanes >= LANES and not (has_residual or has_slopes):
        _finish_pixels(sums, targets, count, column, LANES, finish, (False, False))
    elif lanes >= LANES:
        _finish_pixels(sums, targets, count, column, LANES, finish, (has_residual, has_slopes))
    elif lanes == HALF:
        _finish_pixels(sums, targets, count, column, HALF, finish, (has_residual, has_slopes))
    else:
        _finish_pixels(sums, targets, count, column, lanes, finish, (has_residual, has_slopes))
