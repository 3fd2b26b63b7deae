"""The one reverse walk. On a tape it computes gradients; in a trace it builds the backward graph."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nbtensor.core.array import Tensor
from nbtensor.core.errors import MXNetError
from nbtensor.core.graph import Entry, Leaf, Node, creation_time, tick
from nbtensor.core.modes import local
from nbtensor.core.step import Patch, Step
from nbtensor.engine.accumulator import Accumulator

ALREADY_FREED = (
    "the graph has been freed by an earlier backward pass; "
    "pass retain_graph=True to that one to differentiate through it again"
)


def _reachable(heads: Sequence[Entry], stops: Collection[Node]) -> list[Node]:
    """The nodes that gradients can flow to, inputs first. A node cut before its use is a constant."""
    nodes, seen = [], set()
    for node, _ in heads:
        if not node.cut_at and node not in seen:
            seen.add(node)
            nodes.append(node)
    for node in nodes:
        if stops and node in stops:
            continue
        for entry in node.inputs:
            if entry is not None and (source := entry[0]) not in seen:
                if not source.cut_at:
                    seen.add(source)
                    nodes.append(source)
                elif source.cut_at > node.time:
                    raise MXNetError(ALREADY_FREED)
    nodes.sort(key=creation_time)
    return nodes


def _leading_to(targets: Collection[Entry], nodes: Sequence[Node]) -> dict[Node, list[Entry | None]]:
    """For each node that depends on a target, its inputs, with None for each that does not."""
    needs: dict[Node, list[Entry | None]] = {}
    for node in nodes:
        entries = [entry if entry and (entry in targets or entry[0] in needs) else None for entry in node.inputs]
        if any(entries):
            needs[node] = entries
    return needs


def _leaf_stype(entry: Entry) -> str | None:
    return entry[0].grad._spec.stype if type(entry[0]) is Leaf else None


def backpropagate(
    heads: Sequence[Entry],
    head_grads: Sequence[Tensor],
    targets: Mapping[Entry, str | None] | None = None,
    stops: Collection[Node] = (),
    unsummed: dict[Leaf, list[Patch]] | None = None,
) -> tuple[dict[Entry, Tensor], list[Node]]:
    """The gradients that reach the `targets`, by default all leaves, and the nodes on the way.

    `targets` maps each entry to the storage type in which its gradient will be kept, if known.
    The walk does not look behind `stops`. `unsummed` gets the patches that the caller should add to leaves' buffers.
    """
    mode, nodes = local.mode, _reachable(heads, stops)
    needs = None if targets is None else _leading_to(targets, nodes)
    step = Step(_leaf_stype if targets is None else targets.get, mode.recording, targets is None)
    sums = Accumulator(targets, unsummed)
    sums.add(heads, head_grads)
    outer, terms, patches = (mode.shared, mode.step), sums.terms, sums.patches
    grad: Any
    try:
        mode.shared, mode.step = {}, step
        for node in reversed(nodes):
            if node.op is not None and node.plan.is_multiple:
                grad = sums.totals(node)
            elif node.op is None or needs is not None or patches or type(terms.get(node)) is list:
                grad = sums.total(node)
            else:  # all that `total` would do, for most nodes of a tape
                grad = terms.pop(node, None)
            entries = node.inputs if needs is None else needs.get(node)
            if grad is not None and entries:
                sums.add(entries, step.differentiate(node, grad, entries))
    finally:
        mode.shared, mode.step = outer
    return sums.found, nodes if needs is None else [node for node in nodes if node in needs or node.op is None]


def free(nodes: Sequence[Node]) -> None:
    """Let go of what the tape saved for these nodes."""
    now = tick()
    for node in nodes:
        if node.op is not None:
            node.cut_at = now
            node.inputs = node.values = ()
            node.op = node.results = node.stamps = None
