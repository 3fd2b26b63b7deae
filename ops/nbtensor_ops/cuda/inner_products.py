"""The inner product that a team of threads shares."""

from nbtensor_ops.cuda.language import Packs, fold, lane_in, strided
from nbtensor_ops.formulas import add
from nbtensor_ops.language import Number, inline
from nbtensor_ops.maths import fma
from nbtensor_ops.summation import settle_when_due


@inline
def inner_product(zero: Number, a: Packs, a_at: int, b: Packs, b_at: int, count: int, lanes: int) -> Number:
    """The sum of the products of `count` packs of each buffer, from `a_at` and `b_at` on. A whole team calls it."""
    total, recent, pending = zero, zero, 0
    for at in strided(lane_in(lanes), count, lanes):
        left, right = a[a_at + at], b[b_at + at]
        for k in range(len(left)):
            recent = fma(left[k], right[k], recent)
        total, recent, pending = settle_when_due(total, recent, pending)
    return fold(add, total + recent, lanes)
