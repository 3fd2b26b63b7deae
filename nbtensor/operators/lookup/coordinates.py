"""Converting between coordinates and flat positions, and operators that take one coordinate for each row."""

import math
from typing import Unpack

import numpy as np

from nbtensor.core.arguments import INT64, Axes, DType, Shape, ShapeLike, as_ints, resolve_axis
from nbtensor.core.array import Array, T, Tensor
from nbtensor.core.dispatch import apply, apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, OMITTED, Common, Op, PartialShape, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, Spec, common_shape, expect_shape
from nbtensor.core.storage import Csr, Storage
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.lookup.ids import first_ambiguous, positions_of
from nbtensor.operators.lookup.indexing import FlatPositions, ReplaceRows, one_hot
from nbtensor.operators.shape.creation import arange
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops.backend import Buffer, HostArray
from nbtensor_ops.cpu.sparse.edges import find_entries

_MOST_POSITIONS = 2**63 - 1


class _Raveling(Op):
    shape: Shape

    def __post_init__(self) -> None:
        shape = self.shape
        if not shape or min(shape[1:], default=1) < 1 or shape[0] < -1 or abs(math.prod(shape)) > _MOST_POSITIONS:
            raise InvalidArgument(
                f"{self.name}: shape must be positive sizes, of which the first may be -1, "
                f"with a product below 2**63, not {shape}"
            )
        super().__post_init__()

    def sizes(self) -> Shape:
        """The shape, with an open first size as large as can be."""
        first, *others = self.shape
        return (_MOST_POSITIONS // math.prod(others) if first < 0 else first, *others)

    def checked(self, plan: Plan, ids: Buffer, limit: int) -> HostArray:
        return plan.backend.to_host(positions_of(plan.backend, ids, limit, "raise", self.name))


class _Unravel(_Raveling):
    name = "_unravel_index"

    def infer_shape(self, x: Spec) -> Shape:
        return (len(self.shape), *x.shape)

    @kernel()
    def on_host(self, plan: Plan, x: Buffer) -> Buffer:
        sizes, out = self.sizes(), np.empty(plan.shape, plan.dtype)
        rest = self.checked(plan, x, math.prod(sizes))
        for axis in range(len(sizes) - 1, 0, -1):
            quotient = rest // sizes[axis]  # much faster than `divmod`
            rest, out[axis] = quotient, rest - quotient * sizes[axis]
        out[0] = rest
        return plan.backend.from_host(out, plan.dtype)


@builds("_unravel_index", "unravel_index")
def unravel_index(data: T = OMITTED, shape: ShapeLike = OMITTED, **common: Unpack[Common]) -> T:
    """The coordinates, along a new first axis, of flat positions in an array of `shape`. Its first size may be -1."""
    return apply1(_Unravel(shape=as_ints(shape, "shape")), data, common)


class _Ravel(_Raveling):
    name = "_ravel_multi_index"

    def infer_shape(self, x: Spec) -> Shape:
        if x.shape[:1] != (len(self.shape),):
            raise InvalidArgument(f"needs {len(self.shape)} coordinates on the first axis, but the shape is {x.shape}")
        return x.shape[1:] or (1,)

    @kernel()
    def on_host(self, plan: Plan, x: Buffer) -> Buffer:
        total, dtype = np.zeros((1, *x.shape[1:]), INT64), plan.dtype
        for axis, size in enumerate(self.sizes()):
            total *= size
            total += self.checked(plan, x[axis : axis + 1], size)
        most = np.iinfo(dtype).max if dtype.kind in "iu" else 1 if dtype.kind == "b" else first_ambiguous(dtype) - 1
        if (largest := int(total.max(initial=0))) > most:
            raise InvalidArgument(f"{self.name}: {dtype} cannot hold the position {largest}; cast the data to int64")
        return plan.backend.from_host(total.reshape(plan.shape), dtype)


@builds("_ravel_multi_index", "ravel_multi_index")
def ravel_multi_index(data: T = OMITTED, shape: ShapeLike = OMITTED, **common: Unpack[Common]) -> T:
    """The flat positions, in an array of `shape`, of the coordinates along the first axis. See `unravel_index`."""
    return apply1(_Ravel(shape=as_ints(shape, "shape")), data, common)


class _IndexArray(Op):
    name = "_contrib_index_array"
    axes: Shape | None

    def infer_dtype(self, *inputs: DType) -> DType:
        return INT64

    def infer_shape(self, x: Spec) -> Shape:
        return (*x.shape, len(self.chosen(x)))

    def chosen(self, x: Spec) -> list[int]:
        return [resolve_axis(axis, x.ndim) for axis in (range(x.ndim) if self.axes is None else self.axes)]

    @kernel(ANY)
    def dense(self, plan: Plan, x: Storage) -> Buffer:
        backend, spec, out = plan.backend, plan.inputs[0], plan.backend.empty(plan.shape, INT64)
        for place, axis in enumerate(self.chosen(spec)):
            numbers = backend.arange(spec.shape[axis]).reshape((spec.shape[axis], *[1] * (spec.ndim - axis)))
            backend.put_region(out, (*map(range, spec.shape), range(place, place + 1)), numbers)
        return out


@builds("_contrib_index_array")
def index_array(data: T = OMITTED, axes: Axes = None, **common: Unpack[Common]) -> T:
    """The int64 coordinates of each element, on a new last axis: all of them, or those on `axes`."""
    return apply1(_IndexArray(axes=None if axes is None else as_ints(axes, "axes")), data, common)


class _FillElements(Op):
    name = "fill_element_0index"
    input_names = ("lhs", "mhs", "rhs")
    free_inputs = follows_data = (2,)

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        shape = inputs[0] = outputs[0] = unify(inputs[0], outputs[0])
        inputs[1] = inputs[2] = unify(*inputs[1:], shape and shape[:1])

    def expand(self, x: Tensor, values: Tensor, ids: Tensor) -> Tensor:
        if x.ndim != 2:
            raise InvalidArgument(f"lhs must be a matrix, but its shape is {x.shape}")
        rows, width = x.shape
        expect_shape(values._spec, (rows,), "mhs")
        expect_shape(ids._spec, (rows,), "rhs")
        columns = apply1(FlatPositions(shape=(width,), caller=self.name), view_as(ids, (1, rows)))
        positions = arange(rows, ctx=x.ctx, dtype=INT64) * width + columns
        return view_as(apply(ReplaceRows(caller=self.name), (view_as(x, (x.size,)), positions, values)), x.shape)


@builds()
def fill_element_0index(lhs: T = OMITTED, mhs: T = OMITTED, rhs: T = OMITTED, **common: Unpack[Common]) -> T:
    """A copy of the matrix `lhs` that has `mhs[i]` in column `rhs[i]` of each row `i`."""
    return apply(_FillElements(), (lhs, mhs, rhs), common)


def onehot_encode(indices: Tensor, out: Tensor) -> Tensor:
    """Write `one_hot` of a vector of indices into the matrix `out`, and return that."""
    if not isinstance(out, Array) or out.ndim != 2:
        raise InvalidArgument(f"onehot_encode: out must be an NDArray with two axes, not {getattr(out, 'shape', out)}")
    return one_hot(indices, out.shape[1], dtype=out.dtype, out=out)


class _EdgeId(Op):
    name = "_contrib_edge_id"
    input_names = ("data", "u", "v")
    free_inputs = (1, 2)

    def infer_shape(self, graph: Spec, u: Spec, v: Spec) -> Shape:
        if graph.ndim != 2 or u.ndim != 1:
            raise InvalidArgument(f"needs a matrix and two vectors, but the shapes are {graph.shape} and {u.shape}")
        return common_shape((u, v))

    def infer_dtype(self, *inputs: DType) -> DType:
        if inputs[0].kind in "ub":
            raise InvalidArgument(f"{inputs[0]} cannot hold the -1 of a missing edge")
        return inputs[0]

    @kernel(CSR, DENSE, DENSE)
    @kernel()
    def on_host(self, plan: Plan, graph: Csr | Buffer, *ends: Buffer) -> Buffer:
        backend, pairs = plan.backend, zip(ends, graph.shape, strict=True)
        u, v = (backend.to_host(positions_of(backend, ids, size, "raise", self.name)) for ids, size in pairs)
        if isinstance(graph, Csr):
            slots = find_entries(backend.to_host(graph.indptr), backend.to_host(graph.indices), u, v)
            values = backend.to_host(graph.values)
            out = np.where(slots < 0, -1, values.take(slots) if values.size else -1)
        else:
            out = backend.to_host(graph)[u, v]
            out[out == 0] = -1
        return backend.from_host(out, plan.dtype)


@builds("_contrib_edge_id")
def edge_id(data: T = OMITTED, u: T = OMITTED, v: T = OMITTED, **common: Unpack[Common]) -> T:
    """What a CSR matrix stores in each row `u[i]` and column `v[i]`, or -1 if it stores nothing there.

    A stored 0 is an edge, whereas the zeros of a dense matrix are not. The values are ids, and get no gradient.
    """
    return apply(_EdgeId(), (data, u, v), common)
