"""Dealing the ids of a batch into buckets, so that one thread meets all the entries of a row, in the batch's order.

Each chunk of the batch is sorted by bucket within its own range, so the threads share nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbtensor_ops.codegen.bound import BoundSource
from nbtensor_ops.codegen.entries import Entries
from nbtensor_ops.cpu.lookup.indexing import lower_bound
from nbtensor_ops.kernel import INT64
from nbtensor_ops.language import inline
from nbtensor_ops.launcher import get_num_threads
from nbtensor_ops.recording import Count, Late, Place, Recording

# The rows of a table and of a batch are numbered in int32.
MOST_ROWS = 2**31 - 1
# So many entries beyond the last may be read, for prefetching.
ENTRIES_AHEAD = 4
# Between the cursors of two chunks, whose threads would otherwise fight over a cache line.
CURSOR_GAP = 64
_ENTRIES_PER_CHUNK = 4096
_CHUNKS_PER_THREAD, _MOST_CHUNKS = 4, 32


class Buckets(NamedTuple):
    """How entries are dealt: `total` of them, about `size` to a bucket, and 2**`shift` neighbouring rows together."""

    total: Count
    size: int
    shift: int

    def number(self, source: BoundSource) -> str:
        """The text of their number."""
        return f"{source.number('total', self.total)} // {source.number('size', self.size)} + 1"


class Dealt(NamedTuple):
    """`size` entries by chunk and bucket. `pairs` has the position and the batch's row of each.

    `starts` and `stops` have an element for each bucket of each chunk. `values` goes by the address of the original.
    """

    pairs: Place
    starts: Place
    stops: Place
    values: dict[Late, Place]
    size: Count
    most_chunks: int

    def chunks(self, source: BoundSource) -> str:
        """The text of the number of chunks."""
        count, most = source.number("count", self.size), source.number("most", self.most_chunks)
        return f"min({count} // {_ENTRIES_PER_CHUNK} + 1, {most})"

    def release(self, recording: Recording) -> None:
        """Give back its temporaries."""
        recording.release(self.pairs, self.starts, self.stops, *self.values.values())


@inline
def parts_in(lo: int, hi: int, size: int, parts: int) -> tuple[int, int]:
    """The range of those of `parts` equal parts of `range(size)` that have their middles between `lo` and `hi`."""
    return (lo * parts + size // 2) // size, (hi * parts + size // 2) // size


def _for_each_entry(source: BoundSource, entries: Entries, stop: str, statements: Sequence[str]) -> None:
    with source.block(f"for entry in range(start, {stop})"):
        source.line(f"position = {source.buffer('positions', entries.positions)}[entry]")
        if entries.has_padding:
            with source.block("if position < 0"):
                source.line("continue")
        source.line("cursor = first + (((position >> shift) * 0x9E3779B1 & 0xFFFFFFFF) * buckets >> 32)")
        for statement in statements:
            source.line(statement)


def _room_for(recording: Recording, count: Count, values: Sequence[Place], buckets: Buckets) -> Dealt:
    chunks = min(_CHUNKS_PER_THREAD * get_num_threads(), _MOST_CHUNKS)
    cursors = -(-chunks // buckets.size) * buckets.total + chunks * (1 + CURSOR_GAP)  # a `Late` cannot be divided
    pairs = recording.temporary((count + ENTRIES_AHEAD, 2), np.dtype("int32"))
    starts, stops = recording.temporary((cursors,), INT64), recording.temporary((cursors,), INT64)
    moved = {place.address: recording.temporary((count,), place.dtype) for place in values}
    return Dealt(pairs, starts, stops, moved, count, chunks)


def deal(recording: Recording, entries: Entries, values: Sequence[Place], buckets: Buckets) -> Dealt:
    """Record the sorting of `entries`, each with its element of each of `values`."""
    source, dealt = BoundSource("deal_entries", INT64), _room_for(recording, entries.positions.size, values, buckets)
    pairs = source.buffer("pairs", dealt.pairs, True)
    starts, stops = source.buffer("starts", dealt.starts, True), source.buffer("stops", dealt.stops, True)
    moves = [f"at = {stops}[cursor]", f"{stops}[cursor] = at + 1", f"{pairs}[2 * at] = position"]
    moves.append(f"{pairs}[2 * at + 1] = {'entry' if entries.indptr is None else 'row'}")
    for place in values:
        moved = source.buffer("moved", dealt.values[place.address], True)
        moves.append(f"{moved}[at] = {source.buffer('values', place)}[entry]")
    source.line(f"count, chunks = {source.number('count', dealt.size)}, {dealt.chunks(source)}")
    source.line(f"buckets, shift = {buckets.number(source)}, {source.number('shift', buckets.shift)}")
    source.line(f"lo, hi = {source.use(parts_in)}(lo, hi, count + 1, chunks)")
    with source.block("for chunk in range(lo, hi)"):
        source.line("start, stop = count * chunk // chunks, count * (chunk + 1) // chunks")
        source.line(f"first, at = chunk * (buckets + {CURSOR_GAP}), start")
        with source.block("for cursor in range(first, first + buckets)"):
            source.line(f"{stops}[cursor] = 0")
        _for_each_entry(source, entries, "stop", [f"{stops}[cursor] += 1"])
        with source.block("for cursor in range(first, first + buckets)"):
            source.line(f"{starts}[cursor], {stops}[cursor], at = at, at, at + {stops}[cursor]")
        if entries.indptr is None:
            _for_each_entry(source, entries, "stop", moves)
        else:
            indptr = source.buffer("indptr", entries.indptr)
            source.line(f"row = {source.use(lower_bound)}({indptr}, 0, len({indptr}), start + 1) - 1")
            with source.block("while start < stop"):
                _for_each_entry(source, entries, f"min({indptr}[row + 1], stop)", moves)
                source.line(f"start, row = {indptr}[row + 1], row + 1")
    source.launch(recording, dealt.size + 1, _ENTRIES_PER_CHUNK)  # one more, so that no entries get bounds too
    return dealt
