"""Cutting a stream of parsed rows into batches."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nbtensor.core.arguments import as_bool, as_choice, as_int
from nbtensor.core.array import adopt
from nbtensor.core.context import backend_of, cpu
from nbtensor.core.errors import FormatError, InvalidArgument, MXNetError
from nbtensor.core.storage import Csr, values_of
from nbtensor.io.batches import DataBatch, DataDesc, WholeBatchIter, as_count
from nbtensor.io.text import TextFile
from nbtensor_ops import cpu as host
from nbtensor_ops.backend import HostArray

# Parsed rows, dense or CSR, on the host.
Rows = HostArray | Csr
# Data and then labels, with the same number of rows.
Block = tuple[Rows, ...]


def _rows(data: Rows, start: int, stop: int) -> Rows:
    if type(data) is not Csr:
        return data[start:stop]
    indptr = np.asarray(data.indptr[start : stop + 1])
    entries = slice(indptr[0], indptr[-1])
    return Csr(data.values[entries], data.indices[entries], indptr - indptr[0], (stop - start, data.shape[1]))


def _joined(parts: Sequence[Rows]) -> Rows:
    matrices = [part for part in parts if type(part) is Csr]
    if not matrices:
        return host.concatenate([np.asarray(part) for part in parts], 0)
    indptr = np.concatenate([[0], *(np.diff(np.asarray(part.indptr)) for part in matrices)]).cumsum()
    values, indices = (host.concatenate([getattr(part, field) for part in parts], 0) for field in ("values", "indices"))
    return Csr(values, indices, indptr, (len(indptr) - 1, parts[0].shape[1]))


def _zero_rows(model: Rows, count: int) -> Rows:
    shape, dtype = (count, *model.shape[1:]), values_of(model).dtype
    return Csr.without_entries(backend_of(cpu()), shape, dtype) if type(model) is Csr else host.zeros(shape, dtype)


def _taken(data: Rows, rows: HostArray) -> Rows:
    return data.take_rows(backend_of(cpu()), rows) if type(data) is Csr else data[rows]


def _row_count(blocks: Sequence[Sequence[Rows]]) -> int:
    return sum(block[0].shape[0] for block in blocks)


class _Cursor:
    """A position in a stream of blocks. What it hands out never overlaps, so batches may be views of a block."""

    def __init__(self, blocks: Iterator[Sequence[Rows]]) -> None:
        self.blocks = blocks
        self.block: Sequence[Rows] = ()
        self.start = self.size = self.rows_taken = 0

    def has_rows(self) -> bool:
        while self.start == self.size:
            self.block = next(self.blocks, ())
            if not self.block:
                return False
            self.start, self.size = 0, self.block[0].shape[0]
        return True

    def take(self, count: int) -> list[Sequence[Rows]]:
        """The next `count` rows, or all that are left, in pieces."""
        pieces: list[Sequence[Rows]] = []
        while count and self.has_rows():
            taken = min(count, self.size - self.start)
            pieces.append([_rows(data, self.start, self.start + taken) for data in self.block])
            self.start, self.rows_taken, count = self.start + taken, self.rows_taken + taken, count - taken
        return pieces


def paired(data: Iterator[Rows], labels: Iterator[Rows], data_name: str, label_name: str) -> Iterator[Block]:
    """Blocks from two files, which must have the same number of rows."""
    data_cursor, label_cursor = _Cursor((rows,) for rows in data), _Cursor((rows,) for rows in labels)
    while data_cursor.has_rows() and label_cursor.has_rows():
        count = min(cursor.size - cursor.start for cursor in (data_cursor, label_cursor))
        yield data_cursor.take(count)[0][0], label_cursor.take(count)[0][0]
    if data_cursor.has_rows() or label_cursor.has_rows():
        shorter, longer = (label_name, data_name) if data_cursor.has_rows() else (data_name, label_name)
        raise FormatError(f"{shorter} ends after {data_cursor.rows_taken} rows, but {longer} has more")


def dealt(blocks: Iterator[Block], parts: int, index: int) -> Iterator[Block]:
    """Every row whose number leaves `index` when divided by `parts`."""
    for data, labels in blocks:
        rows = np.arange(index, data.shape[0], parts)
        index = (index - data.shape[0]) % parts
        yield _taken(data, rows), _taken(labels, rows)


def is_given(path: Any) -> bool:
    """Whether an optional file is named. MXNet spells its absence `NULL`."""
    return path is not None and path != "NULL"


def check_hints(prefetch_buffer: int, ctx: str) -> None:
    """Check the arguments that only tune MXNet's background reading."""
    as_int(prefetch_buffer, "prefetch_buffer")
    as_choice(ctx, "ctx", ("cpu", "gpu"))


class FileIter(WholeBatchIter):
    """Batches from files, which a subclass reads in `_blocks`."""

    def __init__(
        self,
        source: str,
        files: list[TextFile],
        batch_size: int,
        round_batch: bool,
        data_names: Sequence[str],
        label_name: str,
    ) -> None:
        super().__init__(as_count(batch_size, "batch_size"))
        self.round_batch = as_bool(round_batch, "round_batch")
        self._source = source
        self._pipes = [file.name for file in files if not os.path.isfile(file.name)]
        self._cursor = self._first_rows()
        self._is_broken = False
        self._filler: list[Rows] = []  # the epoch's first batch, copied because a user may write to that
        described = [
            DataDesc(name, (self.batch_size, *data.shape[1:]), values_of(data).dtype.type)
            for name, data in zip((*data_names, label_name), self._cursor.block, strict=False)
        ]
        self._data_count = len(data_names)
        self.provide_data, self.provide_label = described[: len(data_names)], described[len(data_names) :]

    def _blocks(self) -> Iterator[Block]:
        raise NotImplementedError

    def _first_rows(self) -> _Cursor:
        cursor = _Cursor(self._blocks())
        if not cursor.has_rows():
            raise FormatError(f"{self._source} holds no rows")
        return cursor

    def reset(self) -> None:
        """Start the next epoch, at the first row."""
        if not (self._is_broken or self._cursor.rows_taken):
            return
        if self._pipes:
            raise InvalidArgument(f"{self._pipes[0]} can be read only once, so it cannot be reset")
        self._is_broken = True
        self._cursor = self._first_rows()
        self._is_broken = False

    def getdata(self) -> Any:
        """The data of the current batch: as in MXNet, the array itself and not a list, if there is just one."""
        data = self._current().data
        return data[0] if len(data) == 1 else data

    def getlabel(self) -> Any:
        """The label array of the current batch, if it has one."""
        return next(iter(self._current().label), None)

    def _advance(self) -> DataBatch | None:
        # An error or an interrupt ends the generators, which must not then pass for the end of the file.
        if self._is_broken:
            raise MXNetError(f"reading {self._source} failed earlier; call reset to start again")
        self._is_broken = True
        batch = self._read_batch()
        self._is_broken = False
        return batch

    def _read_batch(self) -> DataBatch | None:
        first = self._cursor.rows_taken
        pieces = self._cursor.take(self.batch_size)
        if not pieces:
            return None
        if self.round_batch and not first:
            self._filler = [_joined(parts) for parts in zip(*pieces, strict=True)]
        index = np.arange(first, first + self.batch_size, dtype=np.uint64)
        pad = self.batch_size - _row_count(pieces)
        if pad and self.round_batch:
            index[-pad:] = repeated = np.arange(pad) % self._cursor.rows_taken
            pieces.append([_taken(data, repeated) for data in self._filler])
        elif pad:
            pieces.append([_zero_rows(data, pad) for data in pieces[0]])
        block = pieces[0] if len(pieces) == 1 else map(_joined, zip(*pieces, strict=True))
        arrays = [adopt(data, cpu()) for data in block]
        return DataBatch(arrays[: self._data_count], arrays[self._data_count :], pad, index)
