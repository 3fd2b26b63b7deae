"""Operators that repeat an array along axes."""

import math
from typing import Unpack

from nbtensor.core.arguments import Axes, Shape, ShapeLike, as_int, as_ints, as_optional_int, resolve_axes, resolve_axis
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, OMITTED, Common, Op, builds, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, ROW_SPARSE, Spec
from nbtensor.core.step import Step
from nbtensor.core.storage import RowSparse, Storage
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops.backend import Buffer


def broadcast_shape(a: Shape, b: Shape) -> Shape:
    """The shape that two shapes broadcast to, by NumPy's rules."""
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True))
    if any(m != n and 1 not in (m, n) for m, n in pairs):
        raise InvalidArgument(f"the shapes {a} and {b} cannot be broadcast together")
    return tuple(n if m == 1 else m for m, n in pairs)


def unbroadcast(grad: Tensor, shape: Shape) -> Tensor:
    """Sum a gradient over the axes along which `shape` was broadcast."""
    if grad.shape == shape:
        return grad
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != grad.shape[axis])
    return view_as(grad.sum(axes, keepdims=True) if axes else grad, shape)


class _Broadcasting(Op):
    rearranges = True
    bfloat16_inputs = (0,)
    free_inputs = (1,)

    def new_shape(self, shape: Shape, *others: Shape) -> Shape:
        raise NotImplementedError

    def infer_shape(self, x: Spec, *others: Spec) -> Shape:
        shape = self.new_shape(x.shape, *[other.shape for other in others])
        if min(shape, default=0) < 0 or broadcast_shape(x.shape, shape) != shape:
            raise InvalidArgument(f"cannot broadcast the shape {x.shape} to {shape}")
        return shape

    @kernel(DENSE, ANY, ...)
    def dense(self, plan: Plan, x: Buffer, *others: Storage) -> Buffer:
        return plan.backend.broadcast(x, plan.shape)

    def gradient(self, step: Step, grad: Tensor, x: Tensor, *others: Tensor) -> list[Tensor | None]:
        return [unbroadcast(grad, x.shape), *[None] * len(others)]


class Stretch(_Broadcasting):
    """See `stretch`."""

    name = "_stretch"
    shape: Shape

    def new_shape(self, shape: Shape, *others: Shape) -> Shape:
        return self.shape

    @kernel(ROW_SPARSE, gives=ROW_SPARSE, when=lambda op, x: (x.ndim, x.shape[0]) == (len(op.shape), op.shape[0]))
    def within_rows(self, plan: Plan, x: RowSparse) -> RowSparse:
        return x.with_values(plan.backend.broadcast(x.values, (len(x.indices), *self.shape[1:])))


def stretch(x: Tensor, shape: Shape) -> Tensor:
    """`x` broadcast to exactly this shape; `x` itself if it has it."""
    return x if x.shape == shape else apply1(cached_op(Stretch, shape=shape), x)


class _BroadcastTo(_Broadcasting):
    name = "broadcast_to"
    shape: Shape

    def new_shape(self, shape: Shape, *others: Shape) -> Shape:
        padded = ((1,) * len(self.shape) + shape)[len(shape) :]
        return tuple(wanted or size for wanted, size in zip(self.shape, padded, strict=True))


@builds()
def broadcast_to(data: T = OMITTED, shape: ShapeLike = (), **common: Unpack[Common]) -> T:
    """Repeat axes of size 1 to reach `shape`, in which 0 keeps a size."""
    return apply1(_BroadcastTo(shape=as_ints(shape, "shape")), data, common)


def _with_sizes(shape: Shape, axes: Shape, sizes: Shape) -> Shape:
    if len(axes) != len(sizes):
        raise InvalidArgument(f"got {len(axes)} axes but {len(sizes)} sizes")
    changes = dict(zip(resolve_axes(axes, len(shape)), sizes, strict=True))
    return tuple(changes.get(axis, size) for axis, size in enumerate(shape))


class _BroadcastAxis(_Broadcasting):
    name = "broadcast_axis"
    axis: Shape
    size: Shape

    def new_shape(self, shape: Shape, *others: Shape) -> Shape:
        return _with_sizes(shape, self.axis, self.size)


@builds("broadcast_axis", "broadcast_axes")
def broadcast_axis(data: T = OMITTED, axis: Axes = (), size: Axes = (), **common: Unpack[Common]) -> T:
    """Repeat the given axes, of size 1, to the given sizes."""
    return apply1(_BroadcastAxis(axis=as_ints(axis, "axis"), size=as_ints(size, "size")), data, common)


class _BroadcastLike(_Broadcasting):
    name = "broadcast_like"
    input_names = ("lhs", "rhs")
    lhs_axes: Shape | None
    rhs_axes: Shape | None

    def new_shape(self, shape: Shape, *others: Shape) -> Shape:
        (other,) = others
        if not self.lhs_axes and not self.rhs_axes:
            return other
        sizes = tuple(other[resolve_axis(axis, len(other))] for axis in self.rhs_axes or ())
        return _with_sizes(shape, self.lhs_axes or (), sizes)


@builds()
def broadcast_like(
    lhs: T = OMITTED, rhs: T = OMITTED, lhs_axes: Axes = None, rhs_axes: Axes = None, **common: Unpack[Common]
) -> T:
    """Broadcast `lhs` to the shape of `rhs`, or only its `lhs_axes` to the sizes of `rhs_axes`."""
    if any(axes is not None and not as_ints(axes, "the axes") for axes in (lhs_axes, rhs_axes)):
        raise InvalidArgument("broadcast_like: lhs_axes and rhs_axes must name some axes; leave them out to mean all")
    op = _BroadcastLike(lhs_axes=as_ints(lhs_axes, "lhs_axes") or None, rhs_axes=as_ints(rhs_axes, "rhs_axes") or None)
    return apply2(op, lhs, rhs, common)


class _Tile(Op):
    name = "tile"
    reps: Shape

    def expand(self, x: Tensor) -> Tensor:
        rank = max(x.ndim, len(self.reps))
        pairs = list(zip((1,) * (rank - len(self.reps)) + self.reps, (1,) * (rank - x.ndim) + x.shape, strict=True))
        spaced = view_as(x, [n for _, size in pairs for n in (1, size)])
        return view_as(stretch(spaced, tuple(n for pair in pairs for n in pair)), [math.prod(pair) for pair in pairs])


@builds()
def tile(data: T = OMITTED, reps: ShapeLike = (), **common: Unpack[Common]) -> T:
    """Repeat the whole array `reps` times along each axis, matched from the right."""
    return apply1(_Tile(reps=as_ints(reps, "reps")), data, common)


class _Repeat(Op):
    name = "repeat"
    repeats: int
    axis: int | None

    def expand(self, x: Tensor) -> Tensor:
        shape = (x.size,) if self.axis is None else x.shape
        axis = resolve_axis(self.axis or 0, len(shape))
        before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
        repeated = stretch(view_as(x, (*before, size, 1, *after)), (*before, size, self.repeats, *after))
        return view_as(repeated, (*before, size * self.repeats, *after))


@builds()
def repeat(data: T = OMITTED, repeats: int = OMITTED, axis: int | None = None, **common: Unpack[Common]) -> T:
    """Repeat each element along `axis`, or by default in the flattened array."""
    if as_int(repeats, "repeats") < 0:
        raise InvalidArgument(f"repeat: repeats must not be negative, but is {repeats}")
    return apply1(_Repeat(repeats=int(repeats), axis=as_optional_int(axis, "axis")), data, common)
