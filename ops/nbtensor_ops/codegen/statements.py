"""What a region computes: statements on strided views, which work sample by sample.

The *samples* are the positions along some leading axes of every statement. A region can be cut between samples, since
no sample reads what another computes. Only a sum over all of them is left for afterwards.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbtensor_ops.layout import Shape


class Store:
    """`size` numbers: a buffer, a result that may never leave the registers, or else all equal to `constant`."""

    __slots__ = ("constant", "size")

    def __init__(self, size: int, constant: float | None = None) -> None:
        self.size, self.constant = size, constant


def contiguous_strides(shape: Sequence[int]) -> Shape:
    """The strides of a C-ordered array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def joint_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The stride of these axes taken as one, if they can be."""
    moving = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    is_even = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(moving))
    return None if not is_even else moving[-1][1] if moving else 0


class View(NamedTuple):
    """Elements of a store. If there are `rows`, int64 positions in this shape, each moves its element by `row_size`."""

    store: Store
    shape: Shape
    strides: Shape
    start: int = 0
    rows: View | None = None
    row_size: int = 0

    @staticmethod
    def whole(store: Store, shape: Shape) -> View:
        """All of `store`, in order."""
        return View(store, shape, contiguous_strides(shape) if store.constant is None else (0,) * len(shape))

    def looked_up(self, positions: View) -> View:
        """The rows at `positions` of a view that is not itself looked up."""
        shape, leading = positions.shape + self.shape[1:], (0,) * len(positions.shape)
        rows = positions._replace(shape=shape, strides=positions.strides + (0,) * (len(self.shape) - 1))
        return View(self.store, shape, leading + self.strides[1:], self.start, rows, self.strides[0])

    def broadcast(self, shape: Shape) -> View:
        """This view repeated to fill `shape`, by NumPy's rules."""
        own = [stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        strides = (*[0] * (len(shape) - len(own)), *own)
        return self._replace(shape=shape, strides=strides, rows=self.rows and self.rows.broadcast(shape))

    def sliced(self, region: Sequence[range]) -> View:
        """The part with a range for each axis."""
        pairs = list(zip(region, self.strides, strict=True))
        return self._replace(
            shape=tuple(map(len, region)),
            strides=tuple(span.step * stride for span, stride in pairs),
            start=self.start + sum(span.start * stride for span, stride in pairs),
            rows=self.rows and self.rows.sliced(region),
        )

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in another shape, if strides can say that."""
        strides: list[int] = []
        old = new = 0
        while new < len(shape):
            old_end, new_end = old, new + 1
            while (have := math.prod(self.shape[old:old_end])) != (want := math.prod(shape[new:new_end])):
                old_end, new_end = old_end + (have < want), new_end + (have > want)
            if (stride := joint_stride(self.shape[old:old_end], self.strides[old:old_end])) is None:
                return None
            strides += [stride * own for own in contiguous_strides(shape[new:new_end])]
            old, new = old_end, new_end
        rows = self.rows and self.rows.reshaped(shape)
        return None if self.rows and not rows else self._replace(shape=shape, strides=tuple(strides), rows=rows)

    def sample_counts(self, is_own: bool) -> set[int]:
        """The numbers of samples that suit this view. If it `is_own`, each must keep to its share of the store."""
        counts = set()
        for axes in range(min(1, len(self.shape)), len(self.shape) + 1):
            count, step = math.prod(self.shape[:axes]), joint_stride(self.shape[:axes], self.strides[:axes])
            if step is None:
                break
            reach = self.start + sum(
                (n - 1) * own for n, own in zip(self.shape[axes:], self.strides[axes:], strict=True)
            )
            if not is_own or count == 1 or (step * count == self.store.size and reach < step):
                counts.add(count)
        if self.rows is None:
            return counts
        return set() if is_own else counts & self.rows.sample_counts(False)


class Statement(NamedTuple):
    """`target = formula(*operands, *numbers)` on views of one shape. With no formula, it copies.

    One that `sums` adds its operand to a target that starts as zeros, and whose stride is 0 along the summed axes.
    """

    target: View
    formula: Callable[..., Any] | None
    operands: tuple[View, ...]
    numbers: tuple[float, ...] = ()
    sums: bool = False
    divisor: float = 1.0  # of a total

    @property
    def is_total(self) -> bool:
        """Whether it sums over the samples, so that its result is complete only after the region."""
        return self.sums and self.target.shape[0] > 1 and self.target.strides[0] == 0

    def sample_counts(self) -> set[int]:
        """The numbers of samples that suit it, if others compute its operands."""
        counts = self.target.sample_counts(not self.is_total)
        return counts.intersection(*[view.sample_counts(False) for view in self.operands])
