"""Stochastic rounding: to one of the two nearest halves, with the chances that make the result right on average.

Each formula takes a float32, its flat position in the table, and the step's key, and gives a float32 that the half
holds exactly. A number that it holds already is unchanged, and so is NaN.
"""

from typing import Any

import numpy as np

from nbtensor_ops.dtypes import BFLOAT16, FLOAT16
from nbtensor_ops.language import Formula, Number, inline
from nbtensor_ops.maths import bits_of, fabs, from_bits, lane_numbers, like, where
from nbtensor_ops.random_bits import STRIDE, bits

_SIGN, _FLOAT16_BITS, _BFLOAT16_BITS = np.uint32(1 << 31), np.uint32(0xFFFFE000), np.uint32(0xFFFF0000)
_ONE, _BELOW_HALF, _QUIET = np.uint32(1), np.uint32(0x7FFF), np.uint32(1 << 22)
_LARGEST_FLOAT16 = 65504.0


@inline
def _noise(model: Number, at: int, key: int) -> Number:
    """`position * factor + key` in 32 bits, of which the first are uniform, and independent for any two elements.

    A hash that mixes more would take as long as the rest of a step of SGD. This takes one addition for a vector.
    """
    factor, lanes = np.uint32(bits(key, STRIDE) | np.uint64(1)), lane_numbers(model)
    return like(lanes, lanes * factor + np.uint32(np.uint32(np.uint64(at)) * factor + np.uint32(key)))


@inline
def unrounded(x: Number, at: int, key: int) -> Number:
    """For the dtypes that are computed in."""
    return x


@inline
def to_bfloat16(x: Number, at: int, key: int) -> Number:
    """Noise in the bits that are dropped carries into those that are kept."""
    return where(x == x, from_bits((bits_of(x) + (_noise(x, at, key) >> 16)) & _BFLOAT16_BITS), x)


@inline
def nearest_bfloat16(x: Number) -> Number:
    """For a cast: ties go to the even number. A NaN stays one, whichever of its bits are set."""
    word = bits_of(x)
    return from_bits(where(x == x, word + _BELOW_HALF + ((word >> 16) & _ONE), word | _QUIET) & _BFLOAT16_BITS)


@inline
def to_float16(x: Number, at: int, key: int) -> Number:
    """A subnormal is moved among the smallest normal numbers for the while, since those lie as far apart.

    What lies beyond the largest float16 is left for the store to round to the nearest, as is all if the key is 0.
    """
    if key == 0:
        return x
    size, smallest = fabs(x), like(x, 2.0**-14)
    shift = where(size < smallest, smallest, like(x, 0))
    rounded = from_bits((bits_of(size + shift) + (_noise(x, at, key) >> 19)) & _FLOAT16_BITS) - shift
    return where(size < like(x, _LARGEST_FLOAT16), from_bits(bits_of(rounded) | (bits_of(x) & _SIGN)), x)


# Each half as the variants of a kernel list it, with its formula.
HALF_ROUNDINGS: tuple[tuple[Any, Formula], ...] = ((FLOAT16, to_float16), (BFLOAT16, to_bfloat16))
_BY_NAME = {"float16": to_float16, BFLOAT16: to_bfloat16}


def rounding_for(dtype: np.dtype[Any]) -> Formula:
    """The formula for a weight of `dtype`."""
    return _BY_NAME.get(dtype.type.__name__, unrounded)
