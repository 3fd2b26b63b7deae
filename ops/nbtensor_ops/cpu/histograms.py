"""Counting numbers into bins."""

import numpy as np

from nbtensor_ops.backend import HostArray
from nbtensor_ops.kernel import INT64, kernel
from nbtensor_ops.language import Flat, IdRowsOut
from nbtensor_ops.launcher import get_num_threads

_WORTH_A_THREAD = 1 << 15
# Keeps the counts of two threads out of one cache line.
_PADDING = 16


@kernel(prebuilt=())
def _count(lo: int, hi: int, x: Flat, edges: Flat, counts: IdRowsOut) -> None:
    """Each part of `x` has a row of `counts`. The first guess takes the bins to be even, and bisection mends it."""
    bins, parts = edges.size - 1, len(counts)
    first, last = edges[0], edges[bins]
    density = bins / (last - first) if last > first else 0.0
    for part in range(lo, hi):
        for i in range(x.size * part // parts, x.size * (part + 1) // parts):
            if first <= x[i] <= last:
                guess = (x[i] - first) * density
                at = int(guess) if guess < bins else bins - 1
                if not edges[at] <= x[i] < edges[at + 1]:
                    at, left = 0, bins
                    while left > 1:
                        at += left // 2 * (edges[at + left // 2] <= x[i])
                        left -= left // 2
                counts[part, at] += 1


def count_in_bins(x: HostArray, edges: HostArray) -> HostArray:
    """How many numbers lie from each ascending edge up to the next. Only the last bin includes its upper edge."""
    bins = edges.size - 1
    parts = min(get_num_threads(), x.size // (_WORTH_A_THREAD + bins) + 1)
    counts = np.zeros((parts, bins + _PADDING), INT64)
    _count[x.dtype](parts, 1, x.reshape(-1), edges, counts)
    return counts[:, :bins].sum(0)
