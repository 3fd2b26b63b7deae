"""Products of a sparse batch with tables. A warp takes a row of the batch, and shares its columns and its entries."""

from collections.abc import Sequence

from nbtensor_ops.codegen.entries import Entries, written_out
from nbtensor_ops.codegen.pooling import Pooling
from nbtensor_ops.cuda.generated.columns import Columns
from nbtensor_ops.cuda.generated.parts import PartSource
from nbtensor_ops.cuda.generated.recording import DeviceRecording
from nbtensor_ops.dtypes import computing_dtype
from nbtensor_ops.summation import TERMS_PER_BLOCK


def _add_entry(source: PartSource, entries: Entries, pooling: Pooling, sums: dict[str, str]) -> None:
    """Padding reads row 0 and adds nothing. With no branch, the loads of several entries overlap."""
    source.line(f"position = {source.buffer('positions', entries.positions)}[entry]")
    value = source.let("value", f"{source.buffer('values', pooling.scales.values)}[entry]")
    scale = source.let("scale", written_out(source, pooling.scales.formula, value))
    at = source.let("at", f"{'max(position, 0)' if entries.has_padding else 'position'} * {pooling.width}")
    for column, name in sums.items():
        own = source.let("x", f"{source.buffer('table', pooling.table)}[{at} + {column}]")
        added = f"fma({scale}, {written_out(source, pooling.formula, own)}, {name})"
        source.line(f"{name} = {f'where(position < 0, {name}, {added})' if entries.has_padding else added}")


def _record_pooling(recording: DeviceRecording, entries: Entries, pooling: Pooling) -> None:
    assert entries.indptr is not None
    source, warp = PartSource("pool_rows", computing_dtype(pooling.out.dtype)), recording.device.warp
    columns, indptr = Columns(pooling.width, warp), source.buffer("indptr", entries.indptr)
    out, slots = source.buffer("out", pooling.out, True), warp // columns.lanes
    source.line(f"row, lane = split(task, {warp})")
    source.line(f"lane, slot = split(lane, {slots})")
    source.line(f"start, stop = {indptr}[row], {indptr}[row + 1]")
    with columns.rounds(source) as held:
        sums = {column: source.let("sum", f"element({out}, 0)") for column in held}
        totals = {name: source.let("total", name) for name in sums.values()}
        with source.block(f"for first in strided(start + slot, stop, {slots * TERMS_PER_BLOCK})"):
            with source.block(f"for entry in strided(first, min(first + {slots * TERMS_PER_BLOCK}, stop), {slots})"):
                _add_entry(source, entries, pooling, sums)
            for name, total in totals.items():
                source.line(f"{total}, {name} = settle({total}, {name})")
        for k, (column, name) in enumerate(sums.items()):
            total = source.let("total", f"fold(add, {totals[name]}, {slots})")
            with source.block("if slot == 0"), columns.own(source, k):
                source.line(f"{out}[row * {pooling.width} + {column}] = {total}")
    recording.add(source.part(entries.indptr.size - 1, warp))


def record_poolings(recording: DeviceRecording, entries: Entries, poolings: Sequence[Pooling]) -> None:
    """Record the `poolings` of `entries` that have an `indptr`. They need nothing of each other, so share a launch."""
    for pooling in poolings:
        _record_pooling(recording, entries, pooling)
