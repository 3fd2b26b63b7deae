"""What a gradient rule may ask about the operator call that it differentiates."""

from collections.abc import Callable, Sequence
from typing import Any

from nbtensor.core.array import OVERWRITTEN, TRACED, Tensor, hollow, wrap
from nbtensor.core.graph import Entry, Node


class Step:
    """The backward pass at one node. `needs[i]` is true if input `i` needs a gradient."""

    __slots__ = ("_wanted", "needs", "node")

    node: Node
    needs: Sequence[Any]

    def __init__(self, wanted: Callable[[Entry], str | None]) -> None:
        self._wanted = wanted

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
        if stamp[0] > node.time or data is None:
            return hollow(spec, OVERWRITTEN, (node, index))
        return wrap(data, spec, stamp, (node, index))
