"""Making the next item of an iterator in a thread, while the caller works on the last one."""

from collections.abc import Iterator
from typing import Any, TypeVar

from nbtensor.io.batches import DataBatch, DataIter
from nbtensor.io.fetching import Fetcher

Item = TypeVar("Item")


class _AsBatches(DataIter):
    def __init__(self, items: Iterator[Any]) -> None:
        super().__init__()
        self._items = items

    def next(self) -> DataBatch:
        return DataBatch([next(self._items)])


def ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, and the same error after them. It outlasts a fork, as a `PrefetchingIter` does."""
    fetcher = Fetcher(_AsBatches(items))
    fetcher.start()
    while (batch := fetcher.result()) is not None:
        fetcher.forget()
        fetcher.start()
        yield batch.data[0]
