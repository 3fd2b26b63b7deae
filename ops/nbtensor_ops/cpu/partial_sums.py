"""Adding up the sums that the tiles of a generated kernel leave."""

from nbtensor_ops.kernel import kernel
from nbtensor_ops.language import FlatOut, Real, Rows
from nbtensor_ops.simd import LANES, load, splat, store
from nbtensor_ops.summation import settle

_TILES_PER_BLOCK = 32


@kernel()
def add_partial_sums(lo: int, hi: int, sums: Rows, divisor: Real, out: FlatOut) -> None:
    """Each column's total over `divisor`."""
    for column in range(lo, hi, LANES):
        total = recent = splat(out, 0)
        for first in range(0, len(sums), _TILES_PER_BLOCK):
            for tile in range(first, min(first + _TILES_PER_BLOCK, len(sums))):
                recent += load(sums, (tile, column), hi - column)
            total, recent = settle(total, recent)
        store(out, column, hi - column, total / divisor)
