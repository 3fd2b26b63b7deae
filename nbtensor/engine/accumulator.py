"""Summing the terms of each gradient, as the backward pass finds them."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from nbtensor.core.arguments import FLOAT16, FLOAT32
from nbtensor.core.array import Tensor
from nbtensor.core.graph import Entry, Leaf, Node
from nbtensor.core.spec import DENSE
from nbtensor.core.step import Patch
from nbtensor.engine.gradient_buffers import at_height_of
from nbtensor.operators.elementwise.binary import sum_of
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.patches import sum_patches

# Terms of one gradient are summed this many at a time: few calls, and little memory held.
_TERMS_PER_SUM = 7


def _wide_sum(terms: Sequence[Tensor]) -> Tensor:
    """A partial sum of float16 terms, which would drift if it were rounded to float16 again and again."""
    return sum_of([term.astype(FLOAT32, copy=False) for term in terms])


def _alike(node: Node, terms: list[Tensor]) -> list[Tensor]:
    """The terms of a gradient in one shape, which those of a hashed table may not have."""
    for term in terms:
        if term._spec.shape != terms[0]._spec.shape and type(node) is Leaf:
            return [at_height_of(node.grad, term) for term in terms]
    return terms


class _Patches:
    """The patches of one gradient. They are summed into `base` whenever they hold as much as it does."""

    __slots__ = ("base", "dtype", "size", "waiting")

    def __init__(self, first: Patch) -> None:
        self.base: Tensor | None = None
        self.waiting, self.size, self.dtype = [first], first.inputs[0].size, first.inputs[0]._spec.dtype

    def add(self, patch: Patch) -> None:
        if self.size >= math.prod(patch.op.shape):
            self.base, self.waiting, self.size = self._plus(self.base), [], 0
        self.waiting.append(patch)
        self.size += patch.inputs[0].size

    def _plus(self, base: Tensor | None) -> Tensor:
        if self.dtype != FLOAT16:
            return sum_patches(base, self.waiting)
        wide = [Patch(op, (grad.astype(FLOAT32), *others)) for op, (grad, *others) in self.waiting]
        return sum_patches(base, wide)

    def total(self, others: Tensor | None) -> Tensor:
        """The sum of the patches and of the gradient's other terms."""
        if others is None and self.base is None and len(self.waiting) == 1:
            return sum_patches(None, self.waiting)
        base = self.base
        if others is not None:
            others = densely(others).astype(FLOAT32, copy=False) if self.dtype == FLOAT16 else densely(others)
            base = others if base is None else sum_of([base, others])
        return self._plus(base).astype(self.dtype, copy=False)


def _adds_in_place(node: Node) -> bool:
    if type(node) is not Leaf or node.grad_req != "add":
        return False
    return node.grad._spec.stype == DENSE and node.grad._spec.dtype != FLOAT16


class Accumulator:
    """The terms of each entry's gradient. `found` keeps the totals of the targets, by default the variables.

    If there is a dict `unsummed`, it gets the patches that a leaf can add to its buffer in place.
    """

    __slots__ = ("_targets", "_unsummed", "found", "patches", "terms")

    def __init__(self, targets: Collection[Entry] | None, unsummed: dict[Any, list[Patch]] | None) -> None:
        self._targets, self._unsummed = targets, unsummed
        # A node stands for its own first output, which spares most lookups the hashing of a pair. A single
        # term, the usual case, is kept without a list.
        self.terms: dict[Node | Entry, Any] = {}
        self.patches: dict[Node | Entry, _Patches] = {}
        self.found: dict[Entry, Tensor] = {}

    def add(self, entries: Sequence[Entry | None], gradients: Sequence[Any]) -> None:
        """Add each gradient, an array or a patch, to its entry's, where there are both."""
        terms, position = self.terms, -1
        for entry in entries:
            position += 1  # quicker than zip or enumerate, for one or two items
            if entry is not None and (gradient := gradients[position]) is not None:
                key = entry if entry[1] else entry[0]
                if type(gradient) is Patch:
                    self._add_patch(key, gradient)
                elif key not in terms:
                    terms[key] = gradient
                elif type(earlier := terms[key]) is not list:
                    terms[key] = [earlier, gradient]
                elif len(earlier) < _TERMS_PER_SUM - 1:
                    earlier.append(gradient)
                elif gradient._spec.dtype == FLOAT16:
                    terms[key] = [_wide_sum(_alike(entry[0], earlier)), gradient]
                else:
                    terms[key] = sum_of(_alike(entry[0], [*earlier, gradient]))

    def _add_patch(self, key: Node | Entry, patch: Patch) -> None:
        if key in self.patches:
            self.patches[key].add(patch)
        else:
            self.patches[key] = _Patches(patch)

    def total(self, node: Node, index: int = 0) -> Tensor | None:
        """The gradient of an output, or None for zero. Ask once, when all that use the output have been visited."""
        key = (node, index) if index else node
        total = self.terms.pop(key, None)
        if type(total) is list:
            total = _alike(node, total)
            is_widened = total[0]._spec.dtype != total[-1]._spec.dtype
            total = _wide_sum(total).astype(FLOAT16) if is_widened else sum_of(total)
        if self.patches and (patches := self.patches.pop(key, None)):
            if self._unsummed is not None and patches.base is None and _adds_in_place(node):
                self._unsummed[node] = patches.waiting
            else:
                total = patches.total(total)
        if total is not None and (node.op is None if self._targets is None else (node, index) in self._targets):
            self.found[node, index] = total
        return total

    def totals(self, node: Node) -> list[Tensor | None] | None:
        """`total` for each of several outputs, or None if all are zero."""
        totals, is_zero = [], True
        for index in range(len(node.plan.outputs)):
            totals.append(total := self.total(node, index))
            is_zero = is_zero and total is None
        return None if is_zero else totals
