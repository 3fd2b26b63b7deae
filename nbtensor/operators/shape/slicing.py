"""Operators that take or replace a rectangular region of an array."""

import builtins
import itertools
import math
from collections.abc import Sequence
from typing import Any, Unpack

from nbtensor.core.arguments import (
    INT64,
    Axes,
    Shape,
    as_int,
    as_ints,
    as_items,
    as_optional_int,
    resolve_axes,
    resolve_axis,
)
from nbtensor.core.array import T, Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply1, apply2, view
from nbtensor.core.errors import InvalidArgument, OutOfRange
from nbtensor.core.op import ANY, OMITTED, Common, Op, PartialShape, builds, cached_op, kernel, on_cpu
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, Spec
from nbtensor.core.step import Patch, Step
from nbtensor.core.storage import Csr, RowSparse, Storage
from nbtensor.operators.elementwise.pointwise import densely, unify
from nbtensor.operators.patches import Placing, patch
from nbtensor.operators.shape.broadcasting import broadcast_shape, unbroadcast
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer

# The positions taken on each axis.
Region = tuple[range, ...]
Bounds = int | Sequence[int | None] | None


def shifted(backend: Backend, indices: Buffer, offset: int) -> Buffer:
    """`indices + offset`."""
    return backend.binary(formulas.add, indices, backend.scalar(offset, INT64))


def along(shape: Shape, axis: int, span: range) -> Region:
    """The region that is `span` on one axis and whole on the others."""
    return tuple(span if position == axis else range(size) for position, size in enumerate(shape))


def _select(backend: Backend, indices: Buffer, span: range) -> tuple[Buffer, Buffer]:
    """Which `indices` are in a `span` of positive step, and their numbers within it."""
    offsets, step = shifted(backend, indices, -span.start), backend.scalar(span.step, INT64)
    numbers = backend.binary(formulas.divide, offsets, step)
    if span.step > 1:
        is_between = backend.binary(formulas.not_equal, backend.binary(formulas.multiply, numbers, step), offsets)
        numbers = backend.select(is_between, backend.full(numbers.shape, INT64, -1), numbers)
    chosen = backend.nonzero_rows(shifted(backend, backend.resolve_ids(numbers, len(span), "absent")[0], 1))
    return chosen, backend.gather_rows(numbers, chosen)


def _is_contiguous(region: Region, shape: Shape) -> bool:
    """Whether the region is one run of memory: single positions, then one span, then whole axes."""
    first = next((axis for axis, span in enumerate(region) if len(span) != 1), len(region) - 1)
    is_run = region[first].step == 1 or len(region[first]) == 1
    return is_run and region[first + 1 :] == tuple(map(range, shape[first + 1 :]))


def _ascends(axis: int) -> Any:
    return lambda op, x, *others: op.region(x.shape, *[other.shape for other in others])[axis].step > 0


def _skips_columns(op: "Slicing", x: Spec, *others: Spec) -> bool:
    return op.region(x.shape, *[other.shape for other in others])[1].step > 1


def csr_region(backend: Backend, x: Csr, region: Region) -> Csr:
    """A region of `x` whose columns ascend."""
    rows, columns = region
    positions = backend.binary(formulas.multiply, backend.arange(len(rows)), backend.scalar(rows.step, INT64))
    positions = shifted(backend, positions, rows.start)
    if columns.step == 1:
        return x.take_rows(backend, positions, columns)
    x = x.take_rows(backend, positions)
    chosen, numbers = _select(backend, x.indices, columns)
    values, indptr = backend.gather_rows(x.values, chosen), backend.search(chosen, x.indptr, False)
    return Csr(values, numbers, indptr, (len(rows), len(columns)))


def scipy_region(backend: Backend, x: Csr, region: Region) -> Csr:
    """Any region of `x`, cut by SciPy."""
    if not all(region):
        return Csr.without_entries(backend, tuple(map(len, region)), x.values.dtype)
    key = tuple(builtins.slice(span.start, span.stop if span.stop >= 0 else None, span.step) for span in region)
    return Csr.from_scipy(backend, x.as_scipy(backend)[key], x.values.dtype)


class Slicing(Op):
    """The elements in the region that `region` gives."""

    rearranges = True
    bfloat16_inputs = (0,)
    free_inputs = (1,)

    def region(self, shape: Shape, *others: Shape) -> Region:
        """The region to take, from the shapes of the inputs."""
        raise NotImplementedError

    def _planned(self, plan: Plan) -> Region:
        return self.region(*[spec.shape for spec in plan.inputs])

    def infer_shape(self, x: Spec, *others: Spec) -> Shape:
        return tuple(map(len, self.region(x.shape, *[other.shape for other in others])))

    def aliases(self, x: Spec, *others: Spec) -> bool:
        region = self.region(x.shape, *[other.shape for other in others])
        return x.stype == DENSE and x.ndim > 0 and _is_contiguous(region, x.shape)

    def view_start(self, x: Spec, *others: Spec) -> int:
        region = self.region(x.shape, *[other.shape for other in others])
        return sum(span.start * math.prod(x.shape[axis + 1 :]) for axis, span in enumerate(region))

    @kernel(DENSE, ANY, ..., prepares=True)
    def dense(self, plan: Plan, *specs: Spec) -> Any:
        region = self._planned(plan)
        if plan.aliases:
            size, start, stop = specs[0].size, plan.view_start, plan.view_start + plan.spec.size
            return lambda x, *others: x.reshape(size)[start:stop].reshape(plan.shape)
        take = plan.backend.prepare_take_region(specs[0].shape, region, plan.dtype)
        is_plain = len(specs) == 1 and plan.shape == tuple(map(len, region))
        return take if is_plain else lambda x, *others: take(x).reshape(plan.shape)

    @kernel(CSR, ANY, ..., gives=CSR, when=lambda op, *inputs: _skips_columns(op, *inputs) and on_cpu(op, *inputs))
    @kernel(CSR, ANY, ..., gives=CSR, when=lambda op, *inputs: not _ascends(1)(op, *inputs))
    def with_scipy_on_host(self, plan: Plan, x: Csr, *others: Storage) -> Csr:
        return scipy_region(plan.backend, x, self._planned(plan))

    @kernel(CSR, ANY, ..., gives=CSR)
    def entries(self, plan: Plan, x: Csr, *others: Storage) -> Csr:
        return csr_region(plan.backend, x, self._planned(plan))

    @kernel(ROW_SPARSE, ANY, ..., gives=ROW_SPARSE, when=_ascends(0))
    def stored_rows(self, plan: Plan, x: RowSparse, *others: Storage) -> RowSparse:
        backend, (rows, *within) = plan.backend, self._planned(plan)
        bounds = [backend.search(x.indices, backend.full((1,), INT64, row), False) for row in (rows.start, rows.stop)]
        first, stop = (int(backend.to_host(bound)[0]) for bound in bounds)
        chosen, numbers = _select(backend, x.indices[first:stop], rows)
        values = backend.take_region(backend.gather_rows(x.values[first:stop], chosen), (range(len(chosen)), *within))
        return RowSparse(values, numbers, plan.shape)

    def gradient(self, step: Step, grad: Tensor, x: Tensor, *others: Tensor) -> list[Tensor | Patch | None]:
        region, unused = self._planned(step.node.plan), [None] * len(others)
        if step.wants(0) == ROW_SPARSE and region[0].step > 0:
            return [apply1(cached_op(_PlaceRows, spans=region, shape=x.shape), densely(grad)), *unused]
        return [patch(cached_op(PlaceRegion, spans=region, shape=x.shape), densely(grad)), *unused]


class _TakeRegion(Slicing):
    name = "_take_region"
    spans: Region

    def region(self, shape: Shape, *others: Shape) -> Region:
        return self.spans


def take_region(x: Tensor, region: Region) -> Tensor:
    """The elements in a region that is known to fit; a view where possible."""
    return view(_TakeRegion(spans=region), x)


class PlaceRegion(Placing):
    """The input has the region's shape, but for axes of size 1."""

    name = "_place"
    spans: Region

    def infer_shape(self, x: Spec) -> Shape:
        return self.shape

    def add_to(self, backend: Backend, target: Buffer, *inputs: Buffer) -> None:
        backend.put_region(target, self.spans, inputs[0].reshape(tuple(map(len, self.spans))), True)

    @kernel()
    def dense(self, plan: Plan, x: Buffer) -> Buffer:
        return plan.backend.place_region(x.reshape(tuple(map(len, self.spans))), self.spans, self.shape)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        return [view_as(densely(take_region(grad, self.spans)), x.shape)]


class _PlaceRows(PlaceRegion):
    """For a region whose rows ascend. Like a conversion from dense storage, it drops rows of zeros."""

    name = "_place_rows"

    @kernel(gives=ROW_SPARSE)
    def stored_rows(self, plan: Plan, x: Buffer) -> RowSparse:
        backend, (rows, *within) = plan.backend, self.spans
        x = x.reshape(tuple(map(len, self.spans)))
        kept = backend.nonzero_rows(x)
        values = backend.gather_rows(x, kept)
        if within != list(map(range, self.shape[1:])):
            values = backend.place_region(values, (range(len(kept)), *within), (len(kept), *self.shape[1:]))
        steps = backend.binary(formulas.multiply, kept, backend.scalar(rows.step, INT64))
        return RowSparse(values, shifted(backend, steps, rows.start), self.shape)


def place(x: Tensor, region: Region, shape: Shape) -> Tensor:
    """Zeros of `shape`, with `x` in `region`."""
    return apply1(PlaceRegion(spans=region, shape=shape), x)


class ReplaceRegion(Op):
    """A copy of the first input with the second broadcast into a region: a recorded `x[region] = value`."""

    rearranges = True
    bfloat16_inputs = (0, 1)
    name = "_replace_region"
    spans: Region

    def infer_shape(self, x: Spec, value: Spec) -> Shape:
        shape = tuple(map(len, self.spans))
        if broadcast_shape(value.shape, shape) != shape:
            raise InvalidArgument(f"cannot broadcast the shape {value.shape} to {shape}")
        return x.shape

    @kernel()
    def dense(self, plan: Plan, x: Buffer, value: Buffer) -> Buffer:
        out = plan.backend.copy(x)
        plan.backend.put_region(out, self.spans, value)
        return out

    def gradient(self, step: Step, grad: Tensor, x: Tensor, value: Tensor) -> list[Tensor | None]:
        inside = unbroadcast(take_region(grad, self.spans), value.shape)
        return [apply2(self, grad, inside.zeros_like()) if step.needs[0] else None, inside]


def _span(size: int, begin: int | None, end: int | None, step: int | None = None) -> range:
    return range(*builtins.slice(begin, end, step).indices(size))


class Slice(Slicing):
    """See `slice`."""

    name = "slice"
    begin: tuple[int | None, ...]
    end: tuple[int | None, ...]
    step: tuple[int | None, ...]

    def region(self, shape: Shape, *others: Shape) -> Region:
        if (
            not len(self.begin) == len(self.end) <= len(shape)
            or len(self.step) not in (0, len(self.begin))
            or 0 in self.step
        ):
            raise InvalidArgument(
                f"begin {self.begin}, end {self.end} and step {self.step} do not fit the shape {shape}"
            )
        return tuple(itertools.starmap(_span, itertools.zip_longest(shape, self.begin, self.end, self.step)))


def slice_between(begin: Bounds, end: Bounds, step: Bounds) -> Slice:
    """The operator for bounds as a user gives them."""
    given = {"begin": begin, "end": end, "step": () if step is None else step}
    bounds = {name: tuple([as_optional_int(at, name) for at in as_items(items)]) for name, items in given.items()}
    return Slice(**bounds)


@builds("slice", "crop")
def slice(data: T = OMITTED, begin: Bounds = (), end: Bounds = (), step: Bounds = (), **common: Unpack[Common]) -> T:
    """A copy of `data[begin[0]:end[0]:step[0], ...]`. Sparse storage is kept."""
    return apply1(slice_between(begin, end, step), data, common)


class Subscript(Slice):
    """A slice of a dense array without the `dropped` axes, which have size 1. It is never saved."""

    name = "_subscript"
    dropped: tuple[int, ...]

    def infer_shape(self, x: Spec, *others: Spec) -> Shape:
        sizes = super().infer_shape(x)
        return tuple([size for axis, size in enumerate(sizes) if axis not in self.dropped]) or (1,)


class _SliceAxis(Slicing):
    name = "slice_axis"
    axis: int
    begin: int
    end: int | None

    def region(self, shape: Shape, *others: Shape) -> Region:
        axis = resolve_axis(self.axis, len(shape))
        if max(abs(self.begin), abs(self.end or 0)) > shape[axis]:
            raise OutOfRange(f"the range {self.begin}:{self.end} is out of bounds for axis {axis} of the shape {shape}")
        return along(shape, axis, _span(shape[axis], self.begin, self.end))


@builds()
def slice_axis(
    data: T = OMITTED, axis: int = OMITTED, begin: int = 0, end: int | None = None, **common: Unpack[Common]
) -> T:
    """A copy of the range `begin:end` of one axis."""
    op = _SliceAxis(axis=as_int(axis, "axis"), begin=as_int(begin, "begin"), end=as_optional_int(end, "end"))
    return apply1(op, data, common)


class _SliceLike(Slicing):
    name = "slice_like"
    input_names = ("data", "shape_like")
    axes: Shape

    def region(self, shape: Shape, *others: Shape) -> Region:
        (other,) = others
        axes = resolve_axes(self.axes, len(shape)) or range(len(shape))
        if any(axis >= len(other) or other[axis] > shape[axis] for axis in axes):
            raise InvalidArgument(f"cannot cut the shape {shape} down to {other}")
        return tuple(range(other[axis] if axis in axes else size) for axis, size in enumerate(shape))


@builds()
def slice_like(data: T = OMITTED, shape_like: T = OMITTED, axes: Axes = (), **common: Unpack[Common]) -> T:
    """The leading part of `data` that has the sizes of `shape_like` on `axes`, by default all."""
    return apply2(_SliceLike(axes=as_ints(axes, "axes")), data, shape_like, common)


class _Reverse(Slicing):
    name = "reverse"
    axis: Shape

    def region(self, shape: Shape, *others: Shape) -> Region:
        axes = resolve_axes(self.axis, len(shape))
        return tuple(range(size)[:: -1 if axis in axes else 1] for axis, size in enumerate(shape))

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        inputs[0] = unify(inputs[0], outputs[0])


@builds("reverse", "flip")
def reverse(data: T = OMITTED, axis: Axes = OMITTED, **common: Unpack[Common]) -> T:
    """Reverse the order of the elements along the given axes."""
    if axis is None:
        raise InvalidArgument("reverse: needs an axis")
    return apply1(_Reverse(axis=as_ints(axis, "axis")), data, common)
