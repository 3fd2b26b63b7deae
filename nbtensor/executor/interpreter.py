"""The executor of a graph that branches on values, which no Program can stand for."""

from collections.abc import Sequence
from typing import Any

from nbtensor.core.array import Tensor, alias
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.graph import Entry, Node
from nbtensor.core.modes import Scope
from nbtensor.core.spec import DENSE, Spec, spec_of
from nbtensor.engine.gradient_buffers import store_gradients
from nbtensor.engine.gradients import backpropagate
from nbtensor.executor.executor import Executor
from nbtensor.executor.graphs import BoundGraph
from nbtensor.operators.shape.creation import ones_of, zeros_of
from nbtensor.symbol.dtypes import infer_dtypes
from nbtensor.symbol.evaluation import evaluate
from nbtensor.symbol.shapes import infer_shapes


class InterpretingExecutor(Executor):
    """Applies the operators one by one, on a tape of its own. An output whose shape changes becomes a new array."""

    # The place on the tape of each input that gets a gradient, by its position; and the outputs.
    _tape: tuple[dict[int, Entry], list[Tensor]] | None = None

    def _planned_outputs(self) -> Sequence[Spec]:
        nodes, specs = self._symbol._nodes(), self._graph.specs
        shapes = infer_shapes(nodes, {name: spec.shape for name, spec in specs.items()})
        dtypes = infer_dtypes(nodes, {name: spec.dtype for name, spec in specs.items()}, True, None, shapes)
        return [spec_of(shapes.get(head) or (0,), dtypes[head], DENSE, self._ctx) for head in self._symbol._heads]

    def _compute(self, is_train: bool) -> None:
        self._tape = None
        leaves = {position: (Node(None, ()), 0) for position, stype in enumerate(self._wanted) if stype}
        inputs = {name: alias(self._inputs[at], leaves.get(at)) for name, at in self._position.items()}
        with Scope(bool(leaves), is_train), self._ctx:
            results = evaluate(self._symbol, inputs, self._ctx, self._graph._stateful)
        self._tape = leaves, results
        with Scope(False, None):
            pairs = zip(self.outputs, results, strict=True)
            self.outputs[:] = [old if old.shape == new.shape else zeros_of(new, DENSE) for old, new in pairs]
            self._show(results, is_disposable=False)

    def _release(self) -> None:
        super()._release()
        self._tape = None

    def backward(self, out_grads: Any = None, is_train: bool = True) -> None:
        """See `Executor.backward`."""
        if not self._destinations:
            return
        if self._tape is None:
            raise MXNetError("backward needs a forward pass first")
        leaves, results = self._tape
        with Scope(False, None):
            given = self._checked_heads(out_grads)
            for monitor in self._monitors:
                monitor._before_backward(self, given)
            heads = [(out._entry, ones_of(out) if x is None else x) for out, x in zip(results, given, strict=True)]
            recorded = [(entry, grad) for entry, grad in heads if entry is not None]
            targets = {entry: self._wanted[position] for position, entry in leaves.items()}
            found, _ = backpropagate([entry for entry, _ in recorded], [grad for _, grad in recorded], targets)
            by_position = {position: found.get(entry) for position, entry in leaves.items()}
            gradients = [(buffer, by_position.get(at), request) for at, buffer, request in self._destinations]
            store_gradients(gradients, [head for head in given if head is not None])

    def explain(self, is_train: bool | None = None) -> str:
        """Refused, since the kernel calls depend on the values."""
        raise InvalidArgument("this graph branches on values, so it has no fixed list of kernel calls to explain")

    def debug_str(self) -> str:
        """The symbol's nodes."""
        return self._symbol.debug_str()


def new_executor(graph: BoundGraph, *arrays: Any) -> Executor:
    """The kind of executor that suits `graph`, with the other arguments of `Executor`."""
    return (Executor if graph.is_traceable else InterpretingExecutor)(graph, *arrays)
