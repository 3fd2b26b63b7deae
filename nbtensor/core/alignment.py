"""Lining up the stored values of sparse arrays, so that dense kernels can combine them."""

from collections.abc import Sequence

from nbtensor.core.arguments import INT64
from nbtensor.core.context import Backend
from nbtensor.core.storage import Csr, RowSparse, Sparse, Storage, read_rows, take_over, to_dense, values_of
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer


def values_at(backend: Backend, data: Storage, pattern: Sparse) -> Buffer:
    """What `data`, broadcast to the shape of `pattern`, holds where that stores entries.

    The result broadcasts to `pattern.values`, and may alias `data`.
    """
    if isinstance(pattern, RowSparse):
        if len(data.shape) < len(pattern.shape) or data.shape[0] != pattern.shape[0]:
            return to_dense(backend, data)
        if type(data) is Csr:
            return to_dense(backend, data.take_rows(backend, pattern.indices))
        if type(data) is RowSparse and data.indices is pattern.indices:
            return data.values
        return read_rows(backend, data, pattern.indices)
    if type(data) is Csr and data.shape == pattern.shape:
        if data.indices is pattern.indices and data.indptr is pattern.indptr:
            return data.values
        entries = backend.locate_entries(pattern.indptr, pattern.indices, data.indptr, data.indices)
        return backend.gather_rows(data.values, entries)
    dense = to_dense(backend, data)
    flat = dense.reshape(dense.size)
    if dense.size == 1:
        return flat
    if dense.shape == pattern.shape:
        return backend.gather_rows(flat, pattern.flat_positions(backend))
    if dense.shape == (pattern.shape[0], 1):
        return backend.repeat_by_row(pattern.indptr, flat, len(pattern.indices))
    return backend.gather_rows(flat, pattern.indices)


def _union_of_rows(backend: Backend, a: RowSparse, rows: Buffer) -> RowSparse:
    """A pattern with the rows of `a` and also `rows`. Its values mean nothing."""
    if a.indices is rows:
        return a
    return RowSparse(a.values, backend.group(backend.concatenate([a.indices, rows], 0), a.shape[0])[0], a.shape)


def aligned(backend: Backend, a: Sparse, b: Sparse) -> tuple[Sparse, Buffer, Buffer]:
    """A pattern with the entries of two arrays of one type and shape, and the values of each on it.

    SciPy's sums and comparisons are not used, since they drop entries that come out as zero.
    """
    if isinstance(a, RowSparse):
        rows = _union_of_rows(backend, a, b.indices)
        return rows, values_at(backend, a, rows), values_at(backend, b, rows)
    assert isinstance(b, Csr)
    if a.indices is b.indices and a.indptr is b.indptr:
        return a, a.values, b.values
    indptr, indices, in_a, in_b = backend.pattern_union(a.indptr, a.indices, b.indptr, b.indices)
    pattern = Csr(a.values, indices, indptr, a.shape)
    return pattern, backend.gather_rows(a.values, in_a), backend.gather_rows(b.values, in_b)


def store_rows(backend: Backend, table: RowSparse, rows: Buffer) -> Buffer:
    """Make `table` store the sorted `rows`, adding zeros for new ones, and return where they are."""
    slots = backend.search(table.indices, rows, True)  # -1 for a row that is not stored
    if len(backend.nonzero_rows(backend.binary(formulas.add, slots, backend.scalar(1, INT64)))) < len(rows):
        pattern = _union_of_rows(backend, table, rows)
        take_over(table, pattern.with_values(values_at(backend, table, pattern)))
        slots = backend.search(table.indices, rows, True)
    return slots


def sum_row_sparse(backend: Backend, terms: Sequence[RowSparse]) -> RowSparse:
    """The sum of row-sparse arrays, storing each row that any of them stores."""
    first = terms[0]
    if all(term.indices is first.indices for term in terms):
        return first.with_values(backend.add_all([term.values for term in terms]))
    rows, slots = backend.group(backend.concatenate([term.indices for term in terms], 0), first.shape[0])
    values, start = backend.zeros((len(rows), *first.shape[1:]), first.values.dtype), 0
    for term in terms:
        backend.put_rows(values, slots[start : start + len(term.indices)], term.values, True)
        start += len(term.indices)
    return RowSparse(values, rows, first.shape)


def add_into(backend: Backend, target: Buffer, term: Storage) -> None:
    """Add `term` to a dense buffer in place, touching only what it stores."""
    if type(term) is RowSparse:
        backend.put_rows(target, term.indices, term.values, True)
    elif type(term) is Csr:
        backend.put_rows(target.reshape(target.size), term.flat_positions(backend), term.values, True)
    else:
        backend.assign(target, backend.add_all([target, values_of(term)]))
