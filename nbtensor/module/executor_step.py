"""The whole training step of one executor, traced and compiled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from nbtensor.core.array import Tensor
from nbtensor.core.errors import NeedsValues
from nbtensor.core.graph import Leaf
from nbtensor.symbol.evaluation import evaluate
from nbtensor.training.compiled import StepProgram
from nbtensor.training.tracing import StepTrace

if TYPE_CHECKING:
    from nbtensor.module.executor_group import ExecutorGroup
    from nbtensor.module.updates import Updates


class ExecutorStep:
    """For a group on one context. `program` is None if its graph must run as usual."""

    def __init__(self, group: ExecutorGroup, updates: Updates) -> None:
        self._executor = executor = group.execs[0]
        self._updates = updates
        bound = executor.arg_dict | executor.aux_dict
        self._inputs = {name: array for name, array in bound.items() if name not in group.slots}
        self._leaves = [(bound[name], (Leaf(executor.grad_dict[name], "write"), 0)) for name in group.trained]
        self.program: StepProgram | None = None

        def call(inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            outputs = evaluate(executor._symbol, bound | dict(zip(self._inputs, inputs, strict=True)), executor._ctx)
            return outputs, outputs

        has_custom_operator = any(node.op and "instances" in node.op.fields for node in executor._symbol._nodes())
        if has_custom_operator or any(array._spec.dtype.kind != "f" for array, _ in self._leaves):
            return
        with self._as_leaves(), contextlib.suppress(NeedsValues):
            trace = StepTrace(call, [array._spec for array in self._inputs.values()])
            # A module also steps the weights that no gradient reaches, and a compiled step would leave them out.
            if len(trace.gradients) == len(self._leaves):
                weights = {updates.keys[name]: (name, bound[name]) for name in group.trained}
                self.program = StepProgram(trace, updates.updater, weights)

    @contextlib.contextmanager
    def _as_leaves(self) -> Iterator[None]:
        """A module's weights have no gradients attached, and the tracer looks for them."""
        entries = [array._entry for array, _ in self._leaves]
        try:
            for array, entry in self._leaves:
                array._entry = entry
            yield
        finally:
            for (array, _), before in zip(self._leaves, entries, strict=True):
                array._entry = before

    def is_current(self, updates: Updates) -> bool:
        """Whether the optimizer and its states are those that the step was made for."""
        with self._as_leaves():
            return updates is self._updates and (self.program is None or self.program.is_current())

    def run(self, inputs: Mapping[str, Tensor]) -> bool:
        """Set the outputs for `inputs`. Returns whether it has updated the weights, rather than stored gradients."""
        program, executor = self.program, self._executor
        assert program is not None
        executor._feed(inputs)
        executor._last = None
        outputs, slots = program.compute([*self._inputs.values()])
        executor._show(outputs, is_disposable=False)
        if program.reason is None:
            program.update(slots, self._updates.optimizer.rescale_grad, [])
        return program.reason is None
