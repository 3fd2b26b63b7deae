"""Choosing single elements: by position along an axis, by coordinates, or by condition."""

import math
from collections.abc import Callable
from typing import Unpack

import numpy as np

from nbtensor.core.arguments import (
    INT64,
    DType,
    DTypeLike,
    Shape,
    ShapeLike,
    as_bool,
    as_choice,
    as_dtype,
    as_number,
    as_optional_int,
    as_shape,
    fit_number,
    resolve_axis,
)
from nbtensor.core.array import T, Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply, apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, OMITTED, Common, Op, PartialShape, builds, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, Spec, common_shape, expect_shape
from nbtensor.core.step import Patch, Step
from nbtensor.core.storage import Csr, Storage, as_dense
from nbtensor.operators.elementwise.pointwise import densely, unify
from nbtensor.operators.lookup.csr import GatherElements, elements_at, has_flat_positions
from nbtensor.operators.lookup.ids import positions_of
from nbtensor.operators.lookup.rows import GatherRows
from nbtensor.operators.lookup.take import Take
from nbtensor.operators.patches import Placing, patch
from nbtensor.operators.shape.creation import arange, full, zeros_of
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer


class Choosing(Op):
    """An operator that chooses elements along an axis, by indices that have the data's sizes on the other axes."""

    rearranges = True
    free_inputs = (1,)

    def lookup(self, x: Spec, ids: Spec) -> tuple[int, Shape, str, str]:
        """The axis, the shape of the indices with the data's rank, their mode, and the name to give in errors."""
        raise NotImplementedError

    @kernel(DENSE, DENSE, prepares=True)
    def dense(self, plan: Plan, x: Spec, ids: Spec) -> Callable[[Buffer, Buffer], Buffer]:
        axis, shape, mode, caller = self.lookup(x, ids)
        gather, size = plan.backend.gather_along, x.shape[axis]

        def run(x: Buffer, ids: Buffer) -> Buffer:
            return gather(x, positions_of(plan.backend, ids, size, mode, caller).reshape(shape), axis).reshape(
                plan.shape
            )

        return run

    @kernel(CSR, DENSE)
    def with_scipy_on_host(self, plan: Plan, x: Csr, ids: Buffer) -> Buffer:
        axis, shape, mode, caller = self.lookup(*plan.inputs)
        chosen = plan.backend.to_host(positions_of(plan.backend, ids, x.shape[axis], mode, caller)).reshape(shape)
        rows, columns = np.indices(shape, sparse=True)
        return elements_at(plan.backend, x, *((rows, chosen) if axis else (chosen, columns))).reshape(plan.shape)

    def gradient(self, step: Step, grad: Tensor, x: Tensor, ids: Tensor) -> list[Tensor | Patch | None]:
        axis, shape, mode, _ = self.lookup(x._spec, ids._spec)
        place = cached_op(PlaceAlong, shape=x.shape, axis=axis, chosen=shape[axis], mode=mode)
        return [patch(place, densely(grad), ids), None]


class PlaceAlong(Placing):
    """The gradient of choosing `chosen` elements from each line along `axis`. Its inputs may have any shape."""

    name = "_place_along"
    free_inputs = (1,)
    axis: int
    chosen: int
    mode: str

    def lines(self) -> Shape:
        """The shape of the inputs, with the rank of the output."""
        return (*self.shape[: self.axis], self.chosen, *self.shape[self.axis + 1 :])

    def infer_shape(self, values: Spec, ids: Spec) -> Shape:
        return self.shape

    def add_to(self, backend: Backend, target: Buffer, *inputs: Buffer) -> None:
        values, ids = (part.reshape(self.lines()) for part in inputs)
        positions = positions_of(backend, ids, self.shape[self.axis], self.mode, self.name, known=True)
        backend.add_along(target, values, positions, self.axis)

    @kernel()
    def dense(self, plan: Plan, values: Buffer, ids: Buffer) -> Buffer:
        out = plan.backend.zeros(self.shape, plan.dtype)
        self.add_to(plan.backend, out, values, ids)
        return out

    def gradient(self, step: Step, grad: Tensor, values: Tensor, ids: Tensor) -> list[Tensor | None]:
        gather = GatherAlong(axis=self.axis, mode=self.mode, caller=self.name)
        return [view_as(apply2(gather, grad, view_as(ids, self.lines())), values.shape), None]


class GatherAlong(Choosing):
    """Elements chosen along `axis`. The indices have the data's shape on the other axes."""

    name = "_gather_along"
    axis: int
    mode: str
    caller: str

    def infer_shape(self, x: Spec, ids: Spec) -> Shape:
        expect_shape(
            ids, (*x.shape[: self.axis], *ids.shape[self.axis :][:1], *x.shape[self.axis + 1 :]), "the indices"
        )
        return ids.shape

    def lookup(self, x: Spec, ids: Spec) -> tuple[int, Shape, str, str]:
        return self.axis, ids.shape, self.mode, self.caller


class ScatterAlong(Op):
    """Zeros with `size` on `axis`, and the values added at the indices along it."""

    name = "_scatter_along"
    free_inputs = (1,)
    axis: int
    mode: str
    caller: str
    size: int

    def infer_shape(self, values: Spec, ids: Spec) -> Shape:
        shape = common_shape((values, ids))
        return (*shape[: self.axis], self.size, *shape[self.axis + 1 :])

    @kernel()
    def dense(self, plan: Plan, values: Buffer, ids: Buffer) -> Buffer:
        positions = positions_of(plan.backend, ids, self.size, self.mode, self.caller)
        return plan.backend.scatter_along(values, positions, self.axis, plan.shape)

    def gradient(self, step: Step, grad: Tensor, values: Tensor, ids: Tensor) -> list[Tensor | None]:
        return [apply2(GatherAlong(axis=self.axis, mode=self.mode, caller=self.caller), grad, ids), None]


class _Pick(Choosing):
    name = "pick"
    input_names = ("data", "index")
    axis: int | None
    keepdims: bool
    mode: str | None

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        data, index = inputs
        if data:
            axis = resolve_axis(-1 if self.axis is None else self.axis, len(data))
            others = data[:axis] + data[axis + 1 :] or (1,)
            if not index or (0 in index and len(index) == len(others)):
                inputs[1] = unify(index, others)

    def lookup(self, x: Spec, ids: Spec) -> tuple[int, Shape, str, str]:
        axis = resolve_axis(-1 if self.axis is None else self.axis, x.ndim)
        return axis, (*x.shape[:axis], 1, *x.shape[axis + 1 :]), self.mode or "padded", self.name

    def infer_shape(self, x: Spec, ids: Spec) -> Shape:
        axis, kept, _, _ = self.lookup(x, ids)
        others = kept[:axis] + kept[axis + 1 :]
        if [size for size in ids.shape if size != 1] != [size for size in others if size != 1]:
            raise InvalidArgument(f"the index must have shape {others}, not {ids.shape}")
        return kept if self.keepdims else others or (1,)


@builds("pick", "choose_element_0index")
def pick(
    data: T = OMITTED,
    index: T = OMITTED,
    axis: int | None = -1,
    keepdims: bool = False,
    mode: str | None = None,
    **common: Unpack[Common],
) -> T:
    """One element along `axis` for each position on the other axes.

    An index out of range is an error, unless `mode` is `clip` or `wrap`. Without a `mode`, the padding -1 picks the
    first element.
    """
    mode = as_choice(mode, "mode", (None, "clip", "wrap"))
    op = cached_op(_Pick, axis=as_optional_int(axis, "axis"), keepdims=as_bool(keepdims, "keepdims"), mode=mode)
    return apply2(op, data, index, common)


class _BatchTake(Choosing):
    name = "batch_take"
    input_names = ("a", "indices")

    def lookup(self, x: Spec, ids: Spec) -> tuple[int, Shape, str, str]:
        return x.ndim - 1, (*x.shape[:-1], 1), "padded", self.name

    def infer_shape(self, x: Spec, ids: Spec) -> Shape:
        if x.ndim < 2 or ids.size != math.prod(x.shape[:-1]):
            raise InvalidArgument(f"needs an index for each row of the shape {x.shape}, but got the shape {ids.shape}")
        return ids.shape


@builds()
def batch_take(a: T = OMITTED, indices: T = OMITTED, **common: Unpack[Common]) -> T:
    """`a[i, indices[i]]` for each row `i`. The padding -1 takes column 0, and other bad indices are errors."""
    return apply2(cached_op(_BatchTake), a, indices, common)


class _OneHot(Op):
    name = "one_hot"
    input_names = ("indices",)
    depth: int
    on_value: float
    off_value: float
    dtype: DType

    def infer_dtype(self, *inputs: DType) -> DType:
        return self.dtype

    def __post_init__(self) -> None:
        # The values are told apart by their text, since 0.0 equals -0.0 and a NaN equals nothing.
        self.key = _OneHot, self.depth, self.dtype, repr(self.off_value), repr(self.on_value)

    def infer_shape(self, ids: Spec) -> Shape:
        return (*ids.shape, self.depth)

    @kernel(DENSE, prepares=True)
    def dense(self, plan: Plan, ids: Spec) -> Callable[[Buffer], Buffer]:
        backend, dtype = plan.backend, self.dtype
        off_and_on = [backend.full((1,), dtype, fit_number(value, dtype)) for value in (self.off_value, self.on_value)]
        values = backend.concatenate(off_and_on, 0)
        return lambda ids: backend.one_hot(
            positions_of(plan.backend, ids, self.depth, "optional", self.name), self.depth, values
        )


@builds()
def one_hot(
    indices: T = OMITTED,
    depth: int = OMITTED,
    on_value: float = 1.0,
    off_value: float = 0.0,
    dtype: DTypeLike = None,
    **common: Unpack[Common],
) -> T:
    """A new last axis of size `depth`, holding `on_value` at each index. Only the padding -1 turns nothing on."""
    op = _OneHot(
        depth=as_shape(depth, "depth")[0],
        on_value=as_number(on_value, "on_value"),
        off_value=as_number(off_value, "off_value"),
        dtype=as_dtype(dtype),
    )
    return apply1(op, indices, common)


class _Where(Op):
    name = "where"
    input_names = ("condition", "x", "y")
    free_inputs = (0,)

    def infer_shape(self, condition: Spec, x: Spec, y: Spec) -> Shape:
        if condition.shape not in (common_shape((x, y)), x.shape[:1]):
            raise InvalidArgument(f"the condition must have shape {x.shape} or {x.shape[:1]}, not {condition.shape}")
        return x.shape

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        condition, shape = inputs[0], unify(*inputs[1:], outputs[0])
        if shape and condition and len(condition) == 1:  # one flag for each row
            shape = unify(shape, condition + (0,) * (len(shape) - 1))
            inputs[0] = shape and shape[:1]
        elif condition and len(condition) > 1:
            shape = inputs[0] = unify(shape, condition)
        inputs[1] = inputs[2] = outputs[0] = shape

    def gives_mask(self, condition: Spec, x: Spec, y: Spec) -> bool:
        return x.is_mask and y.is_mask

    @kernel(ANY, DENSE, DENSE)
    def dense(self, plan: Plan, condition: Storage, x: Buffer, y: Buffer) -> Buffer:
        backend, flags = plan.backend, as_dense(plan.backend, condition)
        if flags.dtype != plan.dtype:
            flags = backend.cast(backend.binary(formulas.not_equal, flags, backend.scalar(0, flags.dtype)), plan.dtype)
        if flags.shape != x.shape:
            flags = backend.broadcast(flags.reshape(flags.shape + (1,) * (x.ndim - 1)), x.shape)
        return backend.select(flags, x, y)

    def gradient(self, step: Step, grad: Tensor, condition: Tensor, x: Tensor, y: Tensor) -> list[Tensor | None]:
        grad, nothing = densely(grad), zeros_of(grad, DENSE)
        for_x = where(condition, grad, nothing) if step.needs[1] else None
        return [None, for_x, where(condition, nothing, grad) if step.needs[2] else None]


@builds()
def where(condition: T = OMITTED, x: T = OMITTED, y: T = OMITTED, **common: Unpack[Common]) -> T:
    """`x` where the condition is not zero, else `y`. The condition has their shape, or one flag for each row."""
    return apply(_Where(), (condition, x, y), common)


class FlatPositions(Op):
    """The position in a flattened array of `shape` for each column of coordinates."""

    name = "_flat_positions"
    shape: Shape
    caller: str

    def infer_shape(self, coordinates: Spec) -> Shape:
        return coordinates.shape[1:] or (1,)

    def infer_dtype(self, *inputs: DType) -> DType:
        return INT64

    @kernel()
    def dense(self, plan: Plan, coordinates: Buffer) -> Buffer:
        backend = plan.backend
        total, *others = (
            positions_of(plan.backend, coordinates[axis : axis + 1].reshape(plan.shape), size, "python", self.caller)
            for axis, size in enumerate(self.shape)
        )
        for size, along_axis in zip(self.shape[1:], others, strict=True):
            starts = backend.binary(formulas.multiply, total, backend.scalar(size, INT64))
            total = backend.binary(formulas.add, starts, along_axis)
        return total


def _rows_at(coordinates: Tensor, shape: Shape, caller: str) -> tuple[Tensor, Shape]:
    """The rows that `coordinates` name once the leading axes of `shape` are merged, and that merged shape."""
    count = coordinates.shape[0] if coordinates.ndim else 0
    if not 1 <= count <= len(shape):
        raise InvalidArgument(f"indices of shape {coordinates.shape} do not fit an array of shape {shape}")
    rows = apply1(FlatPositions(shape=shape[:count], caller=caller), coordinates)
    return rows, (math.prod(shape[:count]), *shape[count:])


class _GatherNd(Op):
    name = "gather_nd"
    input_names = ("data", "indices")
    free_inputs = (1,)

    def takes_sparse(self, x: Spec, coordinates: Spec) -> bool:
        return has_flat_positions(x) and coordinates.stype == DENSE and coordinates.shape[:1] == (2,)

    def expand(self, x: Tensor, coordinates: Tensor) -> Tensor:
        rows, merged = _rows_at(coordinates, x.shape, self.name)
        if x.stype == CSR:
            return apply2(GatherElements(), x, rows)
        return apply2(cached_op(Take, axis=0, mode="raise"), view_as(x, merged), rows)


@builds()
def gather_nd(data: T = OMITTED, indices: T = OMITTED, **common: Unpack[Common]) -> T:
    """`data[indices[0], indices[1], ...]`."""
    return apply2(_GatherNd(), data, indices, common)


class ReplaceRows(Op):
    """A copy of a table with the rows at some ids replaced. Of several rows for one id, the last wins."""

    rearranges = True
    bfloat16_inputs = (0, 2)
    name = "_replace_rows"
    free_inputs = (1,)
    caller: str

    def infer_shape(self, table: Spec, ids: Spec, rows: Spec) -> Shape:
        expect_shape(rows, ids.shape + table.shape[1:], "the values")
        return table.shape

    def write(self, plan: Plan, table: Buffer, ids: Buffer, rows: Buffer) -> Buffer:
        """Replace the rows in `table` itself, and return which they are."""
        backend = plan.backend
        positions = positions_of(plan.backend, ids, len(table), "python", self.caller).reshape(ids.size)
        distinct, slots = backend.group(positions, len(table))
        starts, order, _ = backend.order_by_slot(slots, len(distinct), slots[:0], slots[:0])
        last = backend.gather_rows(order, backend.binary(formulas.subtract, starts[1:], backend.scalar(1, INT64)))
        backend.put_rows(table, distinct, backend.gather_rows(rows.reshape((ids.size, *table.shape[1:])), last))
        return distinct

    @kernel()
    def dense(self, plan: Plan, table: Buffer, ids: Buffer, rows: Buffer) -> Buffer:
        out = plan.backend.copy(table)
        self.write(plan, out, ids, rows)
        return out

    def gradient(self, step: Step, grad: Tensor, table: Tensor, ids: Tensor, rows: Tensor) -> list[Tensor | None]:
        gather = GatherRows(mode="python", caller=self.caller)
        numbers = view_as(arange(ids.size, ctx=ids.ctx, dtype=INT64), ids.shape)
        winners = apply2(gather, apply(self, (full(table.shape[:1], -1, ids.ctx, INT64), ids, numbers)), ids)
        has_won = view_as((winners == numbers).astype(grad.dtype), ids.shape + (1,) * (table.ndim - 1))
        return [apply(self, (grad, ids, zeros_of(rows))), None, apply2(gather, grad, ids) * has_won]


class _IndexCopy(Op):
    name = "_contrib_index_copy"
    input_names = ("old_tensor", "index_vector", "new_tensor")
    free_inputs = (1,)

    def expand(self, table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        if not table.ndim or ids.ndim != 1:
            raise InvalidArgument(f"needs rows and a vector of indices, but got the shapes {table.shape}, {ids.shape}")
        return apply(ReplaceRows(caller="index_copy"), (table, ids, rows))


@builds("_contrib_index_copy")
def index_copy(
    old_tensor: T = OMITTED, index_vector: T = OMITTED, new_tensor: T = OMITTED, **common: Unpack[Common]
) -> T:
    """A copy of `old_tensor` with `new_tensor[i]` in the row `index_vector[i]`. At a repeated index the last wins."""
    return apply(_IndexCopy(), (old_tensor, index_vector, new_tensor), common)


class _ScatterNd(Op):
    name = "scatter_nd"
    input_names = ("data", "indices")
    free_inputs = (1,)
    shape: Shape

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        outputs[0] = self.shape

    def expand(self, values: Tensor, coordinates: Tensor) -> Tensor:
        rows, merged = _rows_at(coordinates, self.shape, self.name)
        blank = full(merged, 0, values.ctx, values.dtype)
        return view_as(apply(ReplaceRows(caller=self.name), (blank, rows, values)), self.shape)


@builds()
def scatter_nd(data: T = OMITTED, indices: T = OMITTED, shape: ShapeLike = OMITTED, **common: Unpack[Common]) -> T:
    """Zeros of `shape` with `out[indices[0], indices[1], ...] = data`. At repeated indices the last value wins."""
    return apply2(_ScatterNd(shape=as_shape(shape)), data, indices, common)
