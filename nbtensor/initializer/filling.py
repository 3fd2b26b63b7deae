"""Filling an array block by block, so that a table is never held twice."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor.core.arguments import DTypeLike, Shape, as_dtype
from nbtensor.core.array import Array, Tensor, adopt
from nbtensor.core.context import Context, backend_of
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.random_keys import next_key
from nbtensor.core.spec import CSR, DENSE
from nbtensor.core.writes import check_writable, refilling
from nbtensor.ndarray.conversion import as_host, check_integers_fit
from nbtensor.ndarray.streamed import RowSource, row_spans
from nbtensor_ops import random_bits
from nbtensor_ops.backend import Buffer, HostArray
from nbtensor_ops.dtypes import working_dtype
from nbtensor_ops.language import Formula

# Makes a block from the random key, its first row and its shape.
_BlockMaker = Callable[[int, int, Shape], Buffer]


class Recipe(RowSource):
    """An array's values as a pure function of `key`. Given to an initializer in place of the array, it learns them."""

    make_block: _BlockMaker | None = None  # None: zeros
    key = 0

    def __init__(self, shape: Shape, dtype: DTypeLike, ctx: Context) -> None:
        self.shape, self.dtype, self.ctx = shape, as_dtype(dtype), ctx

    @property
    def is_zero(self) -> bool:  # type: ignore[override]
        return self.make_block is None

    def block(self, start: int, stop: int) -> HostArray:
        shape, backend = (stop - start, *self.shape[1:]), backend_of(self.ctx)
        if self.make_block is None:
            return np.zeros(shape, self.dtype)
        return backend.to_host(self.make_block(self.key, start, shape))

    def write(self, arr: Tensor) -> None:
        """Write the values into `arr`."""
        if self.make_block is None:
            arr[:] = 0
            return
        if not self.shape or arr.stype == CSR:
            arr[:] = adopt(self.make_block(self.key, 0, self.shape), arr.ctx)
            return
        check_writable(arr)
        with refilling(arr) as values:
            for start, stop in row_spans(self.shape):
                target = values[start:stop]
                backend_of(arr.ctx).assign(target, self.make_block(self.key, start, target.shape))


# What an initializer writes to.
Fillable = Tensor | Recipe


def _fill(arr: Fillable, make_block: _BlockMaker | None, key: int = 0) -> None:
    recipe = arr if isinstance(arr, Recipe) else Recipe(arr.shape, arr.dtype, arr.ctx)
    recipe.make_block, recipe.key = make_block, key
    if not isinstance(arr, Recipe):
        recipe.write(arr)


def fill_with(arr: Fillable, value: Any) -> None:
    """Overwrite an array or a Recipe with a number, or with an array that broadcasts to it."""
    if np.isscalar(value) and value == 0:
        _fill(arr, None)
        return
    if isinstance(value, Array) and value.stype != DENSE and isinstance(arr, Tensor):
        arr[:] = value
        return
    values, backend, dtype = as_host(value, "the initial value"), backend_of(arr.ctx), as_dtype(arr.dtype)
    check_integers_fit(values, dtype)
    try:
        values = np.broadcast_to(values, arr.shape)
    except ValueError:
        raise InvalidArgument(f"a value of shape {values.shape} cannot fill an array of shape {arr.shape}") from None
    _fill(arr, lambda _, start, shape: backend.from_host(values[start : start + shape[0]] if shape else values, dtype))


def _draw(arr: Fillable, distribution: Formula, offset: float, scale: float) -> None:
    backend, stored = backend_of(arr.ctx), as_dtype(arr.dtype)
    dtype = working_dtype(stored)
    if dtype.kind != "f":
        raise InvalidArgument(f"a random initializer needs a floating-point array, not {dtype}")

    def make_block(key: int, start: int, shape: Shape) -> Buffer:
        own_key = int.from_bytes(hashlib.blake2b(b"%d %d" % (key, start), digest_size=8).digest()) >> 1
        block = backend.sample(distribution, own_key, shape, dtype, float(offset), float(scale))
        return block if dtype == stored else backend.cast(block, stored)

    _fill(arr, make_block, next_key(arr.ctx))


def draw_uniform(arr: Fillable, scale: float) -> None:
    """Overwrite an array or a Recipe with numbers between `-scale` and `scale`."""
    _draw(arr, random_bits.uniform, -scale, 2 * scale)


def draw_normal(arr: Fillable, sigma: float) -> None:
    """Overwrite an array or a Recipe with normal numbers."""
    _draw(arr, random_bits.normal, 0, sigma)
