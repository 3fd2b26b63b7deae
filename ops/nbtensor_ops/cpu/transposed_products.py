"""Products with a transposed CSR matrix, and sums of rows by id: the two sources of row-sparse gradients.

Every sum takes its terms in the order of the matrix's rows, so its bits do not depend on the route taken.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor_ops.cpu.grouping import count_digits, group, move_by_slot, order_by_id
from nbtensor_ops.cpu.memory import Buffer, row_width
from nbtensor_ops.cpu.products import csr_dot, multiply_into
from nbtensor_ops.kernel import FLOAT32, kernel
from nbtensor_ops.language import Flat, FlatOut, Ids
from nbtensor_ops.launcher import empty, zeros
from nbtensor_ops.maths import fma

# A transposed product reads its dense operand at random, so it goes through blocks of rows that fit the cache.
_BLOCK_BYTES = 4 << 20
# Each block passes over the whole result, which pays only with this many entries for each row of it.
# With as many for each column, the columns need no grouping either.
_ENTRIES_PER_COLUMN = 8


@kernel()
def _scatter_vector(lo: int, hi: int, indptr: Ids, slots: Ids, values: Flat, dense: Flat, out: FlatOut) -> None:
    for row in range(lo, hi):
        factor = dense[row]
        for entry in range(indptr[row], indptr[row + 1]):
            out[slots[entry]] = fma(values[entry], factor, out[slots[entry]])


def _groups(indices: Buffer, columns: int, shared: dict[str, Any]) -> Any:
    if "groups" not in shared:
        shared["groups"] = group(indices, columns)
    return shared["groups"]


def _without_empty_rows(indptrs: Sequence[Buffer]) -> tuple[Buffer, Sequence[Buffer]]:
    """The rows in which any of several CSR matrices has entries, and each one's indptr over just those."""
    total = functools.reduce(np.add, indptrs)
    kept = np.flatnonzero(np.append(total[1:] != total[:-1], True))
    return kept[:-1], [indptr[kept] for indptr in indptrs]


def _sum_blocks(
    matrix: tuple[Buffer, ...], columns: int, dense: Buffer, distinct: Buffer | None, blocks: int, paired: bool
) -> tuple[Buffer, Buffer]:
    """Each sum carries on from one block of rows to the next."""
    indptr, slots, values = matrix
    cuts = [len(dense) * block // blocks for block in range(blocks + 1)]
    spans = [slice(indptr[first], indptr[last]) for first, last in itertools.pairwise(cuts)]
    cursors, starts = zip(*[count_digits(slots[span], 0, -1, columns) for span in spans], strict=True)
    distinct, indptrs = _without_empty_rows(starts) if distinct is None else (distinct, starts)
    out = empty((len(distinct), *dense.shape[1:]), dense.dtype)
    for block, span in enumerate(spans):
        first, last = cuts[block : block + 2]
        entries = move_by_slot(slots[span], cursors[block], indptr[first : last + 1] - span.start, values[span], paired)
        multiply_into(out, (indptrs[block], *entries), dense[first:last], block > 0, paired)
    return distinct, out


def csr_transposed_dot(
    indptr: Buffer, indices: Buffer, values: Buffer, columns: int, dense: Buffer, shared: dict[str, Any]
) -> tuple[Buffer, Buffer]:
    """`csr.T @ dense` as the columns that hold entries and a row for each.

    `shared` passes the grouping on to other products with the same matrix.
    """
    is_half = dense.dtype == np.float16  # its sums must not be stored before they are complete
    if row_width(dense) == 1 and not is_half:
        distinct, slots = _groups(indices, columns, shared)
        out = zeros((len(distinct), *dense.shape[1:]), dense.dtype)
        _scatter_vector[dense.dtype](len(dense), 0, indptr, slots, values, dense, out)
        return distinct, out
    paired = dense.dtype == FLOAT32 and len(dense) < 2**31
    if "transposed" not in shared:
        distinct, slots = None, indices
        if columns * _ENTRIES_PER_COLUMN >= len(indices):
            distinct, slots = _groups(indices, columns, shared)
            columns = len(distinct)
        blocks = 0 if is_half else min(dense.nbytes // _BLOCK_BYTES, len(slots) // (_ENTRIES_PER_COLUMN * columns + 1))
        if blocks > 1:
            return _sum_blocks((indptr, slots, values), columns, dense, distinct, blocks, paired)
        cursors, starts = count_digits(slots, 0, -1, columns)
        if distinct is None:
            distinct, (starts,) = _without_empty_rows([starts])
        shared["transposed"] = distinct, (starts, *move_by_slot(slots, cursors, indptr, values, paired))
    distinct, transposed = shared["transposed"]
    out = empty((len(distinct), *dense.shape[1:]), dense.dtype)
    multiply_into(out, transposed, dense, False, paired)
    return distinct, out


def sum_by_position(positions: Buffer, limit: int, rows: Buffer, scales: Buffer | None = None) -> tuple[Buffer, Buffer]:
    """The distinct `positions` in order, and for each the sum of its `rows`, each times its one of any `scales`."""
    distinct, starts, sources, moved = order_by_id(
        positions, limit, empty((0,), rows.dtype) if scales is None else scales
    )
    return distinct, csr_dot(starts, sources, moved, rows)
