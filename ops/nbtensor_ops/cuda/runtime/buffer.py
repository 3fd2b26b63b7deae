"""Arrays in device memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbtensor_ops.backend import DType
from nbtensor_ops.layout import Shape


class Buffer:
    """A C-contiguous array on a device, with no more than `nbtensor_ops.backend.Buffer` asks for.

    `owner` keeps the memory alive, and hands it back to the pool once the last view is gone.
    """

    __slots__ = ("address", "dtype", "owner", "shape", "size")

    def __init__(self, owner: Any, address: int, shape: Shape, dtype: DType) -> None:
        self.owner, self.address, self.shape, self.dtype = owner, address, shape, dtype
        self.size = math.prod(shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a buffer with no axes has no length")
        return self.shape[0]

    def reshape(self, *sizes: Any) -> Buffer:
        """A view with another shape, in which one size may be -1."""
        given = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes
        if given == self.shape:
            return self
        shape = tuple(map(int, given))
        if shape.count(-1) == 1 and 0 not in shape:
            shape = tuple(self.size // -math.prod(shape) if size == -1 else size for size in shape)
        if math.prod(shape) != self.size or min(shape, default=0) < 0:
            raise ValueError(f"cannot view a buffer of shape {self.shape} as {shape}")
        return Buffer(self.owner, self.address, shape, self.dtype)

    def __getitem__(self, rows: slice) -> Buffer:
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError(f"a device buffer takes only a contiguous slice of its first axis, not {rows!r}")
        start, stop, _ = rows.indices(len(self))
        address = self.address + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return Buffer(self.owner, address, (max(stop - start, 0), *self.shape[1:]), self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise TypeError("a device buffer reaches NumPy only through to_host")


class Scalar(Buffer):
    """A number that travels with a launch, and so has no memory. Only `binary` and `cast` take one."""

    __slots__ = ("value",)

    def __init__(self, value: Any, dtype: DType) -> None:
        self.value, self.shape, self.size, self.dtype = np.array(value, dtype).item(), (), 1, dtype


def byte_count(x: Buffer) -> int:
    """The size of `x` in bytes."""
    return x.size * x.dtype.itemsize


def flat_view(x: Buffer, dtype: DType) -> Buffer:
    """The bytes of `x` as one axis of `dtype`."""
    return Buffer(x.owner, x.address, (byte_count(x) // dtype.itemsize,), dtype)
