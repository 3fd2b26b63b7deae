"""Sparse matrix products, on the three CSR buffers."""

from typing import Any

from nbtensor_ops.cpu.lookup.grouping import NO_IDS
from nbtensor_ops.cpu.lookup.indexing import prefetch_row
from nbtensor_ops.cpu.memory import Buffer, row_width
from nbtensor_ops.cpu.reductions import inner_product
from nbtensor_ops.dtypes import HALVES, working_dtype
from nbtensor_ops.kernel import FLOAT32, FLOATS, grain_for, kernel
from nbtensor_ops.language import (
    Constant,
    Flat,
    Ids,
    Number,
    Rows,
    RowsOut,
    WorkingFlat,
    WorkingFlatOut,
    WorkingRows,
    WorkingRowsOut,
    inline,
)
from nbtensor_ops.launcher import empty
from nbtensor_ops.maths import fma
from nbtensor_ops.simd import LANES, load, prefetch, scalar, splat, store
from nbtensor_ops.summation import TERMS_PER_BLOCK, settle

_ENTRIES_AHEAD = 16
_ROWS_AHEAD = 8
# A dense operand with fewer elements stays in the cache, where prefetching only costs.
_CACHED_ELEMENTS = 160_000


@inline
def row_at(indptr: Ids, work: int) -> int:
    """The first row that starts at or after `work`, counting one unit for each row and entry.

    Kernels range over work rather than rows, so that threads get even shares of a skewed matrix.
    """
    start, stop = 0, len(indptr) - 1
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if indptr[middle] + middle < work else (start, middle)
    return start


@inline
def _plus_entries(sums: Any, start: int, stop: int, terms: Any, at: int, vectors: int, last_count: int) -> Any:
    """Four sums, each plus its vector of the rows that some entries pick. The fourth is the strip's last vector.

    `last_count` comes from the caller, since a second one, from the shape of `dense`, would cost a register.
    """
    (s0, s1, s2, s3), (indices, values, dense, paired) = sums, terms
    last_at, last_entry = at + (vectors - 1) * LANES, len(indices) - 1
    for entry in range(start, stop):
        if dense.size > _CACHED_ELEMENTS:
            ahead = indices[min(entry + _ENTRIES_AHEAD, last_entry)] >> 32 * paired
            for vector in range(vectors):
                prefetch(dense, (ahead, at + vector * LANES))
        source = indices[entry] >> 32 * paired
        value = values[entry << paired] if paired or len(values) else scalar(values, 1)
        if vectors > 1:
            s0 = fma(value, load(dense, (source, at), LANES), s0)
        if vectors > 2:
            s1 = fma(value, load(dense, (source, at + LANES), LANES), s1)
        if vectors > 3:
            s2 = fma(value, load(dense, (source, at + 2 * LANES), LANES), s2)
        s3 = fma(value, load(dense, (source, last_at), last_count), s3)
    return s0, s1, s2, s3


@inline
def _sum_strip(span: Any, terms: Any, out: RowsOut, at: int, vectors: int, is_long: bool) -> None:
    """Fill up to four vectors of a row of `out`, from column `at`. Only the last may be partial."""
    row, start, stop, accumulate = span
    last_at = at + (vectors - 1) * LANES
    last_count = out.shape[1] - last_at
    for vector in range(vectors):
        prefetch(out, (row + _ROWS_AHEAD, at + vector * LANES))
    s0 = s1 = s2 = s3 = r0 = r1 = r2 = r3 = splat(out, 0)
    if accumulate:
        s0, s1 = load(out, (row, at), LANES * (vectors > 1)), load(out, (row, at + LANES), LANES * (vectors > 2))
        s2, s3 = load(out, (row, at + 2 * LANES), LANES * (vectors > 3)), load(out, (row, last_at), last_count)
    if is_long:
        for first in range(start, stop, TERMS_PER_BLOCK):
            recent = _plus_entries(
                (r0, r1, r2, r3), first, min(first + TERMS_PER_BLOCK, stop), terms, at, vectors, last_count
            )
            (s0, r0), (s1, r1) = settle(s0, recent[0]), settle(s1, recent[1])
            (s2, r2), (s3, r3) = settle(s2, recent[2]), settle(s3, recent[3])
    else:
        s0, s1, s2, s3 = _plus_entries((s0, s1, s2, s3), start, stop, terms, at, vectors, last_count)
    if vectors > 1:
        store(out, (row, at), LANES, s0)
    if vectors > 2:
        store(out, (row, at + LANES), LANES, s1)
    if vectors > 3:
        store(out, (row, at + 2 * LANES), LANES, s2)
    store(out, (row, last_at), last_count, s3)


@inline
def _sum_row(span: Any, terms: Any, out: RowsOut, is_long: bool) -> None:
    width = out.shape[1]
    for at in range(0, width, 4 * LANES):
        if width - at > 3 * LANES:
            _sum_strip(span, terms, out, at, 4, is_long)
        elif width - at > 2 * LANES:
            _sum_strip(span, terms, out, at, 3, is_long)
        elif width - at > LANES:
            _sum_strip(span, terms, out, at, 2, is_long)
        else:
            _sum_strip(span, terms, out, at, 1, is_long)


@kernel([(FLOAT32, True), *((dtype, False) for dtype in (*FLOATS, *HALVES))])
def _csr_dot(
    lo: int, hi: int, indptr: Ids, indices: Ids, values: WorkingFlat, dense: Rows, out: WorkingRowsOut, earlier: Ids,
    paired: Constant,
) -> None:  # fmt: skip
    """Empty `values` stand for ones."""
    terms, accumulate = (indices, values, dense, paired), len(earlier) > 0
    for row in range(row_at(indptr, lo), row_at(indptr, hi)):
        span, count = (row, indptr[row], indptr[row + 1], accumulate), indptr[row + 1] - indptr[row]
        if accumulate:
            if count == 0:
                continue
            count += earlier[row + 1] - earlier[row]
        if count <= TERMS_PER_BLOCK:  # compiled apart, so that short rows keep their sums in registers
            _sum_row(span, terms, out, False)
        else:
            _sum_row(span, terms, out, True)


@inline
def _plus_elements(total: Number, start: int, stop: int, indices: Ids, values: Flat, dense: Flat) -> Number:
    for entry in range(start, stop):
        if dense.size > _CACHED_ELEMENTS:
            prefetch(dense, indices[min(entry + 4 * _ENTRIES_AHEAD, len(indices) - 1)])
        total = fma(values[entry] if len(values) else scalar(values, 1), dense[indices[entry]], total)
    return total


@kernel((*FLOATS, *HALVES))
def _csr_dot_vector(
    lo: int, hi: int, indptr: Ids, indices: Ids, values: WorkingFlat, dense: Flat, out: WorkingFlatOut
) -> None:
    for row in range(row_at(indptr, lo), row_at(indptr, hi)):
        start, stop, total, recent = indptr[row], indptr[row + 1], scalar(out, 0), scalar(out, 0)
        if stop - start <= TERMS_PER_BLOCK:
            out[row] = _plus_elements(total, start, stop, indices, values, dense)
            continue
        for first in range(start, stop, TERMS_PER_BLOCK):
            block = _plus_elements(recent, first, min(first + TERMS_PER_BLOCK, stop), indices, values, dense)
            total, recent = settle(total, block)
        out[row] = total


def multiply_into(
    out: Buffer, matrix: tuple[Buffer, ...], dense: Buffer, paired: bool, earlier: Buffer = NO_IDS
) -> None:
    """Write `csr @ dense` to `out`, given indptr, indices and values. See `move_by_slot` for `paired`.

    With `earlier`, the indptr of the entries whose sums `out` holds already, the product is added to those.
    """
    grain = grain_for(row_width(dense) // 4 + 4)
    _csr_dot[dense.dtype, paired](len(out) + len(matrix[1]), grain, *matrix, dense, out, earlier)


def csr_dot(indptr: Buffer, indices: Buffer, values: Buffer, dense: Buffer) -> Buffer:
    """`csr @ dense`. The columns of a row need not be sorted or distinct.

    The values and the result have the working dtype of `dense`.
    """
    out = empty((len(indptr) - 1, *dense.shape[1:]), working_dtype(dense.dtype))
    if row_width(dense) == 1:
        _csr_dot_vector[dense.dtype](len(out) + len(indices), grain_for(4), indptr, indices, values, dense, out)
    else:
        multiply_into(out, (indptr, indices, values), dense, False)
    return out


@kernel((*FLOATS, *HALVES))
def _sampled_dot(lo: int, hi: int, indptr: Ids, indices: Ids, a: WorkingRows, b: Rows, out: WorkingFlatOut) -> None:
    width, last_entry = a.shape[1], len(indices) - 1
    for row in range(row_at(indptr, lo), row_at(indptr, hi)):
        for entry in range(indptr[row], indptr[row + 1]):
            prefetch_row(b, indices[min(entry + _ENTRIES_AHEAD, last_entry)])
            out[entry] = inner_product(a, row * width, b, indices[entry] * width, width)


def sampled_dot(indptr: Buffer, indices: Buffer, a: Buffer, b: Buffer) -> Buffer:
    """The entries of `a @ b.T` on a CSR pattern. `a` has the working dtype of `b`."""
    out = empty(indices.shape, a.dtype)
    _sampled_dot[b.dtype](len(a) + len(indices), grain_for(row_width(a) + 8), indptr, indices, a, b, out)
    return out
