"""What a fused update does with one table: summing the terms of each distinct row in a slot, and stepping the row."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from nbtensor_ops import formulas, update_rules
from nbtensor_ops.codegen.bound import BoundSource, read, write
from nbtensor_ops.codegen.buckets import ENTRIES_AHEAD, Dealt
from nbtensor_ops.codegen.entries import Entries, Scales, leaves_of, written_out
from nbtensor_ops.cpu.reductions import fold
from nbtensor_ops.language import Formula
from nbtensor_ops.recording import Place
from nbtensor_ops.rounding import rounding_for, unrounded
from nbtensor_ops.simd import LANES
from nbtensor_ops.summation import settle


class Term(NamedTuple):
    """Each entry adds its one of `rows`, times its one of any `scales`, to the table's row at its position.

    One of `rows` may serve `repeat` consecutive entries. That times their number must be below 2**32.
    """

    entries: Entries
    rows: Place
    scales: Scales | None = None
    repeat: int = 1


class Sum(NamedTuple):
    """The sum of some terms."""

    terms: tuple[Term, ...]


def sums_in(gradient: Any) -> list[Sum]:
    """The distinct sums in a gradient."""
    return [*dict.fromkeys(leaf for leaf in leaves_of(gradient) if type(leaf) is Sum)]


class RowUpdate(NamedTuple):
    """A step of `rule` on the rows that `gradient` has entries for. `hyper` holds the step's numbers as float64.

    The gradient is a `Sum`, or a formula of the weight and of sums that all have the same `Entries`.
    """

    rule: Formula
    weight: Place
    states: Sequence[Place]
    hyper: Place
    gradient: Any


def padded(width: int) -> int:
    """The room for a row of sums, which loads and stores in whole pieces."""
    return 1 << (width - 1).bit_length() if width < LANES else -(-width // LANES) * LANES


class TableWriter:
    """Writes the statements for one table. Its sums have so many `slots`, of which the first starts as zeros."""

    def __init__(self, source: BoundSource, update: RowUpdate, slots: int) -> None:
        self._source, self._update, self._width = source, update, math.prod(update.weight.shape[1:])
        self._stride = padded(self._width)
        self._lanes = None if self._width == 1 else str(min(self._stride, LANES))
        self._weight = source.buffer("weight", update.weight, True)
        self._states = [source.buffer("state", state, True) for state in update.states]
        hyper = source.buffer("hyper", update.hyper)
        numbers = [f"scalar({self._weight}, {hyper}[{at}])" for at in range(update_rules.HYPERPARAMETERS)]
        self._hyper = source.let("h", ", ".join(numbers))
        self._rounding = rounding_for(update.weight.dtype)
        if self._rounding is not unrounded:
            self._key = source.let("key", f"int({hyper}[{update_rules.HYPERPARAMETERS}])")
        room = f"stack({self._weight}, {slots * self._stride})"
        # The recent terms of each sum, and the total of its earlier blocks.
        self._sums = {x: (source.let("recent", room), source.let("total", room)) for x in sums_in(update.gradient)}
        self.clear(1)

    def clear(self, slots: int) -> None:
        """Zero the sums in the first `slots`."""
        for recent, _ in self._sums.values():
            with self._source.block(f"for j in range({slots * self._stride})"):
                self._source.line(f"{recent}[j] = 0")

    def _pieces(self) -> Iterator[str | None]:
        """Open a loop of `j` over a row, and yield the lanes of each piece."""
        width = self._width
        with self._source.block(f"for j in range(0, {width}, {LANES})"):
            yield self._lanes and (f"{width} - j" if width > LANES and width % LANES else str(min(width, LANES)))

    def prefetch_rows(self) -> None:
        """Start claiming the row `later` of the weight and of each state."""
        for name, array in zip([self._weight, *self._states], [self._update.weight, *self._update.states], strict=True):
            width = math.prod(array.shape[1:])
            self._source.prefetch(name, f"later * {width}", width, width, True)

    def _factors(self, term: Term, dealt: Dealt) -> tuple[str | None, str, str]:
        """The scale of `entry`, and the buffer and the start of its row."""
        source, scale = self._source, None
        rows, pairs = source.buffer("rows", term.rows), source.buffer("pairs", dealt.pairs, True)
        divided = f" * {source.number('inverse', 2**32 // term.repeat + 1)} >> 32" if term.repeat > 1 else ""
        if self._width > LANES:
            later = f"{pairs}[2 * entry + {2 * ENTRIES_AHEAD + 1}]{divided}"
            source.prefetch(rows, f"({later}) * {self._width}", self._width, self._width)
        if term.scales:
            values = source.buffer("values", dealt.values[term.scales.values.address], True)
            scale = source.let("scale", written_out(source, term.scales.formula, f"{values}[entry]"))
        return scale, rows, source.let("at", f"(row{divided}) * {self._width}")

    def add_terms(self, entries: Entries, dealt: Dealt) -> None:
        """Put into `slot` what the slot `old` holds, plus the terms of `entry`."""
        for total, (recent, _) in self._sums.items():
            factors = [self._factors(term, dealt) for term in total.terms if term.entries == entries]
            for lanes in self._pieces():
                value = read(recent, f"old * {self._stride} + j", self._lanes)
                for scale, rows, at in factors:
                    piece = read(rows, f"{at} + j", lanes)
                    value = f"fma({scale}, {piece}, {value})" if scale else f"{value} + {piece}"
                self._source.line(write(recent, f"slot * {self._stride} + j", self._lanes, value))

    def settle(self, in_use: str) -> None:
        """End a block of terms in the slots `in_use`, of which those below `settled` have totals already."""
        source = self._source
        for recent, total in self._sums.values():
            with source.block(f"for j in range(settled * {self._stride}, {in_use} * {self._stride})"):
                source.line(f"{total}[j] = 0")
            with source.block(f"for j in range({in_use} * {self._stride})"):
                source.line(f"{total}[j], {recent}[j] = {source.use(settle)}({total}[j], {recent}[j])")

    def add_totals(self) -> None:
        """Complete the sums."""
        for recent, total in self._sums.values():
            with self._source.block(f"for j in range(settled * {self._stride})"):
                self._source.line(f"{recent}[j] += {total}[j]")

    def _gradients(self) -> Iterator[tuple[str, str, str | None]]:
        """`_pieces`, each after the names of that piece of the weight and of the gradient."""

        def summed(total: Sum) -> str:
            return read(self._sums[total][0], f"slot * {self._stride} + j", self._lanes)

        for lanes in self._pieces():
            own = self._source.let("w", read(self._weight, f"position * {self._width} + j", lanes))
            yield own, self._source.let("g", written_out(self._source, self._update.gradient, own, summed)), lanes

    def _store_weight(self, lanes: str | None, new: str) -> None:
        at = f"position * {self._width} + j"
        if self._rounding is not unrounded:
            new = f"{self._source.use(self._rounding)}({new}, {at}, {self._key})"
        self._source.line(write(self._weight, at, lanes, new))

    def _step_by_row(self) -> None:
        source, hyper, history = self._source, self._hyper, f"{self._states[0]}[position]"
        zero = source.let("zero", f"splat({self._weight}, 0)")
        squares = source.let("squares", zero)
        for _, gradient, lanes in self._gradients():
            clipped = f"{source.use(update_rules.clipped)}({hyper}[2] * {gradient}, {hyper}[3])"
            counted = source.let("g", f"where(first_lanes({lanes or 1}), {clipped}, {zero})")
            source.line(f"{squares} = fma({counted}, {counted}, {squares})")
        folded = f"lane({source.use(fold)}({source.use(formulas.add)}, {squares}), 0)"
        total = source.let("history", f"{history} + {folded} / scalar({self._weight}, {self._width})")
        source.line(f"{history} = {total}")
        for own, gradient, lanes in self._gradients():
            self._store_weight(lanes, f"{source.use(update_rules.row_adagrad)}({own}, {gradient}, {total}, {hyper})")

    def step(self) -> None:
        """Apply the rule to the row at `position`, whose sums are in `slot`, and start loading the row `later`."""
        source, at, rule = self._source, f"position * {self._width} + j", self._update.rule
        if rule is update_rules.row_adagrad:
            self.prefetch_rows()
            self._step_by_row()
            return
        for own, gradient, lanes in self._gradients():
            for array in [self._weight, *self._states]:  # spread among the arithmetic, these do not queue
                source.prefetch(array, f"later * {self._width} + j", min(self._width, LANES), self._width, True)
            states = ", ".join([*[read(state, at, lanes) for state in self._states], own, own, own][:3])
            new = source.let("new", f"{source.use(rule)}({own}, {gradient}, {states}, {self._hyper})")
            self._store_weight(lanes, f"{new}[0]")
            for number, array in enumerate(self._states, 1):
                source.line(write(array, at, lanes, f"{new}[{number}]"))
