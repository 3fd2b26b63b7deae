"""Buffers of random numbers, from the same streams as on the CPU."""

import numpy as np

from nbtensor_ops import random_bits
from nbtensor_ops.backend import DType
from nbtensor_ops.cuda.kernel import FLOATS, kernel
from nbtensor_ops.cuda.language import FlatOut, Real, element, own_tasks
from nbtensor_ops.cuda.memory import empty
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.language import Formula
from nbtensor_ops.layout import Shape
from nbtensor_ops.random_bits import STRIDE


@kernel([(dtype, draw) for dtype in FLOATS for draw in (random_bits.uniform, random_bits.normal)])
def _sample(tasks: int, key: int, digits: int, offset: Real, scale: Real, out: FlatOut, draw: Formula) -> None:
    for i in own_tasks(tasks):
        out[i] = offset + scale * draw(scale, key, np.uint64(i) * STRIDE, digits)


def sample(draw: Formula, key: int, shape: Shape, dtype: DType, offset: float, scale: float) -> Buffer:
    """`offset + scale * draw`, where `draw` is one of the distributions in `random_bits`."""
    out = empty(shape, dtype)
    _sample[dtype, draw](out.size, key, np.finfo(dtype).nmant + 1, offset, scale, out)
    return out


@kernel()
def _dropout_mask(tasks: int, key: int, rate: Real, kept: Real, out: FlatOut) -> None:
    for i in own_tasks(tasks):
        out[i] = kept if random_bits.uniform(rate, key, np.uint64(i) * STRIDE, 24) >= rate else element(out, 0)


def dropout_mask(key: int, shape: Shape, dtype: DType, rate: float) -> Buffer:
    """0 with probability `rate`, else `1 / (1 - rate)`."""
    out = empty(shape, dtype)
    _dropout_mask[dtype](out.size, key, rate, 1 / (1 - rate) if rate < 1 else 0, out)
    return out
