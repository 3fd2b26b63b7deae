"""How kernels keep a long sum from drifting, on every device.

A running sum rounds each term to its own last digit, so its error grows with its length: float32 is 9% off after
10^7 terms. Kernels therefore add at most a block of terms to a `recent` sum, and then `settle` that into the total.
The error is that of one block, however many there are, and a sum of one block costs nothing extra.
"""

from nbtensor_ops.language import Number, inline
from nbtensor_ops.maths import like, where

TERMS_PER_BLOCK = 512


@inline
def settle(total: Number, recent: Number) -> tuple[Number, Number]:
    """`total + recent`, and what rounding left out of it, from which the next block starts."""
    rounded = total + recent
    lost = recent - (rounded - total)
    # An infinite total must not become NaN.
    return like(total, rounded), like(total, where(lost - lost == 0, lost, like(lost, 0)))


@inline
def settle_when_due(total: Number, recent: Number, pending: int) -> tuple[Number, Number, int]:
    """For a loop that has just added a term to `recent`. `pending` counts those since the last `settle`."""
    if pending + 1 < TERMS_PER_BLOCK:
        return total, recent, pending + 1
    total, recent = settle(total, recent)
    return total, recent, 0
