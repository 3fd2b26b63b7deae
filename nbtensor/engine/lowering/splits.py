"""Turning splits into slices, which generated kernels read in place, and which cost nothing if they are contiguous."""

from collections.abc import Collection, Sequence

from nbtensor.core.arguments import Shape
from nbtensor.core.graph import Entry
from nbtensor.core.plan import traced_plan
from nbtensor.core.spec import DENSE, Spec
from nbtensor.engine.lowering.calls import Call
from nbtensor.operators.shape.joining import Splitting
from nbtensor.operators.shape.slicing import Region, Slicing

# If more parts have to be copied after all, one pass for all of them is quicker.
_MOST_STRIDED_PARTS = 8


class _Part(Slicing):
    """One output of a split, in its `shape`."""

    name: str
    spans: Region
    shape: Shape

    def region(self, shape: Shape, *others: Shape) -> Region:
        return self.spans

    def infer_shape(self, x: Spec, *others: Spec) -> Shape:
        return self.shape


def _slices(op: Splitting, call: Call) -> list[Call]:
    (x,), slices = call.plan.inputs, []
    for entry, spec, region in zip(call.outputs, call.plan.outputs, op.regions(x.shape), strict=True):
        part = _Part(name=op.name, spans=region, shape=spec.shape)
        slices.append(Call(part, traced_plan(part, [x]), call.inputs, [entry], call.label))
    return slices


def with_splits_as_slices(calls: Sequence[Call], needed: Collection[Entry]) -> list[Call]:
    """A split stays if a part needs memory of its own: if it is `needed`, or if it or the whole is written."""
    owners: dict[Entry, Entry] = {}
    for call in calls:
        if call.plan.aliases:
            owners[call.outputs[0]] = owners.get(call.inputs[0], call.inputs[0])
    written = {owners.get(x, x) for call in calls for at, x in enumerate(call.inputs) if at in call.op.writes}
    kept = written | {owners.get(entry, entry) for entry in needed}
    read, result = {entry for call in calls for entry in call.inputs}, []
    for call in calls:
        op, slices = call.op, []
        if isinstance(op, Splitting) and call.plan.inputs[0].stype == DENSE and call.plan.inputs[0].size:
            is_free = kept.isdisjoint(call.outputs) and owners.get(call.inputs[0], call.inputs[0]) not in written
            slices = [each for each in _slices(op, call) if each.outputs[0] in read] if is_free else []
        is_better = slices and (len(slices) <= _MOST_STRIDED_PARTS or all(each.plan.aliases for each in slices))
        result += slices if is_better else [call]
    return result
