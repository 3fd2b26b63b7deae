"""The backward pass over a recorded tape, into the gradient buffers of its leaves."""

from collections.abc import Callable, Sequence
from typing import Any

from nbtensor.core.array import Array, Tensor, check_fits
from nbtensor.core.dispatch import record
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.graph import Entry, Leaf
from nbtensor.core.modes import Scope, local
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan
from nbtensor.core.step import Patch, Step
from nbtensor.engine.gradient_buffers import store_gradients
from nbtensor.engine.gradients import ALREADY_FREED, backpropagate, free
from nbtensor.operators.shape.creation import ones_of


def array_list(arrays: Any, what: str) -> list[Tensor]:
    """An array, or a list or tuple of arrays, as a list."""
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
    if not isinstance(head_grads, list | tuple):
        head_grads = [None] * len(arrays) if head_grads is None else [head_grads]
    if len(head_grads) != len(arrays):
        raise InvalidArgument(f"got {len(head_grads)} head gradients for {len(arrays)} heads")
    entries, grads = [], []
    for array, grad in zip(arrays, head_grads, strict=True):
        if array._entry is not None:
            if array._entry[0].cut_at:
                raise MXNetError(ALREADY_FREED)
            if grad is not None:
                check_fits(array_list(grad, "head gradients")[0], array, "the head gradient")
            entries.append(array._entry)
            grads.append(ones_of(array) if grad is None else grad.as_in_context(array.ctx))
    if not entries:
        raise MXNetError(
            "cannot differentiate an array that is not in a recorded graph: compute it inside "
            "autograd.record(), from an array or parameter that has a gradient attached"
        )
    return entries, grads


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
    if local.mode.builder is not None:
        raise MXNetError("backward cannot run inside a hybridized forward; autograd.grad can")
    with Scope(False, bool(train_mode)):
        entries, grads = seeds(heads, head_grads)
        unsummed: dict[Leaf, list[Patch]] = {}
        found, nodes = backpropagate(entries, grads, None, (), unsummed)
        leaves = [node for node in nodes if type(node) is Leaf]
        store_gradients([(leaf.grad, found.get((leaf, 0)), leaf.grad_req) for leaf in leaves], grads, unsummed)
    for leaf in leaves:
        leaf.is_fresh = True
    if not retain_graph:
        free(nodes)
