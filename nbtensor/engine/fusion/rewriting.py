"""The pass that replaces chains of a Program's nodes with fused ones."""

from collections import Counter
from collections.abc import Collection, Sequence

from nbtensor.core.graph import Entry, Node
from nbtensor.core.plan import plan_for
from nbtensor.engine.fusion.chains import FUSIONS, Call, spec_at


def fuse(nodes: Sequence[Node], needed: Collection[Entry]) -> dict[Node, Node]:
    """For each of `nodes` that must still run to give the `needed` entries, the node to run in its place."""
    uses = Counter([*needed, *(entry for node in nodes for entry in node.inputs)])
    # Fusing reads an input later than the chain did, which is wrong if something writes it in between.
    written = {node.inputs[i] for node in nodes for i in node.op.writes if i < len(node.inputs)}
    runs: dict[Node, Node] = {}

    def producer(entry: Entry) -> Call | None:
        source = runs.get(entry[0])
        return (source.op, source.inputs) if source is not None and uses[entry] == 1 else None

    for node in nodes:
        runs[node] = node
        call = next(filter(None, (fusion(node, producer) for fusion in FUSIONS)), None)
        if call and written.isdisjoint(call[1]):
            fused = runs[node] = Node(*call)
            fused.plan = plan_for(call[0], [spec_at(entry) for entry in call[1]])
    live = {node for node, _ in needed}
    for node in reversed(nodes):
        if node in live:
            live.update(source for source, _ in runs[node].inputs)
    return {node: run for node, run in runs.items() if node in live}
