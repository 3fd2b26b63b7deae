"""Non-maximum suppression: going through boxes in order, each that is still alive removes those that it overlaps."""

import numpy as np

from nbtensor_ops.backend import HostArray
from nbtensor_ops.kernel import FLOAT32, grain_for, kernel
from nbtensor_ops.language import Cube, Ids, Number, Real, RowsOut, inline
from nbtensor_ops.maths import where
from nbtensor_ops.simd import LANES, load, splat, store

# The rows of a table of boxes, after the four corners.
_AREA, _CLASS = 4, 5


@inline
def _shared_length(table: Cube, image: int, axis: int, box: int, at: int, count: int, margin: Number) -> Number:
    starts, start = load(table, (image, axis, at), count), splat(table, table[image, axis, box])
    ends, end = load(table, (image, axis + 2, at), count), splat(table, table[image, axis + 2, box])
    length = where(ends < end, ends, end) - where(starts > start, starts, start) + margin
    return where(length > 0, length, splat(table, 0))


@kernel([FLOAT32])  # every detector needs it for its first prediction
def _suppress(
    lo: int, hi: int, table: Cube, counts: Ids, threshold: Real, margin: Real, limit: int, alive: RowsOut
) -> None:
    for image in range(lo, hi):
        count, kept = counts[image], 0
        for box in range(count):
            if alive[image, box] == 0:
                continue
            kept += 1
            if kept >= limit:
                break
            for at in range(box + 1, count, LANES):
                left = count - at
                shared = _shared_length(table, image, 0, box, at, left, margin)
                shared *= _shared_length(table, image, 1, box, at, left, margin)
                overlap = shared / (load(table, (image, _AREA, at), left) + table[image, _AREA, box] - shared)
                is_hit = (overlap > threshold) & (load(table, (image, _CLASS, at), left) == table[image, _CLASS, box])
                store(alive, (image, at), left, where(is_hit, splat(table, 0), load(alive, (image, at), left)))


def survivors(
    corners: HostArray, areas: HostArray, classes: HostArray | float, counts: HostArray, threshold: float,
    margin: float = 0.0, limit: int = 2**62,
) -> HostArray:  # fmt: skip
    """Which of the first `counts` boxes of each image no surviving earlier box of its class overlaps too much.

    `corners` has the shape (4, images, boxes). The overlap is the intersection, whose sides are longer by `margin`,
    over the union. A box with a NaN overlaps none. Only the first `limit` survivors of an image are sure to be right.
    """
    (images, length), dtype = areas.shape, areas.dtype
    table = np.empty((images, 6, length), dtype)
    table[:, :4], table[:, _AREA], table[:, _CLASS] = corners.swapaxes(0, 1), areas, classes
    table[:, _AREA][np.isnan(corners).any(0)] = np.nan
    alive = np.arange(length) < counts[:, None]
    longest = int(counts.max(initial=0))
    flags = alive.astype(dtype)
    _suppress[dtype](images, grain_for(longest**2), table, counts, threshold, margin, limit, flags)
    return flags.astype(bool)
