"""Sparse matrix products, on the three CSR buffers."""

from typing import Any

import numpy as np

from nbtensor_ops.cpu.grouping import NO_IDS, group, order_by_slot
from nbtensor_ops.cpu.indexing import prefetch_row
from nbtensor_ops.cpu.memory import Buffer, row_width
from nbtensor_ops.cpu.reductions import fold
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import grain_for, kernel
from nbtensor_ops.language import Flat, FlatOut, Ids, Rows, RowsOut, inline
from nbtensor_ops.launcher import empty, zeros
from nbtensor_ops.maths import fma
from nbtensor_ops.simd import LANES, lane, load, prefetch, scalar, splat, store

_ENTRIES_AHEAD = 16
# A dense operand with fewer elements stays in the cache, where prefetching only costs.
_CACHED_ELEMENTS = 160_000
# A transposed product reads its dense operand at random, so it goes through blocks of rows that fit the cache.
_BLOCK_BYTES = 4 << 20
# Each block passes over the whole result, which pays only with this many entries for each row of it.
_BLOCK_ENTRIES_PER_COLUMN = 8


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
def _sum_strip(span: Any, indices: Ids, values: Flat, dense: Rows, out: RowsOut, at: int, vectors: int) -> None:
    """Fill up to four vectors of a row of `out`, from column `at`. Only the last may be partial."""
    row, start, stop, accumulate = span
    last_at, last_entry = at + (vectors - 1) * LANES, len(indices) - 1
    last_count = out.shape[1] - last_at
    s0 = s1 = s2 = s3 = splat(out, 0)
    if accumulate:
        s0, s1 = load(out, (row, at), LANES * (vectors > 1)), load(out, (row, at + LANES), LANES * (vectors > 2))
        s2, s3 = load(out, (row, at + 2 * LANES), LANES * (vectors > 3)), load(out, (row, last_at), last_count)
    for entry in range(start, stop):
        if dense.size > _CACHED_ELEMENTS:
            ahead = indices[min(entry + _ENTRIES_AHEAD, last_entry)]
            for vector in range(vectors):
                prefetch(dense, (ahead, at + vector * LANES))
        source = indices[entry]
        value = values[entry] if len(values) else scalar(values, 1)
        if vectors > 1:
            s0 = fma(value, load(dense, (source, at), LANES), s0)
        if vectors > 2:
            s1 = fma(value, load(dense, (source, at + LANES), LANES), s1)
        if vectors > 3:
            s2 = fma(value, load(dense, (source, at + 2 * LANES), LANES), s2)
        s3 = fma(value, load(dense, (source, last_at), last_count), s3)
    if vectors > 1:
        store(out, (row, at), LANES, s0)
    if vectors > 2:
        store(out, (row, at + LANES), LANES, s1)
    if vectors > 3:
        store(out, (row, at + 2 * LANES), LANES, s2)
    store(out, (row, last_at), last_count, s3)


@kernel()
def _csr_dot(
    lo: int, hi: int, indptr: Ids, indices: Ids, values: Flat, dense: Rows, out: RowsOut, accumulate: int
) -> None:
    """Empty `values` stand for ones."""
    width = out.shape[1]
    for row in range(row_at(indptr, lo), row_at(indptr, hi)):
        span = row, indptr[row], indptr[row + 1], accumulate
        if accumulate and indptr[row] == indptr[row + 1]:
            continue
        for at in range(0, width, 4 * LANES):
            if width - at > 3 * LANES:
                _sum_strip(span, indices, values, dense, out, at, 4)
            elif width - at > 2 * LANES:
                _sum_strip(span, indices, values, dense, out, at, 3)
            elif width - at > LANES:
                _sum_strip(span, indices, values, dense, out, at, 2)
            else:
                _sum_strip(span, indices, values, dense, out, at, 1)


@kernel()
def _csr_dot_vector(lo: int, hi: int, indptr: Ids, indices: Ids, values: Flat, dense: Flat, out: FlatOut) -> None:
    last_entry = len(indices) - 1
    for row in range(row_at(indptr, lo), row_at(indptr, hi)):
        total = scalar(out, 0)
        for entry in range(indptr[row], indptr[row + 1]):
            if dense.size > _CACHED_ELEMENTS:
                prefetch(dense, indices[min(entry + 4 * _ENTRIES_AHEAD, last_entry)])
            total = fma(values[entry] if len(values) else scalar(values, 1), dense[indices[entry]], total)
        out[row] = total


def _multiply_into(out: Buffer, matrix: tuple[Buffer, Buffer, Buffer], dense: Buffer, accumulate: bool) -> None:
    grain = grain_for(row_width(dense) // 4 + 4)
    _csr_dot[dense.dtype](len(out) + len(matrix[1]), grain, *matrix, dense, out, accumulate)


def csr_dot(indptr: Buffer, indices: Buffer, values: Buffer, dense: Buffer) -> Buffer:
    """`csr @ dense`. The columns of a row need not be sorted or distinct."""
    out = empty((len(indptr) - 1, *dense.shape[1:]), dense.dtype)
    if row_width(dense) == 1:
        _csr_dot_vector[dense.dtype](len(out) + len(indices), grain_for(4), indptr, indices, values, dense, out)
    else:
        _multiply_into(out, (indptr, indices, values), dense, False)
    return out


@kernel()
def _scatter_vector(lo: int, hi: int, indptr: Ids, slots: Ids, values: Flat, dense: Flat, out: FlatOut) -> None:
    for row in range(lo, hi):
        factor = dense[row]
        for entry in range(indptr[row], indptr[row + 1]):
            out[slots[entry]] = fma(values[entry], factor, out[slots[entry]])


def _sum_blocks(indptr: Buffer, slots: Buffer, values: Buffer, dense: Buffer, blocks: int, out: Buffer) -> None:
    """Each sum carries on from one block of rows to the next, so its bits do not depend on `blocks`."""
    for block in range(blocks):
        first, last = len(dense) * block // blocks, len(dense) * (block + 1) // blocks
        start, stop = indptr[first], indptr[last]
        transposed = order_by_slot(slots[start:stop], len(out), indptr[first : last + 1] - start, values[start:stop])
        _multiply_into(out, transposed, dense[first:last], block > 0)


def csr_transposed_dot(
    indptr: Buffer, indices: Buffer, values: Buffer, columns: int, dense: Buffer, shared: dict[str, Any]
) -> tuple[Buffer, Buffer]:
    """`csr.T @ dense` as the columns that hold entries and a row for each.

    `shared` passes the grouping on to other products with the same matrix.
    """
    if "groups" not in shared:
        shared["groups"] = group(indices, columns)
    distinct, slots = shared["groups"]
    if row_width(dense) == 1 and dense.dtype != np.float16:
        out = zeros((len(distinct), *dense.shape[1:]), dense.dtype)
        _scatter_vector[dense.dtype](len(dense), 0, indptr, slots, values, dense, out)
        return distinct, out
    blocks = min(dense.nbytes // _BLOCK_BYTES, len(slots) // (_BLOCK_ENTRIES_PER_COLUMN * len(distinct) + 1))
    if blocks > 1 and dense.dtype != np.float16:  # float16 would be rounded between blocks
        out = empty((len(distinct), *dense.shape[1:]), dense.dtype)
        _sum_blocks(indptr, slots, values, dense, blocks, out)
        return distinct, out
    if "transposed" not in shared:
        shared["transposed"] = order_by_slot(slots, len(distinct), indptr, values)
    starts, sources, moved = shared["transposed"]
    return distinct, csr_dot(starts, sources, moved, dense)


def sum_by_position(positions: Buffer, limit: int, rows: Buffer) -> tuple[Buffer, Buffer]:
    """The distinct `positions` in order, and for each the sum of its `rows`."""
    distinct, slots = group(positions, limit)
    return distinct, csr_dot(*order_by_slot(slots, len(distinct), NO_IDS, empty((0,), rows.dtype)), rows)


@kernel()
def _sampled_dot(lo: int, hi: int, indptr: Ids, indices: Ids, a: Rows, b: Rows, out: FlatOut) -> None:
    width, last_entry = a.shape[1], len(indices) - 1
    for row in range(row_at(indptr, lo), row_at(indptr, hi)):
        for entry in range(indptr[row], indptr[row + 1]):
            prefetch_row(b, indices[min(entry + _ENTRIES_AHEAD, last_entry)])
            total = splat(out, 0)
            for j in range(0, width, LANES):
                total = fma(load(a, (row, j), width - j), load(b, (indices[entry], j), width - j), total)
            out[entry] = lane(fold(add, total), 0)


def sampled_dot(indptr: Buffer, indices: Buffer, a: Buffer, b: Buffer) -> Buffer:
    """The entries of `a @ b.T` on a CSR pattern."""
    out = empty(indices.shape, a.dtype)
    _sampled_dot[a.dtype](len(a) + len(indices), grain_for(row_width(a) + 8), indptr, indices, a, b, out)
    return out
