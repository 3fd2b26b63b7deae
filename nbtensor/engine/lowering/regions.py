"""Gathering calls into regions, each of which becomes one generated kernel.

A region stays open, and takes in whatever reads its results sample by sample, until some other call needs one of them.
A call that is only a view, such as a lookup or a broadcast, is not computed at all unless another call needs it.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from nbtensor.core.graph import Entry
from nbtensor.engine.fusion.graph import spec_at
from nbtensor.engine.lowering.calls import Call, joined
from nbtensor.engine.lowering.expressions import express
from nbtensor.engine.lowering.machines import machine_of
from nbtensor.engine.lowering.rules import Lowered
from nbtensor.operators.reductions.reduce import Sum
from nbtensor.operators.shape.joining import Concat
from nbtensor.operators.shape.reshaping import Reshaping
from nbtensor_ops.codegen.statements import Statement, Store, View
from nbtensor_ops.recording import Place, Recording

# The time to compile a kernel grows faster than its length.
_MOST_STATEMENTS = 512
# Threads need several samples to share, unless each is small.
_FEW_SAMPLES, _SMALL_SAMPLE = 16, 16384
# From this many elements on, a call from Python costs nothing beside its kernel.
_LARGE = 32768


class _Member(NamedTuple):
    call: Call
    statements: list[Statement]


class _Region:
    """`counts` are the numbers of samples that suit all its statements, of which the largest has `largest` elements."""

    def __init__(self, member: _Member, counts: set[int]) -> None:
        self.members, self.counts, self.length = [member], counts, len(member.statements)
        self.largest = max(math.prod(statement.target.shape) for statement in member.statements)
        self.lookups = {(view.store, view.rows.store) for view in _reads(member.statements) if view.rows}

    @property
    def statements(self) -> list[Statement]:
        return [statement for member in self.members for statement in member.statements]


def _is_shareable(counts: Collection[int], size: int) -> bool:
    return bool(counts) and (max(counts) >= _FEW_SAMPLES or size <= _SMALL_SAMPLE * max(counts))


def _reads(statements: Iterable[Statement]) -> list[View]:
    return [part for s in statements for view in s.operands for part in (view, view.rows) if part is not None]


class _Gatherer:
    def __init__(self, pinned: Collection[Entry]) -> None:
        self.steps: list[Call | _Region] = []
        self._pinned = pinned
        self._views: dict[Entry, View] = {}
        self._names: dict[Store, Entry] = {}
        self._unplaced: dict[Entry, Call] = {}  # the views that nothing has needed yet
        # Reshaped lookups that strides cannot describe, with their views in the old shape.
        self._misshapen: dict[Entry, View] = {}
        self._open: dict[Store, _Region] = {}  # by what they compute
        self._totals: set[Store] = set()
        self._needed: set[Store] = set()

    def _whole(self, entry: Entry, store: Store | None = None) -> View:
        spec = spec_at(entry)
        view = self._views[entry] = View.whole(store or Store(spec.size), spec.shape)
        self._names[view.store] = entry
        return view

    def _view(self, entry: Entry, takes_any_shape: bool) -> View:
        if entry in self._misshapen and entry in self._unplaced:
            if takes_any_shape:
                return self._misshapen[entry]
            self.need([entry])
        return self._views.get(entry) or self._whole(entry)

    def add(self, call: Call) -> None:
        """Take the next call."""
        is_pinned = call.op.writes or any(entry in self._pinned for entry in (*call.inputs, *call.outputs))
        views = [] if is_pinned else [self._view(entry, isinstance(call.op, Concat)) for entry in call.inputs]
        found = None if is_pinned else express(call.op, call.plan, views)
        if found is None and views and isinstance(call.op, Reshaping) and views[0].rows and call.plan.aliases:
            self._misshapen[call.outputs[0]], self._unplaced[call.outputs[0]] = views[0], call
            return
        if found is not None and not found[0]:
            self._views[call.outputs[0]], self._unplaced[call.outputs[0]] = found[1], call
        elif found is None or not self._place(_Member(call, found[0]), found[1].store):
            self._place_alone(call)

    def _place_alone(self, call: Call) -> None:
        self.need(call.inputs)
        self.steps.append(call)

    def _place(self, member: _Member, result: Store) -> bool:
        """Join a call to the regions that it reads or that look up its rows, as far as they agree on the samples."""
        own = {statement.target.store for statement in member.statements}
        reads, counts = _reads(member.statements), set.intersection(*[s.sample_counts() for s in member.statements])
        counts = counts.intersection(*[view.sample_counts(True) for view in reads if view.store in own])
        region = _Region(member, counts)
        if not _is_shareable(region.counts, region.largest):
            return False
        sources = dict.fromkeys(self._open[view.store] for view in reads if view.store in self._open)
        others = dict.fromkeys(self._open.values()) if region.lookups else ()
        for other in dict.fromkeys([*sources, *[x for x in others if x.lookups & region.lookups]]):
            shared = [view for view in reads if self._open.get(view.store) is other]
            counts = region.counts.intersection(other.counts, *[view.sample_counts(True) for view in shared])
            largest, is_early = max(region.largest, other.largest), any(view.store in self._totals for view in shared)
            if not is_early and _is_shareable(counts, largest) and region.length + other.length <= _MOST_STATEMENTS:
                self._absorb(other, region, counts)
                region = other
            elif shared:
                self._close(other)
        self._open[result] = region
        self._totals.update(statement.target.store for statement in member.statements if statement.is_total)
        self._whole(member.call.outputs[0], result)
        return True

    def _absorb(self, region: _Region, later: _Region, counts: set[int]) -> None:
        region.members += later.members
        region.lookups |= later.lookups
        region.counts, region.largest = counts, max(region.largest, later.largest)
        region.length += later.length
        for member in later.members:
            if (store := member.statements[-1].target.store) in self._open:
                self._open[store] = region

    def _is_in_memory(self, entry: Entry) -> bool:
        while (call := self._unplaced.get(entry)) and call.plan.aliases:
            entry = call.inputs[0]
        return call is None

    def _close(self, region: _Region) -> None:
        for member in region.members:
            del self._open[member.statements[-1].target.store]
        call = region.members[0].call
        is_alone = len(region.members) == 1 and all(map(self._is_in_memory, call.inputs))
        if is_alone and (region.largest >= _LARGE or machine_of(call.plan.spec.ctx).lowering_of(call.op, call.plan)):
            self._place_alone(call)  # its own kernel is built already
        else:
            self.steps.append(region)

    def _compute_view(self, entry: Entry) -> None:
        """Have an open region store the view `entry`, or the one whose memory it shares."""
        while (call := self._unplaced.get(entry)) and call.plan.aliases:
            entry = call.inputs[0]
        if call is None:
            return
        view = self._views[entry]
        target = View.whole(Store(math.prod(view.shape)), view.shape)
        del self._unplaced[entry]
        if not self._place(_Member(call, [Statement(target, None, (view,))]), target.store):
            self._place_alone(call)
            self._whole(entry)

    def need(self, entries: Sequence[Entry]) -> None:
        """Have the steps so far leave `entries` in memory."""
        for entry in entries:
            self._compute_view(entry)
        for entry in entries:
            if call := self._unplaced.pop(entry, None):
                self._place_alone(call)
            elif (view := self._views.get(entry)) and self._names.get(view.store) == entry:
                self._needed.add(view.store)
                if view.store in self._open:
                    self._close(self._open[view.store])

    def calls(self) -> list[Call]:
        """The steps, with each region as one call."""
        calls = []
        for step in reversed(self.steps):
            if isinstance(step, Call):
                calls.append(step)
                continue
            wanted, statements = set(self._needed), []
            for statement in reversed(step.statements):  # `zeros_like` and the like leave their inputs unread
                if statement.target.store in wanted:
                    statements.append(statement)
                    wanted.update(view.store for view in _reads([statement]))
            own = {statement.target.store for statement in statements}
            stores = dict.fromkeys(view.store for view in _reads(statements[::-1]))
            inputs = [store for store in stores if store.constant is None and store not in own]
            if statements:
                calls.append(self._as_call(step, statements[::-1], inputs))
            self._needed.update(inputs)
        return calls[::-1]

    def _as_call(self, region: _Region, statements: list[Statement], inputs: list[Store]) -> Call:
        outputs = [store for store in dict.fromkeys(s.target.store for s in statements) if store in self._needed]
        counts, spec = region.counts, region.members[0].call.plan.spec

        def lower(recording: Recording, results: list[Place], *arguments: Place) -> None:
            places = dict(zip((*inputs, *outputs), (*arguments, *results), strict=True))
            machine_of(spec.ctx).record_region(recording, statements, counts, places, spec.dtype)

        op = Lowered(name="_region", lowering=lower, parts=tuple(member.call.op.name for member in region.members))
        names = [[self._names[store] for store in stores] for stores in (inputs, outputs)]
        return joined(op, names[0], names[1], region.members[-1].call.label)


def _with_aftermath_last(calls: Sequence[Call], pinned: Collection[Entry]) -> list[Call]:
    """What only follows from a sum over the batch, as the terms of a loss do, must not close the region of that sum."""
    summed: set[Entry] = set()
    for call in calls:
        is_total = isinstance(call.op, Sum) and call.plan.spec.size == 1
        if is_total or any(entry in summed for entry in call.inputs):
            summed.update(call.outputs)
    early, late, wanted_early = [], [], set[Entry]()
    for call in reversed(calls):
        is_late = call.plan.spec.size == 1 and any(entry in summed for entry in call.inputs) and not call.op.writes
        if is_late and not any(
            entry in wanted_early or entry in pinned
            for entry in (*call.outputs, *[x for x in call.inputs if x in pinned])
        ):
            late.append(call)
        else:
            early.append(call)
            wanted_early.update(call.inputs)
    return early[::-1] + late[::-1]


def gather_regions(calls: Sequence[Call], needed: Sequence[Entry]) -> list[Call]:
    """Calls that give the `needed` entries as `calls` do, with regions in place of what they can take."""
    # What reads memory that some call writes keeps its place.
    pinned = {call.inputs[at] for call in calls for at in call.op.writes if at < len(call.inputs)}
    for ordered in (calls[::-1], calls) if pinned else ():
        for call in ordered:
            if call.plan.aliases and (call.inputs[0] in pinned or call.outputs[0] in pinned):
                pinned.update((call.inputs[0], call.outputs[0]))
    gatherer = _Gatherer(pinned)
    for call in _with_aftermath_last(calls, pinned):
        gatherer.add(call)
    gatherer.need(needed)
    return gatherer.calls()
