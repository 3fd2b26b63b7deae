"""Softmax over the stored entries of each row of a CSR matrix. A team takes each row."""

import math

from nbtensor_ops import maths
from nbtensor_ops.cuda.kernel import kernel, team_for
from nbtensor_ops.cuda.language import Flat, FlatOut, Ids, element, fold, lane_in, strided, team_tasks
from nbtensor_ops.cuda.memory import empty
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.formulas import add, maximum
from nbtensor_ops.kernel import FLOATS
from nbtensor_ops.summation import settle_when_due


@kernel(FLOATS)
def _csr_softmax(tasks: int, lanes: int, indptr: Ids, values: Flat, out: FlatOut) -> None:
    for row in team_tasks(tasks, lanes):
        own = strided(indptr[row] + lane_in(lanes), indptr[row + 1], lanes)
        peak, total, recent, pending = element(values, -math.inf), element(values, 0), element(values, 0), 0
        for at in own:
            peak = maximum(peak, values[at])
        peak = fold(maximum, peak, lanes)
        for at in own:
            total, recent, pending = settle_when_due(total, recent + maths.exp(values[at] - peak), pending)
        total = fold(add, total + recent, lanes)
        for at in own:
            out[at] = maths.exp(values[at] - peak) / total


def csr_softmax(indptr: Buffer, values: Buffer) -> Buffer:
    """The softmax of each row's float32 or float64 `values`."""
    rows, out = len(indptr) - 1, empty(values.shape, values.dtype)
    _csr_softmax[out.dtype](rows, team_for(len(values) // max(rows, 1)), indptr, values, out)
    return out
