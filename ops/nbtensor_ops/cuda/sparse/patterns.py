"""The structure of canonical CSR matrices. Each thread takes one entry, so skewed rows cost nothing extra."""

from nbtensor_ops.cpu.lookup.indexing import lower_bound
from nbtensor_ops.cuda.kernel import index_kernel
from nbtensor_ops.cuda.language import Ids, IdsOut, own_tasks
from nbtensor_ops.cuda.library import last_of, sums_before
from nbtensor_ops.cuda.memory import empty
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.kernel import INT64
from nbtensor_ops.language import inline


@inline
def row_of(indptr: Ids, rows: int, entry: int) -> int:
    """The row that holds `entry`."""
    return lower_bound(indptr, 0, rows, entry + 1) - 1


@index_kernel
def _entry_rows(tasks: int, indptr: Ids, rows: int, out: IdsOut) -> None:
    for entry in own_tasks(tasks):
        out[entry] = row_of(indptr, rows, entry)


def entry_rows(indptr: Buffer, entries: int) -> Buffer:
    """The row of each entry."""
    out = empty((entries,), INT64)
    _entry_rows(entries, indptr, len(indptr) - 1, out)
    return out


@inline
def _place_in(other_indptr: Ids, other: Ids, indptr: Ids, indices: Ids, rows: int, entry: int) -> tuple[int, bool]:
    """Where an entry of one pattern belongs in another, and whether it is there."""
    row = row_of(indptr, rows, entry)
    at = lower_bound(other, other_indptr[row], other_indptr[row + 1], indices[entry])
    return at, at < other_indptr[row + 1] and other[at] == indices[entry]


@index_kernel
def _locate(tasks: int, indptr: Ids, indices: Ids, rows: int, other_indptr: Ids, other: Ids, out: IdsOut) -> None:
    for entry in own_tasks(tasks):
        at, is_there = _place_in(other_indptr, other, indptr, indices, rows, entry)
        out[entry] = at if is_there else -1


def locate_entries(indptr: Buffer, indices: Buffer, other_indptr: Buffer, other_indices: Buffer) -> Buffer:
    """The position of each entry of one pattern in another, or -1."""
    out = empty(indices.shape, INT64)
    _locate(len(indices), indptr, indices, len(indptr) - 1, other_indptr, other_indices, out)
    return out


@index_kernel
def _flag_new(tasks: int, a_ptr: Ids, a: Ids, b_ptr: Ids, b: Ids, rows: int, places: IdsOut, is_new: IdsOut) -> None:
    for entry in own_tasks(tasks):
        places[entry], is_there = _place_in(a_ptr, a, b_ptr, b, rows, entry)
        is_new[entry] = 0 if is_there else 1


@index_kernel
def _merge(
    tasks: int, a_ptr: Ids, a: Ids, b_ptr: Ids, b: Ids, rows: int, places: Ids, new_before: Ids,
    indptr: IdsOut, indices: IdsOut,
) -> None:  # fmt: skip
    """Each item moves on by the number of entries before it that only `b` has."""
    for i in own_tasks(tasks):
        if i <= rows:
            indptr[i] = a_ptr[i] + new_before[b_ptr[i]]
        if i < a_ptr[rows]:
            indices[i + new_before[_place_in(b_ptr, b, a_ptr, a, rows, i)[0]]] = a[i]
        if i < b_ptr[rows] and new_before[i + 1] > new_before[i]:
            indices[places[i] + new_before[i]] = b[i]


def pattern_union(a_indptr: Buffer, a: Buffer, b_indptr: Buffer, b: Buffer) -> tuple[Buffer, Buffer, Buffer, Buffer]:
    """The indptr and indices of the entries that either pattern has, and the position of each in both, or -1."""
    patterns = (a_indptr, a, b_indptr, b, len(a_indptr) - 1)
    places, is_new = empty(b.shape, INT64), empty(b.shape, INT64)
    _flag_new(len(b), *patterns, places, is_new)
    new_before = sums_before(is_new)
    indptr, indices = empty(a_indptr.shape, INT64), empty((len(a) + last_of(new_before),), INT64)
    _merge(max(len(indptr), len(a), len(b)), *patterns, places, new_before, indptr, indices)
    return indptr, indices, locate_entries(indptr, indices, a_indptr, a), locate_entries(indptr, indices, b_indptr, b)
