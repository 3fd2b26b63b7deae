"""Tracing a whole step: the function that gives the loss, and the backward pass from it."""

import gc
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from nbtensor.core.array import Hollow, Tensor, alias, leaf_of
from nbtensor.core.errors import NeedsValues
from nbtensor.core.graph import Entry, Leaf, Node
from nbtensor.core.modes import Scope
from nbtensor.core.op import Op
from nbtensor.core.spec import Spec
from nbtensor.core.storage import values_of
from nbtensor.core.writes import keep_out_of_trace
from nbtensor.engine.gradients import backpropagate
from nbtensor.engine.tracing import Trace
from nbtensor.operators.shape.creation import ones_of, zeros_of

# Takes an array for each spec. Returns the arrays to differentiate, and those to return.
StepFunction = Callable[[list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


class StepTrace(Trace):
    """The graph of one recorded call of `function`, and of the gradients of the leaves that it reads.

    `strays` are the traced arrays that the function has kept somewhere, and `constants` the variables that it made.
    """

    is_step = True

    def __init__(self, function: StepFunction, specs: Sequence[Spec]) -> None:
        super().__init__()
        self._made: list[weakref.ref[Tensor]] = []
        with self.active(), Scope(True, True):
            heads, self.results = self._call(function, specs)
        self.strays = self._survivors()
        self.constants = {node for node in [*self.captured] if self._is_only_holder(node)}
        # The gradient of each array that has a buffer for one, in the storage type of that buffer.
        self.gradients: dict[Node, Tensor] = {}
        with self.active(), Scope(False, True):
            self._differentiate(heads)
        self._made = []

    def _call(self, function: StepFunction, specs: Sequence[Spec]) -> tuple[list[Entry], list[Entry]]:
        inputs = [self.variable(spec) for spec in specs]
        for array in inputs:
            keep_out_of_trace(array)
        self._made += map(weakref.ref, inputs)
        heads, results = function(inputs)
        return [*map(self.entry_of, heads)], [*map(self.entry_of, results)]

    def apply(self, op: Op, inputs: Sequence[Tensor], common: Mapping[str, Any] | None, shares: bool) -> list[Tensor]:
        outputs = super().apply(op, inputs, common, shares)
        self._made += [weakref.ref(out) for out in outputs if isinstance(out, Hollow)]
        return outputs

    def _survivors(self) -> list[Tensor]:
        if any(reference() is not None for reference in self._made):
            gc.collect()
        return [*{id(array): array for reference in self._made if (array := reference()) is not None}.values()]

    def _is_only_holder(self, node: Node) -> bool:
        array = self.captured[node]
        if isinstance(array, Hollow):
            raise NeedsValues("it attaches a gradient to an array that it has computed, or uses one from another trace")
        if array._entry is not None and leaf_of(array) is None and not array._entry[0].cut_at:
            raise NeedsValues("it reads an array that was computed while recording")
        original, self.captured[node] = weakref.ref(array), alias(array, array._entry)
        del array
        if (held := original()) is not None:
            self.captured[node] = held
        return held is None

    def _differentiate(self, heads: Sequence[Entry]) -> None:
        leaves: dict[Leaf, Node] = {}
        for node, array in self.captured.items():
            if (leaf := leaf_of(array)) is not None and leaves.setdefault(leaf, node) is not node:
                raise NeedsValues("it reads one parameter through two arrays")
        targets = {(node, 0): leaf.grad.stype for leaf, node in leaves.items()}
        seeds = [ones_of(node.plan.outputs[at].for_gradient()) for node, at in heads]
        found, reached = backpropagate(heads, seeds, targets)
        for node in [node for node in reached if (node, 0) in targets]:
            stype, gradient = targets[node, 0], found.get((node, 0))
            if gradient is None:
                gradient = zeros_of(node.plan.spec.for_gradient(), stype)
            self.gradients[node] = gradient if gradient.stype == stype else gradient.tostype(stype)
        if not self.gradients:
            raise NeedsValues("its loss depends on no parameter")

    def outline(self) -> list[Hashable]:
        """Equal for two traces that compute the same."""
        numbers = {node: at for at, node in enumerate((*self.variables, *self.nodes))}

        def named(entries: Sequence[Entry]) -> Hashable:
            return tuple([(numbers[node], at) for node, at in entries])

        def content(array: Tensor) -> Hashable:
            data = array._data
            parts = [values_of(data), *[getattr(data, name) for name in ("indices", "indptr") if hasattr(data, name)]]
            return array._spec, *[hash(node.plan.backend.to_host(part).tobytes()) for part in parts]

        outline: list[Hashable] = [named(self.results)]
        for node, array in self.captured.items():
            outline.append(content(array) if node in self.constants else id(array))
        return outline + [(x.op.key, repr(x.op.varying), named(x.inputs), not x.cut_at) for x in self.nodes]
