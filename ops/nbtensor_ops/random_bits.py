"""Counter-based random numbers, so that draws depend on neither the device nor the thread count."""

import math

import numpy as np

from nbtensor_ops import maths
from nbtensor_ops.language import Number, inline
from nbtensor_ops.maths import like

# Draw number `n` has the `place` `n * STRIDE`, a uint64 that wraps around. Vector kernels thus add instead of multiply.
STRIDE = np.uint64(0x9E3779B97F4A7C15)


@inline
def bits(key: int, place: Number) -> Number:
    """The 64 bits at one place of the SplitMix64 stream that starts from `key`."""
    z = place + np.uint64(key)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@inline
def uniform(model: Number, key: int, place: Number, digits: int) -> Number:
    """A number in [0, 1) with `digits` random bits, in the type of `model`."""
    return like(model, bits(key, place) >> np.uint64(64 - digits)) / like(model, 1 << digits)


@inline
def normal(model: Number, key: int, place: Number, digits: int) -> Number:
    """A standard normal number, by the Box-Muller method."""
    radius = maths.sqrt(like(model, -2) * maths.log(like(model, 1) - uniform(model, key, place + place, digits)))
    return radius * maths.cos(like(model, 2 * math.pi) * uniform(model, key, place + place + STRIDE, digits))
