"""Buffers of random numbers. Each is a pure function of its key."""

import numpy as np

from nbtensor_ops import random_bits
from nbtensor_ops.backend import DType
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.kernel import FLOATS, kernel
from nbtensor_ops.language import FlatOut, Formula, Real
from nbtensor_ops.launcher import empty
from nbtensor_ops.layout import Shape

_GRAIN = 8192


@kernel([(dtype, draw) for dtype in FLOATS for draw in (random_bits.uniform, random_bits.normal)])
def _sample(lo: int, hi: int, key: int, digits: int, offset: Real, scale: Real, out: FlatOut, draw: Formula) -> None:
    for i in range(lo, hi):
        out[i] = offset + scale * draw(scale, key, i, digits)


def sample(draw: Formula, key: int, shape: Shape, dtype: DType, offset: float, scale: float) -> Buffer:
    """`offset + scale * draw`, where `draw` is one of the distributions in `random_bits`."""
    out = empty(shape, dtype)
    _sample[dtype, draw](out.size, _GRAIN, key, np.finfo(dtype).nmant + 1, offset, scale, out)
    return out


@kernel()
def _dropout_mask(lo: int, hi: int, key: int, rate: Real, kept: Real, out: FlatOut) -> None:
    for i in range(lo, hi):
        out[i] = kept if random_bits.uniform(rate, key, i, 24) >= rate else kept - kept


def dropout_mask(key: int, shape: Shape, dtype: DType, rate: float) -> Buffer:
    """0 with probability `rate`, else `1 / (1 - rate)`."""
    out = empty(shape, dtype)
    _dropout_mask[dtype](out.size, _GRAIN, key, rate, 1 / (1 - rate) if rate < 1 else 0, out)
    return out
