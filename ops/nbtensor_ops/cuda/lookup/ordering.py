"""The positions of the first few, or of all, elements in order along an axis."""

from nbtensor_ops.cuda.elementwise import binary, scalar
from nbtensor_ops.cuda.library import stable_order
from nbtensor_ops.cuda.memory import take_region
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.formulas import subtract
from nbtensor_ops.kernel import INT64


def argsort(x: Buffer, axis: int, ascending: bool, count: int) -> Buffer:
    """The int64 positions of the first `count` elements in order along `axis`. It sorts them all."""
    before, last = tuple(map(range, x.shape[:axis])), x.shape[axis] - 1
    if ascending:
        order = stable_order(x, axis)
        return order if count > last else take_region(order, (*before, range(count)))
    mirrored = stable_order(take_region(x, (*before, range(last, -1, -1))), axis)
    return binary(subtract, scalar(last, INT64), take_region(mirrored, (*before, range(last, last - count, -1))))
