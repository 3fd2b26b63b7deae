"""Running a pass of an executor again, operator by operator, to see the arrays that its Programs do not keep."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nbtensor.core import random_keys
from nbtensor.core.array import Tensor, alias
from nbtensor.core.dispatch import record
from nbtensor.core.graph import Entry, Node
from nbtensor.core.modes import Scope
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan
from nbtensor.core.step import Step
from nbtensor.engine.gradients import backpropagate
from nbtensor.operators.shape.creation import ones_of
from nbtensor.symbol.evaluation import evaluate
from nbtensor.symbol.nodes import Output, SymbolNode
from nbtensor.symbol.symbol import Symbol

if TYPE_CHECKING:
    from nbtensor.executor.executor import Executor


class _Tap(Op):
    """Marks one use of an array on the tape, so that the gradient of that use can be asked for."""

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        return [grad]


class Replay:
    """Made just before a forward pass, whose random numbers and auxiliary states it keeps."""

    def __init__(self, executor: Executor, is_train: bool) -> None:
        self._symbol, self._ctx, self._is_train = executor._symbol, executor._ctx, is_train
        self._keys = random_keys.get_state()
        self._states = {name: array.copy() for name, array in executor.aux_dict.items()}
        self._arguments = dict(executor.arg_dict)
        self._wanted = {name for name, grad in executor.grad_dict.items() if grad is not None}

    def _evaluate(self, symbol: Symbol, arguments: dict[str, Tensor], tap: Any = None) -> list[Tensor]:
        inputs, keys = arguments | {name: x.copy() for name, x in self._states.items()}, random_keys.get_state()
        try:
            random_keys.set_state(self._keys)
            with Scope(tap is not None, self._is_train), self._ctx:
                return evaluate(symbol, inputs, self._ctx, tap=tap)
        finally:
            random_keys.set_state(keys)

    def values(self) -> dict[Output, Tensor]:
        """The array of every variable and of every operator's outputs."""
        internals = self._symbol.get_internals()
        return dict(zip(internals._heads, self._evaluate(internals, self._arguments), strict=True))

    def labelled_values(self, with_inputs: bool) -> Iterator[tuple[str, Tensor]]:
        """The outputs of each operator, after its inputs if those are wanted, with the names that monitors show."""
        values = self.values()
        for node in self._symbol._nodes():
            if node.op is not None:
                labelled = node.labelled(node.inputs if with_inputs else (), node.outputs())
                yield from [(name, values[entry]) for name, entry in labelled]

    def gradients(self, head_grads: Sequence[Tensor | None]) -> Iterator[tuple[SymbolNode, int, Tensor]]:
        """Each operator, last first, with the position and the gradient of each input that leads to an argument's."""
        uses: dict[Entry, tuple[SymbolNode, int]] = {}

        def tap(node: SymbolNode, operands: list[Tensor]) -> list[Tensor]:
            marked = [alias(x, None) for x in operands]
            for position, (x, use) in reversed(list(enumerate(zip(operands, marked, strict=True)))):
                record(_Tap(), Plan([x._spec], [x._spec], False), [x], [use])
                if use._entry is not None:
                    uses[use._entry] = node, position
            return marked

        leaves = {n: alias(x, (Node(None, ()), 0) if n in self._wanted else None) for n, x in self._arguments.items()}
        pairs = zip(self._evaluate(self._symbol, leaves, tap), head_grads, strict=True)
        heads = [(out._entry, ones_of(out) if grad is None else grad) for out, grad in pairs if out._entry]
        with Scope(False, self._is_train):
            found, _ = backpropagate([entry for entry, _ in heads], [grad for _, grad in heads], dict.fromkeys(uses))
        return ((*uses[entry], found[entry]) for entry in reversed(uses) if entry in found)


class MonitorCallback(NamedTuple):
    """The monitor that `Executor.set_monitor_callback` installs."""

    callback: Callable[[str, Tensor], object]
    with_inputs: bool

    def _before_forward(self, executor: Executor, is_train: bool) -> None:
        for name, array in Replay(executor, is_train).labelled_values(self.with_inputs):
            self.callback(name, array)

    def _before_backward(self, executor: Executor, head_grads: Sequence[Tensor | None]) -> None:
        """Only a `Monitor` shows gradients."""
