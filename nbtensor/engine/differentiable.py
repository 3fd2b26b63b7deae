"""A Program with its backward Programs. On the tape, a call of it is one node."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from nbtensor.core.arguments import is_float
from nbtensor.core.array import OVERWRITTEN, Array, Hollow, Tensor, alias, hollow, wrap
from nbtensor.core.context import backend_of
from nbtensor.core.dispatch import record
from nbtensor.core.graph import Entry, Node, ancestors
from nbtensor.core.modes import Scope, local
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan, prepared
from nbtensor.core.spec import DENSE, Spec
from nbtensor.core.step import Step, has_been_written, keep_results, takes_gradient
from nbtensor.core.storage import Storage
from nbtensor.engine.gradients import backpropagate
from nbtensor.engine.program import Program
from nbtensor.engine.tape import GraphCall
from nbtensor.engine.tracing import Trace

# For each input, the storage type in which its gradient will be kept, or None if it needs none.
Wanted = tuple[str | None, ...]

# The default head gradient of a small output is made once.
_MOST_ONES_KEPT = 256
# Finding what the gradient of each output reads takes a trace for each.
_MOST_OUTPUTS_TRACED = 4


class Backward(NamedTuple):
    """A backward Program. It takes the head gradients that are present, then the forward values in `reads`."""

    program: Program
    reads: list[Entry]
    # The forward input that each output is the gradient of. The others have a gradient of zero.
    positions: list[int]
    # Where the forward Program leaves each of `reads`.
    slots: list[int]


class _Graph(NamedTuple):
    """What a `Backward` is made from."""

    trace: Trace
    outputs: list[Entry]
    reads: list[Entry]
    positions: list[int]


class _Usual(NamedTuple):
    """The backward pass from a dense gradient of one output to all leaves."""

    backward: Backward
    spec: Spec
    ones: Storage | None


class Differentiable:
    """A traced function of the trace's variables. `wanted` says which of them may need a gradient.

    The variables in `weights` are not batches, so those of them that need no gradient will seldom change.
    With `jit` the Programs have generated kernels, and the backward ones work out the `recomputed` values again.
    """

    def __init__(
        self,
        trace: Trace,
        outputs: Sequence[Tensor],
        wanted: Sequence[str | None] | None = None,
        weights: Collection[Node] = (),
        jit: bool = False,
    ) -> None:
        self.trace, self._jit = trace, jit
        self.heads = [trace.entry_of(out) for out in outputs]
        self.specs: list[Spec] = [out._spec for out in outputs]
        self._backwards: dict[Any, Backward] = {}
        self._usual: list[_Usual | None] = [None] * len(outputs)
        # The backward graphs that say what the forward Program must keep. Each becomes a Program when it is needed.
        self._graphs: dict[Any, _Graph] = {}
        if wanted is not None and any(wanted):
            for stypes in {tuple(spec.stype for spec in self.specs), (DENSE,) * len(outputs)}:
                self._graphs[stypes, tuple(wanted)] = self._traced(stypes, tuple(wanted))
        reads = dict.fromkeys([entry for graph in self._graphs.values() for entry in graph.reads])
        self.recomputed: Collection[Entry] = self._to_recompute(reads, tuple(wanted or ())) if jit and reads else ()
        self.kept = {entry: None for entry in reads if entry not in self.recomputed}
        trained = {node for node, stype in zip(trace.variables, wanted or (), strict=False) if stype}
        # What a pass to all leaves will want, unless integers make that depend on where they came from.
        is_known = wanted is not None and all(is_float(node.plan.dtype) for node in trained)
        self.usually_wanted = tuple(wanted or ()) if is_known else None
        self.forward = Program(trace, self.heads, self.kept, {*weights} - trained, jit=jit)
        self._plan = Plan([node.plan.spec for node in trace.variables], self.specs, True)

    def _traced(self, head_stypes: tuple[str | None, ...], wanted: Wanted) -> _Graph:
        trace = Trace()
        trace.forward_labels = self.trace.labels
        used = [index for index, stype in enumerate(head_stypes) if stype]
        head_grads = [trace.variable(self.specs[at].for_gradient().stored_as(head_stypes[at] or DENSE)) for at in used]
        variables = [(node, 0) for node in self.trace.variables]
        targets = {entry: stype for entry, stype in zip(variables, wanted, strict=True) if stype}
        with Scope(False, None), trace.active():
            found, _ = backpropagate([self.heads[index] for index in used], head_grads, targets)
        positions = [position for position, entry in enumerate(variables) if entry in found]
        outputs = [trace.entry_of(found[variables[position]]) for position in positions]
        reads: list[Any] = [array._entry for array in trace.captured.values()]
        return _Graph(trace, outputs, reads, positions)

    def _from_one(self, index: int) -> tuple[str | None, ...]:
        return tuple([DENSE if at == index else None for at in range(len(self.heads))])

    def _to_recompute(self, reads: Collection[Entry], wanted: Wanted) -> Collection[Entry]:
        from nbtensor.engine.recomputation import to_recompute  # only jit code needs it

        passes = [graph.reads for graph in self._graphs.values()]
        if len(self.heads) > _MOST_OUTPUTS_TRACED:
            passes.append([])
        elif len(self.heads) > 1:
            passes += filter(None, [self._traced(self._from_one(at), wanted).reads for at in range(len(self.heads))])
        return to_recompute(self.trace, self.heads, reads, passes)

    def backward(self, head_stypes: tuple[str | None, ...], wanted: Wanted) -> Backward:
        """The backward Program for head gradients of these storage types; None marks an unused output."""
        key = head_stypes, wanted
        backward = self._backwards.get(key)
        if backward is None:
            graph = self._graphs.pop(key, None)
            trace, outputs, reads, positions = graph or self._traced(*key)
            if self.recomputed:
                from nbtensor.engine.recomputation import recomputing

                trace, outputs, reads = recomputing(trace, outputs, reads, self.recomputed)
            slots = [self.forward.slot_of[entry] for entry in reads]
            backward = self._backwards[key] = Backward(Program(trace, outputs, jit=self._jit), reads, positions, slots)
        return backward

    def nodes(self) -> list[Node]:
        """The traced operators that the outputs or their gradients depend on, inputs first."""
        return [node for node in ancestors([*self.heads, *self.kept, *self.recomputed]) if node.op is not None]

    def _plan_usual(self, index: int) -> _Usual | None:
        if self.usually_wanted is not None:
            spec = self.specs[index].for_gradient().stored_as(DENSE).unmasked()
            ones = backend_of(spec.ctx).full(spec.shape, spec.dtype, 1) if spec.size <= _MOST_ONES_KEPT else None
            self._usual[index] = _Usual(self.backward(self._from_one(index), self.usually_wanted), spec, ones)
        return self._usual[index]

    def __call__(self, inputs: Sequence[Array]) -> list[Tensor]:
        """The outputs, given an array of the traced spec for each variable. Recorded like an operator."""
        return self.record(inputs) if local.mode.recording else self.forward.call(inputs)[0]

    def record(self, inputs: Sequence[Array]) -> list[Tensor]:
        """A call while recording."""
        outputs, slots = self.forward.call(inputs)
        record(_Call(self, slots), self._plan, inputs, outputs)
        return outputs


class _Call(GraphCall):
    """One recorded call, holding the slots that its forward Program left."""

    def __init__(self, function: Differentiable, slots: list[Any]) -> None:
        self.function, self.slots = function, slots  # it is never planned, so it needs no key

    def _values(self, step: Step, inputs: Sequence[Tensor]) -> dict[Entry, Tensor]:
        """The values that callers can reach, and so may have overwritten, and the views of any that they have."""
        values = {entry: step.result(index) for index, entry in reversed(list(enumerate(self.function.heads)))}
        values |= {(node, 0): array for node, array in zip(self.function.trace.variables, inputs, strict=True)}
        for view, owner in self.function.forward.owners.items():
            if view not in values and isinstance(values.get(owner), Hollow):
                values[view] = hollow(view[0].plan.spec, OVERWRITTEN, None)
        return values

    def gradient(self, step: Step, grads: list[Tensor | None], *inputs: Tensor) -> list[Tensor | None]:
        wanted = self.function.usually_wanted if step.is_for_all_leaves else None
        if wanted is None:
            needs = enumerate(step.needs)
            wanted = tuple([step.wants(at) if needed and takes_gradient(step, at) else None for at, needed in needs])
        if local.mode.recording:
            return self._recorded_gradient(step, grads, inputs, wanted)
        stypes, arguments = [], []
        for grad in grads:
            stypes.append(None if grad is None else grad._spec.stype)
            if grad is not None:
                arguments.append(grad._data)
        backward, slots = self.function.backward(tuple(stypes), wanted), self.slots
        if has_been_written(step.node):
            visible, slots = self._values(step, inputs), slots.copy()
            for entry, slot in zip(backward.reads, backward.slots, strict=True):
                if entry in visible:
                    slots[slot] = visible[entry]._data
        return _run_backward(backward, arguments, slots, len(inputs))

    def usual_gradient(self, node: Node, index: int, grad: Any) -> list[Tensor | None] | None:
        usual = self.function._usual[index] or self.function._plan_usual(index)
        if usual is None or has_been_written(node):
            return None
        backward, spec, data = usual
        if grad is not None:
            if not isinstance(grad, Array) or grad._spec is not spec:
                return None
            data = grad._data
        elif data is None:
            data = backend_of(spec.ctx).full(spec.shape, spec.dtype, 1)
        return _run_backward(backward, [data], self.slots, len(node.inputs))

    def _recorded_gradient(
        self, step: Step, grads: list[Tensor | None], inputs: Sequence[Tensor], wanted: Wanted
    ) -> list[Tensor | None]:
        """Unfold the call into a tape of its operators, with the values that it kept, and walk that."""
        forward, visible = self.function.forward, self._values(step, inputs)
        values: dict[Entry, Tensor] = {}
        # Constants get no place, as on any tape. A later pass would else need values that nothing has kept.
        places: dict[Entry, Any] = {}

        def stored(entry: Entry) -> Storage | None:
            node = entry[0]
            if entry in self.function.kept:
                return self.slots[forward.slot_of[entry]]
            if entry not in self.function.recomputed or any(isinstance(values[x], Hollow) for x in node.inputs):
                return None
            return prepared(node.plan).run(*[values[x]._data for x in node.inputs], *node.op.varying)

        def place(entry: Entry, new_entry: Entry | None) -> None:
            places[entry] = new_entry
            spec, known = entry[0].plan.outputs[entry[1]], visible.get(entry)
            if known is not None and not isinstance(known, Hollow):
                values[entry] = alias(known, new_entry)
            elif known is None and (data := stored(entry)) is not None:
                values[entry] = wrap(data, spec, None, new_entry)
            else:
                values[entry] = hollow(spec, OVERWRITTEN, new_entry)

        # Each input enters through a node of its own, since one array may be passed twice.
        gates = [Node(_PASS, [array._entry]) for array in inputs]
        for variable, gate, array in zip(forward.variables, gates, inputs, strict=True):
            gate.plan, gate.values = variable.plan, [array]
            place((variable, 0), gate.inputs[0] and (gate, 0))
        for traced in self.function.nodes():
            node = Node(traced.op, [places[entry] for entry in traced.inputs])
            node.plan, node.values = traced.plan, [values[entry] for entry in traced.inputs]
            is_constant = traced.cut_at or not any(node.inputs)
            for index in range(len(traced.plan.outputs)):
                place((traced, index), None if is_constant else (node, index))
            keep_results(node, [values[traced, index] for index in range(len(traced.plan.outputs))])
        ends = zip([places[head] for head in self.function.heads], grads, strict=True)
        used = [(entry, grad) for entry, grad in ends if entry and grad is not None]
        targets = {(gate, 0): stype for gate, stype in zip(gates, wanted, strict=True) if stype}
        found, _ = backpropagate([entry for entry, _ in used], [grad for _, grad in used], targets, set(gates))
        return [found.get((gate, 0)) for gate in gates]


def _run_backward(backward: Backward, arguments: list[Any], slots: list[Any], count: int) -> list[Tensor | None]:
    """The gradients of `count` inputs, given the storage of the head gradients and the forward Program's slots."""
    program, _, positions, read = backward
    for slot in read:
        arguments.append(slots[slot])
    results: list[Any] = program.run(arguments)[0]
    if len(results) == count:
        return results
    found: list[Tensor | None] = [None] * count
    for position, result in zip(positions, results):  # noqa: B905 (strict is slower)
        found[position] = result
    return found


class _Pass(Op):
    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        return [grad]


_PASS = _Pass()
