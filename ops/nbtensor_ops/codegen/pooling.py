"""Products of one sparse batch with several tables, in one kernel whose widths are literals."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtensor_ops.codegen.bound import BoundSource, read, write
from nbtensor_ops.codegen.entries import OWN, Entries, Scales, written_out
from nbtensor_ops.cpu.sparse.products import _CACHED_ELEMENTS, row_at
from nbtensor_ops.kernel import grain_for
from nbtensor_ops.recording import Place, Recording
from nbtensor_ops.simd import LANES
from nbtensor_ops.summation import TERMS_PER_BLOCK, settle

# The sums of a pass over a row's entries stay in registers, and AVX2 holds this many beside the operands.
_STRIP_BYTES = 256
_BYTES_AHEAD, _MOST_ENTRIES_AHEAD = 4096, 64


class Pooling(NamedTuple):
    """Each row of `out` is the sum of a `formula` of its entries' rows of `table`, times their `scales`."""

    out: Place
    table: Place
    scales: Scales
    formula: Any = OWN

    @property
    def width(self) -> int:
        """The number of elements in a row."""
        return math.prod(self.table.shape[1:])


class _Columns(NamedTuple):
    """`size` columns of a product, from the one that the text `first` gives."""

    pooling: Pooling
    first: str
    size: int

    @property
    def room(self) -> int:
        """The bytes of vector registers that their sums take."""
        return 0 if self.size == 1 else -(-self.size // LANES) * LANES * self.pooling.out.dtype.itemsize


class _Piece(NamedTuple):
    """A variable that holds the sums of one vector of columns, or with no `lanes`, of one column."""

    columns: _Columns
    offset: int
    lanes: str | None
    name: str


def _pieces(source: BoundSource, parts: Sequence[_Columns]) -> list[_Piece]:
    pieces = []
    for part in parts:
        out = source.buffer("out", part.pooling.out, True)
        for offset in range(0, part.size, LANES):
            lanes = None if part.size - offset == 1 else str(min(part.size - offset, LANES))
            pieces.append(_Piece(part, offset, lanes, source.let("sum", f"{'splat' if lanes else 'scalar'}({out}, 0)")))
    return pieces


def _add_entry(source: BoundSource, entries: Entries, parts: Sequence[_Columns], pieces: Sequence[_Piece]) -> None:
    positions, room = source.buffer("positions", entries.positions), sum(part.room for part in parts)
    ahead = min(_BYTES_AHEAD // max(room, 1), _MOST_ENTRIES_AHEAD)
    source.line(f"position, later = {positions}[entry], {positions}[min(entry + {ahead}, len({positions}) - 1)]")
    for table, first, count, width in {(x.pooling.table, x.first, x.size, x.pooling.width): 0 for x in parts}:
        if table.size > _CACHED_ELEMENTS:
            source.prefetch(source.buffer("table", table), f"later * {width} + {first}", count, width)
    if entries.has_padding:
        with source.block("if position < 0"):
            source.line("continue")
    factors = {
        scales: source.let(
            "scale", written_out(source, scales.formula, f"{source.buffer('values', scales.values)}[entry]")
        )
        for scales in dict.fromkeys(part.pooling.scales for part in parts)
    }
    for (pooling, first, _), offset, lanes, name in pieces:
        at = f"position * {pooling.width} + {first} + {offset}"
        own = source.let("x", read(source.buffer("table", pooling.table), at, lanes))
        source.line(f"{name} = fma({factors[pooling.scales]}, {written_out(source, pooling.formula, own)}, {name})")


def _sum_columns(source: BoundSource, entries: Entries, parts: Sequence[_Columns]) -> None:
    """One pass over the entries of `row`. The total of a long row's earlier blocks waits in the output."""
    pieces = _pieces(source, parts)
    places = [
        (source.buffer("out", pooling.out, True), f"row * {pooling.width} + {first} + {offset}", lanes)
        for (pooling, first, _), offset, lanes, _ in pieces
    ]
    source.line("first = start")
    with source.block("while True"):
        with source.block(f"for entry in range(first, min(first + {TERMS_PER_BLOCK}, stop))"):
            _add_entry(source, entries, parts, pieces)
        with source.block(f"if stop - start <= {TERMS_PER_BLOCK}"):
            for piece, place in zip(pieces, places, strict=True):
                source.line(write(*place, piece.name))
            source.line("break")
        for piece, place in zip(pieces, places, strict=True):
            earlier = f"where(first > start, {read(*place)}, like({piece.name}, 0))"
            source.line(
                f"{(total := source.fresh('total'))}, {piece.name} = {source.use(settle)}({earlier}, {piece.name})"
            )
            source.line(write(*place, total))
        source.line(f"first += {TERMS_PER_BLOCK}")
        with source.block("if first >= stop"):
            source.line("break")


def record_poolings(recording: Recording, entries: Entries, poolings: Sequence[Pooling]) -> None:
    """Record the `poolings`, which have one dtype, of `entries` that have an `indptr`."""
    assert entries.indptr is not None
    source = BoundSource("pool_rows", poolings[0].out.dtype)
    strip, indptr = _STRIP_BYTES // source.dtype.itemsize, source.buffer("indptr", entries.indptr)
    passes: list[list[_Columns]] = []
    with source.block(f"for row in range({source.use(row_at)}({indptr}, lo), {source.use(row_at)}({indptr}, hi))"):
        source.line(f"start, stop = {indptr}[row], {indptr}[row + 1]")
        for pooling in poolings:
            looped = (pooling.width - 1) // strip * strip
            if looped:
                with source.block(f"for column in range(0, {looped}, {strip})"):
                    _sum_columns(source, entries, [_Columns(pooling, "column", strip)])
            rest = _Columns(pooling, str(looped), pooling.width - looped)
            if passes and sum(part.room for part in (*passes[-1], rest)) <= _STRIP_BYTES:
                passes[-1].append(rest)
            else:
                passes.append([rest])
        for parts in passes:
            _sum_columns(source, entries, parts)
    grain = grain_for(sum(pooling.width for pooling in poolings) // 4 + 8)
    source.launch(recording, entries.positions.size + entries.indptr.size + -1, grain)  # a `Late` only adds
