"""Values that a generated backward kernel works out again, which is quicker than storing them and reading them back."""

from collections.abc import Collection, Sequence

from nbtensor.core.graph import Entry, Node, ancestors
from nbtensor.core.spec import DENSE
from nbtensor.engine.fusion.graph import spec_at
from nbtensor.engine.lowering.expressions import is_elementwise
from nbtensor.engine.tracing import Trace
from nbtensor.operators.shape.creation import Full, Zeros

# Each operator is repeated once at most, and so many in all. A longer chain would not fit in a few kernels anyway.
_MOST_REPEATED = 256


def _is_cheap(node: Node) -> bool:
    plan = node.plan
    if (
        plan.is_multiple
        or plan.spec.ctx.device_type == "gpu"
        or any(x.stype != DENSE for x in (*plan.inputs, plan.spec))
    ):
        return False
    return plan.aliases or isinstance(node.op, Full | Zeros) or is_elementwise(node)


def to_recompute(
    trace: Trace, heads: Sequence[Entry], reads: Collection[Entry], passes: Sequence[Collection[Entry]]
) -> set[Entry]:
    """Those of the forward values `reads` that need not be stored, and the values on the way to them.

    Callers can overwrite inputs and outputs, after which a pass that reads them must raise. So that no further pass
    does, such a value serves only if it is in each of `passes`, which list what plain backward passes read.
    """
    nodes = [node for node in ancestors([*heads, *reads]) if node.op is not None]
    owners: dict[Entry, Entry] = {}
    for node in nodes:
        if node.plan.aliases:
            owners[node, 0] = owners.get(node.inputs[0], node.inputs[0])

    def owner(entry: Entry) -> Entry:
        return owners.get(entry, entry)

    cheap = {node: None for node in nodes if _is_cheap(node)}
    variables, outputs = {(node, 0) for node in trace.variables}, {*map(owner, heads)}
    written = {owner(node.inputs[at]) for node in trace.nodes for at in node.op.writes if at < len(node.inputs)}
    # What the forward Program has in memory whatever is recomputed.
    stored = variables | outputs
    for node in nodes:
        if node not in cheap:
            stored.update(map(owner, node.inputs), [(node, index) for index in range(len(node.plan.outputs))])
    always_read = set.intersection(*[{*own, *variables.intersection(map(owner, own))} for own in passes])
    private = [entry for entry in reads if owner(entry) not in variables and owner(entry) not in outputs]
    known = {entry for entry in (*always_read, *private) if owner(entry) not in written}
    possible: dict[Entry, None] = {}
    for node in cheap:
        entry = node, 0
        is_fixed = owner(entry) in outputs or owner(entry) in written or (entry in reads and owner(entry) in stored)
        if not is_fixed and known.issuperset(node.inputs):
            known.add(entry)
            possible[entry] = None
    needed = possible.keys() & reads
    for entry in reversed(possible):
        if entry in needed:
            needed.update(entry[0].inputs)
    return set([entry for entry in possible if entry in needed][:_MOST_REPEATED])


def recomputing(
    trace: Trace, outputs: Sequence[Entry], reads: Sequence[Entry], recomputed: Collection[Entry]
) -> tuple[Trace, list[Entry], list[Entry]]:
    """A backward graph with each `recomputed` value worked out just before its first use, its outputs and its reads.

    The last variables of `trace` stand for the forward values `reads`, and so do those of the new graph for its own.
    """
    count, copy = len(trace.variables) - len(reads), Trace()
    meanings = {(node, 0): entry for node, entry in zip(trace.variables[count:], reads, strict=True)}
    kept = [entry for entry in reads if entry not in recomputed]
    places = {(node, 0): copy.entry_of(copy.variable(node.plan.spec)) for node in trace.variables[:count]}
    places |= {entry: copy.entry_of(copy.variable(spec_at(entry))) for entry in kept}

    def add(node: Node, inputs: list[Entry], label: str) -> None:
        twin = Node(node.op, inputs)
        twin.plan, twin.cut_at, copy.labels[twin] = node.plan, twin.time, label
        copy.nodes.append(twin)
        places.update({(node, index): (twin, index) for index in range(len(node.plan.outputs))})

    def place_of(entry: Entry) -> Entry:
        entry = meanings.get(entry, entry)
        waiting = [entry]
        while waiting:
            node, _ = last = waiting.pop()
            if last in places:
                continue
            if last not in recomputed:
                places[last] = copy.entry_of(copy.variable(spec_at(last)))
                kept.append(last)
            elif missing := [source for source in node.inputs if source not in places]:
                waiting += [last, *missing]
            else:
                add(node, [places[source] for source in node.inputs], trace.forward_labels[node])
        return places[entry]

    for node in ancestors([*outputs, *[(node, 0) for node in trace.nodes if node.op.writes]]):
        if node.op is not None:
            add(node, [*map(place_of, node.inputs)], trace.labels[node])
    return copy, [*map(place_of, outputs)], kept
