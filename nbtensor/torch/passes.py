"""Collecting the terms of a backward pass, and stepping each table once when the pass has succeeded."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import numpy as np
import torch

from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.held_signals import uninterrupted
from nbtensor.torch.sharing import buffer_of, pytorchs_threads
from nbtensor.torch.stepper import Stepper
from nbtensor.torch.terms import Term

# By the id of the weight. A stepper keeps its weight alive, so an entry holds while `stepper.weight` is that one.
_steppers: weakref.WeakValueDictionary[int, Stepper] = weakref.WeakValueDictionary()
# By PyTorch's number for the pass. Only its callback keeps a pass alive, so the terms of one that fails are dropped.
_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()


class _Pass:
    """The terms so far for each table."""

    def __init__(self) -> None:
        self._terms: dict[tuple[Stepper, int], tuple[torch.Tensor, list[Term]]] = {}

    def add(self, stepper: Stepper, weight: torch.Tensor, *terms: Term) -> None:
        self._terms.setdefault((stepper, id(weight)), (weight, []))[1].extend(terms)

    def finish(self) -> None:
        """Step the tables, unless this pass is part of another."""
        if (node := torch._C._current_autograd_node()) is not None:
            self._join_after(node)
            return
        tables = [(stepper, weight, terms) for (stepper, _), (weight, terms) in self._terms.items()]
        self._terms = {}
        with pytorchs_threads():
            steps = [stepper.prepare(terms, weight) for stepper, weight, terms in tables]

            def step_all() -> None:
                for step, (stepper, weight, _) in zip(steps, tables, strict=True):
                    stepper.last_step = threading.get_ident(), torch.autograd._get_sequence_nr()
                    torch.autograd.graph.increment_version(weight)
                    step()

            uninterrupted(step_all)

    def _join_after(self, node: Any) -> None:
        """Hand the terms to the pass whose `node` has started this one, as a reentrant checkpoint does."""

        def drop(*_: Any) -> None:
            for handle in handles:
                handle.remove()

        def hand_over(*_: Any) -> None:
            for (stepper, _id), (weight, terms) in self._terms.items():
                current_pass().add(stepper, weight, *terms)
            self._terms = {}

        # If the outer pass fails within the node, a later one must not get these terms.
        handles = node.register_prehook(drop), node.register_hook(hand_over)


def current_pass() -> _Pass:
    """The backward pass that is running."""
    number = torch._C._current_graph_task_id()
    if (found := _passes.get(number)) is None:
        found = _passes[number] = _Pass()
        torch.autograd.Variable._execution_engine.queue_callback(found.finish)
    return found


def refuse_create_graph() -> None:
    """Call in a backward pass."""
    if torch.is_grad_enabled():
        raise MXNetError("create_graph=True is not supported through the lookups of nbtensor's tables")


def refuse_stale_repeat(stepper: Stepper) -> None:
    """Raise if a checkpoint is repeating a lookup whose rows have been stepped since."""
    node, (thread, number) = torch._C._current_autograd_node(), stepper.last_step
    if node is not None and thread == threading.get_ident() and node._sequence_nr() < number:
        raise MXNetError(
            "a checkpoint cannot repeat its lookup, because another backward pass has stepped the table since; "
            "add the losses and call backward once, or look the rows up outside the checkpoint"
        )


def _stepper_of(weight: torch.Tensor) -> Stepper | None:
    stepper = _steppers.get(id(weight))
    return stepper if stepper is not None and stepper.weight is weight else None


def _take_gradient(weight: torch.Tensor) -> None:
    """Make a term of the gradient from other uses of a weight, such as a tied output layer or a penalty."""
    if (grad := weight.grad) is None or (stepper := _stepper_of(weight)) is None:
        return
    weight.grad = None
    refuse_create_graph()
    if grad.is_sparse and grad.sparse_dim() == 1:
        term = Term(grad._values(), buffer_of(grad._indices()[0]))
    else:  # as in a row-sparse gradient buffer, rows of zeros count as unused
        grad = grad.to_dense()
        rows = np.flatnonzero(grad.ne(0).any(1).numpy())
        term = Term(grad if len(rows) == len(grad) else grad[rows], rows)
    current_pass().add(stepper, weight, term)


def claim(weight: torch.Tensor, own: Stepper) -> Stepper:
    """The stepper of `weight`: that of the first layer to have it, and else `own`."""
    if (stepper := _stepper_of(weight)) is None:
        own.weight, _steppers[id(weight)] = weight, own
        return own
    if stepper.request != own.request:
        raise InvalidArgument("layers that share a weight need the same optimizer and optimizer_params")
    return stepper


def watch(weight: torch.Tensor) -> None:
    """Keep gradients from collecting in `weight.grad`, where PyTorch's optimizers would find them."""
    if weight.requires_grad and _take_gradient not in (weight._post_accumulate_grad_hooks or {}).values():
        weight.register_post_accumulate_grad_hook(_take_gradient)
