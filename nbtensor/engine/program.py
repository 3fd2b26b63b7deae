"""Programs: traced graphs with their kernels chosen and the lifetime of each buffer planned."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nbtensor.core import storage
from nbtensor.core.array import Array, Hollow, Tensor, wrap
from nbtensor.core.context import Context, backend_of
from nbtensor.core.derived import Derivation
from nbtensor.core.graph import Entry, Node, ancestors
from nbtensor.core.modes import local
from nbtensor.core.observation import OBSERVER
from nbtensor.core.plan import prepared
from nbtensor.core.spec import ROW_SPARSE
from nbtensor.core.storage import Storage
from nbtensor.core.writes import keep_for_undo, note_write
from nbtensor.engine.fusion.rewriting import fuse
from nbtensor.engine.tracing import Trace


class Instruction(NamedTuple):
    """One kernel call. Values live in numbered slots."""

    run: Callable[..., Any]
    fetch: Callable[[list[Any]], Sequence[Any]]
    target: int | slice
    # Slots that nothing reads again. Their memory returns to the pool, for the calls that follow.
    dead: tuple[int, ...]


def _fetcher(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _unobserved(node: Node) -> Callable[..., Any]:
    run = prepared(node.plan).run
    return getattr(run, "unobserved", run)


def on_one_device(contexts: Iterable[Context]) -> bool:
    """Whether all are the same GPU, or none is a GPU."""
    return len({ctx if ctx.device_type == "gpu" else None for ctx in contexts}) <= 1


class Program:
    """Computes `outputs` from the variables of a trace, in their order, with no dispatch.

    It runs the nodes that the outputs or a write to an input depend on, and leaves the entries in
    `keep` alive for a backward Program. A run has no state outside its slots, so threads can share it.
    What operators that `remember` make of the variables in `parameters` is kept with those arrays, and needs `call`.
    With `jit`, a Program that is all on one device generates kernels, and replays them natively.
    """

    def __init__(
        self,
        trace: Trace,
        outputs: Sequence[Entry],
        keep: Collection[Entry] = (),
        parameters: Collection[Node] = (),
        jit: bool = False,
    ) -> None:
        self.trace, self.outputs = trace, list(outputs)
        self.variables = list(trace.variables)
        roots = [*outputs, *keep, *[(node, 0) for node in trace.nodes if node.op.writes]]
        self.traced_nodes = [node for node in ancestors(roots) if node.op is not None]
        self.is_lowered = jit = jit and on_one_device(
            node.plan.spec.ctx for node in (*self.variables, *self.traced_nodes)
        )
        graph = fuse(self.traced_nodes, roots, parameters, jit)
        runs = {node: graph.runs[node] for node in graph.walk()}
        named = (*self.variables, *self.traced_nodes, *graph.origins)
        entries = [(node, i) for node in named for i in range(len(node.plan.outputs))]
        self.slot_of = dict(zip(entries, itertools.count()))
        self._tail: list[Any] = [None] * (len(entries) - len(self.variables))  # then the varying attributes
        # One node for each instruction. A fused one has the slot and the label of the last node of its chain.
        self.nodes: list[Node] = []
        self._derived: list[tuple[int, Derivation]] = []
        # For each view, the entry whose memory it shares.
        self.owners: dict[Entry, Entry] = {}
        self._labels = {run: trace.labels[graph.origins.get(node, node)] for node, run in runs.items()}
        for node, run in runs.items():
            slot = self.slot_of[run, 0] = self.slot_of[node, 0]
            if run.op.remembers and all(map(graph.is_parameter, run.inputs)):
                self._derived.append((slot, self._derivation(run)))
            else:
                self.nodes.append(run)
            if run.plan.aliases:
                self.owners[node, 0] = self.owners[run, 0] = self.owners.get(run.inputs[0], run.inputs[0])
        written = [node.inputs[i] for node in self.nodes for i in node.op.writes if i < len(node.inputs)]
        self._written = [self.slot_of[entry] for entry in written if entry[0].op is None]
        if jit:
            self._lower({run: node for node, run in runs.items()}, [*outputs, *keep])
        self.instructions = self._schedule({self.slot_of[entry] for entry in (*outputs, *keep)})
        self._results = self._plan_results(keep)

    def _lower(self, served: Mapping[Node, Node], needed: Sequence[Entry]) -> None:
        """Replace the nodes, each of which computes the outputs of the one that it serves."""
        from nbtensor.engine.lowering import jit  # most programs never need it

        calls = [
            jit.Call(x.op, x.plan, x.inputs, [(served[x], at) for at in range(len(x.plan.outputs))], self._labels[x])
            for x in self.nodes
        ]
        captured = [(node, x) for node, x in self.trace.captured.items() if not isinstance(x, Hollow)]
        full_tables = {(node, 0) for node, x in captured if x.stype == ROW_SPARSE and x._data.is_full}
        calls, same = jit.lower(calls, needed, full_tables)
        # Most values now live inside replays, and every slot would cost each run some time.
        moved = dict(zip([*range(len(self.variables)), *[slot for slot, _ in self._derived]], itertools.count()))
        self.slot_of = {entry: moved[slot] for entry, slot in self.slot_of.items() if slot in moved}
        self._derived = [(moved[slot], derivation) for slot, derivation in self._derived]
        self.nodes, self._tail = [], [None] * len(self._derived)
        for call in calls:
            self.nodes.append(node := Node(call.op, call.inputs))
            node.plan, self._labels[node] = call.plan, call.label
            self.slot_of[node, 0] = first = len(self.variables) + len(self._tail)
            self.slot_of.update(zip(call.outputs, itertools.count(first)))
            self._tail += [None] * len(call.outputs)
        self.slot_of.update({entry: self.slot_of[equal] for entry, equal in same.items() if equal in self.slot_of})

    def _derivation(self, node: Node) -> Derivation:
        assert not node.op.varying and not node.plan.is_multiple
        key = node.op.key, *node.plan.inputs
        return Derivation(key, _unobserved(node), [self.slot_of[entry] for entry in node.inputs])

    def _schedule(self, kept: set[int]) -> list[Instruction]:
        instructions, read_later = [], kept | set(range(len(self.variables)))
        for node in reversed(self.nodes):
            inputs = [self.slot_of[entry] for entry in node.inputs]
            first = self.slot_of[node, 0]
            stop = first + len(node.plan.outputs)
            dead = {*inputs, *range(first, stop)} - read_later
            read_later.update(inputs)
            for attribute in node.op.varying:
                inputs.append(len(self.variables) + len(self._tail))
                self._tail.append(attribute)
            target = slice(first, stop) if node.plan.is_multiple else first
            instructions.append(Instruction(_unobserved(node), _fetcher(inputs), target, tuple(dead)))
        return instructions[::-1]

    def _plan_results(self, keep: Collection[Entry]) -> list[tuple[int, Any, bool]]:
        """The slot and spec of each output, and whether it must be copied to have memory of its own."""
        owners, taken = self.owners, {(node, 0) for node in self.variables}
        taken.update(owners.get(entry, entry) for entry in keep if entry not in self.outputs)
        results = []
        for entry in self.outputs:
            owner = owners.get(entry, entry)
            results.append((self.slot_of[entry], entry[0].plan.outputs[entry[1]], owner in taken))
            taken.add(owner)
        return results

    def run(self, inputs: list[Storage]) -> tuple[list[Tensor], list[Any]]:
        """The outputs as new arrays, and the slots, given the storage of each variable."""
        return self._run(inputs + self._tail)

    def _run(self, slots: list[Any]) -> tuple[list[Tensor], list[Any]]:
        mode = local.mode
        outer_shared = mode.shared
        try:
            mode.shared = {} if outer_shared is None else outer_shared
            for run, fetch, target, dead in OBSERVER[0].observed_instructions(self) if OBSERVER else self.instructions:
                slots[target] = run(*fetch(slots))
                for slot in dead:
                    slots[slot] = None
        finally:
            mode.shared = outer_shared
        results = []
        for slot, spec, is_shared in self._results:  # quicker than a comprehension, for a few items
            results.append(wrap(storage.copy(backend_of(spec.ctx), slots[slot]) if is_shared else slots[slot], spec))
        return results, slots

    def call(self, inputs: Sequence[Array]) -> tuple[list[Tensor], list[Any]]:
        """`run` on arrays, which are stamped if the Program writes them."""
        slots = []
        for array in inputs:
            slots.append(array._data)
        slots += self._tail
        for slot, derivation in self._derived:
            slots[slot] = derivation.of(inputs)
        if not self._written:
            return self._run(slots)
        for position in self._written:
            keep_for_undo(inputs[position])
        try:
            return self._run(slots)
        finally:
            for position in self._written:
                note_write(inputs[position])

    def label(self, node: Node) -> str:
        """The name of the symbol or block that `node` came from."""
        return self._labels[node]
