"""Iterators over other iterators."""

from collections.abc import Mapping, Sequence
from typing import Any

from nbtensor.core.arguments import as_bool, as_int
from nbtensor.core.errors import InvalidArgument
from nbtensor.io.batches import DataBatch, DataDesc, DataIter, WholeBatchIter, next_or_none
from nbtensor.io.fetching import Fetcher

_Renaming = Sequence[Mapping[str, str]] | None


class ResizeIter(WholeBatchIter):
    """`size` batches an epoch from `data_iter`, which is reset whenever it runs out.

    Without `reset_internal`, each epoch goes on from where the last one stopped.
    """

    def __init__(self, data_iter: DataIter, size: int, reset_internal: bool = True) -> None:
        super().__init__(data_iter.batch_size)
        self.data_iter, self.size = data_iter, as_int(size, "size")
        if self.size < 0:
            raise InvalidArgument(f"size must not be negative, but is {size}")
        self.reset_internal = as_bool(reset_internal, "reset_internal")
        self.provide_data, self.provide_label = data_iter.provide_data, data_iter.provide_label
        if hasattr(data_iter, "default_bucket_key"):
            self.default_bucket_key = data_iter.default_bucket_key
        self._given = 0

    def reset(self) -> None:
        if self.reset_internal:
            self.data_iter.reset()
        self._given = 0

    def _advance(self) -> DataBatch | None:
        if self._given == self.size:
            return None
        batch = next_or_none(self.data_iter)
        if batch is None:
            self.data_iter.reset()
            batch = next_or_none(self.data_iter)
            if batch is None:
                raise InvalidArgument("the iterator to resize has no batches, even after a reset")
        self._given += 1
        return batch


def _renamed(descriptions: Sequence[Any], renaming: _Renaming) -> list[DataDesc]:
    """One list of descriptions from a list for each iterator."""
    joined = []
    for own, names in zip(descriptions, renaming or [{}] * len(descriptions), strict=True):
        unknown = set(names) - {item[0] for item in own or ()}
        if unknown:
            raise InvalidArgument(f"cannot rename {sorted(unknown)}: the iterator provides {own}")
        for item in own or ():
            old = item if isinstance(item, DataDesc) else DataDesc(*item)
            joined.append(DataDesc(names.get(old.name, old.name), old.shape, old.dtype, old.layout))
    return joined


class PrefetchingIter(WholeBatchIter):
    """Makes the next batch of one or more iterators in threads, while the current one is in use.

    The arrays of several iterators are joined into one batch. `rename_data` and `rename_label`
    hold a dict from old names to new ones for each iterator. An iterator's error is raised by the
    call that asks for the batch, and `reset` is needed after it.
    """

    def __init__(
        self, iters: DataIter | Sequence[DataIter], rename_data: _Renaming = None, rename_label: _Renaming = None
    ) -> None:
        self.iters = list(iters) if isinstance(iters, Sequence) else [iters]
        if not self.iters or any(names and len(names) != len(self.iters) for names in (rename_data, rename_label)):
            raise InvalidArgument("needs at least one iterator, and one dict for each in rename_data and rename_label")
        self.rename_data, self.rename_label = rename_data, rename_label
        self.provide_data = _renamed([source.provide_data for source in self.iters], rename_data)
        self.provide_label = _renamed([getattr(source, "provide_label", None) for source in self.iters], rename_label)
        first = self.provide_data[0]
        super().__init__(first.shape[max(DataDesc.get_batch_axis(first.layout), 0)])
        if hasattr(self.iters[0], "default_bucket_key"):
            self.default_bucket_key = self.iters[0].default_bucket_key
        self._fetchers = [Fetcher(source) for source in self.iters]

    def reset(self) -> None:
        # Nothing is fetched until a batch is asked for, since another reset would throw it away.
        for fetcher in self._fetchers:
            fetcher.forget()
        for source in self.iters:
            source.reset()

    def _advance(self) -> DataBatch | None:
        for fetcher in self._fetchers:
            fetcher.start()
        batches = [batch for fetcher in self._fetchers if (batch := fetcher.result()) is not None]
        if not batches:
            return None
        if len(batches) < len(self.iters) or any(batch.pad != batches[0].pad for batch in batches):
            raise InvalidArgument("the iterators do not have the same number of examples")
        first = batches[0]
        joined = DataBatch(
            [array for batch in batches for array in batch.data],
            [array for batch in batches for array in batch.label or ()],
            first.pad,
            first.index,
            first.bucket_key,
            self._described(batches, "provide_data", self.rename_data),
            self._described(batches, "provide_label", self.rename_label),
        )
        for fetcher in self._fetchers:
            fetcher.forget()
            fetcher.start()
        return joined

    def _described(self, batches: list[DataBatch], field: str, renaming: _Renaming) -> list[DataDesc]:
        pairs = zip(batches, self.iters, strict=True)
        return _renamed([getattr(batch, field) or getattr(source, field, None) for batch, source in pairs], renaming)
