"""Buffers of random numbers. Each is a pure function of its key."""

from typing import Annotated, Any

import numpy as np

from nbtensor_ops import random_bits
from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.dtypes import FLOAT16
from nbtensor_ops.kernel import FLOATS, kernel
from nbtensor_ops.language import Argument, Constant, FlatOut, Formula, Number, Real, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import where
from nbtensor_ops.random_bits import STRIDE
from nbtensor_ops.simd import LANES, load, splat, store

_GRAIN = 8192
_DRAWS = (random_bits.uniform, random_bits.normal)

Places = Annotated[Any, Argument("uint64", 1)]
FIRST_PLACES = np.arange(LANES, dtype="uint64") * STRIDE


@inline
def places_from(first_places: Places, draw: int) -> Number:
    """The places of a vector of draws that starts with number `draw`."""
    return load(first_places, 0, LANES) + np.uint64(draw) * STRIDE


def digits_of(dtype: DType) -> int:
    """How many random bits a draw of `dtype` has."""
    return int(np.finfo(dtype).nmant) + 1


@kernel([(dtype, draw, digits_of(dtype)) for dtype in (*FLOATS, FLOAT16) for draw in _DRAWS])
def _sample(
    lo: int, hi: int, key: int, places: Places, offset: Real, scale: Real, out: FlatOut, draw: Formula, digits: Constant
) -> None:
    for i in range(lo, hi, LANES):
        store(out, i, hi - i, offset + scale * draw(splat(out, 0), key, places_from(places, i), digits))


def sample(draw: Formula, key: int, shape: Shape, dtype: DType, offset: float, scale: float) -> Buffer:
    """`offset + scale * draw`, where `draw` is one of the distributions in `random_bits`."""
    out = empty(shape, dtype)
    _sample[dtype, draw, digits_of(dtype)](out.size, _GRAIN, key, FIRST_PLACES, offset, scale, out)
    return out


@kernel()
def _dropout_mask(lo: int, hi: int, key: int, places: Places, rate: Real, kept: Real, out: FlatOut) -> None:
    zero = splat(out, 0)
    for i in range(lo, hi, LANES):
        store(out, i, hi - i, where(random_bits.uniform(zero, key, places_from(places, i), 24) >= rate, kept, zero))


def dropout_mask(key: int, shape: Shape, dtype: DType, rate: float) -> Buffer:
    """0 with probability `rate`, else `1 / (1 - rate)`."""
    out = empty(shape, dtype)
    _dropout_mask[dtype](out.size, _GRAIN, key, FIRST_PLACES, rate, 1 / (1 - rate) if rate < 1 else 0, out)
    return out
