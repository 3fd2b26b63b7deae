"""Arrays of every storage type and context, to and from a checkpoint's rows."""

from typing import Any, NamedTuple

import numpy as np

from nbtensor.core import storage, writes
from nbtensor.core.arguments import INT64, DType, Shape, as_dtype, as_shape
from nbtensor.core.array import Tensor
from nbtensor.core.context import Backend, backend_of, cpu
from nbtensor.core.spec import CSR, DENSE
from nbtensor.ndarray.canonical import from_compressed
from nbtensor.optimizer.rules import stores_every_row
from nbtensor.tables.mapped import requested
from nbtensor.tables.table_files import file_of
from nbtensor.training.checkpoints.folder import Checkpoint
from nbtensor.training.checkpoints.rows import Blocks, Extent, Rows, as_bytes, differing_rows
from nbtensor_ops.backend import Buffer, HostArray

_BOOL = np.dtype(bool)


class Form(NamedTuple):
    """What the index says of an array. `stored` counts its entries or rows, unless it stores every row."""

    stype: str
    dtype: DType
    shape: Shape
    stored: int | None = None

    @staticmethod
    def of(array: Tensor) -> "Form":
        stored = None if stores_every_row(array) else len(array._data.indices)
        return Form(array.stype, array._spec.dtype, array.shape, stored)

    def encoded(self) -> list[object]:
        return [self.stype, self.dtype.name, list(self.shape), self.stored]

    @staticmethod
    def decoded(encoded: list[Any]) -> "Form":
        stype, dtype, shape, stored = encoded
        return Form(stype, as_dtype(dtype), as_shape(shape), stored)

    def parts(self, name: str) -> dict[str, "Form"]:
        """The dense arrays that stand for this one in the files, by their names."""
        if self.stype == CSR:
            entries, starts = (self.stored or 0,), (self.shape[0] + 1,)
            indices = {f"{name}:indices": Form(DENSE, INT64, entries), f"{name}:indptr": Form(DENSE, INT64, starts)}
            return {name: Form(DENSE, self.dtype, entries)} | indices
        # With rows in their dense places, one more stored row moves no other.
        is_stored = {} if self.stored is None else {f"{name}:stored": Form(DENSE, _BOOL, self.shape[:1])}
        return {name: Form(DENSE, self.dtype, self.shape)} | is_stored

    @property
    def extent(self) -> Extent:
        return Extent.of(self.shape, self.dtype)


# ---- saving


def buffer_rows(values: Buffer, backend: Backend | None = None, marks: HostArray | None = None) -> Rows:
    """The rows of a dense buffer, by default a NumPy array."""
    extent, to_host = Extent.of(values.shape, values.dtype), (backend or backend_of(cpu())).to_host
    values = values if values.shape[:1] == (extent.rows,) else values.reshape(values.size)

    def read(start: int, stop: int, places: HostArray | None) -> HostArray:
        block = as_bytes(to_host(values[start:stop]), extent.row_bytes)
        return requested(block) if places is None else block.take(places, 0)

    return Rows(extent, read, None if marks is None else lambda start, stop: marks[start:stop])


def _some_rows(data: storage.RowSparse, backend: Backend) -> Rows:
    """The dense form of an array that stores only some rows, made a block at a time."""
    extent = Extent.of(data.shape, data.values.dtype)
    if extent.rows != data.shape[0]:
        return buffer_rows(storage.to_dense(backend, data), backend)

    def read(start: int, stop: int, places: HostArray | None) -> HostArray:
        rows = backend.from_host(np.arange(start, stop) if places is None else start + places, INT64)
        return as_bytes(backend.to_host(storage.read_rows(backend, data, rows)), extent.row_bytes)

    return Rows(extent, read)


def rows_to_save(name: str, array: Tensor, marks: HostArray | None) -> dict[str, Rows]:
    """The rows of each of the array's `Form.parts`."""
    backend, data = backend_of(array.ctx), storage.snapshot(array._data)
    if isinstance(data, storage.Csr):
        parts = [buffer_rows(part, backend) for part in (data.values, data.indices, data.indptr)]
    elif isinstance(data, storage.RowSparse) and not data.is_full:
        is_stored = np.zeros(data.shape[0], bool)
        is_stored[backend.to_host(data.indices)] = True
        parts = [_some_rows(data, backend), buffer_rows(is_stored)]
    else:
        parts = [buffer_rows(storage.values_of(data), backend, marks)]
    return dict(zip(Form.of(array).parts(name), parts, strict=True))


# ---- loading


def _write_blocks(values: Buffer, backend: Backend, blocks: Blocks) -> None:
    flat, dtype = values.reshape(values.size), values.dtype
    for start, block in blocks:
        width = block.shape[1] // dtype.itemsize
        target = flat[start * width : (start + len(block)) * width]
        if not isinstance(target, np.ndarray):
            backend.assign(target, backend.from_host(block.reshape(-1).view(dtype), dtype))
            continue
        # A page that is not written takes no memory if it is zero, and no write-back if it is a file's.
        present = requested(as_bytes(target, block.shape[1]))
        differs = differing_rows(present, block)
        if differs.all():
            present[:] = block
        else:
            present[differs] = block[differs]


def refill(array: Tensor, blocks: Blocks) -> None:
    """Write `blocks` into the memory of a dense or row-sparse array."""
    _claim = None if (file := file_of(array)) is None else file.claim()  # keeps other writers out meanwhile
    with writes.refilling(array) as values:
        _write_blocks(values, backend_of(array.ctx), blocks)


def read_whole(checkpoint: Checkpoint, name: str, form: Form) -> HostArray:
    """A new NumPy array with a dense array's saved values."""
    values = np.zeros(form.shape, form.dtype)
    _write_blocks(values, backend_of(cpu()), checkpoint.blocks(name))
    return values


def _stored_blocks(blocks: Blocks, is_stored: HostArray) -> Blocks:
    done = 0
    for start, block in blocks:
        stored = block[is_stored[start : start + len(block)]]
        yield done, stored
        done += len(stored)


def restore(array: Tensor, checkpoint: Checkpoint, name: str, form: Form) -> None:
    """Give `array` the saved values, and if it is sparse the saved pattern."""
    backend, parts = backend_of(array.ctx), [*form.parts(name).items()]
    if form.stored is None:
        refill(array, checkpoint.blocks(name))
    elif form.stype == CSR:
        values, indices, indptr = (read_whole(checkpoint, *part) for part in parts)
        writes.overwrite(array, from_compressed(values, indices, indptr, form.shape, array.ctx, form.dtype)._data, True)
    else:
        is_stored = read_whole(checkpoint, *parts[1])
        rows = backend.from_host(np.flatnonzero(is_stored), INT64)
        stored = backend.zeros((len(rows), *form.shape[1:]), form.dtype)
        if form.extent.rows != len(is_stored):  # each element is a row of the file
            is_stored = is_stored.repeat(form.extent.rows // len(is_stored))
        _write_blocks(stored, backend, _stored_blocks(checkpoint.blocks(name), is_stored))
        writes.overwrite(array, storage.RowSparse(stored, rows, form.shape), True)
