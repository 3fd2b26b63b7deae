"""Allocation, copies and rearrangement. Data movement is left to NumPy, unless threads can share it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor_ops import launcher
from nbtensor_ops.backend import DType, HostArray
from nbtensor_ops.kernel import FLOATS, kernel
from nbtensor_ops.language import Flat, FlatOut
from nbtensor_ops.layout import Shape
from nbtensor_ops.simd import LANES, load, store

Buffer = HostArray

_COPY_GRAIN = 16384


def synchronize() -> None:
    """Wait for the kernels launched so far. CPU kernels have finished when their call returns."""


def empty_pool() -> None:
    """Give unused pooled memory back to the system."""
    launcher.empty_pool()


def empty(shape: Shape, dtype: DType) -> Buffer:
    """An aligned buffer with arbitrary contents."""
    return launcher.empty(shape, dtype)


def zeros(shape: Shape, dtype: DType) -> Buffer:
    """A buffer of zeros. The pages of a large one take memory only once they are written."""
    return launcher.zeros(shape, dtype)


def full(shape: Shape, dtype: DType, value: Any) -> Buffer:
    """A buffer that holds `value` throughout."""
    out = launcher.empty(shape, dtype)
    out.fill(value)
    return out


def fill(target: Buffer, value: Any) -> None:
    """Set every element of `target`."""
    target.fill(value)


def arange(count: int) -> Buffer:
    """The int64 numbers below `count`."""
    return np.arange(count, dtype=np.int64)


def copy(x: Buffer) -> Buffer:
    """A new contiguous buffer with the contents of `x`."""
    out = launcher.empty(x.shape, x.dtype)
    out[...] = x
    return out


def cast(x: Buffer, dtype: DType) -> Buffer:
    """A new buffer with the contents of `x` in `dtype`. Fractions are cut off for integers."""
    out = launcher.empty(x.shape, dtype)
    with np.errstate(all="ignore"):
        out[...] = x
    return out


def from_host(values: Buffer, dtype: DType) -> Buffer:
    """A new buffer with the contents of a NumPy array."""
    return copy(values) if values.dtype == dtype else cast(values, dtype)


def to_host(x: Buffer) -> Buffer:
    """The contents of `x` as a NumPy array that may share its memory."""
    return x


@kernel()
def _copy(lo: int, hi: int, source: Flat, target: FlatOut) -> None:
    for at in range(lo, hi, LANES):
        store(target, at, hi - at, load(source, at, hi - at))


def assign(target: Buffer, source: Buffer) -> None:
    """Overwrite `target` with `source`, which has its shape and dtype and may overlap it."""
    if (
        target.size > 4 * _COPY_GRAIN
        and target.dtype in FLOATS
        and (target.shape, target.dtype) == (source.shape, source.dtype)
        and target.flags.carray
        and source.flags.carray
        and not np.may_share_memory(target, source)
    ):
        _copy[target.dtype](target.size, _COPY_GRAIN, source, target)
    else:
        target[...] = source


def transpose(x: Buffer, axes: Shape) -> Buffer:
    """A copy of `x` with its axes in the order `axes`."""
    return copy(x.transpose(axes))


def broadcast(x: Buffer, shape: Shape) -> Buffer:
    """A copy of `x` repeated to fill `shape`."""
    out = launcher.empty(shape, x.dtype)
    out[...] = x
    return out


def _slices(region: Sequence[range]) -> tuple[slice, ...]:
    return tuple(
        slice(span.start, span.stop if span.stop >= 0 else None, span.step) if span else slice(0) for span in region
    )


def take_region(x: Buffer, region: Sequence[range]) -> Buffer:
    """A copy of the elements in `region`, which has a range for each leading axis."""
    return copy(x[_slices(region)])


def put_region(target: Buffer, region: Sequence[range], source: Buffer) -> None:
    """Overwrite `region` of `target` with `source`, broadcast to it."""
    target[_slices(region)] = source


def concatenate(parts: Sequence[Buffer], axis: int) -> Buffer:
    """The parts joined along `axis`."""
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return np.concatenate(parts, axis, out=launcher.empty(tuple(shape), parts[0].dtype))


def row_width(x: Buffer) -> int:
    """The number of elements in one row of `x`."""
    return math.prod(x.shape[1:])
