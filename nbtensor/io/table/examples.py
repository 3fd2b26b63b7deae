"""A block of parsed rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu import memory
from nbtensor_ops.cpu.text.examples import take_runs


@dataclasses.dataclass
class Examples:
    """Rows of a table, or sparse rows. Any array but `ids` may be None.

    A table has a row of `ids` and a row of `values` for each example. Sparse example `i` has the ids and values from
    `starts[i]` to `starts[i + 1]`, and there no `values` means that all are 1. So it is with `weights`.
    """

    ids: Any
    values: Any = None
    starts: Any = None
    labels: Any = None
    weights: Any = None
    times: Any = None

    def __len__(self) -> int:
        return len(self.ids) if self.starts is None else len(self.starts) - 1

    @property
    def nbytes(self) -> int:
        """The size of all the arrays."""
        return sum(array.nbytes for array in vars(self).values() if array is not None)

    def _mapped(self, of_rows: Callable[[Any], Any], of_entries: Callable[[Any], Any], starts: Any) -> Examples:
        entries = [None if array is None else of_entries(array) for array in (self.ids, self.values)]
        rows = [None if array is None else of_rows(array) for array in (self.labels, self.weights, self.times)]
        return Examples(entries[0], entries[1], starts, *rows)

    def mapped(self, change: Callable[[Any], Any]) -> Examples:
        """The result of `change` in place of each array."""
        return self._mapped(change, change, None if self.starts is None else change(self.starts))

    def span(self, start: int, stop: int) -> Examples:
        """Some consecutive rows, as views."""
        if self.starts is None:
            return self.mapped(lambda array: array[start:stop])
        starts = self.starts[start : stop + 1]
        first, last = int(starts[0]), int(starts[-1])
        return self._mapped(lambda array: array[start:stop], lambda array: array[first:last], starts - first)

    def whole(self) -> Examples:
        """All the rows, in memory even if they were shelved."""
        return self.span(0, len(self))

    def take(self, rows: HostArray) -> Examples:
        """A copy of the given rows."""
        if self.starts is None:
            return self.mapped(lambda array: array.take(rows, 0))
        sources = self.starts.take(rows)
        starts = starts_from(self.starts[1:].take(rows) - sources)
        return self._mapped(lambda array: array.take(rows), lambda array: take_runs(array, sources, starts), starts)

    def keeping_entries(self, is_kept: HostArray) -> Examples:
        """Sparse rows with only some of their entries."""
        starts = self.starts - np.flatnonzero(~is_kept).searchsorted(self.starts)
        return self._mapped(lambda array: array, lambda array: array[is_kept], starts)


def starts_from(lengths: HostArray | Sequence[int]) -> HostArray:
    """Where runs of these lengths start, and then where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def joined(parts: Sequence[Examples]) -> Examples:
    """All the rows of one or more blocks."""
    if len(parts) == 1:
        return parts[0]

    def join(name: str, length_of: Callable[[Examples], int]) -> Any:
        arrays = [getattr(part, name) for part in parts]
        if (model := next((array for array in arrays if array is not None), None)) is None:
            return None
        ones = (np.ones(length_of(part), model.dtype) for part in parts if getattr(part, name) is None)
        arrays = [next(ones) if array is None else array for array in arrays]
        return np.concatenate(arrays, out=memory.empty((sum(map(len, arrays)), *model.shape[1:]), model.dtype))

    starts = None
    if parts[0].starts is not None:
        starts = starts_from(np.concatenate([part.starts[1:] - part.starts[:-1] for part in parts]))
    ids, values = (join(name, lambda part: len(part.ids)) for name in ("ids", "values"))
    return Examples(ids, values, starts, *(join(name, len) for name in ("labels", "weights", "times")))
