"""Reading the rows of an int8 table."""

from typing import Annotated, Any

import numpy as np

from nbtensor_ops.cpu.lookup.quantized import decoded
from nbtensor_ops.cuda.kernel import kernel
from nbtensor_ops.cuda.language import Flat, FlatOut, Ids, Role, element, own_tasks, split
from nbtensor_ops.cuda.memory import empty
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.kernel import FLOAT32

_Codes = Annotated[Any, Role("buffer", "other")]


@kernel([(FLOAT32, np.dtype("int8"))])
def _decode_rows(tasks: int, codes: _Codes, peaks: Flat, positions: Ids, out: FlatOut, width: int) -> None:
    for task in own_tasks(tasks):
        i, column = split(task, width)
        row = positions[i]
        out[task] = decoded(element(out, codes[row * width + column]), peaks[row]) if row >= 0 else element(out, 0)


def decode_rows(codes: Buffer, peaks: Buffer, positions: Buffer) -> Buffer:
    """`gather_rows` in float32, for a matrix of int8 `codes` and the float32 peak of each row."""
    out = empty(positions.shape + codes.shape[1:], FLOAT32)
    _decode_rows[FLOAT32, codes.dtype](out.size, codes, peaks, positions, out, codes.shape[1])
    return out
