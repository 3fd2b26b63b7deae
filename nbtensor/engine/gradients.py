"""The one reverse walk. On a tape it computes gradients; in a trace it builds the backward graph."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nbtensor.core.arguments import FLOAT16, FLOAT32
from nbtensor.core.array import Tensor
from nbtensor.core.errors import MXNetError
from nbtensor.core.graph import Entry, Leaf, Node, creation_time, tick
from nbtensor.core.modes import local
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.binary import sum_of

ALREADY_FREED = (
    "the graph has been freed by an earlier backward pass; "
    "pass retain_graph=True to that one to differentiate through it again"
)

# Terms of one gradient are summed this many at a time: few calls, and little memory held.
_TERMS_PER_SUM = 7


def _reachable(heads: Sequence[Entry], stops: Collection[Node]) -> list[Node]:
    """The nodes that gradients can flow to, inputs first. A node cut before its use is a constant."""
    nodes = list(dict.fromkeys([node for node, _ in heads if not node.cut_at]))
    seen = set(nodes)
    for node in nodes:
        if node in stops:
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


def _wide_sum(terms: Sequence[Tensor]) -> Tensor:
    """A partial sum of float16 terms, which would drift if it were rounded to float16 again and again."""
    return sum_of([term.astype(FLOAT32, copy=False) for term in terms])


class _Accumulator:
    """The terms of each entry's gradient, as the walk finds them. `found` keeps the totals of the targets."""

    __slots__ = ("_targets", "_terms", "found")

    def __init__(self, targets: Collection[Entry] | None) -> None:
        self._targets = targets
        # A node stands for its own first output, which spares most lookups the hashing of a pair. A single
        # term, the usual case, is kept without a list.
        self._terms: dict[Node | Entry, Any] = {}
        self.found: dict[Entry, Tensor] = {}

    def add(self, entries: Sequence[Entry | None], gradients: Sequence[Tensor | None]) -> None:
        """Add each gradient to its entry's, where there are both."""
        terms, position = self._terms, -1
        for entry in entries:
            position += 1  # quicker than zip or enumerate, for one or two items
            if entry is not None and (gradient := gradients[position]) is not None:
                key = entry if entry[1] else entry[0]
                if key not in terms:
                    terms[key] = gradient
                elif type(earlier := terms[key]) is not list:
                    terms[key] = [earlier, gradient]
                elif len(earlier) < _TERMS_PER_SUM - 1:
                    earlier.append(gradient)
                elif gradient._spec.dtype == FLOAT16:
                    terms[key] = [_wide_sum(earlier), gradient]
                else:
                    terms[key] = sum_of([*earlier, gradient])

    def total(self, node: Node, index: int = 0) -> Tensor | None:
        """The gradient of an output, or None for zero. Ask once, when all that use the output have been visited."""
        terms = self._terms.pop((node, index) if index else node, None)
        if terms is None:
            return None
        total: Tensor = terms
        if type(terms) is list:
            is_widened = terms[0]._spec.dtype != terms[-1]._spec.dtype
            total = _wide_sum(terms).astype(FLOAT16) if is_widened else sum_of(terms)
        if node.op is None if self._targets is None else (node, index) in self._targets:
            self.found[node, index] = total
        return total

    def totals(self, node: Node) -> list[Tensor | None] | None:
        """`total` for each of several outputs, or None if all are zero."""
        totals = [self.total(node, index) for index in range(len(node.plan.outputs))]
        return None if all(total is None for total in totals) else totals


def backpropagate(
    heads: Sequence[Entry],
    head_grads: Sequence[Tensor],
    targets: Mapping[Entry, str | None] | None = None,
    stops: Collection[Node] = (),
) -> tuple[dict[Entry, Tensor], list[Node]]:
    """The gradients that reach the `targets`, by default all leaves, and the nodes on the way.

    `targets` maps each entry to the storage type in which its gradient will be kept, if known.
    The walk does not look behind `stops`.
    """
    mode, nodes = local.mode, _reachable(heads, stops)
    needs = None if targets is None else _leading_to(targets, nodes)
    step, sums = Step(_leaf_stype if targets is None else targets.get, mode.recording), _Accumulator(targets)
    sums.add(heads, head_grads)
    outer = mode.shared, mode.step
    try:
        mode.shared, mode.step = {}, step
        for node in reversed(nodes):
            grad = sums.totals(node) if node.op is not None and node.plan.is_multiple else sums.total(node)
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
