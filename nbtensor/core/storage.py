"""Dense, CSR and row-sparse storage, and the conversions between them.

Dense storage is a bare buffer. Sparse storage is always canonical: its int64 indices are sorted,
unique and in range. Index buffers are never written, so arrays share them freely; each owns its values.
A write may replace all the buffers of sparse storage at once, so whoever reads several takes a `snapshot` first.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, final

import numpy as np

from nbtensor.core.arguments import FLOAT16, FLOAT32, INT64, DType, Shape
from nbtensor.core.context import Backend, backend_of, cpu
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer, HostArray

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@final
class Csr:
    """A matrix in compressed sparse row form. On the CPU its three buffers are those of a SciPy array."""

    __slots__ = ("indices", "indptr", "shape", "values")

    def __init__(self, values: Buffer, indices: Buffer, indptr: Buffer, shape: Shape) -> None:
        self.values, self.indices, self.indptr, self.shape = values, indices, indptr, shape

    @staticmethod
    def without_entries(backend: Backend, shape: Shape, dtype: DType) -> Csr:
        """A matrix of zeros."""
        return Csr(backend.empty((0,), dtype), backend.empty((0,), INT64), backend.zeros((shape[0] + 1,), INT64), shape)

    @staticmethod
    def from_flat_positions(backend: Backend, values: Buffer, positions: Buffer, shape: Shape) -> Csr:
        """The matrix that has `values` at the sorted `positions` of its flattened dense form."""
        width = backend.scalar(shape[1], INT64)
        rows = backend.binary(formulas.divide, positions, width)
        columns = backend.binary(formulas.subtract, positions, backend.binary(formulas.multiply, rows, width))
        return Csr(values, columns, backend.search(rows, backend.arange(shape[0] + 1), False), shape)

    @staticmethod
    def from_scipy(backend: Backend, result: csr_array, dtype: DType) -> Csr:
        """What SciPy has just computed, in `dtype`. On the CPU its buffers are taken over where their dtypes fit."""
        result = result.tocsr()
        result.sum_duplicates()  # sorts the indices too

        def taken(part: HostArray, dtype: DType) -> Buffer:
            return np.ascontiguousarray(part, dtype) if backend is backend_of(cpu()) else backend.from_host(part, dtype)

        count = result.nnz
        indices, indptr = taken(result.indices[:count], INT64), taken(result.indptr, INT64)
        return Csr(taken(result.data[:count], dtype), indices, indptr, tuple(map(int, result.shape)))

    def as_scipy(self, backend: Backend, kind: str = "csr_array") -> csr_array:
        """This matrix as SciPy's class `kind`, with read-only indices. On the CPU nothing is copied.

        SciPy has no float16, so such values become float32.
        """
        from scipy import sparse  # slow to import

        values = backend.cast(self.values, FLOAT32) if self.values.dtype == FLOAT16 else self.values
        # The constructor would check the buffers, and might narrow the indices.
        matrix = getattr(sparse, kind)(self.shape, dtype=values.dtype)
        matrix.data, matrix.indices, matrix.indptr = (
            backend.to_host(x).view() for x in (values, self.indices, self.indptr)
        )
        matrix.indices.flags.writeable = matrix.indptr.flags.writeable = False
        matrix.has_canonical_format = True
        return matrix

    def snapshot(self) -> Csr:
        """The buffers as they are now."""
        return Csr(self.values, self.indices, self.indptr, self.shape)

    def with_values(self, values: Buffer) -> Csr:
        """The same pattern with other values."""
        return Csr(values, self.indices, self.indptr, self.shape)

    def entry_rows(self, backend: Backend) -> Buffer:
        """The row of each entry."""
        return backend.entry_rows(self.indptr, len(self.indices))

    def flat_positions(self, backend: Backend) -> Buffer:
        """Where each entry is in the flattened dense matrix."""
        starts = backend.binary(formulas.multiply, self.entry_rows(backend), backend.scalar(self.shape[1], INT64))
        return backend.binary(formulas.add, starts, self.indices)

    def keep(self, backend: Backend, entries: Buffer) -> Csr:
        """Only the entries at the sorted positions `entries`."""
        values, indices = backend.gather_rows(self.values, entries), backend.gather_rows(self.indices, entries)
        return Csr(values, indices, backend.search(entries, self.indptr, False), self.shape)

    def take_rows(self, backend: Backend, rows: Buffer, columns: range | None = None) -> Csr:
        """The matrix made of the rows at the positions `rows`, or of their part in some consecutive `columns`."""
        width = self.shape[1] if columns is None else len(columns)
        bounds = None if columns is None or width == self.shape[1] else (columns.start, columns.start + width)
        indptr, indices, values = backend.csr_rows(self.indptr, self.indices, self.values, rows, bounds)
        return Csr(values, indices, indptr, (len(rows), width))

    def times(self, backend: Backend, other: Csr) -> Csr:
        """The matrix product, without the entries that come out as zero."""
        indptr, indices, values = backend.csr_times_csr(
            self.indptr, self.indices, self.values, other.indptr, other.indices, other.values, other.shape[1]
        )
        product, kept = Csr(values, indices, indptr, (self.shape[0], other.shape[1])), backend.nonzero_rows(values)
        return product if len(kept) == len(values) else product.keep(backend, kept)

    def transposed(self, backend: Backend) -> Csr:
        """The transpose."""
        indptr, indices, values = backend.order_by_slot(self.indices, self.shape[1], self.indptr, self.values)
        return Csr(values, indices, indptr, self.shape[::-1])


@final
class RowSparse:
    """An array that stores only the rows named by `indices`."""

    __slots__ = ("indices", "shape", "values")

    def __init__(self, values: Buffer, indices: Buffer, shape: Shape) -> None:
        self.values, self.indices, self.shape = values, indices, shape

    def snapshot(self) -> RowSparse:
        """The buffers as they are now."""
        return RowSparse(self.values, self.indices, self.shape)

    def with_values(self, values: Buffer) -> RowSparse:
        """The same rows with other values, which may have another width."""
        return RowSparse(values, self.indices, (self.shape[0], *values.shape[1:]))

    @property
    def is_full(self) -> bool:
        """Whether every row is stored, so that `values` is the dense array."""
        return len(self.indices) == self.shape[0]


Sparse = Csr | RowSparse
Storage = Buffer | Csr | RowSparse


def stype_of(data: Storage) -> str:
    """The storage type of `data`."""
    return CSR if type(data) is Csr else ROW_SPARSE if type(data) is RowSparse else DENSE


def values_of(data: Storage) -> Buffer:
    """The buffer that holds the stored numbers."""
    return data.values if isinstance(data, Sparse) else data


def with_values(data: Storage, values: Buffer) -> Storage:
    """Storage like `data` around other stored numbers."""
    return data.with_values(values) if isinstance(data, Sparse) else values


def take_over(target: Sparse, source: Sparse) -> None:
    """Give `target` the buffers of `source`, so that every array on `target` sees them."""
    # Python neither handles Ctrl-C nor changes threads within one such line, unless a buffer is freed there.
    if type(target) is Csr and type(source) is Csr:
        _kept: object = target.values, target.indices, target.indptr
        target.values, target.indices, target.indptr = source.values, source.indices, source.indptr
    else:
        _kept = target.values, target.indices
        target.values, target.indices = source.values, source.indices


def snapshot(data: Storage) -> Storage:
    """Storage on the present buffers of `data`, which go on belonging together whatever is written to it."""
    return data.snapshot() if isinstance(data, Sparse) else data


def zeros(backend: Backend, shape: Shape, dtype: DType, stype: str) -> Storage:
    """Zeros. The sparse kinds store no entries."""
    if stype == DENSE:
        return backend.zeros(shape, dtype)
    if stype == CSR:
        return Csr.without_entries(backend, shape, dtype)
    return RowSparse(backend.empty((0, *shape[1:]), dtype), backend.empty((0,), INT64), shape)


def copy(backend: Backend, data: Storage) -> Storage:
    """Storage with values of its own."""
    return with_values(data, backend.copy(values_of(data)))


def move(source: Backend, target: Backend, data: Storage) -> Storage:
    """A copy of `data` on another backend, or on the same one."""
    if source is target:
        return copy(source, data)

    def moved(buffer: Buffer) -> Buffer:
        return target.from_host(source.to_host(buffer), buffer.dtype)

    if isinstance(data, Csr):
        return Csr(moved(data.values), moved(data.indices), moved(data.indptr), data.shape)
    return (
        RowSparse(moved(data.values), moved(data.indices), data.shape) if isinstance(data, RowSparse) else moved(data)
    )


def read_rows(backend: Backend, table: Storage, rows: Buffer) -> Buffer:
    """Dense copies of `rows` of a dense or row-sparse array."""
    if type(table) is RowSparse and not table.is_full:
        rows = backend.search(table.indices, rows, True)
    return backend.gather_rows(values_of(table), rows)


def to_dense(backend: Backend, data: Storage) -> Buffer:
    """The dense buffer of `data`: itself if it is dense, else a new one."""
    if not isinstance(data, Sparse):
        return data
    data = data.snapshot()
    if isinstance(data, Csr):
        return backend.csr_to_dense(data.indptr, data.indices, data.values, data.shape[1])
    out = backend.zeros(data.shape, data.values.dtype)
    backend.put_rows(out, data.indices, data.values)
    return out


def as_dense(backend: Backend, data: Storage) -> Buffer:
    """`to_dense` for reading only: a row-sparse array that stores every row is not copied."""
    return data.values if type(data) is RowSparse and data.is_full else to_dense(backend, data)


def to_csr(backend: Backend, data: Storage) -> Csr:
    """A matrix as CSR: itself if it is that already, else a new one without its zeros."""
    if type(data) is Csr:
        return data
    values = values_of(data)
    flat = values.reshape(values.size)
    positions = backend.nonzero_rows(flat)
    stored = Csr.from_flat_positions(backend, backend.gather_rows(flat, positions), positions, values.shape)
    if type(data) is not RowSparse:
        return stored
    stored_before = backend.search(data.indices, backend.arange(data.shape[0] + 1), False)
    return Csr(stored.values, stored.indices, backend.gather_rows(stored.indptr, stored_before), data.shape)


def convert(backend: Backend, data: Storage, stype: str) -> Storage:
    """New storage of type `stype`. Zeros, or rows of zeros, are dropped when the type changes."""
    if stype_of(data) == stype:
        return copy(backend, data)
    if stype == DENSE:
        return to_dense(backend, data)
    if stype == CSR:
        return to_csr(backend, data)
    if type(data) is Csr:
        data = data.keep(backend, backend.nonzero_rows(data.values))
        rows, _ = backend.group(data.entry_rows(backend), data.shape[0])
        return RowSparse(to_dense(backend, data.take_rows(backend, rows)), rows, data.shape)
    dense = values_of(data)
    rows = backend.nonzero_rows(dense)
    return RowSparse(backend.gather_rows(dense, rows), rows, data.shape)
