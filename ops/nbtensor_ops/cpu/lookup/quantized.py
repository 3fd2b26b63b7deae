"""Reading the rows of an int8 table."""

from typing import Annotated, Any

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.kernel import FLOAT32, grain_for, kernel
from nbtensor_ops.language import Argument, Flat, Ids, Number, RowsOut, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.maths import like
from nbtensor_ops.simd import LANES, convert, load, prefetch, splat, store

# The code of a row's largest magnitude, which is its *peak*.
LARGEST_CODE = 127
_ROWS_AHEAD, _CACHE_LINE = 16, 64

_Codes = Annotated[Any, Argument("int8", 2)]


@inline
def decoded(code: Number, peak: Number) -> Number:
    """The value of a code, given as a float. The peak comes last, since a share of a tiny one would vanish."""
    return code * like(code, 1 / LARGEST_CODE) * peak


@kernel([FLOAT32])
def _decode_rows(lo: int, hi: int, codes: _Codes, peaks: Flat, positions: Ids, out: RowsOut) -> None:
    width = out.shape[1]
    for i in range(lo, hi):
        row, ahead = positions[i], positions[min(i + _ROWS_AHEAD, len(positions) - 1)]
        prefetch(peaks, ahead)
        prefetch(codes, (ahead, width - 1))
        for j in range(0, width, _CACHE_LINE):
            prefetch(codes, (ahead, j))
        for j in range(0, width, LANES):
            values = decoded(convert(out, load(codes, (row, j), width - j)), peaks[row]) if row >= 0 else splat(out, 0)
            store(out, (i, j), width - j, values)


def decode_rows(codes: Buffer, peaks: Buffer, positions: Buffer) -> Buffer:
    """`gather_rows` in float32, for a matrix of int8 `codes` and the float32 peak of each row."""
    out = empty((positions.size, codes.shape[1]), FLOAT32)
    _decode_rows[FLOAT32](positions.size, grain_for(codes.shape[1] + 4), codes, peaks, positions, out)
    return out.reshape(positions.shape + codes.shape[1:])
