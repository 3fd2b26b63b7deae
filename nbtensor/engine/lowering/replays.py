"""Joining consecutive calls into one native replay."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from nbtensor.core.graph import Entry
from nbtensor.core.plan import prepared
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE
from nbtensor.engine.fusion.graph import spec_at
from nbtensor.engine.lowering.calls import Call, Replay, joined
from nbtensor.engine.lowering.machines import machine_of
from nbtensor.engine.lowering.rules import CsrPlace, Lowered, Lowering, csr_input
from nbtensor.operators.lookup.padded import FindsRows
from nbtensor_ops.recording import Place, Recording

# A call and how to record it. A view needs no launch, and has None.
_Item = tuple[Call, Lowering | None]


def _is_view(call: Call) -> bool:
    return call.plan.aliases and call.plan.spec.stype == DENSE and not call.op.writes


def _lowering(call: Call) -> Lowering | None:
    plan, op = call.plan, call.op
    is_plain = all(x.stype != ROW_SPARSE for x in plan.inputs) and all(x.stype == DENSE for x in plan.outputs)
    if not is_plain or plan.is_fallback or (op.writes and not isinstance(op, Lowered)):
        return None
    return machine_of(plan.spec.ctx).lowering_of(op, plan)


def _input(recording: Recording, argument: int, entry: Entry) -> Place | CsrPlace:
    spec = spec_at(entry)
    if isinstance(entry[0].op, FindsRows):  # a table that grows has no fixed size to check
        return recording.input(argument, None, None, spec.dtype).view(spec.shape)
    if spec.stype != CSR:
        return recording.input(argument, None, spec.shape, spec.dtype)
    return csr_input(recording, argument, spec)


def _one_by_one(items: Sequence[_Item], inputs: Sequence[Entry], outputs: Sequence[Entry], *arguments: Any) -> Any:
    """After a launch has failed: the operators' own kernels, which say why."""
    values = dict(zip(inputs, arguments, strict=True))
    for call, lowering in items:
        if isinstance(call.op, Lowered):
            call = _recorded([(call, lowering)], {entry: entry for entry in call.outputs}, False)
        result = prepared(call.plan).run(*[values[entry] for entry in call.inputs], *call.op.varying)
        values.update(zip(call.outputs, result if call.plan.is_multiple else [result], strict=True))
    return tuple(values[entry] for entry in outputs)


def _recorded(items: Sequence[_Item], results: dict[Entry, Entry], may_fail: bool = True) -> Call:
    """One call for `items`. `results` maps each entry whose memory is returned to the name that it goes by."""
    made = {entry for call, _ in items for entry in call.outputs}
    inputs = [*dict.fromkeys(entry for call, _ in items for entry in call.inputs if entry not in made)]
    recording = machine_of(items[0][0].plan.spec.ctx).recording()
    launches: list[tuple[str, tuple[str, ...]]] = []
    places: dict[Entry, Any] = {entry: _input(recording, at, entry) for at, entry in enumerate(inputs)}
    for entry, name in results.items():
        places[entry] = recording.output(spec_at(name).shape, spec_at(name).dtype).view(spec_at(entry).shape)
    owners, last_use = _owners(items), {}
    for position, (call, _) in enumerate(items):
        last_use.update({owners.get(entry, entry): position for entry in (*call.inputs, *call.outputs)})
    dying: dict[int, list[Entry]] = {}
    for entry, position in last_use.items():
        dying.setdefault(position, []).append(entry)
    for position, (call, lowering) in enumerate(items):
        if lowering is None:
            places[call.outputs[0]] = places[call.inputs[0]].view(call.plan.shape, call.plan.view_start)
        else:
            for entry, spec in zip(call.outputs, call.plan.outputs, strict=True):
                if entry not in places:
                    places[entry] = recording.temporary(spec.shape, spec.dtype)
            lowering(recording, [places[entry] for entry in call.outputs], *[places[entry] for entry in call.inputs])
            parts = call.op.parts if isinstance(call.op, Lowered) else (call.op.name,)
            launches += [(name, parts) for name in recording.kernel_names[len(launches) :]]
        recording.release(*[places[entry] for entry in dying.get(position, ()) if entry in made])
    outputs = [*results.values()]
    call = joined(Replay(launches=tuple(launches)), inputs, outputs, items[-1][0].label)
    on_failure: list[Callable[..., Any]] = [functools.partial(_one_by_one, items, inputs, outputs)]
    call.plan.run, call.plan.kernel_name = recording.finish(*on_failure[: may_fail and recording.may_fail]), "native"
    return call


def _owners(items: Sequence[_Item]) -> dict[Entry, Entry]:
    owners: dict[Entry, Entry] = {}
    for call, lowering in items:
        if lowering is None:
            owners[call.outputs[0]] = owners.get(call.inputs[0], call.inputs[0])
    return owners


def _joined(items: list[_Item], read_later: Collection[Entry]) -> list[Call]:
    """A replay of `items`, followed by those of their views that are read later and that it does not return."""
    launched = [call for call, lowering in items if lowering is not None]
    if not launched:
        return [call for call, _ in items]
    owners, own = _owners(items), {entry for call in launched for entry in call.outputs}
    leaving: dict[Entry, list[Entry]] = {}
    for entry in [entry for call, _ in items for entry in call.outputs if entry in read_later]:
        leaving.setdefault(owners.get(entry, entry), []).append(entry)
    results = {
        owner: names[0] if len(names) == 1 and spec_at(names[0]).size == spec_at(owner).size else owner
        for owner, names in leaving.items()
        if owner in own
    }
    views, wanted = [], {entry for names in leaving.values() for entry in names} - {*results.values()}
    for call, lowering in reversed(items):
        if lowering is None and call.outputs[0] in wanted:
            views.append(call)
            wanted.add(call.inputs[0])
    return [_recorded(items, results), *views[::-1]]


def join_replays(calls: Sequence[Call], needed: Collection[Entry]) -> list[Call]:
    """Calls that give the `needed` entries as `calls` do, with each run of those that can be recorded as one."""
    items = [(call, None if _is_view(call) else _lowering(call)) for call in calls]
    runs = [[*run] for _, run in itertools.groupby(items, lambda item: item[1] is not None or _is_view(item[0]))]
    backwards: list[Call] = []
    read_later = set(needed)
    for run in reversed(runs):
        backwards += reversed(_joined(run, read_later))
        read_later.update(entry for call, _ in run for entry in call.inputs)
    return backwards[::-1]
