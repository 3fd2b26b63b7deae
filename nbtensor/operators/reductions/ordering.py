"""Sorting, and finding the largest or smallest elements."""

from typing import Any, ClassVar, Unpack

import numpy as np

from nbtensor.core.arguments import (
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    DTypeLike,
    Shape,
    as_bool,
    as_choice,
    as_dtype,
    as_int,
    as_optional_int,
    resolve_axis,
)
from nbtensor.core.array import T, Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, Spec
from nbtensor.core.storage import Csr
from nbtensor.operators.lookup.indexing import GatherAlong, ScatterAlong
from nbtensor.operators.reductions.reduce import row_extremes
from nbtensor.operators.shape.creation import full
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops.backend import Buffer, HostArray


def _holds_positions(dtype: DType, count: int) -> bool:
    largest = 2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else 1 if dtype.kind == "b" else np.iinfo(dtype).max
    return bool(count - 1 <= largest)


def _position_dtype(dtype: DType, count: int) -> DType:
    """`dtype`, or a wider one of its kind if it would round a position."""
    return next(
        wide
        for wide in (dtype, *((FLOAT32, FLOAT64) if dtype.kind == "f" else (INT64,)))
        if _holds_positions(wide, count)
    )


def _asked_position_dtype(dtype: DType, count: int) -> DType:
    """`_position_dtype` for a `dtype` argument, of which only the default is widened."""
    if dtype != FLOAT32 and not _holds_positions(dtype, count):
        raise InvalidArgument(f"{dtype} cannot hold the positions on an axis of size {count}")
    return _position_dtype(dtype, count)


def _axis_size(x: Spec, axis: int | None) -> int:
    return x.size if axis is None else x.shape[resolve_axis(axis, x.ndim)]


class _Ranking(Op):
    """The int64 positions of the first `count` elements in order along `axis`."""

    name = "_ranking"
    axis: int
    count: int
    ascending: bool

    def infer_shape(self, x: Spec) -> Shape:
        if self.count > x.shape[self.axis]:
            raise InvalidArgument(f"cannot take {self.count} elements from axis {self.axis} of the shape {x.shape}")
        return (*x.shape[: self.axis], self.count, *x.shape[self.axis + 1 :])

    def infer_dtype(self, *inputs: DType) -> DType:
        return INT64

    @kernel()
    def dense(self, plan: Plan, x: Buffer) -> Buffer:
        if self.count == 1 and not self.ascending:
            return plan.backend.arg_extreme(x, self.axis, True)
        order = plan.backend.argsort(x, self.axis, self.ascending)
        return order if order.shape == plan.shape else plan.backend.take_region(order, tuple(map(range, plan.shape)))


def _on_axis(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    return (view_as(x, (x.size,)), 0) if axis is None else (x, resolve_axis(axis, x.ndim))


def _extreme_columns(backend: Backend, x: Csr, finds_largest: bool) -> HostArray:
    """The first column of each row's extreme, or of its NaN. SciPy's `argmax` loops in Python and passes over NaN."""
    matrix, rows = x.as_scipy(backend), backend.to_host(x.entry_rows(backend))
    values, columns = matrix.data, matrix.indices
    extremes = row_extremes(backend, x, finds_largest)
    # A row's first unstored column is the number of its entries that have no gap before them.
    first_gaps = np.bincount(rows[columns == np.arange(len(columns)) - matrix.indptr[rows]], minlength=x.shape[0])
    found = np.where(extremes == 0, first_gaps, x.shape[1])
    winners = np.flatnonzero((values == extremes[rows]) | (values != values))
    np.minimum.at(found, rows[winners], columns[winners])
    return found


class _ArgMax(Op):
    name = "argmax"
    finds_largest: ClassVar[bool] = True
    axis: int | None
    keepdims: bool

    def infer_shape(self, x: Spec) -> Shape:
        axes = range(x.ndim) if self.axis is None else [resolve_axis(self.axis, x.ndim)]
        if not _axis_size(x, self.axis):
            raise InvalidArgument(f"has no value over an empty axis of the shape {x.shape}")
        sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape) if self.keepdims or axis not in axes]
        return tuple(sizes) or (1,)

    def infer_dtype(self, x: DType) -> DType:
        return INT64 if x.kind == "b" else x

    def output_dtypes(self, x: Spec) -> DType:
        return _position_dtype(self.infer_dtype(x.dtype), _axis_size(x, self.axis))

    @kernel()
    def dense(self, plan: Plan, x: Buffer) -> Buffer:
        x, axis = (x.reshape(x.size), 0) if self.axis is None else (x, self.axis % x.ndim)
        return plan.backend.cast(plan.backend.arg_extreme(x, axis, self.finds_largest), plan.dtype).reshape(plan.shape)

    @kernel(CSR, when=lambda op, x: op.axis is not None or x.size < 2**63)
    def entries_on_host(self, plan: Plan, x: Csr) -> Buffer:
        backend, is_largest = plan.backend, self.finds_largest
        if self.axis is None:
            extremes = row_extremes(backend, x, is_largest)
            row = np.array([extremes.argmax() if is_largest else extremes.argmin()])
            found = row * x.shape[1] + _extreme_columns(
                backend, x.take_rows(backend, backend.from_host(row, INT64)), is_largest
            )
        else:
            found = _extreme_columns(backend, x if self.axis % 2 else x.transposed(backend), is_largest)
        return backend.from_host(found.reshape(plan.shape), plan.dtype)


class _ArgMin(_ArgMax):
    name = "argmin"
    finds_largest = False


@builds()
def argmax(data: T = OMITTED, axis: int | None = None, keepdims: bool = False, **common: Unpack[Common]) -> T:
    """The position of the first largest element, in the input's dtype unless that is too narrow to hold it."""
    return apply1(_ArgMax(axis=as_optional_int(axis, "axis"), keepdims=as_bool(keepdims, "keepdims")), data, common)


@builds()
def argmin(data: T = OMITTED, axis: int | None = None, keepdims: bool = False, **common: Unpack[Common]) -> T:
    """The position of the first smallest element. See `argmax`."""
    return apply1(_ArgMin(axis=as_optional_int(axis, "axis"), keepdims=as_bool(keepdims, "keepdims")), data, common)


@builds()
def argmax_channel(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """`argmax` along axis 1."""
    return argmax(data, 1, **common)


class _TopK(Op):
    name = "topk"
    axis: int | None
    k: int
    ret_typ: str
    is_ascend: bool
    dtype: DType

    def output_names(self) -> tuple[str, ...]:
        return ("output0", "output1") if self.ret_typ == "both" else ("output",)

    def infer_dtype(self, x: DType) -> list[DType]:
        return {"indices": [self.dtype], "both": [x, self.dtype]}.get(self.ret_typ, [x])

    def output_dtypes(self, x: Spec) -> list[DType]:
        dtypes = self.infer_dtype(x.dtype)
        if self.ret_typ in ("indices", "both"):
            dtypes[-1] = _asked_position_dtype(dtypes[-1], _axis_size(x, self.axis))
        return dtypes

    def expand(self, data: Tensor) -> Any:
        x, axis = _on_axis(data, self.axis)
        size = x.shape[axis]
        order = apply1(_Ranking(axis=axis, count=self.k if self.k > 0 else size, ascending=self.is_ascend), x)
        if self.ret_typ == "mask":
            scatter = ScatterAlong(axis=axis, mode="raise", caller=self.name, size=size)
            return view_as(apply2(scatter, full(order.shape, 1, x.ctx, x.dtype), order), data.shape) != 0
        results = []
        if self.ret_typ != "indices":
            results.append(apply2(GatherAlong(axis=axis, mode="raise", caller=self.name), x, order))
        if self.ret_typ != "value":
            results.append(order.astype(self.output_dtypes(data._spec)[-1]))
        return results


@builds()
def topk(
    data: T = OMITTED,
    axis: int | None = -1,
    k: int = 1,
    ret_typ: str = "indices",
    is_ascend: bool = False,
    dtype: DTypeLike = None,
    **common: Unpack[Common],
) -> Any:
    """The `k` largest (or smallest) elements along `axis`, as their `indices`, `value`, `both` or a `mask`.

    A `k` below 1 takes all. Indices have `dtype`: by default float32, or float64 where that would round them.
    """
    op = _TopK(
        axis=as_optional_int(axis, "axis"),
        k=as_int(k, "k"),
        is_ascend=as_bool(is_ascend, "is_ascend"),
        ret_typ=as_choice(ret_typ, "ret_typ", ("indices", "value", "both", "mask")),
        dtype=as_dtype(dtype),
    )
    return apply1(op, data, common)


class _Sort(Op):
    name = "sort"
    axis: int | None
    is_ascend: bool

    def expand(self, x: Tensor) -> Tensor:
        return _TopK(axis=self.axis, k=0, ret_typ="value", is_ascend=self.is_ascend, dtype=FLOAT32).expand(x)


@builds()
def sort(data: T = OMITTED, axis: int | None = -1, is_ascend: bool = True, **common: Unpack[Common]) -> T:
    """The elements in order along `axis`; with None, those of the flattened array."""
    return apply1(_Sort(axis=as_optional_int(axis, "axis"), is_ascend=as_bool(is_ascend, "is_ascend")), data, common)


class _ArgSort(_Sort):
    name = "argsort"
    dtype: DType

    def infer_dtype(self, *inputs: DType) -> DType:
        return self.dtype

    def output_dtypes(self, x: Spec) -> DType:
        return _asked_position_dtype(self.infer_dtype(x.dtype), _axis_size(x, self.axis))

    def expand(self, x: Tensor) -> Tensor:
        return _TopK(axis=self.axis, k=0, ret_typ="indices", is_ascend=self.is_ascend, dtype=self.dtype).expand(x)


@builds()
def argsort(
    data: T = OMITTED, axis: int | None = -1, is_ascend: bool = True, dtype: DTypeLike = None, **common: Unpack[Common]
) -> T:
    """The positions that `sort` takes its elements from. Ties keep their order. For `dtype`, see `topk`."""
    op = _ArgSort(axis=as_optional_int(axis, "axis"), is_ascend=as_bool(is_ascend, "is_ascend"), dtype=as_dtype(dtype))
    return apply1(op, data, common)
