"""Softmax over the stored entries of each row of a CSR matrix."""

import math

from nbtensor_ops import maths
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.reductions import fold, padded
from nbtensor_ops.cpu.sparse.products import row_at
from nbtensor_ops.formulas import add, maximum
from nbtensor_ops.kernel import grain_for, kernel
from nbtensor_ops.language import Flat, FlatOut, Ids
from nbtensor_ops.launcher import empty
from nbtensor_ops.simd import LANES, load, splat, store
from nbtensor_ops.summation import settle_when_due


@kernel()
def _csr_softmax(lo: int, hi: int, indptr: Ids, values: Flat, out: FlatOut) -> None:
    zero, lowest = splat(values, 0), splat(values, -math.inf)
    for row in range(row_at(indptr, lo), row_at(indptr, hi)):
        start, stop, peak = indptr[row], indptr[row + 1], lowest
        for at in range(start, stop, LANES):
            peak = maximum(peak, padded(load(values, at, stop - at), stop - at, lowest))
        peak, total, recent, pending = fold(maximum, peak), zero, zero, 0
        for at in range(start, stop, LANES):
            weights = padded(maths.exp(load(values, at, stop - at) - peak), stop - at, zero)
            store(out, at, stop - at, weights)
            total, recent, pending = settle_when_due(total, recent + weights, pending)
        total = fold(add, total + recent)
        for at in range(start, stop, LANES):
            store(out, at, stop - at, load(out, at, stop - at) / total)


def csr_softmax(indptr: Buffer, values: Buffer) -> Buffer:
    """The softmax of each row's float32 or float64 `values`."""
    out = empty(values.shape, values.dtype)
    _csr_softmax[out.dtype](len(indptr) - 1 + len(values), grain_for(8), indptr, values, out)
    return out
