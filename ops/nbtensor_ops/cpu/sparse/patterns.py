"""The structure of canonical CSR matrices: these kernels see indices, never values."""

from nbtensor_ops.cpu.lookup.indexing import lower_bound
from nbtensor_ops.cpu.memory import Buffer, arange
from nbtensor_ops.cpu.sparse.products import row_at
from nbtensor_ops.cpu.sparse.rows import lengths_to_indptr, repeat_by_row
from nbtensor_ops.kernel import INT64, grain_for, index_kernel
from nbtensor_ops.language import Ids, IdsOut
from nbtensor_ops.launcher import empty

_GRAIN = 16384


def entry_rows(indptr: Buffer, entries: int) -> Buffer:
    """The row of each entry."""
    return repeat_by_row(indptr, arange(len(indptr) - 1), entries)


@index_kernel
def _count_union(lo: int, hi: int, a_ptr: Ids, a: Ids, b_ptr: Ids, b: Ids, counts: IdsOut) -> None:
    for row in range(lo, hi):
        i, j, a_stop, b_stop, count = a_ptr[row], b_ptr[row], a_ptr[row + 1], b_ptr[row + 1], 0
        while i < a_stop and j < b_stop:
            left, right = a[i], b[j]
            i, j, count = i + (left <= right), j + (right <= left), count + 1
        counts[row] = count + a_stop - i + b_stop - j


@index_kernel
def _merge(
    lo: int, hi: int, a_ptr: Ids, a: Ids, b_ptr: Ids, b: Ids, indptr: Ids, indices: IdsOut, in_a: IdsOut, in_b: IdsOut
) -> None:
    for row in range(row_at(indptr, lo), row_at(indptr, hi)):
        i, j, a_stop, b_stop = a_ptr[row], b_ptr[row], a_ptr[row + 1], b_ptr[row + 1]
        for at in range(indptr[row], indptr[row + 1]):
            left = a[i] if i < a_stop else 2**63 - 1
            right = b[j] if j < b_stop else 2**63 - 1
            # Which side is next cannot be predicted, so it is arithmetic rather than a branch.
            from_a, from_b = int(left <= right), int(right <= left)
            indices[at], in_a[at], in_b[at] = min(left, right), i | (from_a - 1), j | (from_b - 1)
            i, j = i + from_a, j + from_b


def pattern_union(a_indptr: Buffer, a: Buffer, b_indptr: Buffer, b: Buffer) -> tuple[Buffer, Buffer, Buffer, Buffer]:
    """The indptr and indices of the entries that either pattern has, and the position of each in both, or -1."""
    rows, indptr = len(a_indptr) - 1, empty(a_indptr.shape, INT64)
    _count_union(rows, grain_for((len(a) + len(b)) // max(rows, 1)), a_indptr, a, b_indptr, b, indptr[1:])
    count = lengths_to_indptr(indptr)
    indices, in_a, in_b = (empty((count,), INT64) for _ in range(3))
    _merge(rows + len(indices), _GRAIN, a_indptr, a, b_indptr, b, indptr, indices, in_a, in_b)
    return indptr, indices, in_a, in_b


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
