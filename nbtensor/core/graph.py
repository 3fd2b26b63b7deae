"""The one record behind the autograd tape, traces and symbols."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbtensor.core.plan import Plan

# One clock orders all nodes and all writes to arrays.
tick = itertools.count(1).__next__


class Node:
    """An operator applied to the outputs of earlier nodes; without an operator, a variable.

    On a tape or in a trace it also has what a gradient rule needs: the plan, the input arrays
    (`values`), and the storage and write stamps of the outputs. `cut_at` is the time from which
    gradients no longer pass through it.
    """

    __slots__ = ("cut_at", "inputs", "op", "plan", "results", "stamps", "time", "values")

    plan: Plan
    values: Sequence[Any]
    results: Any
    stamps: Any

    def __init__(self, op: Any, inputs: Sequence[Any]) -> None:
        self.op = op
        self.inputs = inputs  # an Entry each; on a tape, None for an input that needs no gradient
        self.time = tick()
        self.cut_at = 0


# A node and the number of one of its outputs.
Entry = tuple[Node, int]


class Leaf(Node):
    """The variable behind an array with a gradient buffer. `is_fresh` is set by each backward pass."""

    __slots__ = ("grad", "grad_req", "is_fresh")

    def __init__(self, grad: Any, grad_req: str) -> None:
        super().__init__(None, ())
        self.grad, self.grad_req, self.is_fresh = grad, grad_req, False


creation_time = operator.attrgetter("time")


def ancestors(entries: Iterable[Entry]) -> list[Node]:
    """The nodes that `entries` depend on, inputs before their users."""
    nodes = list(dict.fromkeys(node for node, _ in entries))
    seen = set(nodes)
    for node in nodes:
        for entry in node.inputs:
            if entry is not None and entry[0] not in seen:
                seen.add(entry[0])
                nodes.append(entry[0])
    return sorted(nodes, key=creation_time)
