"""Arrays whose rows are read from a source on demand, so that the ranks of a job need never hold a whole table."""

import functools
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from nbtensor.core.arguments import INT64, DType, Shape
from nbtensor.core.array import ARRAY_CLASSES, Array, Tensor, wrap
from nbtensor.core.context import backend_of
from nbtensor.core.errors import FormatError
from nbtensor.core.files import FilePath
from nbtensor.core.launch import launched_ranks
from nbtensor.core.spec import DENSE, ROW_SPARSE, Spec
from nbtensor.core.storage import RowSparse, Storage
from nbtensor.ndarray.conversion import HostArray

BLOCK_ELEMENTS = 1 << 20
_DATA_SLOT: Any = vars(Array)["_data"]  # holds the source while an array is streamed


def row_spans(shape: Shape) -> Iterator[tuple[int, int]]:
    """The start and stop of each block of rows."""
    count = max(BLOCK_ELEMENTS // (math.prod(shape[1:]) or 1), 1)
    return ((start, min(start + count, shape[0])) for start in range(0, shape[0], count))


class RowSource:
    """Gives the rows of an array."""

    is_fixed = True  # whether it always gives the same values
    is_zero = False

    def block(self, start: int, stop: int) -> HostArray:
        """The rows of one of the `row_spans`."""
        raise NotImplementedError

    def check_whole(self) -> None:
        """Raise if the array must not be put together in memory."""

    def write_once(self, path: FilePath, write: Callable[[], None]) -> None:
        """Call `write`, unless another rank is about to write the same file."""
        write()


class FileRows(RowSource):
    """The rows at the current position of a file, which stays open, and so survives being replaced."""

    def __init__(self, file: BinaryIO, shape: Shape, dtype: DType) -> None:
        self._descriptor, self._offset, self._name = os.dup(file.fileno()), file.tell(), file.name
        self._row_shape, self._dtype = shape[1:], dtype
        weakref.finalize(self, os.close, self._descriptor)

    def block(self, start: int, stop: int) -> HostArray:
        rows = np.empty((stop - start, *self._row_shape), self._dtype)
        if os.preadv(self._descriptor, [rows.data], self._offset + start * rows[0].nbytes) != rows.nbytes:
            raise FormatError(f"{self._name} shrank while it was being read")
        return rows


def is_worth_streaming(file: Any, shape: Shape, dtype: DType) -> bool:
    """Whether an array in `file` might be a table that the ranks of this job will share out."""
    is_large = dtype.kind == "f" and math.prod(shape) > BLOCK_ELEMENTS >= math.prod(shape[1:])
    return is_large and launched_ranks() > 1 and hasattr(file, "name")


class _Streamed:
    """Becomes an ordinary array as soon as anything reads or sets its storage."""

    __slots__ = ()


def _set_storage(array: Any, data: Storage) -> None:
    array.__class__ = ARRAY_CLASSES[array.stype]
    array._data = data


def _assemble(array: Any) -> Storage:
    source, backend, dtype = _DATA_SLOT.__get__(array), backend_of(array.ctx), array._spec.dtype
    source.check_whole()
    values = backend.zeros(array.shape, dtype)
    for start, stop in () if source.is_zero else row_spans(array.shape):
        backend.assign(values[start:stop], backend.from_host(source.block(start, stop), dtype))
    _set_storage(array, values if array.stype == DENSE else RowSparse(values, backend.arange(len(array)), array.shape))
    return array._data


@functools.cache
def _streamed_class(stype: str) -> type:
    base = ARRAY_CLASSES[stype]
    return type(base.__name__, (base, _Streamed), {"__slots__": (), "_data": property(_assemble, _set_storage)})


def stream_into(array: Tensor, source: RowSource) -> Tensor:
    """Drop the storage of a dense or row_sparse array, and have it take every row from `source`."""
    array.__class__ = _streamed_class(array.stype)
    _DATA_SLOT.__set__(array, source)
    return array


def streamed(spec: Spec, source: RowSource) -> Tensor:
    """A new array that takes its rows from `source`."""
    return stream_into(wrap(None, spec), source)


def source_of(array: Any) -> RowSource | None:
    """The source of an array that is still streamed."""
    return _DATA_SLOT.__get__(array) if isinstance(array, _Streamed) else None


def fixed_table(value: Tensor) -> Tensor | None:
    """A row_sparse copy of `value` that is streamed too, if its values can be read later."""
    source = source_of(value)
    return streamed(value._spec.stored_as(ROW_SPARSE), source) if source is not None and source.is_fixed else None


def row_number_blocks(count: int) -> Iterator[HostArray]:
    """The indices of an array that stores all its `count` rows."""
    return (np.arange(start, stop, dtype=INT64) for start, stop in row_spans((count,)))


def write_once(arrays: Iterable[Any], path: FilePath, write: Callable[[], None]) -> None:
    """Call `write`, which saves `arrays` to `path`, on one rank only if some are sharded."""
    live = [source for source in map(source_of, arrays) if source is not None and not source.is_fixed]
    (live[0] if live else RowSource()).write_once(path, write)
