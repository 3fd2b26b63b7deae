"""The statements of a region as one part, in which a team within a warp takes a sample through all stages."""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nbtensor_ops.codegen.stages import Stage, by_sample, merged_axes, staged
from nbtensor_ops.codegen.statements import Statement, Store, View
from nbtensor_ops.cuda.generated.parts import MOST_WORDS, Part, PartSource
from nbtensor_ops.cuda.generated.recording import DeviceRecording
from nbtensor_ops.cuda.generated.totals import record_total
from nbtensor_ops.layout import power_of_two_from
from nbtensor_ops.recording import DType, Place

# Elements of a sample for each thread of its team: how many suit it, and beyond how many the stages run apart.
_USUAL_SHARE, _LARGEST_SHARE = 8, 64


class _Nest(NamedTuple):
    """Loops over a sample of a stage. All their `sums` go along the axes `summed`, and are done for each of the rest.

    The other statements store their results only if it `stores`.
    """

    stage: Stage
    summed: tuple[int, ...]
    sums: list[Statement]
    stores: bool

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(1, len(self.stage.shape)) if axis not in self.summed]

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.stage.shape[axis] for axis in axes)

    def sum_lanes(self, most: int) -> int:
        """How many threads share a sum. Neighbours should read along the last axis."""
        return min(power_of_two_from(self.size(self.summed)), most) if len(self.stage.shape) - 1 in self.summed else 1


def _nests(stage: Stage) -> list[_Nest]:
    """One for each way of summing. Each computes the terms again, which costs less than to store them."""
    sums: dict[tuple[int, ...], list[Statement]] = {}
    for statement in stage.statements:
        if statement.sums:
            summed = tuple(axis for axis, stride in enumerate(statement.target.strides) if axis and not stride)
            sums.setdefault(summed, []).append(statement)
    return [_Nest(stage, summed, own, not at) for at, (summed, own) in enumerate((sums or {(): []}).items())]


class _Writer:
    """Writes nests for the variable `sample`. `places` has the stores that are in memory."""

    def __init__(self, dtype: DType, nests: Sequence[_Nest], places: Mapping[Store, Place]) -> None:
        self.source, self._places = PartSource("region", dtype), places
        statements = [statement for nest in nests for statement in nest.stage.statements]
        self._targets = {statement.target.store for statement in statements}
        # Other sizes may change from batch to batch, so they are parameters.
        widths = [view.row_size for statement in statements for view in statement.operands]
        self._words = {size: str(size) for size in (0, 1, *widths)}

    def word(self, number: int) -> str:
        if number not in self._words:
            self._words[number] = self.source.number("size", number)
        return self._words[number]

    def _buffer(self, store: Store) -> str:
        return self.source.buffer("buffer", self._places[store], store in self._targets)

    def _element(self, view: View, indices: Mapping[int, str]) -> str:
        steps = [f"{index} * {self.word(view.strides[axis])}" for axis, index in indices.items() if view.strides[axis]]
        if view.rows is not None:
            steps.append(f"{self._element(view.rows, indices)} * {view.row_size}")
        return f"{self._buffer(view.store)}[{' + '.join([*steps, self.word(view.start)])}]"

    def _indices(self, nest: _Nest, axes: Sequence[int], flat: str) -> dict[int, str]:
        """Split `flat`, which counts through `axes`, into an index for the last axis of each run of them."""
        views = [view for each in nest.stage.statements for view in (each.target, *each.operands)]
        runs = [
            own
            for first, last in merged_axes(nest.stage.shape, views)
            if (own := [axis for axis in axes if first <= axis <= last])
        ]
        indices = {}
        for run in runs[:0:-1]:
            pair = self.source.let("pair", f"split({flat}, {self.word(nest.size(run))})")
            flat, indices[run[-1]] = f"{pair}[0]", f"{pair}[1]"
        return indices | {run[-1]: flat for run in runs[:1]}

    def _compute(self, nest: _Nest, indices: Mapping[int, str], totals: Mapping[View, str]) -> None:
        source, values = self.source, dict[View, str]()

        def value_of(view: View) -> str:
            if view not in values:
                constant = view.store.constant
                is_read = constant is None
                values[view] = (
                    source.let("x", self._element(view, indices)) if is_read else source.number("k", constant)
                )
            return values[view]

        stored = []
        for target, formula, operands, numbers, is_sum, _ in nest.stage.statements:
            if is_sum and target not in totals:
                continue
            value = ", ".join([*map(value_of, operands), *[source.number("k", float(k)) for k in numbers]])
            value = source.let("x", f"{source.use(formula)}({value})") if formula else value
            if is_sum:
                source.line(f"{totals[target]} = {totals[target]} + {value}")
            else:
                values[target] = value
                stored += [target] * (nest.stores and target.store in self._places)
        for target in stored:  # last, as no load may be moved above a store
            source.line(f"{self._element(target, indices)} = {values[target]}")

    def write(self, nest: _Nest, lanes: int) -> None:
        """The nest for one position `kept` on the axes that it keeps, as the thread `slot` of `lanes` sees it."""
        source, indices = self.source, {0: "sample", **self._indices(nest, nest.kept, "kept")}
        totals = {x.target: source.let("total", f"element({self._buffer(x.target.store)}, 0)") for x in nest.sums}
        loop = f"for term in strided(slot, {self.word(nest.size(nest.summed))}, {lanes})"
        with source.block(loop) if nest.summed else contextlib.nullcontext():
            self._compute(nest, indices | self._indices(nest, nest.summed, "term"), totals)
        for target, total in totals.items():
            source.line(f"{total} = fold(add, {total}, {lanes})")
            with source.block("if slot == 0"):
                source.line(f"{self._element(target, indices)} = {total}")


def _together(writer: _Writer, nests: Sequence[_Nest], count: int, lanes: int) -> Part:
    source = writer.source
    source.line(f"sample, lane = split(task, {lanes})")
    for at, nest in enumerate(nests):
        if at and nest.stores and lanes > 1:
            source.line(f"sync_team({lanes})")
        sharing = nest.sum_lanes(lanes)
        source.line(f"first, slot = split(lane, {sharing})")
        with source.block(f"for kept in strided(first, {writer.word(nest.size(nest.kept))}, {lanes // sharing})"):
            writer.write(nest, sharing)
    return source.part(count, lanes)


def _apart(writer: _Writer, nest: _Nest, count: int, warp: int) -> Part:
    """For samples so large that a warp for each would leave the device idle."""
    lanes, kept = nest.sum_lanes(warp), nest.size(nest.kept)
    writer.source.line(f"team, slot = split(task, {lanes})")
    writer.source.line(f"sample, kept = split(team, {writer.word(kept)})")
    writer.write(nest, lanes)
    return writer.source.part(count * kept, lanes)


def _sample_count(statements: Sequence[Statement], counts: Collection[int], warp: int) -> int:
    """As many as can be, unless each leaves a term for a total."""
    largest = max(math.prod(statement.target.shape) for statement in statements)
    if not any(statement.is_total for statement in statements):
        return max(counts)
    return min([count for count in counts if largest // count <= _USUAL_SHARE * warp], default=max(counts))


def _reads(statements: Sequence[Statement]) -> set[Store]:
    return {part.store for each in statements for view in each.operands for part in (view, view.rows) if part}


def _record(
    recording: DeviceRecording, statements: Sequence[Statement], count: int, places: dict[Store, Place], dtype: DType
) -> None:
    def keep(stores: Collection[Store]) -> None:
        for store in [each.target.store for each in statements]:
            if store in stores and store not in places:
                places[store] = recording.temporary((store.size,), dtype)

    stages, passed_on = staged(statements, lambda statement: "")
    keep(passed_on | {statement.target.store for statement in statements if statement.sums})
    nests, warp = [nest for stage in stages for nest in _nests(stage)], recording.device.warp
    widest = max(math.prod(stage.shape[1:]) for stage in stages)
    if widest <= _LARGEST_SHARE * warp:
        parts = [_together(_Writer(dtype, nests, places), nests, count, min(power_of_two_from(widest), warp))]
    else:
        parts = [_apart(_Writer(dtype, [nest], places), nest, count, warp) for nest in nests]
    if all(len(part.arguments) <= MOST_WORDS for part in parts):
        for part in parts:
            recording.add(part)
        return
    first, rest = statements[: len(statements) // 2], statements[len(statements) // 2 :]
    keep(_reads(rest) & {statement.target.store for statement in first})
    _record(recording, first, count, places, dtype)
    _record(recording, rest, count, places, dtype)


def record_region(
    recording: DeviceRecording,
    statements: Sequence[Statement],
    counts: Collection[int],
    places: Mapping[Store, Place],
    dtype: DType,
) -> None:
    """Record `statements`, for one of the `counts` of samples that suit them. `places` has the inputs and outputs."""
    count, known = _sample_count(statements, counts, recording.device.warp), dict(places)
    by_samples, totals = [], []
    for statement in statements:
        own = by_sample(statement, count)
        if statement.is_total:  # each sample leaves its own sum
            target, size = own.target, own.target.store.size
            known[store := Store(count * size)] = recording.temporary((count, size), dtype)
            totals.append((known[store], statement.divisor, places[target.store]))
            own = own._replace(target=target._replace(store=store, strides=(size, *target.strides[1:])))
        by_samples.append(own)
    _record(recording, by_samples, count, known, dtype)
    for total in totals:
        record_total(recording, *total)
