"""Ending a replay whose numbers have left their range."""

from typing import Any

from nbtensor_ops.kernel import FLOAT32, grain_for, kernel
from nbtensor_ops.language import Flat
from nbtensor_ops.routines import Stage
from nbtensor_ops.simd import LANES, lane_bits, load


@kernel([FLOAT32])
def _check_finite(lo: int, hi: int, x: Flat) -> int:
    faults = 0
    for i in range(lo, hi, LANES):
        values = load(x, i, hi - i)
        faults |= lane_bits(values - values != 0)
    return faults


def fail_unless_finite(recording: Stage, x: Any) -> None:
    """Record a launch that fails if `x` has an infinity or NaN."""
    recording.launch(_check_finite[x.dtype], x.size, grain_for(0), x, may_fail=True)
