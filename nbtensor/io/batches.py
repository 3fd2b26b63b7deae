"""Batches, their descriptions, and the protocol of the iterators that yield them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from nbtensor.core.arguments import DTypeLike, as_int
from nbtensor.core.errors import InvalidArgument, WrongType


class _NameAndShape(NamedTuple):
    name: str
    shape: Any


class DataDesc(_NameAndShape):
    """The name, shape, dtype and layout of an input. It unpacks and compares as `(name, shape)`.

    The `N` in `layout` marks the batch axis.
    """

    dtype: DTypeLike
    layout: str | None

    def __new__(cls, name: str, shape: Any, dtype: DTypeLike = np.float32, layout: str | None = "NCHW") -> Self:
        description = super().__new__(cls, name, shape)
        description.dtype, description.layout = dtype, layout
        return description

    def __repr__(self) -> str:
        return f"DataDesc[{self.name},{self.shape},{self.dtype},{self.layout}]"

    @staticmethod
    def get_batch_axis(layout: str | None) -> int:
        """The position of `N` in `layout`: 0 if there is no layout, and -1 if it has no `N`."""
        return 0 if layout is None else layout.find("N")

    @staticmethod
    def get_list(shapes: Iterable[Any], types: Iterable[Any] | None) -> list[DataDesc]:
        """Descriptions from `(name, shape)` pairs and, if given, `(name, dtype)` pairs."""
        if types is None:
            return [DataDesc(name, shape) for name, shape in shapes]
        dtypes = dict(types)
        return [DataDesc(name, shape, dtypes[name]) for name, shape in shapes]


class DataBatch:
    """Lists of data and label arrays. The last `pad` examples only fill the batch, and `index` numbers them all.

    `bucket_key`, `provide_data` and `provide_label` tell a BucketingModule which graph and shapes to use.
    """

    def __init__(
        self,
        data: Any,
        label: Any = None,
        pad: int | None = None,
        index: Any = None,
        bucket_key: Any = None,
        provide_data: Any = None,
        provide_label: Any = None,
    ) -> None:
        for what, arrays in (("data", data), ("label", label)):
            if arrays is not None and not isinstance(arrays, list | tuple):
                raise WrongType(f"{what} must be a list of arrays, not a {type(arrays).__name__}")
        self.data, self.label, self.index, self.bucket_key = data, label, index, bucket_key
        self.pad: Any = pad
        self.provide_data, self.provide_label = provide_data, provide_label

    def __str__(self) -> str:
        data, label = ([array.shape for array in arrays] if arrays else None for arrays in (self.data, self.label))
        return f"{type(self).__name__}: data shapes: {data} label shapes: {label}"


class DataIter:
    """The base of iterators over batches. It does not start again by itself: call `reset` after each epoch.

    A subclass has `provide_data` and `provide_label`, and defines either `next`, or `iter_next` and the getters.
    """

    provide_data: Any
    provide_label: Any

    def __init__(self, batch_size: int = 0) -> None:
        self.batch_size = batch_size

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DataBatch:
        return self.next()

    def reset(self) -> None:
        """Start the next epoch."""

    def next(self) -> DataBatch:
        """The next batch. Raises StopIteration at the end of the epoch."""
        if not self.iter_next():
            raise StopIteration
        return DataBatch(self.getdata(), self.getlabel(), self.getpad(), self.getindex())

    def iter_next(self) -> Any:
        """Move to the next batch, and return whether there is one."""

    def getdata(self) -> Any:
        """The data of the current batch."""

    def getlabel(self) -> Any:
        """The labels of the current batch."""

    def getindex(self) -> Any:
        """The numbers of the current batch's examples, if they are known."""

    def getpad(self) -> Any:
        """How many examples at the end of the current batch only fill it."""


class WholeBatchIter(DataIter):
    """An iterator that makes each batch in one step, `_advance`, and answers the getters from it."""

    current_batch: DataBatch | None = None

    def _advance(self) -> DataBatch | None:
        raise NotImplementedError

    def _current(self) -> DataBatch:
        if self.current_batch is None:
            raise InvalidArgument("there is no current batch: iter_next has not been called, or returned False")
        return self.current_batch

    def next(self) -> DataBatch:
        if not self.iter_next():
            raise StopIteration
        return self._current()

    def iter_next(self) -> bool:
        self.current_batch = self._advance()
        return self.current_batch is not None

    def getdata(self) -> Any:
        return self._current().data

    def getlabel(self) -> Any:
        return self._current().label

    def getindex(self) -> Any:
        return self._current().index

    def getpad(self) -> Any:
        return self._current().pad


def next_or_none(source: DataIter) -> DataBatch | None:
    """The next batch, or None at the end of the epoch."""
    try:
        return source.next()
    except StopIteration:
        return None


def as_count(value: Any, what: str) -> int:
    """A whole number that is at least 1."""
    count = as_int(value, what)
    if count < 1:
        raise InvalidArgument(f"{what} must be at least 1, not {count}")
    return count
