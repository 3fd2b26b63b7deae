"""Summing the terms of each distinct row of a table, from sorted entries and in an order that only the batch decides.

An id may fill the batch, so every *span* of keys that has a single position is summed first, and then every span of
such spans. The team of a row adds the entries and the spans at the two ends of its run, and the long spans between.
"""

import contextlib
from collections.abc import Iterator, Sequence

from nbtensor_ops.codegen.entries import Entries, written_out
from nbtensor_ops.codegen.row_steps import Sum
from nbtensor_ops.cuda.generated.columns import Columns
from nbtensor_ops.cuda.generated.parts import PartSource, derived
from nbtensor_ops.cuda.generated.recording import DeviceRecording
from nbtensor_ops.cuda.generated.sorting import ENTRY_BITS, Sorted, run_end
from nbtensor_ops.cuda.language import split
from nbtensor_ops.language import inline
from nbtensor_ops.recording import DType

# For each sum, a variable for each column that the thread holds.
Held = dict[Sum, list[str]]


@inline
def whole_spans(first: int, stop: int, span: int) -> tuple[int, int]:
    """Where the aligned spans within a range start and stop. With none, both are one place in the range."""
    start = min(split(first + span - 1, span)[0] * span, stop)
    return start, max(split(stop, span)[0] * span, start)


def _span_counts(count: int, span: int) -> tuple[int, int]:
    return count // span, count // span**2


class RowSums:
    """Records the sums of spans, and writes the statements that complete the `sums` of a row."""

    def __init__(
        self, recording: DeviceRecording, entries: Sorted, sums: Sequence[Sum], columns: Columns, dtype: DType
    ) -> None:
        self._entries, self._sums, self._columns = entries, sums, columns
        self._span, self._row_size = recording.device.span // 2, len(sums) * columns.width
        self._levels = [recording.row_for_each(self._span**k, entries.size, self._row_size, dtype) for k in (1, 2)]
        for level, count in enumerate(derived(_span_counts, entries.size, self._span)):
            source = PartSource("sum_spans", dtype)
            self._sum_span(source, level)
            recording.add(source.part(count, columns.lanes))

    def _start(self, source: PartSource) -> str:
        """Gives the name of the keys."""
        source.line(f"i, lane = split(task, {self._columns.lanes})")
        source.line(f"at = {source.number('at', self._entries.at)}")
        return source.buffer("keys", self._entries.keys)

    def _zeros(self, source: PartSource, model: str) -> Held:
        held = range(self._columns.held)
        return {total: [source.let("sum", f"element({model}, 0)") for _ in held] for total in self._sums}

    def _add_terms(self, source: PartSource, entries: Entries, held: Held, columns: Sequence[str]) -> None:
        rows = self._entries.rows.get(entries)
        row = "entry" if rows is None else source.let("row", f"{source.buffer('rows', rows)}[entry]")
        for total, names in held.items():
            for term in [term for term in total.terms if term.entries == entries]:
                own = f"split({row}, {source.number('repeat', term.repeat)})[0]" if term.repeat > 1 else row
                start, scale = source.let("start", f"{own} * {self._columns.width}"), None
                if term.scales:
                    value = source.let("value", f"{source.buffer('values', term.scales.values)}[entry]")
                    scale = source.let("scale", written_out(source, term.scales.formula, value))
                for name, column in zip(names, columns, strict=True):
                    piece = f"{source.buffer('terms', term.rows)}[{start} + {column}]"
                    source.line(f"{name} = {f'fma({scale}, {piece}, {name})' if scale else f'{name} + {piece}'}")

    def _add_entry(self, source: PartSource, held: Held, columns: Sequence[str]) -> None:
        """Add the terms of the key at `place`."""
        source.line(f"entry = {source.buffer('keys', self._entries.keys)}[at + place] & {2**ENTRY_BITS - 1}")
        (first, _), *later = self._entries.firsts.items()
        for number, (entries, start) in enumerate(reversed(later)):
            with source.block(f"{'elif' if number else 'if'} entry >= {(name := source.number('first', start))}"):
                source.line(f"entry -= {name}")
                self._add_terms(source, entries, held, columns)
        with source.block("else") if later else contextlib.nullcontext():
            self._add_terms(source, first, held, columns)

    def _elements(self, held: Held, columns: Sequence[str], row: str) -> Iterator[tuple[int, str, str]]:
        """The number of each held column, its variable, and its index in the sums of the span `row`."""
        for number, names in enumerate(held.values()):
            for k, (name, column) in enumerate(zip(names, columns, strict=True)):
                yield k, name, f"{row} * {self._row_size} + {number * self._columns.width} + {column}"

    def _add_span(self, source: PartSource, level: int, held: Held, columns: Sequence[str]) -> None:
        """Add the sums of the span `place`."""
        for _, name, index in self._elements(held, columns, "place"):
            source.line(f"{name} = {name} + {source.buffer('spans', self._levels[level])}[{index}]")

    def _sum_span(self, source: PartSource, level: int) -> None:
        keys, span, length = self._start(source), self._span, self._span ** (level + 1)
        out = source.buffer("out", self._levels[level], True)
        source.line(f"position = {keys}[at + i * {length}] >> {ENTRY_BITS}")
        with source.block(f"if position < 0 or {keys}[at + i * {length} + {length - 1}] >> {ENTRY_BITS} != position"):
            source.line("return")
        with self._columns.rounds(source) as columns:
            held = self._zeros(source, out)
            with source.block(f"for place in strided(i * {span}, i * {span} + {span}, 1)"):
                if level:
                    self._add_span(source, 0, held, columns)
                else:
                    self._add_entry(source, held, columns)
            for k, name, index in self._elements(held, columns, "i"):
                with self._columns.own(source, k):
                    source.line(f"{out}[{index}] = {name}")

    def find_row(self, source: PartSource) -> None:
        """There is a team for each key. That of a row's first key goes on, and has its `position`."""
        keys, count = self._start(source), source.number("count", self._entries.size)
        source.line(f"position = {keys}[at + i] >> {ENTRY_BITS}")
        with source.block(f"if position < 0 or (i > 0 and {keys}[at + i - 1] >> {ENTRY_BITS} == position)"):
            source.line("return")
        source.line(f"stop = {source.use(run_end)}({keys}, at + i, at + {count}) - at")
        source.line(f"left, right = {source.use(whole_spans)}(i, stop, {self._span})")
        source.line(f"first_span, stop_span = split(left, {self._span})[0], split(right, {self._span})[0]")
        source.line(f"left_span, right_span = {source.use(whole_spans)}(first_span, stop_span, {self._span})")

    @contextlib.contextmanager
    def _around(self, source: PartSource, first: str, left: str, right: str, stop: str) -> Iterator[None]:
        """Open a loop of `place` from `first` to `stop` that leaves out the range from `left` to `right`."""
        with source.block(f"for turn in strided({first}, {stop} - ({right} - {left}), 1)"):
            source.line(f"place = where(turn < {left}, turn, turn + {right} - {left})")
            yield

    def sum_row(self, source: PartSource, columns: Sequence[str]) -> Held:
        """The sums of the row that was found, in `columns`."""
        model = source.buffer("spans", self._levels[0])
        held, totals = self._zeros(source, model), self._zeros(source, model)
        pairs = [pair for total in self._sums for pair in zip(totals[total], held[total], strict=True)]
        with self._around(source, "i", "left", "right", "stop"):
            self._add_entry(source, held, columns)
        with self._around(source, "first_span", "left_span", "right_span", "stop_span"):
            self._add_span(source, 0, held, columns)
        long_spans = f"split(left_span, {self._span})[0], split(right_span, {self._span})[0]"
        with source.block(f"for place in strided({long_spans}, 1)"):
            self._add_span(source, 1, held, columns)
            for total, name in pairs:
                source.line(f"{total}, {name} = settle({total}, {name})")
        for total, name in pairs:
            source.line(f"{name} = {total} + {name}")
        return held
