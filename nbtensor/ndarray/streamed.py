"""Arrays whose rows are read from a source on demand, so that a table need not be held whole, or twice."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import numpy as np

from nbtensor.core.arguments import INT64, DType, Shape
from nbtensor.core.array import ARRAY_CLASSES, Array, Tensor, adopt, wrap
from nbtensor.core.context import Context, backend_of
from nbtensor.core.files import FilePath
from nbtensor.core.spec import DENSE, ROW_SPARSE, Spec
from nbtensor.core.storage import RowSparse, Storage
from nbtensor_ops.backend import Buffer, HostArray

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
    has_every_row = True  # whether a row_sparse array of these rows stores them all

    def block(self, start: int, stop: int) -> HostArray:
        """The rows of one of the `row_spans`."""
        raise NotImplementedError

    def converted_block(self, start: int, stop: int, dtype: DType, ctx: Context) -> Buffer:
        """`block` as a buffer on `ctx`, cast as `astype` would."""
        rows = self.block(start, stop)
        buffer = backend_of(ctx).from_host(rows, rows.dtype)
        return buffer if rows.dtype == dtype else adopt(buffer, ctx).astype(dtype)._data

    def write_to(self, values: Buffer, ctx: Context, is_zeroed: bool = False) -> None:
        """Overwrite a dense buffer on `ctx`, of any dtype, with every row."""
        for start, stop in () if self.is_zero and is_zeroed else row_spans(values.shape):
            backend_of(ctx).assign(values[start:stop], self.converted_block(start, stop, values.dtype, ctx))

    def storage(self, spec: Spec) -> Storage:
        """New dense or row_sparse storage with the rows."""
        self.check_whole()
        backend = backend_of(spec.ctx)
        values = backend.zeros(spec.shape, spec.dtype)
        self.write_to(values, spec.ctx, is_zeroed=True)
        return values if spec.stype == DENSE else RowSparse(values, backend.arange(spec.shape[0]), spec.shape)

    def check_whole(self) -> None:
        """Raise if the array must not be put together in memory."""

    def check_destination(self, path: FilePath) -> None:
        """Raise if saving the array to `path` would destroy the source."""

    def write_once(self, path: FilePath, write: Callable[[], None]) -> None:
        """Call `write`, unless another rank is about to write the same file."""
        write()


class _Streamed:
    """Becomes an ordinary array as soon as anything reads or sets its storage."""

    __slots__ = ()


def _set_storage(array: Any, data: Storage) -> None:
    # In this order, an interruption leaves a streamed array that has storage, which `source_of` allows for.
    _DATA_SLOT.__set__(array, data)
    array.__class__ = ARRAY_CLASSES[array.stype]


def _assemble(array: Any) -> Storage:
    source = source_of(array)
    _set_storage(array, _DATA_SLOT.__get__(array) if source is None else source.storage(array._spec))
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
    return stream_into(wrap(cast(Storage, None), spec), source)


def source_of(array: Any) -> RowSource | None:
    """The source of an array that is still streamed."""
    held = _DATA_SLOT.__get__(array) if isinstance(array, _Streamed) else None
    return held if isinstance(held, RowSource) else None


def full_source_of(array: Any) -> RowSource | None:
    """`source_of`, if writing out every row of it gives the same array."""
    source = source_of(array)
    return source if source is not None and source.has_every_row else None


def assemble_all(tree: Any) -> None:
    """Make ordinary arrays of the streamed ones in nested lists, tuples and dicts."""
    if isinstance(tree, _Streamed):
        _assemble(tree)
    elif isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            assemble_all(item)


def fixed_table(value: Tensor) -> Tensor | None:
    """A row_sparse copy of `value` that is streamed too, if its values can be read later."""
    source = full_source_of(value)
    return streamed(value._spec.stored_as(ROW_SPARSE), source) if source is not None and source.is_fixed else None


def row_number_blocks(count: int) -> Iterator[HostArray]:
    """The indices of an array that stores all its `count` rows."""
    return (np.arange(start, stop, dtype=INT64) for start, stop in row_spans((count,)))


def write_once(arrays: Iterable[Any], path: FilePath, write: Callable[[], None]) -> None:
    """Call `write`, which saves `arrays` to `path`, on one rank only if some are sharded."""
    sources = [source for source in map(source_of, arrays) if source is not None]
    for source in sources:
        source.check_destination(path)
    live = [source for source in sources if not source.is_fixed]
    (live[0] if live else RowSource()).write_once(path, write)
