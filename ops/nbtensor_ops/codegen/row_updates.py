"""Lazy updates of tables from the terms of their gradients, which are never stored.

The entries are dealt into buckets. A thread sums the terms of a bucket's distinct rows on its stack, and then applies
the rule to those rows. Each sum takes its terms in the order of the batch.
"""

import math
from collections.abc import Sequence
from typing import Any

from nbtensor_ops import update_rules
from nbtensor_ops.codegen.bound import CACHE_LINE, BoundSource
from nbtensor_ops.codegen.buckets import CURSOR_GAP, MOST_ROWS, Buckets, Dealt, deal, parts_in
from nbtensor_ops.codegen.entries import Entries
from nbtensor_ops.codegen.row_steps import RowUpdate, TableWriter, padded, sums_in
from nbtensor_ops.codegen.slots import SUM_BYTES, Slots, slots_for
from nbtensor_ops.cpu import updates as stored_updates
from nbtensor_ops.cpu.lookup.grouping import NO_IDS
from nbtensor_ops.dtypes import computing_dtype
from nbtensor_ops.kernel import grain_for
from nbtensor_ops.recording import DType, Place, Recording
from nbtensor_ops.summation import TERMS_PER_BLOCK

_FEWEST_SLOTS = 4
# A table with fewer blocks of neighbouring rows would fill the buckets unevenly.
_FEWEST_BLOCKS = 512
# Each lengthens the kernel, and the time that it takes to compile.
_MOST_TERMS = 8
_BYTES_AHEAD, _MOST_SLOTS_AHEAD = 1024, 32


def _terms(gradient: Any) -> list[Any]:
    return [term for total in sums_in(gradient) for term in total.terms]


def _slot_bytes(gradient: Any, shape: Sequence[int], dtype: DType) -> int:
    return len(sums_in(gradient)) * padded(math.prod(shape[1:])) * computing_dtype(dtype).itemsize


def _fit(term_count: int, slot_bytes: int) -> bool:
    return term_count <= _MOST_TERMS and slot_bytes * _FEWEST_SLOTS <= SUM_BYTES


def can_fuse(gradient: Any, shape: Sequence[int], dtype: DType) -> bool:
    """Whether a `RowUpdate` may have this gradient for a weight of `shape` and `dtype`."""
    are_alike = len({frozenset(term.entries for term in total.terms) for total in sums_in(gradient)}) == 1
    return are_alike and shape[0] <= MOST_ROWS and _fit(len(_terms(gradient)), _slot_bytes(gradient, shape, dtype))


def _sum_entry(
    source: BoundSource, tables: Sequence[TableWriter], entries: Entries, dealt: Dealt, slots: Slots
) -> None:
    """Find a slot for `entry`, and add its terms. If none is free, the entry is left for another round."""
    pairs = source.buffer("pairs", dealt.pairs, True)
    source.line(f"position, row = {pairs}[2 * entry], {pairs}[2 * entry + 1]")
    slots.find()
    with source.block(f"if used > {slots.most}"):
        source.line(f"{pairs}[2 * left], {pairs}[2 * left + 1] = position, row")
        for values in [source.buffer("values", place, True) for place in dealt.values.values()]:
            source.line(f"{values}[left] = {values}[entry]")
        source.line(f"used, left, is_unfinished = {slots.most}, left + 1, True")
        source.line("continue")
    slots.take()
    source.line("later = position")  # the memory is idle now; `step` asks again for what the processor drops
    for table in tables:
        table.prefetch_rows()
        table.add_terms(entries, dealt)


def _sum_bucket(
    source: BoundSource, tables: Sequence[TableWriter], entries: Entries, dealt: Dealt, slots: Slots
) -> None:
    """Add the terms of those of `entries` that are in `bucket`, in blocks that ignore where the chunks end."""
    starts, stops = source.buffer("starts", dealt.starts), source.buffer("stops", dealt.stops, True)
    with source.block(f"for chunk in range({dealt.chunks(source)})"):
        source.line(f"cursor = chunk * (buckets + {CURSOR_GAP}) + bucket")
        source.line(f"start = left = {starts}[cursor]")
        with source.block(f"while start < {stops}[cursor]"):
            with source.block(f"if pending == {TERMS_PER_BLOCK}"):
                for table in tables:
                    table.settle(slots.in_use)
                source.line(f"pending, settled = 0, {slots.in_use}")
            source.line(f"stop = min({stops}[cursor], start + {TERMS_PER_BLOCK} - pending)")
            with source.block("for entry in range(start, stop)"):
                _sum_entry(source, tables, entries, dealt, slots)
            source.line("start, pending = stop, pending + stop - start")
        source.line(f"{stops}[cursor] = left")


def _step_rows(source: BoundSource, tables: Sequence[TableWriter], slots: Slots, ahead: int) -> None:
    with source.block(f"for number in range(1, min({ahead}, used) + 1)"):
        source.line(f"later = {slots.position_of('number')}")
        for table in tables:
            table.prefetch_rows()
    with source.block("for number in range(1, used + 1)"):
        source.line(f"slot, position = {slots.slot_of('number')}, {slots.position_of('number')}")
        source.line(f"later = {slots.position_of(f'min(number + {ahead}, used)')}")
        for table in tables:
            table.step()


def _group_bytes(updates: Sequence[RowUpdate]) -> int:
    return sum(_slot_bytes(x.gradient, x.weight.shape, x.weight.dtype) for x in updates)


def _shift(updates: Sequence[RowUpdate], slots: int) -> int:
    """Rows that share a cache line go to one thread. So do the wide rows of a large table that share page tables."""
    arrays = [array for update in updates for array in (update.weight, *update.states)]
    narrowest = min(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays)
    if narrowest > CACHE_LINE and arrays[0].shape[0] >= _FEWEST_BLOCKS * slots // 2:
        return (slots // 2 - 1).bit_length()
    return int((CACHE_LINE - 1) // narrowest).bit_length()


def record_row_updates(recording: Recording, updates: Sequence[RowUpdate]) -> None:
    """Record one of the groups that `in_groups` gives. No term may read an array that is updated."""
    dtype, slot_bytes = computing_dtype(updates[0].weight.dtype), _group_bytes(updates)
    kind, most_rows = slots_for(slot_bytes)
    terms = [term for update in updates for term in _terms(update.gradient)]
    values = {x.entries: {y.scales.values: 0 for y in terms if y.scales and y.entries == x.entries} for x in terms}
    buckets = Buckets(sum(entries.positions.size for entries in values), most_rows // 2, _shift(updates, most_rows))
    dealt = {entries: deal(recording, entries, [*own], buckets) for entries, own in values.items()}

    source = BoundSource("update_rows", dtype)
    slots = kind(source, most_rows, source.buffer("pairs", dealt[terms[0].entries].pairs, True))
    tables = [TableWriter(source, update, slots.count) for update in updates]
    source.line(f"buckets = {buckets.number(source)}")
    source.line(f"bucket, last = {source.use(parts_in)}(lo, hi, {source.number('total', buckets.total)}, buckets)")
    with source.block("while bucket < last"):
        source.line("used, pending, settled, is_unfinished = 0, 0, 0, False")
        with source.block("for cell in range(len(cells))"):
            source.line("cells[cell] = 0")
        for table in tables if slots.needs_zeros else ():
            table.clear(slots.count)
        for entries, own in dealt.items():
            _sum_bucket(source, tables, entries, own, slots)
        for table in tables:
            table.add_totals()
        _step_rows(source, tables, slots, min(max(_BYTES_AHEAD // slot_bytes, 2), _MOST_SLOTS_AHEAD))
        source.line("bucket += not is_unfinished")
    source.launch(recording, buckets.total, buckets.size)
    for own in dealt.values():
        own.release(recording)


def record_stored(recording: Recording, update: RowUpdate, values: Place, rows: Place | None) -> None:
    """Record an update from the `values` of a gradient, for some distinct `rows` or else for all."""
    rule, weight, states, hyper, _ = update
    numbers, width = [hyper.cell(at) for at in range(update_rules.STEP_NUMBERS)], weight.size // weight.shape[0]
    size, grain = weight.shape[0] if rows is None else rows.size, grain_for(2 * width + 16)
    arguments = NO_IDS if rows is None else rows, values.view((size, width)), weight
    if rows is None and rule is not update_rules.row_adagrad:
        size, grain = -(-weight.size // stored_updates._DENSE_SPAN), 16
    launch, others = stored_updates.step_kernel(rule, weight, states, numbers)
    recording.launch(launch, size, grain, *arguments, *others)


def in_groups(updates: Sequence[RowUpdate]) -> list[list[RowUpdate]]:
    """The updates that share a kernel, and the grouping of their entries."""
    groups: dict[Any, list[list[RowUpdate]]] = {}
    for update in updates:
        key = computing_dtype(update.weight.dtype), frozenset(term.entries for term in _terms(update.gradient))
        alike = groups.setdefault(key, [[]])
        joined = [*alike[-1], update]
        if _fit(sum(len(_terms(x.gradient)) for x in joined), _group_bytes(joined)):
            alike[-1] = joined
        else:
            alike.append([update])
    return [group for alike in groups.values() for group in alike]
