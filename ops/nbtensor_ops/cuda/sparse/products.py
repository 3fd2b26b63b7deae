"""Sparse products on the three CSR buffers, with one owner for each output and no atomics.

Under skewed ids one row can hold most entries. So the entries are cut into spans of a fixed length,
and those again into spans of spans. A span that lies within one row is summed ahead, in parallel;
a row then adds its loose entries and its spans.
"""

from typing import Any

from nbtensor_ops.cuda.inner_products import inner_product
from nbtensor_ops.cuda.kernel import DTYPES, kernel, pack_for, packed, team_for
from nbtensor_ops.cuda.language import (
    Ids,
    Packs,
    PacksOut,
    WidePacks,
    WidePacksOut,
    WorkingFlat,
    WorkingFlatOut,
    WorkingPacks,
    WorkingPacksOut,
    computed_as,
    element,
    fold,
    lane_in,
    own_tasks,
    replaced,
    split,
    strided,
    team_tasks,
)
from nbtensor_ops.cuda.lookup.grouping import entries_in_order, runs_of
from nbtensor_ops.cuda.memory import arange, empty, row_width
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.runtime.device import current
from nbtensor_ops.cuda.sparse.patterns import row_of
from nbtensor_ops.dtypes import BFLOAT16, working_dtype
from nbtensor_ops.formulas import add
from nbtensor_ops.language import inline
from nbtensor_ops.maths import fma
from nbtensor_ops.summation import settle

_TABLES = [*packed(DTYPES), (BFLOAT16, 1)]


@inline
def _plus_entries(total: Any, entries: range, terms: Any, width: int, column: int) -> Any:
    """`terms` is the indices, the values, whether there are values, and the dense operand."""
    indices, values, has_values, dense = terms
    for entry in entries:
        value, pack = values[entry] if has_values else element(values, 1), dense[indices[entry] * width + column]
        for k in range(len(total)):
            total = replaced(total, k, fma(value, pack[k], total[k]))
    return total


@inline
def _plus_sums(total: Any, spans: range, sums: WidePacks, width: int, column: int) -> Any:
    for span in spans:
        pack = sums[span * width + column]
        for k in range(len(total)):
            total = replaced(total, k, total[k] + pack[k])
    return total


@inline
def _plus_long_sums(total: Any, spans: range, sums: WidePacks, width: int, column: int) -> Any:
    """`_plus_sums` for the spans of spans, of which a row may have any number."""
    lost = element(sums, 0)
    for span in spans:
        pack = sums[span * width + column]
        for k in range(len(total)):
            settled, rest = settle(total[k], lost[k] + pack[k])
            total, lost = replaced(total, k, settled), replaced(lost, k, rest)
    return total


@inline
def _is_within_row(indptr: Ids, rows: int, start: int, length: int) -> bool:
    return indptr[row_of(indptr, rows, start) + 1] >= start + length


@inline
def _whole_spans(start: int, stop: int, span: int) -> tuple[int, int, int, int]:
    """The spans within [start, stop), then where the loose items before them end and those after begin."""
    first, last = split(start + span - 1, span)[0], split(stop, span)[0]
    return (first, last, first * span, last * span) if first < last else (0, 0, stop, stop)


@kernel(_TABLES)
def _sum_spans(
    tasks: int, indptr: Ids, rows: int, indices: Ids, values: WorkingFlat, has_values: int, dense: Packs,
    width: int, span: int, sums: WidePacksOut,
) -> None:  # fmt: skip
    for task in own_tasks(tasks):
        i, column = split(task, width)
        if _is_within_row(indptr, rows, i * span, span):
            terms = (indices, values, has_values, dense)
            sums[task] = _plus_entries(element(sums, 0), strided(i * span, i * span + span, 1), terms, width, column)


@kernel(packed(dict.fromkeys(map(computed_as, DTYPES))))
def _sum_long_spans(tasks: int, indptr: Ids, rows: int, sums: Packs, width: int, span: int, out: PacksOut) -> None:
    for task in own_tasks(tasks):
        i, column = split(task, width)
        if _is_within_row(indptr, rows, i * span * span, span * span):
            out[task] = _plus_sums(element(out, 0), strided(i * span, i * span + span, 1), sums, width, column)


@kernel(_TABLES)
def _sum_rows(
    tasks: int, lanes: int, indptr: Ids, indices: Ids, values: WorkingFlat, has_values: int, dense: Packs,
    width: int, span: int, sums: WidePacks, long_sums: WidePacks, out: WorkingPacksOut,
) -> None:  # fmt: skip
    lane, terms = lane_in(lanes), (indices, values, has_values, dense)
    for task in team_tasks(tasks, lanes):
        row, column = split(task, width)
        start, stop = indptr[row], indptr[row + 1]
        first, last, head_end, tail_start = _whole_spans(start, stop, span)
        total = _plus_entries(element(out, 0), strided(start + lane, head_end, lanes), terms, width, column)
        if first < last:
            first_long, last_long, before_long, after_long = _whole_spans(first, last, span)
            total = _plus_sums(total, strided(first + lane, before_long, lanes), sums, width, column)
            total = _plus_long_sums(total, strided(first_long + lane, last_long, lanes), long_sums, width, column)
            total = _plus_sums(total, strided(after_long + lane, last, lanes), sums, width, column)
            total = _plus_entries(total, strided(tail_start + lane, stop, lanes), terms, width, column)
        for k in range(len(total)):
            total = replaced(total, k, fold(add, total[k], lanes))
        if lane == 0:
            out[task] = total


def csr_dot(indptr: Buffer, indices: Buffer, values: Buffer, dense: Buffer) -> Buffer:
    """`csr @ dense`. The columns of a row need not be sorted or distinct. Empty `values` stand for ones."""
    rows, device, wide = len(indptr) - 1, current(), computed_as(dense.dtype)
    columns, span = row_width(dense), device.span
    pack, spans = pack_for(columns, dense), indices.size // span
    width, terms = columns // pack, (indices, values, values.size > 0, dense)
    sums, long_sums = empty((spans, columns), wide), empty((spans // span, columns), wide)
    _sum_spans[dense.dtype, pack](spans * width, indptr, rows, *terms, width, span, sums)
    _sum_long_spans[wide, pack](spans // span * width, indptr, rows, sums, width, span, long_sums)
    # Neighbouring threads take neighbouring columns, or neighbouring entries if there are no columns to share.
    lanes = min(team_for(indices.size // max(rows, 1)), device.warp) if width == 1 else 1
    out = empty((rows, *dense.shape[1:]), working_dtype(dense.dtype))
    _sum_rows[dense.dtype, pack](rows * width, lanes, indptr, *terms, width, span, sums, long_sums, out)
    return out


def csr_transposed_dot(
    indptr: Buffer,
    indices: Buffer,
    values: Buffer,
    columns: int,
    dense: Buffer,
    shared: dict[str, Any],
    repeats: bool = False,
) -> tuple[Buffer, Buffer]:
    """`csr.T @ dense` as the columns that hold entries and a row for each.

    `shared` passes the grouping on to other products with the same matrix. With `repeats`, a row may name a column
    several times, which changes nothing here.
    """
    if "columns" not in shared:
        runs = runs_of(indices, columns)
        shared["columns"] = runs.distinct, (runs.starts, *entries_in_order(runs.order, indptr, values))
    distinct, transposed = shared["columns"]
    return distinct, csr_dot(*transposed, dense)  # type: ignore[call-arg]


def sum_by_position(positions: Buffer, limit: int, rows: Buffer, scales: Buffer | None = None) -> tuple[Buffer, Buffer]:
    """The distinct `positions` in order, and for each the sum of its `rows`, each times its one of any `scales`."""
    if scales is not None:
        return csr_transposed_dot(arange(len(positions) + 1), positions, scales, limit, rows, {})
    runs = runs_of(positions, limit)
    return runs.distinct, csr_dot(runs.starts, runs.order, empty((0,), rows.dtype), rows)


@kernel(_TABLES)
def _sampled_dot(
    tasks: int, lanes: int, indptr: Ids, rows: int, indices: Ids, a: WorkingPacks, b: Packs, width: int,
    out: WorkingFlatOut,
) -> None:  # fmt: skip
    for entry in team_tasks(tasks, lanes):
        a_start, b_start = row_of(indptr, rows, entry) * width, indices[entry] * width
        total = inner_product(element(out, 0), a, a_start, b, b_start, width, lanes)
        if lane_in(lanes) == 0:
            out[entry] = total


def sampled_dot(indptr: Buffer, indices: Buffer, a: Buffer, b: Buffer) -> Buffer:
    """The entries of `a @ b.T` on a CSR pattern."""
    out, pack = empty(indices.shape, a.dtype), pack_for(row_width(a), a, b)
    width = row_width(a) // pack
    _sampled_dot[b.dtype, pack](len(indices), team_for(width), indptr, len(a), indices, a, b, width, out)
    return out
