"""Copies of runs of neighbouring elements, of which the other copies are made.

A run ends with a vector that overlaps the one before it, since partial vectors are slow without AVX-512.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor_ops.backend import DType, HostArray
from nbtensor_ops.kernel import FLOAT32, INT64, Kernel, kernel
from nbtensor_ops.language import Flat, FlatOut, inline
from nbtensor_ops.launcher import empty, producer
from nbtensor_ops.layout import Shape
from nbtensor_ops.routines import AT_ONCE, Stage
from nbtensor_ops.simd import LANES, load, splat, store

# Kernels that only move data see every dtype of one width as the same word. The usual dtypes then need no view.
WORD_OF_SIZE: dict[int, DType] = {1: np.dtype("uint8"), 2: np.dtype("uint16"), 4: FLOAT32, 8: INT64}
WORDS = tuple(WORD_OF_SIZE.values())

# How many elements are worth handing to a thread, and how many stay in its first cache while it works on them.
GRAIN = 16384
TILE = 4096


def word_producer(
    mover: Kernel, size: int, grain: int, fixed: tuple[Any, ...], shape: Shape, dtype: DType
) -> Callable[..., HostArray]:
    """`launcher.producer` for a kernel on words, with buffers of any dtype."""
    word = WORD_OF_SIZE[dtype.itemsize]
    launch = mover[word]
    if dtype == word:
        return producer(launch, size, grain, fixed, shape, dtype)

    def produce(*buffers: HostArray) -> HostArray:
        out = empty(shape, dtype)
        launch(size, grain, *[x.view(word) for x in buffers], *fixed, out.view(word))
        return out

    return produce


@inline
def divided(number: int, by: int) -> tuple[int, int]:
    """`divmod` for positive numbers, without the corrections that negative ones would need."""
    quotient: Any = np.int64(np.uint64(number) // np.uint64(by))
    return quotient, number - quotient * by


@inline
def copy_column(x: Any, source: int, x_step: int, out: Any, target: int, out_step: int, count: int) -> None:
    """Copy `count` single elements. In pairs, so that LLVM adds no vector loop for steps of 1 to every use."""
    for _ in range(count >> 1):
        out[target], out[target + out_step] = x[source], x[source + x_step]
        source, target = source + 2 * x_step, target + 2 * out_step
    if count & 1:
        out[target] = x[source]


@inline
def copy_runs(x: Any, source: int, x_down: int, out: Any, target: int, out_down: int, rows: int, count: int) -> None:
    """Copy `rows` runs of `count` elements, which start `x_down` and `out_down` apart."""
    if count >= LANES:
        for _ in range(rows):
            for i in range(0, count - LANES, LANES):
                store(out, target + i, LANES, load(x, source + i, LANES))
            store(out, target + count - LANES, LANES, load(x, source + count - LANES, LANES))
            source, target = source + x_down, target + out_down
    elif count >= 4:
        for _ in range(rows):
            for i in range(0, count - 4, 4):
                store(out, target + i, 4, load(x, source + i, 4))
            store(out, target + count - 4, 4, load(x, source + count - 4, 4))
            source, target = source + x_down, target + out_down
    else:
        for i in range(count):
            copy_column(x, source + i, x_down, out, target + i, out_down, rows)


@inline
def fill_run(out: Any, target: int, count: int, value: Any) -> None:
    """Set `count` elements from `target` on."""
    values = splat(out, value)
    if count >= LANES:
        for i in range(0, count - LANES, LANES):
            store(out, target + i, LANES, values)
        store(out, target + count - LANES, LANES, values)
    elif count > 0:
        store(out, target, count, values)


@kernel(WORDS)
def _copy(lo: int, hi: int, x: Flat, out: FlatOut) -> None:
    for i in range(lo, hi):
        out[i] = x[i]


@kernel(WORDS)
def _fill(lo: int, hi: int, value: Flat, out: FlatOut) -> None:
    fill_run(out, lo, hi - lo, value[0])


def as_words(buffer: Any) -> Any:
    """A buffer of either stage, seen as words."""
    word = WORD_OF_SIZE[buffer.dtype.itemsize]
    if buffer.dtype == word:
        return buffer
    return buffer.view(word) if isinstance(buffer, np.ndarray) else buffer._replace(dtype=word)


def copy_all(x: Any, out: Any, on: Stage = AT_ONCE) -> None:
    """Copy between two buffers of one size and dtype that do not overlap."""
    x, out = as_words(x), as_words(out)
    on.launch(_copy[x.dtype], x.size, GRAIN, x, out)


def as_word(value: Any, dtype: DType) -> HostArray:
    """A buffer of one word, with the bits that `value` has in `dtype`."""
    number = np.empty(1, dtype)
    number.fill(value)
    return number.view(WORD_OF_SIZE[dtype.itemsize])


def fill_all(out: Any, value: Any, on: Stage = AT_ONCE) -> None:
    """Set every element of a buffer."""
    number = as_word(value, out.dtype)
    on.launch(_fill[number.dtype], out.size, GRAIN, number, as_words(out))
