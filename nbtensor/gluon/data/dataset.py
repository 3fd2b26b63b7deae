"""Datasets: examples that are looked up by index."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nbtensor import ndarray as nd
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.spec import DENSE
from nbtensor.gluon.data.batchify import default_batchify_fn, from_host
from nbtensor.gluon.data.sampler import FilterSampler, at_least
from nbtensor.missing import fall_back_on_package
from nbtensor.ndarray.canonical import is_scipy
from nbtensor.ndarray.conversion import as_host, is_pandas


class Dataset:
    """Examples by index. Subclasses define `__getitem__` and `__len__`."""

    def __getitem__(self, idx: Any) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def filter(self, fn: Callable[[Any], Any]) -> Dataset:
        """The examples for which `fn` is true."""
        return self.sample(FilterSampler(fn, self))

    def shard(self, num_shards: int, index: int) -> Dataset:
        """One of `num_shards` consecutive parts. The first parts have one more example if need be."""
        if at_least(0, index, "index") >= at_least(1, num_shards, "num_shards"):
            raise InvalidArgument(f"index must be below num_shards, {num_shards}, not {index}")
        size, spare = divmod(len(self), num_shards)
        start = size * index + min(index, spare)
        return _Sampled(self, range(start, start + size + (index < spare)))

    def take(self, count: int | None) -> Dataset:
        """The first `count` examples; all of them if there are fewer, or if it is None."""
        return _Sampled(self, range(len(self))[: None if count is None else at_least(0, count, "count")])

    def sample(self, sampler: Iterable[int]) -> Dataset:
        """The examples at the indices that one pass over `sampler` gives."""
        return _Sampled(self, list(sampler))

    def transform(self, fn: Callable[..., object], lazy: bool = True) -> Dataset:
        """The results of `fn`, which gets the fields of a tuple as arguments. Unless `lazy`, they are computed now."""
        transformed = _Transformed(self, _checked_function(fn))
        return transformed if lazy else SimpleDataset(list(transformed))

    def transform_first(self, fn: Callable[[Any], Any], lazy: bool = True) -> Dataset:
        """`transform` of the first field alone, which leaves labels as they are."""
        return self.transform(_OnFirst(_checked_function(fn)), lazy)


def _checked_function(fn: Callable[..., object]) -> Callable[..., object]:
    if not callable(fn):
        raise WrongType(f"a transform must be callable, not {type(fn).__name__}")
    return fn


class SimpleDataset(Dataset):
    """A dataset over a list, or anything else with a length and indexing."""

    def __init__(self, data: Any) -> None:
        self._data = _by_position(data)

    def __getitem__(self, idx: Any) -> Any:
        return self._data[idx]

    def __len__(self) -> int:
        return len(self._data)


class ArrayDataset(Dataset):
    """Example `i` is `(a[i], b[i], ...)`, or `a[i]` if there is one argument.

    The arguments are lists, datasets, NumPy arrays, NDArrays, pandas objects or SciPy matrices, of one length.
    """

    def __init__(self, *args: Any) -> None:
        if not args:
            raise InvalidArgument("ArrayDataset needs at least one array")
        self._data = [_as_field(field) for field in args]
        lengths = [len(field) for field in self._data]
        if len(set(lengths)) > 1:
            raise InvalidArgument(f"the arrays of an ArrayDataset must have one length, but have {lengths}")

    def __getitem__(self, idx: Any) -> Any:
        return self._data[0][idx] if len(self._data) == 1 else tuple([field[idx] for field in self._data])

    def __len__(self) -> int:
        return len(self._data[0])


def _as_field(field: Any) -> Any:
    if is_scipy(field):
        return nd.array(field)
    if isinstance(field, nd.NDArray) and field.ndim == 1:
        return field.asnumpy()  # so that a batch of labels has shape (n,), not (n, 1)
    return _by_position(field)


def _by_position(items: Any) -> Any:
    """A pandas object in NumPy, since pandas would index by label. Anything else as it is."""
    if not is_pandas(items):
        return items
    dtypes = items.dtypes if items.ndim == 2 else [items.dtype]
    return as_host(items) if all(dtype.kind in "fiub" for dtype in dtypes) else items.to_numpy()


class _Sampled(Dataset):
    def __init__(self, source: Dataset, indices: Sequence[int]) -> None:
        self.source, self.indices = source, indices

    def __getitem__(self, idx: Any) -> Any:
        return self.source[self.indices[idx]]

    def __len__(self) -> int:
        return len(self.indices)


class _Transformed(Dataset):
    def __init__(self, source: Dataset, fn: Callable[..., object]) -> None:
        self.source, self.fn = source, fn

    def __getitem__(self, idx: Any) -> Any:
        example = self.source[idx]
        return self.fn(*example) if isinstance(example, tuple) else self.fn(example)

    def __len__(self) -> int:
        return len(self.source)


class _OnFirst:
    """A class rather than a closure, so that the dataset pickles."""

    def __init__(self, fn: Callable[..., object]) -> None:
        self.fn = fn

    def __call__(self, first: Any, *others: Any) -> Any:
        return (self.fn(first), *others) if others else self.fn(first)


def read_batch(source: Any, indices: Sequence[Any]) -> Any:
    """`default_batchify_fn` of the examples at `indices`, with one lookup for each field that is an array."""
    reader = getattr(type(source), "__getitem__", None)  # a subclass with its own lookup is read example by example
    if reader is _Sampled.__getitem__:
        return read_batch(source.source, [source.indices[index] for index in indices])
    if reader is SimpleDataset.__getitem__:
        return read_batch(source._data, indices)
    if reader is ArrayDataset.__getitem__:
        fields = [read_batch(field, indices) for field in source._data]
        return fields[0] if len(fields) == 1 else fields
    is_host = type(source) in (np.ndarray, np.memmap) and source.dtype.kind in "fiub"
    if is_host or (isinstance(source, nd.NDArray) and (source.ndim > 1 or source.stype != DENSE)):
        rows = np.asarray(indices)
        if rows.ndim == 1 and rows.dtype.kind in "iu":
            return from_host(source[rows]) if is_host else source[rows]
    return default_batchify_fn([source[index] for index in indices])


fall_back_on_package(__name__)
