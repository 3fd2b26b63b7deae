"""Arrays as a checkpoint sees them: rows of plain bytes, in blocks."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nbtensor.core.arguments import DType, Shape
from nbtensor_ops.backend import HostArray

# Both are part of the format. A row's place in its block must fit 16 bits.
BLOCK_BYTES, _MOST_ROWS_IN_BLOCK = 1 << 22, 1 << 16

# Blocks of rows of bytes, each after the number of its first row.
Blocks = Iterator[tuple[int, HostArray]]
# Given a start and a stop, a bool for each row between them: whether it may have changed.
Marks = Callable[[int, int], HostArray]


class Extent(NamedTuple):
    """How many rows an array has, and the bytes of each."""

    rows: int
    row_bytes: int

    @staticmethod
    def of(shape: Shape, dtype: DType) -> "Extent":
        """The rows along the first axis. If one would not fit a block, or there is none, each element is a row."""
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        if shape and 0 < row_bytes <= BLOCK_BYTES:
            return Extent(shape[0], row_bytes)
        return Extent(math.prod(shape), dtype.itemsize)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def spans(self) -> Iterator[tuple[int, int]]:
        """The start and stop of each block."""
        step = min(BLOCK_BYTES // self.row_bytes, _MOST_ROWS_IN_BLOCK)
        return ((start, min(start + step, self.rows)) for start in range(0, self.rows, step))


class Rows(NamedTuple):
    """An array to save. `read(start, stop, places)` gives a block's bytes: all its rows, or those at `places` in it.

    `marks` tell what was written since the latest save or load, where that is known.
    """

    extent: Extent
    read: Callable[[int, int, HostArray | None], HostArray]
    marks: Marks | None = None


def as_bytes(values: HostArray, row_bytes: int) -> HostArray:
    """`values` as rows of bytes: a view, if they are contiguous."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(-1, row_bytes)


def differing_rows(a: HostArray, b: HostArray) -> HostArray:
    """A bool for each row of two blocks of bytes. Bytes tell NaNs alike, and the two zeros apart."""
    word = f"u{math.gcd(a.shape[1], 8)}"
    differs = a.view(word) != b.view(word)
    return differs[:, 0] if differs.shape[1] == 1 else differs.any(axis=1)
