"""Moving the entries of CSR matrices row by row.

Most rows are shorter than a vector or two, and a loop that ends at each one's own length is mispredicted. So these
kernels write whole vectors where their chunk has room, and let the next rows overwrite what is too much.
"""

from nbtensor_ops.cpu.lookup.along import fill_span
from nbtensor_ops.cpu.lookup.indexing import lower_bound
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.sparse.products import row_at
from nbtensor_ops.kernel import FLOATS, INT64, index_kernel, kernel
from nbtensor_ops.language import Flat, FlatOut, Ids, IdsOut, RowsOut, inline
from nbtensor_ops.launcher import empty, zeros
from nbtensor_ops.simd import LANES, count_bits, lane_bits, load, prefetch, splat, store

_GRAIN = 16384
_ROWS_AHEAD = 8
# In a longer row, bisection finds a column sooner than comparing with all.
_LONGEST_SCANNED = 4 * LANES


@index_kernel
def _accumulate(lo: int, hi: int, indptr: IdsOut) -> int:
    indptr[0] = total = 0
    for row in range(lo, hi):
        indptr[row + 1] = total = total + indptr[row + 1]
    return total


def lengths_to_indptr(indptr: Buffer) -> int:
    """Turn the length of each row, which follows its place in `indptr`, into where it ends. Returns their sum."""
    indptr[0] = 0  # with no rows, no kernel runs
    return _accumulate(len(indptr) - 1, 0, indptr)


@inline
def _first_from(indices: Ids, start: int, stop: int, column: int) -> int:
    """The first entry in [start, stop) that is not left of `column`, else `stop`."""
    if stop - start > _LONGEST_SCANNED or stop + LANES > len(indices):
        return lower_bound(indices, start, stop, column)
    found = start
    for at in range(start, stop, LANES):
        found += count_bits(lane_bits(load(indices, at, LANES) < column) & ((1 << min(stop - at, LANES)) - 1))
    return found


@index_kernel
def _find_spans(
    lo: int, hi: int, indptr: Ids, indices: Ids, rows: Ids, left: int, right: int, starts: IdsOut, new_indptr: IdsOut
) -> None:
    """A `right` of -1 cuts nothing off."""
    for i in range(lo, hi):
        start, stop = indptr[rows[i]], indptr[rows[i] + 1]
        if right >= 0:
            prefetch(indices, indptr[rows[min(i + _ROWS_AHEAD, hi - 1)]])
            start, stop = _first_from(indices, start, stop, left), _first_from(indices, start, stop, right)
        starts[i], new_indptr[i + 1] = start, stop - start


@kernel((*FLOATS, INT64))
def _copy_spans(
    lo: int, hi: int, indices: Ids, values: Flat, starts: Ids, left: int, indptr: Ids,
    new_indices: IdsOut, new_values: FlatOut,
) -> None:  # fmt: skip
    last = row_at(indptr, hi)
    for i in range(row_at(indptr, lo), last):
        ahead = starts[min(i + _ROWS_AHEAD, last - 1)]
        prefetch(indices, ahead)
        prefetch(indices, ahead + LANES // 2)
        prefetch(values, ahead)
        source, stop = starts[i], indptr[i + 1]
        for at in range(indptr[i], stop, LANES):
            count = LANES if source + LANES <= len(indices) and at + LANES <= indptr[last] else stop - at
            store(new_indices, at, count, load(indices, source, count) - left)
            store(new_values, at, count, load(values, source, count))
            source += LANES


def csr_rows(
    indptr: Buffer, indices: Buffer, values: Buffer, rows: Buffer, columns: tuple[int, int] | None = None
) -> tuple[Buffer, Buffer, Buffer]:
    """The indptr, indices and values of the matrix made of `rows`, cut to a (start, stop) of `columns` if given."""
    left, right = columns or (0, -1)
    starts, new_indptr = empty(rows.shape, INT64), empty((len(rows) + 1,), INT64)
    _find_spans(len(rows), 1024 if columns else _GRAIN, indptr, indices, rows, left, right, starts, new_indptr)
    count = lengths_to_indptr(new_indptr)
    new = empty((count,), INT64), empty((count,), values.dtype)
    _copy_spans[values.dtype](len(rows) + count, _GRAIN, indices, values, starts, left, new_indptr, *new)
    return new_indptr, *new


@kernel((*FLOATS, INT64))
def _repeat_by_row(lo: int, hi: int, indptr: Ids, numbers: Flat, out: FlatOut) -> None:
    last = row_at(indptr, hi)
    for row in range(row_at(indptr, lo), last):
        start, stop, number = indptr[row], indptr[row + 1], splat(out, numbers[row])
        if start + 2 * LANES <= indptr[last]:
            store(out, start, LANES, number)
            store(out, start + LANES, LANES, number)
            start += 2 * LANES
        fill_span(out, start, stop, numbers[row])


def repeat_by_row(indptr: Buffer, numbers: Buffer, entries: int) -> Buffer:
    """For each entry, the one of `numbers` that belongs to its row."""
    out = empty((entries,), numbers.dtype)
    _repeat_by_row[out.dtype](len(numbers) + entries, _GRAIN, indptr, numbers, out)
    return out


@kernel((*FLOATS, INT64))
def _place_entries(lo: int, hi: int, indptr: Ids, indices: Ids, values: Flat, out: RowsOut) -> None:
    for row in range(row_at(indptr, lo), row_at(indptr, hi)):
        for entry in range(indptr[row + 1], indptr[min(row + 2, len(out))]):  # stores would miss the cache one by one
            prefetch(out, (row + 1, indices[entry]))
        for entry in range(indptr[row], indptr[row + 1]):
            out[row, indices[entry]] = values[entry]


def csr_to_dense(indptr: Buffer, indices: Buffer, values: Buffer, columns: int) -> Buffer:
    """The dense form of a CSR matrix."""
    out = zeros((len(indptr) - 1, columns), values.dtype)
    _place_entries[out.dtype](len(out) + len(indices), _GRAIN // 2, indptr, indices, values, out)
    return out
