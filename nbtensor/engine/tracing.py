"""Tracing: running code on arrays that have specs but no values, to get its graph."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from nbtensor.core.array import TRACED, Hollow, Tensor, hollow, note_view
from nbtensor.core.dispatch import expand
from nbtensor.core.graph import Entry, Node
from nbtensor.core.modes import building, local
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan, traced_plan
from nbtensor.core.spec import Spec
from nbtensor.core.writes import keep_out_of_trace
from nbtensor.engine.fusion.past_lookups.moving import REWRITTEN, rewritten


class Trace:
    """A graph under construction. Inside `with trace.active():`, operators add nodes to it.

    Arrays from outside the trace are captured: each becomes a further variable, listed in `captured`.
    Nodes added while not recording pass no gradient. Unless the graph is meant for saving (`keeps_composites`),
    composites are expanded, and a lookup goes before a function of each row of its table.
    """

    makes_symbols = False

    def __init__(self, keeps_composites: bool = False) -> None:
        self.keeps_composites = keeps_composites
        self.nodes: list[Node] = []
        self.variables: list[Node] = []
        self.captured: dict[Node, Tensor] = {}
        # New nodes get `label`, or the `name` that their operator was given, in `labels`.
        self.label = ""
        self.labels: dict[Node, str] = {}
        # In a backward graph: the forward graph's labels, which each gradient's nodes inherit.
        self.forward_labels: Mapping[Any, str] = {}
        # The nodes that a lookup has gone before. Their outputs get none of its gradient.
        self.bypassed: set[Node] = set()
        self._stand_ins: dict[Any, Entry] = {}

    def active(self) -> contextlib.AbstractContextManager[None]:
        """A `with` block in which this thread's operators are traced."""
        return building(self)

    def variable(self, spec: Spec) -> Tensor:
        """A new input of the graph."""
        node = Node(None, ())
        node.plan = Plan((), (spec,), False)
        self.variables.append(node)
        self.labels[node] = self.label
        return hollow(spec, TRACED, (node, 0))

    def entry_of(self, array: Tensor) -> Entry:
        """Where `array` is in this graph, capturing it if it comes from outside."""
        entry = array._entry
        if isinstance(array, Hollow) and entry is not None and entry[0] in self.labels:
            return entry
        identity = entry if isinstance(array, Hollow) else id(array)
        if identity not in self._stand_ins:
            self.variable(array._spec)
            self._stand_ins[identity], self.captured[self.variables[-1]] = (self.variables[-1], 0), array
        return self._stand_ins[identity]

    def apply(self, op: Op, inputs: Sequence[Tensor], common: Mapping[str, Any] | None, shares: bool) -> list[Tensor]:
        """Add a node and return its outputs."""
        if op.is_composite and not self.keeps_composites:
            return expand(op, inputs)
        specs = [array._spec for array in inputs]
        plan = Plan(specs, output_specs(op, specs), True) if op.is_composite else traced_plan(op, specs)
        node = Node(op, [self.entry_of(array) for array in inputs])
        node.plan, node.results, node.stamps = plan, None, None
        if local.mode.recording:  # only a gradient rule reads them
            node.values = [hollow(spec, TRACED, entry) for spec, entry in zip(specs, node.inputs, strict=True)]
        node.cut_at = 0 if local.mode.recording else node.time
        label = self.label or self.forward_labels.get(getattr(local.mode.step, "node", None), "")
        label = (common and common.get("name")) or label
        if type(op) in REWRITTEN and not self.keeps_composites:
            outer, self.label = self.label, label
            try:
                if (moved := rewritten(self, node, Trace)) is not None:
                    return [moved]
            finally:
                self.label = outer
        self.nodes.append(node)
        self.labels[node] = label
        outputs = [hollow(spec, TRACED, (node, index)) for index, spec in enumerate(plan.outputs)]
        if shares and plan.aliases:
            if isinstance(inputs[0], Hollow):
                note_view(outputs[0], inputs[0], plan.view_start)
            else:
                keep_out_of_trace(outputs[0])
        return outputs


def output_specs(op: Op, specs: Sequence[Spec]) -> list[Spec]:
    """The shapes, dtypes and storage types that any operator gives for these inputs."""
    if not op.is_composite:
        return list(traced_plan(op, specs).outputs)
    trace = Trace()
    with trace.active():
        return [out._spec for out in expand(op, [trace.variable(spec) for spec in specs])]
