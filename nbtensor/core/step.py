"""Calling a gradient rule, and what it may ask about the operator call that it differentiates."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbtensor.core.arguments import is_float
from nbtensor.core.array import OVERWRITTEN, TRACED, WRITTEN_AT, Array, Hollow, Tensor, alias, hollow, wrap
from nbtensor.core.errors import MXNetError
from nbtensor.core.graph import Entry, Leaf, Node
from nbtensor.core.op import Op
from nbtensor.core.spec import DENSE


class Patch(NamedTuple):
    """A gradient that `op` would make by putting its first input among zeros. See `operators.patches`."""

    op: Any
    inputs: Sequence[Tensor]


def keep_results(node: Node, outputs: Sequence[Array]) -> None:
    """Save a call's outputs for its gradient rule. The arrays themselves would make a cycle with the node."""
    results, stamps = [], []
    for out in outputs:
        results.append(None if isinstance(out, Hollow) else out._data)
        stamps.append(out._stamp)
    node.results, node.stamps = (results, stamps) if node.plan.is_multiple else (results[0], stamps[0])


def _has_written_input(node: Node) -> bool:
    for array in node.values:  # noqa: SIM110 (faster than a generator)
        if array._stamp[WRITTEN_AT] > node.time:
            return True
    return False


def has_been_written(node: Node) -> bool:
    """Whether an input or an output of a recorded call has changed since."""
    for stamp in node.stamps if node.plan.is_multiple else (node.stamps,):
        if stamp[WRITTEN_AT] > node.time:
            return True
    return _has_written_input(node)


def _inputs_as_recorded(node: Node) -> list[Tensor]:
    """The node's inputs at their place in the graph when it ran, and unreadable if written since."""
    inputs = []
    for array, entry in zip(node.values, node.inputs, strict=True):
        if array._stamp[WRITTEN_AT] > node.time:
            array = hollow(array._spec, OVERWRITTEN, entry)
        elif array._entry is not entry and not isinstance(array, Hollow):
            array = alias(array, entry)
        if node.plan.is_fallback and array.stype != DENSE and not isinstance(array, Hollow):
            array = array.tostype(DENSE)  # the forward call has reported it
        inputs.append(array)
    return inputs


class Step:
    """The backward pass at one node. `needs[i]` is true if input `i` needs a gradient."""

    __slots__ = ("_is_recorded", "_wanted", "is_for_all_leaves", "needs", "node")

    node: Node
    needs: Sequence[Entry | None]

    def __init__(self, wanted: Callable[[Entry], str | None], is_recorded: bool, is_for_all_leaves: bool) -> None:
        self._wanted, self._is_recorded, self.is_for_all_leaves = wanted, is_recorded, is_for_all_leaves

    def differentiate(
        self, node: Node, grad: Tensor | list[Tensor | None], needs: Sequence[Entry | None]
    ) -> Sequence[Tensor | Patch | None]:
        """Move to `node`, and call its gradient rule with the gradient of its output, or of each if it has several."""
        self.node, self.needs = node, needs
        inputs, time = node.values, node.time
        count, is_plain = len(inputs), not (self._is_recorded or node.plan.is_fallback)
        gradients: Sequence[Tensor | Patch | None]
        # The first two cases are the last one unrolled, for inputs that are still as they were. A call with
        # `*inputs` costs as much as a small operator.
        if is_plain and count == 2 and inputs[0]._stamp[WRITTEN_AT] < time and inputs[1]._stamp[WRITTEN_AT] < time:
            gradients = node.op.gradient(self, grad, inputs[0], inputs[1])
        elif is_plain and count == 1 and inputs[0]._stamp[WRITTEN_AT] < time:
            gradients = node.op.gradient(self, grad, inputs[0])
        else:
            is_current = is_plain and not _has_written_input(node)
            gradients = node.op.gradient(self, grad, *(inputs if is_current else _inputs_as_recorded(node)))
        if len(gradients) != count:
            name = getattr(node.op, "name", type(node.op).__name__)
            raise MXNetError(f"the gradient rule of {name} gave {len(gradients)} gradients for {count} inputs")
        return gradients

    def wants(self, position: int) -> str:
        """The storage type in which the gradient of an input will be kept."""
        entry = self.node.inputs[position]
        return (entry and self._wanted(entry)) or self.node.values[position].stype

    def result(self, index: int = 0) -> Tensor:
        """An output of the forward call."""
        node = self.node
        plan, data, stamp = node.plan, node.results, node.stamps
        spec = plan.outputs[index]
        if data is None:
            return hollow(spec, TRACED, (node, index))
        if plan.is_multiple:
            data, stamp = data[index], stamp[index]
        if stamp[WRITTEN_AT] > node.time or data is None:
            return hollow(spec, OVERWRITTEN, (node, index))
        return wrap(data, spec, stamp, (node, index))


def leads_to_a_variable(step: Step) -> bool:
    """Whether gradients for the inputs would reach a variable, rather than end at `zeros_like` or the like."""
    nodes = [entry[0] for entry in step.needs if entry]
    seen = set(nodes)
    for node in nodes:
        if node.op is None and not node.cut_at:
            return True
        if (
            not node.cut_at
            and type(node.op).gradient is not Op.gradient
            and getattr(node.op, "name", "") != "BlockGrad"
        ):
            sources = {entry[0] for entry in node.inputs if entry} - seen
            seen |= sources
            nodes += sources
    return False


def takes_gradient(step: Step, position: int = 0) -> bool:
    """Whether an input can use its gradient. Integers cannot, unless they are computed from an integer variable.

    Those that come from floating-point numbers are constant in them, and need not be able to hold a gradient.
    """
    if is_float(step.node.values[position]._spec.dtype):
        return True
    entries = [step.node.inputs[position]]
    seen = set(entries)
    for node, index in filter(None, entries):
        if node.cut_at or is_float((node.grad._spec if type(node) is Leaf else node.plan.outputs[index]).dtype):
            continue
        if node.op is None:
            return True
        sources = set(node.inputs) - seen
        seen |= sources
        entries += sources
    return False
