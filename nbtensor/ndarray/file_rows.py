"""Arrays that have been checked but left in their file, so that loading needs no second copy of a table."""

import bisect
import math
import os
import weakref
from typing import Any, BinaryIO

import numpy as np

from nbtensor.core.arguments import FLOAT32, INT64, DType, Shape
from nbtensor.core.array import Tensor
from nbtensor.core.context import Context, backend_of
from nbtensor.core.errors import FormatError
from nbtensor.core.launch import launched_ranks
from nbtensor.core.spec import DENSE, Spec
from nbtensor.core.storage import RowSparse, Storage, values_of
from nbtensor.ndarray.streamed import BLOCK_ELEMENTS, RowSource, row_spans, source_of
from nbtensor_ops.backend import Buffer, HostArray
from nbtensor_ops.dtypes import bfloat16

BLOCK_BYTES = 1 << 22
_PAGE_BYTES = 1 << 12
_LARGEST_READ_AT_ONCE = 1 << 14  # elements


def is_worth_leaving(file: Any, values_shape: Shape, dtype: DType, is_for_refill: bool, has_every_row: bool) -> bool:
    """Whether values should stay in `file`: to be read into their place, or because ranks may share them out."""
    if not hasattr(file, "name") or not hasattr(os, "preadv"):
        return False
    size = math.prod(values_shape)
    if launched_ranks() > 1:
        return has_every_row and dtype.kind == "f" and size > BLOCK_ELEMENTS >= math.prod(values_shape[1:])
    return is_for_refill and dtype.kind != "b" and size > _LARGEST_READ_AT_ONCE  # each bool would need a check


def copy_used_pages(zeros: HostArray, block: HostArray) -> None:
    """Copy bytes over as many zeros. Pages that stay zero are not written, and so take no memory."""
    whole = len(block) - len(block) % _PAGE_BYTES
    pages = block[:whole].reshape(-1, _PAGE_BYTES)
    used = pages.any(axis=1)
    if used.all():
        zeros[:] = block
    else:
        zeros[:whole].reshape(pages.shape)[used] = pages[used]
        zeros[whole:] = block[whole:]


class HeldFile:
    """A file that stays open for as long as arrays are left in it, and so survives being replaced."""

    def __init__(self, file: BinaryIO) -> None:
        self._descriptor, self._name = os.dup(file.fileno()), file.name
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._current_version()

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def read_into(self, target: HostArray, offset: int) -> HostArray:
        """Fill a contiguous array with the bytes from `offset` on."""
        rest = target.reshape(-1).view(np.uint8)
        while len(rest):
            count = os.preadv(self._descriptor, [rest.data], offset)
            if not count or self._current_version() != self._version:
                raise FormatError(f"{self._name} was written to while it was being read")
            rest, offset = rest[count:], offset + count
        return target


class FileRows(RowSource):
    """Consecutive rows from `offset` on."""

    def __init__(self, file: HeldFile, offset: int, shape: Shape, dtype: DType) -> None:
        self._file, self._offset, self.shape, self.dtype = file, offset, shape, dtype

    def block(self, start: int, stop: int) -> HostArray:
        rows = np.empty((stop - start, *self.shape[1:]), self.dtype)
        return self._file.read_into(rows, self._offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize)

    def write_to(self, values: Buffer, ctx: Context, is_zeroed: bool = False) -> None:
        if not (isinstance(values, np.ndarray) and values.dtype == self.dtype and values.flags.c_contiguous):
            super().write_to(values, ctx, is_zeroed)
        elif not is_zeroed:
            self._file.read_into(values, self._offset)
        else:
            target, scratch = values.reshape(-1).view(np.uint8), np.empty(BLOCK_BYTES, np.uint8)
            for start in range(0, len(target), BLOCK_BYTES):
                part = target[start : start + BLOCK_BYTES]
                copy_used_pages(part, self._file.read_into(scratch[: len(part)], self._offset + start))

    def rises_within(self, count: int) -> bool:
        """Whether these numbers can be the indices of a row_sparse array with `count` rows."""
        last = -1
        for start, stop in row_spans(self.shape):
            numbers = self.block(start, stop)
            if numbers[0] <= last or (numbers[1:] <= numbers[:-1]).any():
                return False
            last = int(numbers[-1])
        return last < count


class Bfloat16FileRows(FileRows):
    """The rows of a float32 array that its file holds as bfloat16. They go to a bfloat16 table as they are."""

    def __init__(self, file: HeldFile, offset: int, shape: Shape) -> None:
        super().__init__(file, offset, shape, bfloat16())

    def block(self, start: int, stop: int) -> HostArray:
        return super().block(start, stop).astype(FLOAT32)


class SomeFileRows(RowSource):
    """The `values` of the rows with the rising `numbers`. All other rows are zero."""

    has_every_row = False

    def __init__(self, numbers: FileRows, values: FileRows) -> None:
        self._numbers, self._values = numbers, values

    def _stored_before(self, row: int) -> int:
        return bisect.bisect_left(range(self._numbers.shape[0]), row, key=lambda at: self._numbers.block(at, at + 1)[0])

    def block(self, start: int, stop: int) -> HostArray:
        span = self._stored_before(start), self._stored_before(stop)
        stored = self._values.block(*span)
        rows = np.zeros((stop - start, *self._values.shape[1:]), stored.dtype)
        rows[self._numbers.block(*span) - start] = stored
        return rows

    def write_to(self, values: Buffer, ctx: Context, is_zeroed: bool = False) -> None:
        backend = backend_of(ctx)
        if not is_zeroed:
            backend.fill(values, 0)
        for span in row_spans(self._values.shape):
            numbers = backend.from_host(self._numbers.block(*span), INT64)
            backend.put_rows(values, numbers, self._values.converted_block(*span, values.dtype, ctx))

    def storage(self, spec: Spec) -> Storage:
        if spec.stype == DENSE:
            return super().storage(spec)
        backend = backend_of(spec.ctx)
        values, numbers = backend.zeros(self._values.shape, spec.dtype), backend.empty(self._numbers.shape, INT64)
        self._values.write_to(values, spec.ctx, is_zeroed=True)
        self._numbers.write_to(numbers, spec.ctx)
        return RowSparse(values, numbers, spec.shape)


def sparse_rows(numbers: FileRows, values: FileRows, count: int) -> RowSource | None:
    """The source of a row_sparse array with `count` rows, or None if its `numbers` are not canonical."""
    if not numbers.rises_within(count):
        return None
    return values if numbers.shape == (count,) else SomeFileRows(numbers, values)


def file_source_of(array: Any) -> RowSource | None:
    """The source of an array that is still in its file."""
    source = source_of(array)
    return source if isinstance(source, FileRows | SomeFileRows) else None


def holds_bfloat16(array: Tensor) -> bool:
    """Whether `array` is float32 that bfloat16 holds exactly, as it is if a file had it as that."""
    source = source_of(array)
    if array._spec.dtype != FLOAT32 or isinstance(source, Bfloat16FileRows):
        return array._spec.dtype == FLOAT32
    if source is not None:
        blocks = (source.block(*span) for span in row_spans(array.shape))
    else:
        flat = values_of(array._data).reshape(-1)
        blocks = (backend_of(array.ctx).to_host(flat[start:stop]) for start, stop in row_spans(flat.shape))
    return not any((block.view(np.uint32) & 0xFFFF).any() for block in blocks)


def source_to_read_now(array: Any) -> RowSource | None:
    """`file_source_of`, unless the array may yet be shared out among ranks."""
    source = file_source_of(array)
    return source if source is not None and launched_ranks() == 1 else None
