"""A cache of graphs that is bounded in bytes."""

from collections.abc import Hashable
from typing import Protocol, TypeVar

# What the graphs of a block or a compiled step may take, besides the newest.
MAX_BYTES = 2**26


class _Sized(Protocol):
    size: int


Graph = TypeVar("Graph", bound=_Sized)


class SizedCache(dict[Hashable, Graph]):
    """Graphs by kind of call. The oldest go when they take too much memory."""

    size = 0

    def keep(self, key: Hashable, graph: Graph) -> None:
        """Add or replace a graph."""
        if self.size > MAX_BYTES:
            self.size = sum([older.size for older in [*self.values()]])  # threads may have miscounted
            for older in [*self]:
                if self.size > MAX_BYTES * 7 // 8 and (dropped := self.pop(older, None)):
                    self.size -= dropped.size
        self.size += graph.size - (replaced.size if (replaced := self.get(key)) else 0)
        self[key] = graph
