"""The structure of canonical CSR matrices: these kernels see indices, never values."""

import numpy as np

from nbtensor_ops.cpu.lookup.indexing import lower_bound
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.sparse.products import row_at
from nbtensor_ops.kernel import INT64, index_kernel
from nbtensor_ops.language import Ids, IdsOut
from nbtensor_ops.launcher import empty, zeros

_GRAIN = 16384


@index_kernel
def _entry_rows(lo: int, hi: int, indptr: Ids, out: IdsOut) -> None:
    for row in range(row_at(indptr, lo), row_at(indptr, hi)):
        for entry in range(indptr[row], indptr[row + 1]):
            out[entry] = row


def entry_rows(indptr: Buffer, entries: int) -> Buffer:
    """The row of each entry."""
    out = empty((entries,), INT64)
    _entry_rows(len(indptr) - 1 + entries, _GRAIN, indptr, out)
    return out


@index_kernel
def _list_entries(lo: int, hi: int, indptr: Ids, rows: Ids, new_indptr: Ids, entries: IdsOut) -> None:
    for i in range(row_at(new_indptr, lo), row_at(new_indptr, hi)):
        for at in range(new_indptr[i], new_indptr[i + 1]):
            entries[at] = indptr[rows[i]] + at - new_indptr[i]


def entries_of_rows(indptr: Buffer, rows: Buffer) -> tuple[Buffer, Buffer]:
    """The indptr of the matrix made of `rows`, and the position of each of its entries."""
    new_indptr = zeros((len(rows) + 1,), INT64)
    np.cumsum(indptr[rows + 1] - indptr[rows], out=new_indptr[1:])
    entries = empty((int(new_indptr[-1]),), INT64)
    _list_entries(len(rows) + len(entries), _GRAIN, indptr, rows, new_indptr, entries)
    return new_indptr, entries


@index_kernel
def _merge(lo: int, hi: int, a_ptr: Ids, a: Ids, b_ptr: Ids, b: Ids, indptr: IdsOut, indices: IdsOut) -> int:
    used = 0
    for row in range(lo, hi):
        i, j = a_ptr[row], b_ptr[row]
        while i < a_ptr[row + 1] or j < b_ptr[row + 1]:
            left = a[i] if i < a_ptr[row + 1] else 2**63 - 1
            right = b[j] if j < b_ptr[row + 1] else 2**63 - 1
            indices[used] = min(left, right)
            i, j, used = i + (left <= right), j + (right <= left), used + 1
        indptr[row + 1] = used
    return used


def pattern_union(a_indptr: Buffer, a: Buffer, b_indptr: Buffer, b: Buffer) -> tuple[Buffer, Buffer]:
    """The indptr and indices of the entries that either pattern has."""
    indptr, indices = zeros(a_indptr.shape, INT64), empty((len(a) + len(b),), INT64)
    return indptr, indices[: _merge(len(indptr) - 1, 0, a_indptr, a, b_indptr, b, indptr, indices)]


@index_kernel
def _locate(lo: int, hi: int, indptr: Ids, indices: Ids, other_indptr: Ids, other: Ids, out: IdsOut) -> None:
    for row in range(row_at(indptr, lo), row_at(indptr, hi)):
        at, stop = other_indptr[row], other_indptr[row + 1]
        for entry in range(indptr[row], indptr[row + 1]):
            at = lower_bound(other, at, stop, indices[entry])
            out[entry] = at if at < stop and other[at] == indices[entry] else -1


def locate_entries(indptr: Buffer, indices: Buffer, other_indptr: Buffer, other_indices: Buffer) -> Buffer:
    """The position of each entry of one pattern in another, or -1."""
    out = empty(indices.shape, INT64)
    _locate(len(indptr) - 1 + len(indices), _GRAIN // 4, indptr, indices, other_indptr, other_indices, out)
    return out
