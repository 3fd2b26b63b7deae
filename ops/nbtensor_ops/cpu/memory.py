"""Allocation, copies and rearrangement. NumPy moves small arrays, and the kernels of `movement` all others."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor_ops import launcher, walks
from nbtensor_ops.backend import DType, HostArray
from nbtensor_ops.cpu.movement.conversion import convert_all
from nbtensor_ops.cpu.movement.padding import prepare_pad
from nbtensor_ops.cpu.movement.parts import prepare_join
from nbtensor_ops.cpu.movement.runs import copy_all, fill_all
from nbtensor_ops.cpu.movement.strided import prepare_gather, prepare_put
from nbtensor_ops.layout import Shape

Buffer = HostArray

# From these many elements on, threads speed up a plain copy or fill, and tiles repay the making of their table.
_WORTH_THREADS = 65536
_WORTH_TILES = 8192
# NumPy copies rows of this length at full speed.
_LONG_ROW = 64
# An entry has a few numbers for each axis, whatever the size of the arrays.
_recent = functools.lru_cache(256)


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
    if out.size < _WORTH_THREADS:
        out.fill(value)
    else:
        fill_all(out, value)
    return out


def _suits_kernels(x: HostArray) -> bool:
    flags = x.flags
    return flags.c_contiguous and flags.aligned


def fill(target: Buffer, value: Any) -> None:
    """Set every element of `target`."""
    if target.size >= _WORTH_THREADS and target.flags.carray:
        fill_all(target, value)
    else:
        target.fill(value)


def arange(count: int) -> Buffer:
    """The int64 numbers below `count`."""
    return np.arange(count, dtype=np.int64)


def copy(x: Buffer) -> Buffer:
    """A new contiguous buffer with the contents of `x`."""
    out = launcher.empty(x.shape, x.dtype)
    if x.size >= _WORTH_THREADS and _suits_kernels(x):
        copy_all(x, out)
    else:
        out[...] = x
    return out


def cast(x: Buffer, dtype: DType) -> Buffer:
    """A new buffer with the contents of `x` in `dtype`. Fractions are cut off for integers."""
    if x.dtype == dtype:
        return copy(x)
    out = launcher.empty(x.shape, dtype)
    fits = convert_all(x, out)
    if fits is None or (not fits and x.dtype.kind == "f"):  # a kernel leaves anything for a float that does not fit
        with np.errstate(all="ignore"):
            out[...] = x
    return out


def cast_in_range(x: Buffer, dtype: DType) -> Buffer | None:
    """`cast` to another, integer dtype, if one pass can also show that every number fits. Otherwise None."""
    out = launcher.empty(x.shape, dtype)
    return out if convert_all(x, out) else None


def from_host(values: Buffer, dtype: DType) -> Buffer:
    """A new buffer with the contents of a NumPy array."""
    if values.size >= _WORTH_THREADS and not values.flags.c_contiguous and _suits_kernels(values.T):  # as from pandas
        turned = values.T if values.dtype == dtype else cast(values.T, dtype)
        return transpose(turned, tuple(reversed(range(values.ndim))))
    return copy(values) if values.dtype == dtype else cast(values, dtype)


def to_host(x: Buffer) -> Buffer:
    """The contents of `x` as a NumPy array that may share its memory."""
    return x


def _can_write(target: Buffer, source: Buffer) -> bool:
    """Whether a kernel, whose threads run in no order, can copy from `source` to `target`."""
    is_plain = target.dtype == source.dtype and target.flags.carray and _suits_kernels(source)
    return is_plain and not np.may_share_memory(target, source)


def assign(target: Buffer, source: Buffer) -> None:
    """Overwrite `target` with `source`, which has its shape and dtype and may overlap it."""
    if target.size >= _WORTH_THREADS and target.shape == source.shape and _can_write(target, source):
        copy_all(source, target)
    else:
        target[...] = source


def prepare_transpose(shape: Shape, axes: Shape, dtype: DType) -> Callable[[Buffer], Buffer]:
    """`transpose`, with the work that depends only on shapes done once."""
    if math.prod(shape) < _WORTH_TILES:
        return lambda x: copy(x.transpose(axes))
    return prepare_gather(*walks.permuting(shape, axes), dtype)


_recent_transpose = _recent(prepare_transpose)


def transpose(x: Buffer, axes: Shape) -> Buffer:
    """A copy of `x` with its axes in the order `axes`."""
    if x.size < _WORTH_TILES:
        return copy(x.transpose(axes))
    return _recent_transpose(x.shape, tuple(axes), x.dtype)(x)


def broadcast(x: Buffer, shape: Shape) -> Buffer:
    """A copy of `x` repeated to fill `shape`."""
    out = launcher.empty(shape, x.dtype)
    if out.size < (4 * _WORTH_TILES if shape and shape[-1] >= _LONG_ROW else _WORTH_TILES):
        out[...] = x
    else:
        _recent_put(shape, (), x.shape, x.dtype, False)(x, out)
    return out


def _slices(region: Sequence[range]) -> tuple[Any, ...]:
    spans = [slice(at.start, at.stop if at.stop >= 0 else None, at.step) if at else slice(0) for at in region]
    return (*spans, ...)


def prepare_take_region(shape: Shape, region: Sequence[range], dtype: DType) -> Callable[[Buffer], Buffer]:
    """`take_region`, with the work that depends only on shapes done once."""
    if math.prod(map(len, region)) * math.prod(shape[len(region) :]) < _WORTH_TILES:
        key = _slices(region)
        return lambda x: copy(x[key])
    return prepare_gather(*walks.within(shape, region), dtype)


_recent_take = _recent(prepare_take_region)


def take_region(x: Buffer, region: Sequence[range]) -> Buffer:
    """A copy of the elements in `region`, which has a range for each leading axis."""
    part = x[_slices(region)]
    return copy(part) if part.size < _WORTH_TILES else _recent_take(x.shape, tuple(region), x.dtype)(x)


@_recent
def _recent_put(
    shape: Shape, region: tuple[range, ...], own: Shape, dtype: DType, accumulate: bool
) -> Callable[[Buffer, Buffer], object]:
    sizes, writing = walks.within(shape, region)
    return prepare_put(sizes, walks.repeating(own, sizes), writing, dtype, accumulate)


def put_region(target: Buffer, region: Sequence[range], source: Buffer, accumulate: bool = False) -> None:
    """Overwrite `region` of `target` with `source`, broadcast to it, or with `accumulate` add that to it."""
    part = target[_slices(region)]
    if part.size >= _WORTH_TILES and _can_write(target, source) and (not accumulate or target.dtype.kind == "f"):
        _recent_put(target.shape, tuple(region), source.shape, target.dtype, accumulate)(source, target)
    elif accumulate:
        with np.errstate(all="ignore"):
            part += source
    else:
        part[...] = source


@_recent
def _recent_place(own: Shape, starts: Shape, shape: Shape, dtype: DType) -> Callable[[Buffer], Buffer]:
    starts += (0,) * (len(shape) - len(starts))
    widths = [(start, total - start - size) for start, size, total in zip(starts, own, shape, strict=True)]
    return prepare_pad(own, widths, "constant", 0, dtype)


def place_region(x: Buffer, region: Sequence[range], shape: Shape) -> Buffer:
    """Zeros of `shape` with `x`, which has the shape of `region`, in that region."""
    size = math.prod(shape)
    # A small region leaves most pages of fresh zeros untouched.
    if max(_WORTH_TILES, size // 8) <= x.size and all(span.step == 1 for span in region):
        return _recent_place(x.shape, tuple([span.start for span in region]), shape, x.dtype)(x)
    out = (launcher.empty if x.size == size else launcher.zeros)(shape, x.dtype)
    put_region(out, region, x)
    return out


def concatenate(parts: Sequence[Buffer], axis: int) -> Buffer:
    """The parts joined along `axis`."""
    sizes = list(parts[0].shape)
    sizes[axis] = sum([part.shape[axis] for part in parts])
    shape, dtype = tuple(sizes), parts[0].dtype
    if math.prod(shape) < 4 * _WORTH_THREADS:
        return np.concatenate(parts, axis, out=launcher.empty(shape, dtype))
    return prepare_join(shape, axis, [part.shape for part in parts], dtype)(*parts)


def row_width(x: Buffer) -> int:
    """The number of elements in one row of `x`."""
    return math.prod(x.shape[1:])
