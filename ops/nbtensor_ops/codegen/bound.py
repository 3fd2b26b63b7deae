"""A generated kernel together with the arguments of one launch."""

from typing import Any

import numpy as np

from nbtensor_ops.codegen.source import Source
from nbtensor_ops.language import Argument
from nbtensor_ops.recording import Count, Late, Place, Recording

CACHE_LINE = 64
# The processor sees the rest of a longer row coming.
_MOST_PREFETCHED_LINES = 8


class BoundSource(Source):
    """A `Source` whose parameters are declared by giving their values."""

    def __init__(self, name: str, dtype: np.dtype[Any]) -> None:
        super().__init__(name, dtype)
        self._arguments: list[Any] = []
        self._buffers: dict[tuple[Late, bool], str] = {}
        self._itemsizes: dict[str, int] = {}

    def buffer(self, stem: str, place: Place, writes: bool = False) -> str:
        """The name of a flat buffer. A place that is given twice is passed once."""
        key = place.address, writes
        if key not in self._buffers:
            self._arguments.append(place)
            self._buffers[key] = self.parameter(stem, Argument(place.dtype.name, 1, writes))
            self._itemsizes[self._buffers[key]] = place.dtype.itemsize
        return self._buffers[key]

    def number(self, stem: str, value: Any) -> str:
        """The name of a scalar. A float arrives in the kernel's dtype."""
        self._arguments.append(value)
        return self.parameter(stem, Argument(None if isinstance(value, float) else "int64", 0))

    def prefetch(self, buffer: str, at: str, count: int, width: int, to_write: bool = False) -> None:
        """Start loading `count` elements from `at` on, which lie in rows of `width`."""
        step, start = CACHE_LINE // self._itemsizes[buffer], self.let("ahead", at)
        columns = {*range(0, count, step)}
        if width % step and step % width:  # they may end in one more cache line
            columns.add(count - 1)
        for column in sorted(columns)[:_MOST_PREFETCHED_LINES]:
            self.line(f"{'claim' if to_write else 'prefetch'}({buffer}, {start} + {column})")

    def launch(self, recording: Recording, size: Count, grain: int) -> None:
        """Record the kernel's launch."""
        recording.launch(self.load(), size, grain, *self._arguments)


def read(buffer: str, at: str, lanes: str | None) -> str:
    """The text of a vector of some `lanes`, or with none, of a scalar."""
    return f"load({buffer}, {at}, {lanes})" if lanes else f"{buffer}[{at}]"


def write(buffer: str, at: str, lanes: str | None, value: str) -> str:
    """The statement that stores what `read` gives."""
    return f"store({buffer}, {at}, {lanes}, {value})" if lanes else f"{buffer}[{at}] = {value}"
