"""The backward pass over a recorded tape, into the gradient buffers of its leaves."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nbtensor.core.array import Array, Tensor, check_fits
from nbtensor.core.dispatch import record
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.graph import Entry, Leaf, Node
from nbtensor.core.modes import local
from nbtensor.core.observation import OBSERVER
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan
from nbtensor.core.step import Patch, Step
from nbtensor.engine.gradient_buffers import store_gradient, store_gradients
from nbtensor.engine.gradients import ALREADY_FREED, backpropagate, free
from nbtensor.operators.shape.creation import ones_of

# The nodes of a backward pass, and the leaves that it reached.
_Visited = tuple[Sequence[Node], Iterable[Leaf]]


class GraphCall(Op):
    """The operator of a node that stands for a whole graph."""

    def usual_gradient(self, node: Node, index: int, grad: Any) -> Sequence[Tensor | None] | None:
        """`gradient` in an unrecorded pass from one output to all leaves, as arrays that share no memory.

        `grad` is unchecked, and None stands for ones. The result is None if the call needs the full pass.
        """
        raise NotImplementedError


def array_list(arrays: Any, what: str) -> list[Tensor]:
    """An array, or a list or tuple of arrays, as a list."""
    if isinstance(arrays, Tensor):
        return [arrays]
    items = list(arrays) if isinstance(arrays, list | tuple) else [arrays]
    for item in items:
        if not isinstance(item, Array):
            raise WrongType(f"{what} must be NDArrays, not {type(item).__name__}")
    return items


class _GivenRule(Op):
    rule: Callable[[Tensor], Sequence[Tensor | None]]

    def gradient(self, step: Step, grad: Tensor, *inputs: Tensor) -> Sequence[Tensor | None]:
        return self.rule(grad)


def record_with(rule: Callable[[Tensor], Sequence[Tensor | None]], inputs: Sequence[Array], result: Array) -> None:
    """Put on the tape a new `result` that no operator made. `rule` turns its gradient into one for each input."""
    record(_GivenRule(rule=rule), Plan([x._spec for x in inputs], [result._spec], False), inputs, [result])


def seeds(heads: Any, head_grads: Any) -> tuple[list[Entry], list[Tensor]]:
    """Check the heads of a backward pass, and return their entries and gradients, by default ones."""
    arrays = array_list(heads, "heads")
    if head_grads is None:
        head_grads = [None] * len(arrays)
    elif not isinstance(head_grads, list | tuple):
        head_grads = [head_grads]
    if len(head_grads) != len(arrays):
        raise InvalidArgument(f"got {len(head_grads)} head gradients for {len(arrays)} heads")
    entries, grads = [], []
    for array, grad in zip(arrays, head_grads):  # noqa: B905 (strict is slower)
        if array._entry is not None:
            if array._entry[0].cut_at:
                raise MXNetError(ALREADY_FREED)
            if grad is not None:
                check_fits(array_list(grad, "head gradients")[0], array, "the head gradient")
                grad = grad.astype(array._spec.for_gradient().dtype, copy=False)
            entries.append(array._entry)
            grads.append(ones_of(array._spec.for_gradient()) if grad is None else grad.as_in_context(array.ctx))
    if not entries:
        raise MXNetError(
            "cannot differentiate an array that is not in a recorded graph: compute it inside "
            "autograd.record(), from an array or parameter that has a gradient attached"
        )
    return entries, grads


def _through_tape(heads: Any, head_grads: Any) -> _Visited:
    entries, grads = seeds(heads, head_grads)
    unsummed: dict[Leaf, list[Patch]] = {}
    found, nodes = backpropagate(entries, grads, None, (), unsummed)
    leaves, destinations = [], []
    for node in nodes:
        if type(node) is Leaf:
            leaves.append(node)
            destinations.append((node.grad, found.get((node, 0)), node.grad_req))
    store_gradients(destinations, grads, unsummed)
    return nodes, leaves


def _through_one_call(head: Any, head_grad: Any) -> _Visited | None:
    """The pass over a tape that is one call of a graph on distinct leaves, so that there is nothing to walk or sum.

    For any other tape it does nothing, and returns None.
    """
    if not isinstance(head, Array) or head._entry is None or OBSERVER:
        return None
    node, index = head._entry
    if not isinstance(node.op, GraphCall):
        return None
    leaves: dict[Leaf, int] = {}
    position = -1
    for entry in node.inputs:
        position += 1  # quicker than enumerate, for a few items
        if entry is not None:
            if type(leaf := entry[0]) is not Leaf or leaf in leaves:
                return None
            leaves[leaf] = position
    gradients = node.op.usual_gradient(node, index, head_grad)
    if gradients is None:
        return None
    for leaf in leaves:
        store_gradient(leaf.grad, gradients[leaves[leaf]], leaf.grad_req, True)
    return (node,), leaves


def backward(
    heads: Tensor | Sequence[Tensor],
    head_grads: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool = False,
    train_mode: bool = True,
) -> None:
    """Store the gradients of `heads` in the buffers of the variables that they were computed from.

    Each operator is differentiated in the mode that it ran in; `train_mode` is the flag that a
    custom `Function.backward` sees. The graph is freed unless `retain_graph` is set.
    """
    mode = local.mode
    if mode.builder is not None:
        raise MXNetError("backward cannot run inside a hybridized forward; autograd.grad can")
    outer = mode.recording, mode.training  # a Scope would take a tenth of the time of a short pass
    try:
        mode.recording, mode.training = False, bool(train_mode)
        nodes, leaves = _through_one_call(heads, head_grads) or _through_tape(heads, head_grads)
    finally:
        mode.recording, mode.training = outer
    for leaf in leaves:
        leaf.is_fresh = True
    if not retain_graph:
        free(nodes)
