"""Operators that change an array's shape or the order of its axes, but not its values."""

import math
from collections.abc import Sequence
from typing import Any, Unpack

from nbtensor.core.arguments import (
    Axes,
    Shape,
    ShapeLike,
    as_bool,
    as_int,
    as_ints,
    as_optional_int,
    resolve_axes,
    resolve_axis,
)
from nbtensor.core.array import Array, T, Tensor
from nbtensor.core.dispatch import apply1, apply2, view
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.op import ANY, OMITTED, Common, Op, PartialShape, builds, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, Spec
from nbtensor.core.step import Step
from nbtensor.core.storage import Csr, RowSparse, Storage, convert, to_csr
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor_ops.backend import Buffer


def _keeps_rows(op: "Reshaping", x: Spec, *others: Spec) -> bool:
    return op.infer_shape(x, *others)[:1] == x.shape[:1]


def _is_matrix(op: "Reshaping", x: Spec, *others: Spec) -> bool:
    return len(op.infer_shape(x, *others)) == 2 and 0 < x.size < 2**63


class Reshaping(Op):
    """The same elements in the same order, under the shape that `new_shape` gives."""

    rearranges = True
    bfloat16_inputs = (0,)
    free_inputs = (1,)

    def new_shape(self, shape: Shape, *others: Shape) -> Shape:
        """The output's shape, from those of the inputs."""
        raise NotImplementedError

    def infer_shape(self, x: Spec, *others: Spec) -> Shape:
        shape = self.new_shape(x.shape, *[other.shape for other in others])
        if math.prod(shape) != x.size:
            raise InvalidArgument(f"cannot give an array of shape {x.shape} the shape {shape}")
        return shape

    def aliases(self, x: Spec, *others: Spec) -> bool:
        return x.stype == DENSE

    @kernel(DENSE, ANY, ...)
    def dense(self, plan: Plan, x: Buffer, *others: Storage) -> Buffer:
        return x.reshape(plan.shape)

    @kernel(ROW_SPARSE, ANY, ..., gives=ROW_SPARSE, when=_keeps_rows)
    def within_rows(self, plan: Plan, x: RowSparse, *others: Storage) -> RowSparse:
        return x.with_values(plan.backend.copy(x.values).reshape((len(x.values), *plan.shape[1:])))

    @kernel(CSR, ANY, ..., gives=CSR, when=_is_matrix)
    def renumbered_entries(self, plan: Plan, x: Csr, *others: Storage) -> Csr:
        return Csr.from_flat_positions(
            plan.backend, plan.backend.copy(x.values), x.flat_positions(plan.backend), plan.shape
        )

    def gradient(self, step: Step, grad: Tensor, x: Tensor, *others: Tensor) -> list[Tensor | None]:
        return [view_as(grad, x.shape), *[None] * len(others)]


class _ViewAs(Reshaping):
    name = "_view_as"
    shape: Shape

    def new_shape(self, shape: Shape, *others: Shape) -> Shape:
        return self.shape


def view_as(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A view of `x` with exactly this shape, in which no number has a special meaning."""
    return x if x.shape == shape else view(cached_op(_ViewAs, shape=tuple(shape)), x)


def _decode(codes: Sequence[int], shape: Shape) -> list[int]:
    """Follow the codes of `reshape`, leaving -1 for the size to infer. Raises IndexError if they overrun."""
    sizes: list[int] = []
    axis = position = 0
    while position < len(codes):
        code, position = codes[position], position + 1
        if code == -2:
            sizes, axis = [*sizes, *shape[axis:]], len(shape)
        elif code == -3:
            sizes, axis = [*sizes, shape[axis] * shape[axis + 1]], axis + 2
        elif code == -4:
            first, second, whole = codes[position], codes[position + 1], shape[axis]
            first, second = (
                whole // (second or 1) if first == -1 else first,
                whole // (first or 1) if second == -1 else second,
            )
            if min(first, second) < 0 or first * second != whole:
                raise IndexError
            sizes, axis, position = [*sizes, first, second], axis + 1, position + 2
        elif code >= -1:
            sizes, axis = [*sizes, code or shape[axis]], axis + 1
        else:
            raise IndexError
    return sizes


class Reshape(Reshaping):
    """See `reshape`."""

    name = "Reshape"
    shape: Shape
    reverse: bool

    def new_shape(self, shape: Shape, *others: Shape) -> Shape:
        order = -1 if self.reverse else 1
        try:
            sizes = _decode(self.shape[::order], shape[::order])[::order]
        except IndexError:
            raise InvalidArgument(f"the codes {self.shape} do not fit an array of shape {shape}") from None
        if sizes.count(-1) > 1:
            raise InvalidArgument(f"only one size of the shape {self.shape} can be inferred")
        known = math.prod(size for size in sizes if size != -1)
        return tuple(math.prod(shape) // (known or 1) if size == -1 else size for size in sizes)


@builds("Reshape", "reshape")
def reshape(
    data: T = OMITTED,
    shape: ShapeLike = (),
    reverse: bool = False,
    target_shape: ShapeLike | None = None,
    keep_highest: bool = False,
    **common: Unpack[Common],
) -> T:
    """A copy with another shape. The method of the same name gives a view.

    In `shape`, 0 keeps an axis, -1 infers one, -2 keeps all that remain, -3 merges two, and -4
    splits one into the next two numbers. With `reverse` the axes are matched from the right.
    `target_shape` is the older form, in which 0 infers an axis and `keep_highest` keeps the first.
    """
    codes = as_ints(shape, "shape")
    if not codes:
        old = [size or -1 for size in as_ints(target_shape, "target_shape")]
        if not old:
            raise InvalidArgument("reshape: needs a shape")
        codes = (0, *old[1:]) if as_bool(keep_highest, "keep_highest") else tuple(old)
    return apply1(Reshape(shape=codes, reverse=as_bool(reverse, "reverse")), data, common)


class _ReshapeLike(Reshaping):
    name = "reshape_like"
    input_names = ("lhs", "rhs")
    lhs_begin: int | None
    lhs_end: int | None
    rhs_begin: int | None
    rhs_end: int | None

    def new_shape(self, shape: Shape, *others: Shape) -> Shape:
        sizes = list(shape)
        sizes[self.lhs_begin : self.lhs_end] = others[0][self.rhs_begin : self.rhs_end]
        return tuple(sizes)


@builds()
def reshape_like(
    lhs: T = OMITTED,
    rhs: T = OMITTED,
    lhs_begin: int | None = None,
    lhs_end: int | None = None,
    rhs_begin: int | None = None,
    rhs_end: int | None = None,
    **common: Unpack[Common],
) -> T:
    """`lhs` with the shape of `rhs`, or with a range of its axes replaced by a range of those of `rhs`."""
    bounds = {"lhs_begin": lhs_begin, "lhs_end": lhs_end, "rhs_begin": rhs_begin, "rhs_end": rhs_end}
    return apply2(_ReshapeLike(**{name: as_optional_int(at, name) for name, at in bounds.items()}), lhs, rhs, common)


class Flatten(Reshaping):
    """See `flatten`."""

    name = "Flatten"

    def new_shape(self, shape: Shape, *others: Shape) -> Shape:
        return math.prod(shape[:1]), math.prod(shape[1:])


@builds("Flatten", "flatten")
def flatten(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """A matrix that keeps the first axis and merges all others."""
    return apply1(Flatten(), data, common)


def without_axis(shape: Shape, axis: int) -> Shape:
    """`shape` less one axis, counted from the front."""
    return shape[:axis] + shape[axis + 1 :]


class ExpandDims(Reshaping):
    """See `expand_dims`."""

    name = "expand_dims"
    axis: int

    def new_shape(self, shape: Shape, *others: Shape) -> Shape:
        axis = resolve_axis(self.axis, len(shape) + 1)
        return (*shape[:axis], 1, *shape[axis:])

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        if (out := outputs[0]) and len(out) > 1:
            inputs[0] = unify(inputs[0], without_axis(out, resolve_axis(self.axis, len(out))))


@builds()
def expand_dims(data: T = OMITTED, axis: int = OMITTED, **common: Unpack[Common]) -> T:
    """Insert an axis of size 1."""
    return apply1(ExpandDims(axis=as_int(axis, "axis")), data, common)


class Squeeze(Reshaping):
    """See `squeeze`."""

    name = "squeeze"
    axis: Shape | None

    def new_shape(self, shape: Shape, *others: Shape) -> Shape:
        axes = resolve_axes(self.axis, len(shape)) if self.axis else [i for i, size in enumerate(shape) if size == 1]
        if any(shape[axis] != 1 for axis in axes):
            raise InvalidArgument(f"the axes {self.axis} of the shape {shape} do not all have size 1")
        return tuple(size for axis, size in enumerate(shape) if axis not in axes) or (1,)

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        data, out = inputs[0], outputs[0]
        if self.axis and (data or (out and out not in ((0,), (1,)))):  # one element may come from either of two ranks
            rank = len(data) if data else len(out or ()) + len(self.axis)
            axes, kept = resolve_axes(self.axis, rank), iter(out or ())
            inputs[0] = unify(data, tuple(1 if axis in axes else next(kept, 0) for axis in range(rank)))


@builds()
def squeeze(data: T = OMITTED, axis: Axes = None, **common: Unpack[Common]) -> T:
    """Remove the given axes of size 1, or all of them. One axis always remains."""
    return apply1(Squeeze(axis=as_ints(axis, "axis") or None), data, common)


class Permuting(Op):
    """Puts the axes in another order."""

    rearranges = True
    bfloat16_inputs = (0,)

    def order(self, rank: int) -> Shape:
        raise NotImplementedError

    def infer_shape(self, x: Spec) -> Shape:
        return tuple(x.shape[axis] for axis in self.order(x.ndim))

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        if out := outputs[0]:
            order = self.order(len(out))
            inputs[0] = unify(inputs[0], tuple(out[order.index(axis)] for axis in range(len(out))))

    @kernel(DENSE, prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Any:
        return plan.backend.prepare_transpose(x.shape, self.order(x.ndim), x.dtype)

    @kernel(ROW_SPARSE, gives=ROW_SPARSE, when=lambda op, x: op.order(x.ndim)[0] == 0)
    def within_rows(self, plan: Plan, x: RowSparse) -> RowSparse:
        return x.with_values(plan.backend.transpose(x.values, self.order(len(x.shape))))

    @kernel(CSR, gives=CSR)
    @kernel(ROW_SPARSE, gives=CSR, when=lambda op, x: x.ndim == 2)
    def sparse_matrix(self, plan: Plan, x: Storage) -> Storage:
        if self.order(2) == (0, 1):
            return convert(plan.backend, x, CSR)
        return to_csr(plan.backend, x).transposed(plan.backend)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        return [apply1(cached_op(Transpose, axes=tuple(map(self.order(x.ndim).index, range(x.ndim)))), grad)]


class Transpose(Permuting):
    """See `transpose`."""

    name = "transpose"
    axes: Shape

    def order(self, rank: int) -> Shape:
        if self.axes and len(self.axes) != rank:
            raise InvalidArgument(f"the axes {self.axes} do not fit a shape with {rank} axes")
        return resolve_axes(self.axes, rank) or tuple(reversed(range(rank)))


@builds()
def transpose(data: T = OMITTED, axes: Axes = None, **common: Unpack[Common]) -> T:
    """Put the axes in the order `axes`, by default reversed. A sparse matrix gives a CSR one."""
    return apply1(Transpose(axes=as_ints(axes, "axes")), data, common)


class _SwapAxes(Permuting):
    name = "SwapAxis"
    dim1: int
    dim2: int

    def order(self, rank: int) -> Shape:
        first, second = resolve_axis(self.dim1, rank), resolve_axis(self.dim2, rank)
        return tuple({first: second, second: first}.get(axis, axis) for axis in range(rank))


@builds("SwapAxis", "swapaxes")
def swapaxes(data: T = OMITTED, dim1: int = 0, dim2: int = 0, **common: Unpack[Common]) -> T:
    """Exchange two axes."""
    return apply1(_SwapAxes(dim1=as_int(dim1, "dim1"), dim2=as_int(dim2, "dim2")), data, common)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    """`x` with one axis, counted from the front, moved to another position."""
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return x if source == destination else transpose(x, order)


def moveaxis(tensor: Tensor, source: Axes, destination: Axes) -> Tensor:
    """A copy with the axes `source` at the positions `destination`, and the others in their order."""
    if not isinstance(tensor, Array):
        raise WrongType(f"moveaxis needs an NDArray, not {type(tensor).__name__}")
    sources = resolve_axes(as_ints(source, "source"), tensor.ndim)
    destinations = resolve_axes(as_ints(destination, "destination"), tensor.ndim)
    if len(sources) != len(destinations):
        raise InvalidArgument(f"moveaxis: got {len(sources)} sources but {len(destinations)} destinations")
    moved, others = dict(zip(destinations, sources, strict=True)), iter(sorted({*range(tensor.ndim)} - {*sources}))
    return transpose(tensor, [moved[at] if at in moved else next(others) for at in range(tensor.ndim)])
