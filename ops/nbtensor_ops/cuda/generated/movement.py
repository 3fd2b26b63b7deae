"""Lookups and casts that no region has taken in."""

import math

from nbtensor_ops.cuda.generated.parts import part_of
from nbtensor_ops.cuda.generated.recording import DeviceRecording
from nbtensor_ops.cuda.language import Flat, FlatOut, Ids, OtherOut, element, split
from nbtensor_ops.language import inline
from nbtensor_ops.recording import Place


@inline
def _gather_rows(task: int, table: Flat, positions: Ids, width: int, out: FlatOut) -> None:
    i, column = split(task, width)
    out[task] = table[positions[i] * width + column] if positions[i] >= 0 else element(table, 0)


def gather_rows(recording: DeviceRecording, table: Place, positions: Place, out: Place) -> None:
    """Record the rows of `table` at `positions`, with zeros for a position of -1."""
    recording.add(part_of(_gather_rows, out.size, table, positions, str(math.prod(table.shape[1:])), out))


@inline
def _convert(i: int, x: Flat, out: OtherOut) -> None:
    out[i] = x[i]


def convert(recording: DeviceRecording, x: Place, out: Place) -> None:
    """Record a cast to float16, float32 or float64."""
    recording.add(part_of(_convert, out.size, x, out))
