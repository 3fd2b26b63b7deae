"""Allocation, transfers, copies and rearrangement."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor_ops.backend import DType, HostArray
from nbtensor_ops.cpu import memory as host
from nbtensor_ops.cuda.kernel import DTYPES, index_kernel, kernel
from nbtensor_ops.cuda.language import (
    Flat,
    FlatOut,
    IdsOut,
    OtherOut,
    Packs,
    PacksOut,
    Real,
    WorkingFlat,
    element,
    own_tasks,
)
from nbtensor_ops.cuda.runtime.buffer import Buffer, Scalar, byte_count, flat_view
from nbtensor_ops.cuda.runtime.device import active, current
from nbtensor_ops.cuda.strided import WORDS, add_strided, as_words, copy_strided
from nbtensor_ops.dtypes import BFLOAT16, is_bfloat16
from nbtensor_ops.kernel import FLOAT32, INT64
from nbtensor_ops.layout import Shape
from nbtensor_ops.rounding import nearest_bfloat16
from nbtensor_ops.walks import Walk, permuting, repeating, strides_of, within


def synchronize() -> None:
    """Wait for the kernels launched so far."""
    current().synchronize()


def reported_by(launch: Callable[[Buffer], Any]) -> int:
    """Wait for the number that `launch` has a kernel write to the buffer it is given, which starts as 0."""
    device = current()
    box, mail = device.mailbox()
    launch(box)
    device.synchronize()
    return int(mail[0])


def empty_pool() -> None:
    """Give unused pooled memory back to the driver."""
    current().empty_pool()


def empty(shape: Shape, dtype: DType) -> Buffer:
    """An aligned buffer with arbitrary contents."""
    for size in shape:
        if type(size) is not int:
            return empty(tuple(map(int, shape)), dtype)
    return active.device.allocate(tuple(shape), dtype if isinstance(dtype, np.dtype) else np.dtype(dtype))


def zeros(shape: Shape, dtype: DType) -> Buffer:
    """A buffer of zeros."""
    return full(shape, dtype, 0)


def full(shape: Shape, dtype: DType, value: Any) -> Buffer:
    """A buffer that holds `value` throughout."""
    out = empty(shape, dtype)
    fill(out, value)
    return out


@kernel(WORDS)
def _fill(tasks: int, bits: Real, out: PacksOut) -> None:
    for i in own_tasks(tasks):
        out[i] = element(out, bits)


def fill(target: Buffer, value: Any) -> None:
    """Set every element of `target`."""
    pattern = np.empty(8 // target.dtype.itemsize, target.dtype)
    pattern.fill(value)
    # The widest word is a pack of equal 4-byte parts, which cannot spell an 8-byte number.
    key, _, (words,) = as_words(1 if target.dtype.itemsize == 8 else target.size, target)
    _fill[key](words.size // key[1], pattern.view(key[0])[0], words)


@index_kernel
def _arange(tasks: int, out: IdsOut) -> None:
    for i in own_tasks(tasks):
        out[i] = i


def arange(count: int) -> Buffer:
    """The int64 numbers below `count`."""
    out = empty((count,), INT64)
    _arange(count, out)
    return out


@kernel(WORDS)
def _copy(tasks: int, x: Packs, out: PacksOut) -> None:
    for i in own_tasks(tasks):
        out[i] = x[i]


def _apart_from(target: Buffer, source: Buffer) -> Buffer:
    """`source`, or a copy if it overlaps `target`: threads run in no order."""
    overlaps = -byte_count(source) < source.address - target.address < byte_count(target)
    return copy(source) if overlaps and source.size and target.size else source


def assign(target: Buffer, source: Buffer) -> None:
    """Overwrite `target` with `source`, which has its shape and dtype and may overlap it."""
    if (target.size, target.dtype) != (source.size, source.dtype):
        raise ValueError(f"cannot assign {source.shape} of {source.dtype} to {target.shape} of {target.dtype}")
    if target.address != source.address:
        key, count, words = as_words(target.size, _apart_from(target, source), target)
        _copy[key](count, *words)


def copy(x: Buffer) -> Buffer:
    """A new buffer with the contents of `x`."""
    out = empty(x.shape, x.dtype)
    assign(out, x)
    return out


@kernel([*itertools.permutations(DTYPES, 2), (BFLOAT16, FLOAT32)])
def _cast(tasks: int, x: Flat, out: OtherOut) -> None:
    for i in own_tasks(tasks):
        out[i] = x[i]


@kernel([BFLOAT16])
def _to_bfloat16(tasks: int, x: WorkingFlat, out: FlatOut) -> None:
    for i in own_tasks(tasks):
        out[i] = nearest_bfloat16(x[i])


def cast(x: Buffer, dtype: DType) -> Buffer:
    """A new buffer with the contents of `x` in `dtype`. Fractions are cut off for integers."""
    if type(x) is Scalar:
        return Scalar(x.value, np.dtype(dtype))
    if x.dtype == dtype:
        return copy(x)
    if (is_bfloat16(x.dtype) or is_bfloat16(np.dtype(dtype))) and FLOAT32 not in (x.dtype, dtype):
        x = cast(x, FLOAT32)
    out = empty(x.shape, dtype)
    (_to_bfloat16[out.dtype] if is_bfloat16(out.dtype) else _cast[x.dtype, out.dtype])(x.size, x, out)
    return out


def cast_in_range(x: Buffer, dtype: DType) -> Buffer | None:
    """None, which leaves the check to the caller: here a cast is not checked in its own pass."""
    return None


def _travels_as(dtype: DType) -> DType:
    """CuPy need not know bfloat16."""
    return np.dtype("uint16") if is_bfloat16(dtype) else dtype


def from_host(values: HostArray, dtype: DType) -> Buffer:
    """A new buffer with the contents of a NumPy array."""
    out = empty(values.shape, dtype)
    if out.size:
        is_ready = values.dtype == dtype and values.flags.c_contiguous
        flat, word = (values if is_ready else host.cast(values, dtype)).reshape(out.size), _travels_as(out.dtype)
        current().upload(flat_view(out, word), flat.view(word))
    return out


def to_host(x: Buffer) -> HostArray:
    """The contents of `x` as a new NumPy array. Waits for the device."""
    if not x.size:
        return np.empty(x.shape, x.dtype)
    return current().download(flat_view(x, _travels_as(x.dtype))).view(x.dtype).reshape(x.shape)


def gathered(x: Buffer, shape: Shape, reading: Walk) -> Buffer:
    """A contiguous copy of a strided array within `x`."""
    out = empty(shape, x.dtype)
    copy_strided(shape, x, reading, out, (0, strides_of(shape)))
    return out


def prepare_transpose(shape: Shape, axes: Shape, dtype: DType) -> Callable[[Buffer], Buffer]:
    """`transpose`, with the work that depends only on shapes done once."""
    sizes, reading = permuting(shape, axes)
    return lambda x: gathered(x, sizes, reading)


def transpose(x: Buffer, axes: Shape) -> Buffer:
    """A copy of `x` with its axes in the order `axes`."""
    return gathered(x, *permuting(x.shape, axes))


def broadcast(x: Buffer, shape: Shape) -> Buffer:
    """A copy of `x` repeated to fill `shape`."""
    return gathered(x, shape, repeating(x.shape, shape))


def prepare_take_region(shape: Shape, region: Sequence[range], dtype: DType) -> Callable[[Buffer], Buffer]:
    """`take_region`, with the work that depends only on shapes done once."""
    sizes, reading = within(shape, region)
    return lambda x: gathered(x, sizes, reading)


def take_region(x: Buffer, region: Sequence[range]) -> Buffer:
    """A copy of the elements in `region`, which has a range for each leading axis."""
    return gathered(x, *within(x.shape, region))


def put_region(target: Buffer, region: Sequence[range], source: Buffer, accumulate: bool = False) -> None:
    """Overwrite `region` of `target` with `source`, broadcast to it, or with `accumulate` add that to it."""
    shape, writing = within(target.shape, region)
    source, reading = _apart_from(target, source), repeating(source.shape, shape)
    if not accumulate:
        copy_strided(shape, source, reading, target, writing)
    else:
        add_strided(shape, source, reading, target, writing)


def place_region(x: Buffer, region: Sequence[range], shape: Shape) -> Buffer:
    """Zeros of `shape` with `x`, which has the shape of `region`, in that region."""
    out = (empty if x.size == math.prod(shape) else zeros)(shape, x.dtype)
    put_region(out, region, x)
    return out


def concatenate(parts: Sequence[Buffer], axis: int) -> Buffer:
    """The parts joined along `axis`."""
    shape, start = list(parts[0].shape), 0
    shape[axis] = sum(part.shape[axis] for part in parts)
    out = empty(tuple(shape), parts[0].dtype)
    for part in parts:
        put_region(out, (*map(range, shape[:axis]), range(start, start + part.shape[axis])), part)
        start += part.shape[axis]
    return out


def row_width(x: Buffer) -> int:
    """The number of elements in one row of `x`."""
    return math.prod(x.shape[1:])
