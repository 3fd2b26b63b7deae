"""What all reductions share: which axes they remove."""

import functools
import math

from nbtensor.core.arguments import Shape, resolve_axes
from nbtensor.core.op import Op
from nbtensor.core.spec import Spec


@functools.lru_cache(256)
def _reduced(op: "Reduction", shape: Shape) -> tuple[Shape, int]:
    """`shape` with 1 for each reduced axis, and how many elements go into each result."""
    axes = op.axes(len(shape))
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape)), math.prod(shape[a] for a in axes)


class Reduction(Op):
    """Combines the elements along some axes."""

    axis: Shape | None
    keepdims: bool
    exclude: bool

    def axes(self, rank: int) -> Shape:
        """The reduced axes, in order."""
        named = resolve_axes(self.axis or (), rank)
        return tuple(axis for axis in range(rank) if not named or (axis in named) != self.exclude)

    def kept_shape(self, shape: Shape) -> Shape:
        """`shape` with 1 for each reduced axis."""
        return _reduced(self, shape)[0]

    def count(self, shape: Shape) -> int:
        """How many elements of an array of this shape go into each result."""
        return _reduced(self, shape)[1]

    def infer_shape(self, x: Spec) -> Shape:
        axes = self.axes(x.ndim)
        remaining = tuple(size for axis, size in enumerate(x.shape) if axis not in axes) or (1,)
        return self.kept_shape(x.shape) if self.keepdims else remaining
