"""A Program with its backward Programs. On the tape, a call of it is one node."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from nbtensor.core.array import OVERWRITTEN, Array, Hollow, Tensor, alias, hollow, wrap
from nbtensor.core.dispatch import record
from nbtensor.core.graph import Entry, Node
from nbtensor.core.modes import Scope, local
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, Spec
from nbtensor.core.step import Step, has_been_written, keep_results, takes_gradient
from nbtensor.engine.gradients import backpropagate
from nbtensor.engine.program import Program
from nbtensor.engine.tracing import Trace

# For each input, the storage type in which its gradient will be kept, or None if it needs none.
Wanted = tuple[str | None, ...]


class Backward(NamedTuple):
    """A backward Program. It takes the head gradients that are present, then the forward values in `reads`."""

    program: Program
    reads: list[Entry]
    # The forward input that each output is the gradient of. The others have a gradient of zero.
    positions: list[int]


class Differentiable:
    """A traced function of the trace's variables. `wanted` says which of them may need a gradient.

    The variables in `weights` are not batches, so those of them that need no gradient will seldom change.
    """

    def __init__(
        self,
        trace: Trace,
        outputs: Sequence[Tensor],
        wanted: Sequence[str | None] | None = None,
        weights: Collection[Node] = (),
    ) -> None:
        self.trace = trace
        self.heads = [trace.entry_of(out) for out in outputs]
        self.specs: list[Spec] = [out._spec for out in outputs]
        self._backwards: dict[Any, Backward] = {}
        keep: dict[Entry, None] = {}
        if wanted is not None and any(wanted):
            for stypes in {tuple(spec.stype for spec in self.specs), (DENSE,) * len(outputs)}:
                keep.update(dict.fromkeys(self.backward(stypes, tuple(wanted)).reads))
        trained = {node for node, stype in zip(trace.variables, wanted or (), strict=False) if stype}
        # What a pass to all leaves will want, unless integers make that depend on where they came from.
        is_known = wanted is not None and all(node.plan.dtype.kind == "f" for node in trained)
        self.usually_wanted = tuple(wanted or ()) if is_known else None
        self.forward = Program(trace, self.heads, keep, {*weights} - trained)
        self._plan = Plan([node.plan.spec for node in trace.variables], self.specs, True)

    def backward(self, head_stypes: tuple[str | None, ...], wanted: Wanted) -> Backward:
        """The backward Program for head gradients of these storage types; None marks an unused output."""
        key = head_stypes, wanted
        if key not in self._backwards:
            trace = Trace()
            trace.forward_labels = self.trace.labels
            used = [index for index, stype in enumerate(head_stypes) if stype]
            head_grads = [trace.variable(self.specs[index].stored_as(head_stypes[index] or DENSE)) for index in used]
            variables = [(node, 0) for node in self.trace.variables]
            targets = {entry: stype for entry, stype in zip(variables, wanted, strict=True) if stype}
            with Scope(False, None), trace.active():
                found, _ = backpropagate([self.heads[index] for index in used], head_grads, targets)
            positions = [position for position, entry in enumerate(variables) if entry in found]
            outputs = [trace.entry_of(found[variables[position]]) for position in positions]
            reads: list[Any] = [array._entry for array in trace.captured.values()]
            self._backwards[key] = Backward(Program(trace, outputs), reads, positions)
        return self._backwards[key]

    def __call__(self, inputs: Sequence[Array]) -> list[Tensor]:
        """The outputs, given an array of the traced spec for each variable. Recorded like an operator."""
        outputs, slots = self.forward.call(inputs)
        if local.mode.recording:
            record(_Call(self, slots), self._plan, inputs, outputs)
        return outputs


class _Call(Op):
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
        program, reads, positions = self.function.backward(tuple(stypes), wanted)
        slot_of, slots = self.function.forward.slot_of, self.slots
        visible = self._values(step, inputs) if has_been_written(step.node) else {}
        for entry in reads:
            arguments.append(visible[entry]._data if entry in visible else slots[slot_of[entry]])
        found: list[Tensor | None] = [None] * len(inputs)
        for position, result in zip(positions, program.run(arguments)[0], strict=True):
            found[position] = result
        return found

    def _recorded_gradient(
        self, step: Step, grads: list[Tensor | None], inputs: Sequence[Tensor], wanted: Wanted
    ) -> list[Tensor | None]:
        """Unfold the call into a tape of its operators, without computing them again, and walk that."""
        forward, visible = self.function.forward, self._values(step, inputs)
        values: dict[Entry, Tensor] = {}
        places: dict[Entry, Entry] = {}

        def place(entry: Entry, new_entry: Entry) -> None:
            places[entry] = new_entry
            spec, known = entry[0].plan.outputs[entry[1]], visible.get(entry)
            if known is not None and not isinstance(known, Hollow):
                values[entry] = alias(known, new_entry)
            elif known is None and (data := self.slots[forward.slot_of[entry]]) is not None:
                values[entry] = wrap(data, spec, None, new_entry)
            else:
                values[entry] = hollow(spec, OVERWRITTEN, new_entry)

        # Each input enters through a node of its own, since one array may be passed twice.
        gates = [Node(_PASS, [array._entry]) for array in inputs]
        for variable, gate, array in zip(forward.variables, gates, inputs, strict=True):
            gate.plan, gate.values = variable.plan, [array]
            place((variable, 0), (gate, 0))
        for traced in forward.traced_nodes:
            node = Node(traced.op, [places[entry] for entry in traced.inputs])
            node.plan, node.values, node.cut_at = traced.plan, [values[entry] for entry in traced.inputs], traced.cut_at
            for index in range(len(traced.plan.outputs)):
                place((traced, index), (node, index))
            keep_results(node, [values[traced, index] for index in range(len(traced.plan.outputs))])
        used = [(places[head], grad) for head, grad in zip(self.function.heads, grads, strict=True) if grad is not None]
        targets = {(gate, 0): stype for gate, stype in zip(gates, wanted, strict=True) if stype}
        found, _ = backpropagate([entry for entry, _ in used], [grad for _, grad in used], targets, set(gates))
        return [found.get((gate, 0)) for gate in gates]


class _Pass(Op):
    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        return [grad]


_PASS = _Pass()
