"""The product of two CSR matrices, row by row, with its columns in order."""

import math

from nbtensor_ops.cpu.lookup.along import fill_span
from nbtensor_ops.cpu.lookup.grouping import group
from nbtensor_ops.cpu.lookup.indexing import gather_rows, lower_bound
from nbtensor_ops.cpu.memory import Buffer, cast
from nbtensor_ops.cpu.sparse.products import row_at
from nbtensor_ops.cpu.sparse.rows import lengths_to_indptr
from nbtensor_ops.kernel import FLOAT64, INT64, index_kernel, kernel
from nbtensor_ops.language import Flat, FlatOut, IdRowsOut, Ids, IdsOut, RowsOut, inline
from nbtensor_ops.launcher import empty, get_num_threads
from nbtensor_ops.simd import LANES, count_bits, lane_bits, load, lowest_bit

_TERMS_PER_PART = 8192
# Every part has a sum for each column, and all of them together take no more than this, if one part can do with it.
_MOST_SUMS = 1 << 25
_UNROLLED_BITS = 2


@inline
def _rows_of_part(indptr: Ids, part: int, parts: int) -> range:
    work = len(indptr) - 1 + indptr[len(indptr) - 1]
    return range(row_at(indptr, work * part // parts), row_at(indptr, work * (part + 1) // parts))


@index_kernel
def _count_columns(
    lo: int, hi: int, a_ptr: Ids, a: Ids, b_ptr: Ids, b: Ids, last_rows: IdRowsOut, indptr: IdsOut
) -> None:
    for part in range(lo, hi):
        own = part * last_rows.shape[1]
        fill_span(last_rows, own, own + last_rows.shape[1], -1)
        for row in _rows_of_part(a_ptr, part, len(last_rows)):
            count = 0
            for i in range(a_ptr[row], a_ptr[row + 1]):
                for j in range(b_ptr[a[i]], b_ptr[a[i] + 1]):
                    at = own + b[j]
                    count, last_rows[at] = count + (last_rows[at] != row), row
            indptr[row + 1] = count


@inline
def _list_marked(marks: IdsOut, words: int, summary: int, summary_stop: int, out: IdsOut, at: int, stop: int) -> None:
    """Write the marked columns in order to `out[at:stop]`, and unmark them. `summary` has a bit for each word."""
    for first in range(summary, summary_stop, LANES):
        in_use = lane_bits(load(marks, first, LANES) != 0)
        while in_use:
            top, in_use = first + lowest_bit(in_use), in_use & (in_use - 1)
            marked_words, marks[top] = marks[top], 0
            while marked_words:
                number = ((top - summary) << 6) + lowest_bit(marked_words)
                word, marks[words + number], marked_words = marks[words + number], 0, marked_words & (marked_words - 1)
                after = at + count_bits(word)
                if at + _UNROLLED_BITS <= stop:  # whether they exist or not: a branch on each would be mispredicted
                    for _ in range(_UNROLLED_BITS):
                        out[at], word, at = (number << 6) + lowest_bit(word), word & (word - 1), at + 1
                while word:
                    out[at], word, at = (number << 6) + lowest_bit(word), word & (word - 1), at + 1
                at = after


@inline
def _insert(out: IdsOut, start: int, stop: int, column: int) -> int:
    """Put `column` into the sorted `out[start:stop]` unless it is there, and return the new stop."""
    at = lower_bound(out, start, stop, column)
    if at < stop and out[at] == column:
        return stop
    for i in range(at, stop + 1):
        out[i], column = column, out[i]
    return stop + 1


@kernel([FLOAT64])
def _multiply_rows(
    lo: int, hi: int, a_ptr: Ids, a: Ids, a_values: Flat, b_ptr: Ids, b: Ids, b_values: Flat, summary_size: int,
    few: int, marks: IdRowsOut, sums: RowsOut, indptr: Ids, indices: IdsOut, values: FlatOut,
) -> None:  # fmt: skip
    """Marking the columns in a bitmap of two levels puts them in order without a sort."""
    for part in range(lo, hi):
        own, summary = part * sums.shape[1], part * marks.shape[1]
        words = summary + summary_size
        fill_span(sums, own, own + sums.shape[1], 0)
        fill_span(marks, summary, summary + marks.shape[1], 0)
        for row in _rows_of_part(a_ptr, part, len(sums)):
            start, stop = indptr[row], indptr[row + 1]
            # A few columns of very many are put in order sooner than the bitmap is searched.
            is_marked, listed = stop - start > few, start
            for i in range(a_ptr[row], a_ptr[row + 1]):
                factor = a_values[i]
                for j in range(b_ptr[a[i]], b_ptr[a[i] + 1]):
                    column = b[j]
                    sums[own + column] += factor * b_values[j]
                    if is_marked:
                        marks[words + (column >> 6)] |= 1 << (column & 63)
                        marks[summary + (column >> 12)] |= 1 << (column >> 6 & 63)
                    else:
                        listed = _insert(indices, start, listed, column)
            if is_marked:
                _list_marked(marks, words, summary, words, indices, start, stop)
            for at in range(start, stop):
                values[at], sums[own + indices[at]] = sums[own + indices[at]], 0


def csr_times_csr(
    a_indptr: Buffer, a: Buffer, a_values: Buffer, b_indptr: Buffer, b: Buffer, b_values: Buffer, columns: int
) -> tuple[Buffer, Buffer, Buffer]:
    """The indptr, indices and values of a product with `columns` columns. It has an entry wherever it has a term."""
    if columns > 4 * len(b) + 4096:  # time and memory must not follow the width
        used, slots = group(b, columns)
        indptr, indices, values = csr_times_csr(a_indptr, a, a_values, b_indptr, slots, b_values, len(used))
        return indptr, gather_rows(used, indices), values
    dtype = a_values.dtype
    wide = FLOAT64 if dtype.kind == "f" else INT64  # terms arrive scattered, so wider sums stand in for blocks
    if dtype != wide:
        a_values, b_values = cast(a_values, wide), cast(b_values, wide)
    terms = len(a) * len(b) // len(b_indptr)
    parts = max(1, min(4 * get_num_threads(), terms // max(_TERMS_PER_PART, columns), _MOST_SUMS // (columns + 1)))
    # The padding keeps the parts out of each other's cache lines.
    sums, indptr = empty((parts, columns + LANES), wide), empty(a_indptr.shape, INT64)
    _count_columns(parts, parts > 1, a_indptr, a, b_indptr, b, sums.view(INT64), indptr)
    count, summary_size = lengths_to_indptr(indptr), (columns // (4096 * LANES) + 1) * LANES
    marks = empty((parts, summary_size + columns // 64 + LANES), INT64)
    indices, values = empty((count,), INT64), empty((count,), wide)
    factors = a_indptr, a, a_values, b_indptr, b, b_values
    _multiply_rows[wide](
        parts, parts > 1, *factors, summary_size, math.isqrt(columns // 8192), marks, sums, indptr, indices, values
    )
    return indptr, indices, values if dtype == wide else cast(values, dtype)
