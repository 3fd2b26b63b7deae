"""Sorting, and finding the largest or smallest elements."""

import math
from collections.abc import Callable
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
from nbtensor.core.op import OMITTED, Common, Op, builds, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, Spec
from nbtensor.core.step import Patch, Step
from nbtensor.core.storage import Csr
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.lookup.indexing import PlaceAlong
from nbtensor.operators.patches import patch
from nbtensor.operators.reductions.reduce import row_extremes
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops.backend import Buffer, HostArray


def _holds_positions(dtype: DType, count: int) -> bool:
    largest = 2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else 1 if dtype.kind == "b" else np.iinfo(dtype).max
    return bool(count - 1 <= largest)


def widened_for_positions(dtype: DType, count: int) -> DType:
    """`dtype`, or a wider one of its kind if it would round a position."""
    return next(
        wide
        for wide in (dtype, *((FLOAT32, FLOAT64) if dtype.kind == "f" else (INT64,)))
        if _holds_positions(wide, count)
    )


def _asked_position_dtype(dtype: DType, count: int) -> DType:
    """`widened_for_positions` for a `dtype` argument, of which only the default is widened."""
    if dtype != FLOAT32 and not _holds_positions(dtype, count):
        raise InvalidArgument(f"{dtype} cannot hold the positions on an axis of size {count}")
    return widened_for_positions(dtype, count)


def _axis_size(x: Spec, axis: int | None) -> int:
    return x.size if axis is None else x.shape[resolve_axis(axis, x.ndim)]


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


class ArgMax(Op):
    """See `argmax`."""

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
        return widened_for_positions(self.infer_dtype(x.dtype), _axis_size(x, self.axis))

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


class _ArgMin(ArgMax):
    name = "argmin"
    finds_largest = False


@builds()
def argmax(data: T = OMITTED, axis: int | None = None, keepdims: bool = False, **common: Unpack[Common]) -> T:
    """The position of the first largest element, in the input's dtype unless that is too narrow to hold it."""
    return apply1(ArgMax(axis=as_optional_int(axis, "axis"), keepdims=as_bool(keepdims, "keepdims")), data, common)


@builds()
def argmin(data: T = OMITTED, axis: int | None = None, keepdims: bool = False, **common: Unpack[Common]) -> T:
    """The position of the first smallest element. See `argmax`."""
    return apply1(_ArgMin(axis=as_optional_int(axis, "axis"), keepdims=as_bool(keepdims, "keepdims")), data, common)


@builds()
def argmax_channel(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """`argmax` along axis 1."""
    return argmax(data, 1, **common)


class _Ordering(Op):
    """The first elements in order along `axis`, in the forms that `results` lists."""

    axis: int | None
    is_ascend: bool

    def results(self) -> tuple[str, ...]:
        """For each output, `value`, `indices`, `mask`, or the int64 `order` that the gradient of the values needs."""
        raise NotImplementedError

    def count(self, size: int) -> int:
        """How many elements to take from an axis of this size."""
        return size

    def position_dtype(self) -> DType:
        """The dtype that was asked for the indices."""
        raise NotImplementedError

    def _lines(self, shape: Shape) -> tuple[Shape, int]:
        return ((math.prod(shape),), 0) if self.axis is None else (shape, resolve_axis(self.axis, len(shape)))

    def infer_shape(self, x: Spec) -> Shape | list[Shape]:
        shape, axis = self._lines(x.shape)
        count = self.count(shape[axis])
        if count > shape[axis]:
            raise InvalidArgument(f"cannot take {count} elements from axis {axis} of the shape {shape}")
        chosen, results = (*shape[:axis], count, *shape[axis + 1 :]), self.results()
        return [chosen] * len(results) if "value" in results else x.shape if "mask" in results else chosen

    def _dtypes(self, x: DType, indices: Callable[[], DType]) -> DType | list[DType]:
        dtypes = [indices() if kind == "indices" else INT64 if kind == "order" else x for kind in self.results()]
        return dtypes if len(dtypes) > 1 else dtypes[0]

    def infer_dtype(self, x: DType) -> DType | list[DType]:
        return self._dtypes(x, self.position_dtype)

    def output_dtypes(self, x: Spec) -> DType | list[DType]:
        return self._dtypes(x.dtype, lambda: _asked_position_dtype(self.position_dtype(), _axis_size(x, self.axis)))

    def gives_mask(self, x: Spec) -> bool:
        return "mask" in self.results() or (x.is_mask and "indices" not in self.results())

    @kernel(DENSE, prepares=True)
    def dense(self, plan: Plan, spec: Spec) -> Callable[[Buffer], Any]:
        backend, results, (shape, axis) = plan.backend, self.results(), self._lines(spec.shape)
        count, ascending = self.count(shape[axis]), self.is_ascend

        def run(x: Buffer) -> Any:
            x = x.reshape(shape)
            if count == 1 and not ascending:
                order = backend.arg_extreme(x, axis, True)
            else:
                order = backend.argsort(x, axis, ascending, count)
            if results == ("indices",):
                return order if plan.dtype == INT64 else backend.cast(order, plan.dtype)
            if results == ("mask",):
                ones = backend.full(order.shape, plan.dtype, 1)
                return backend.scatter_along(ones, order, axis, shape).reshape(plan.shape)
            indices = [backend.cast(order, out.dtype) for out in plan.outputs[1:-1]]
            return [backend.gather_along(x, order, axis), *indices, order]

        return run


class _OrderedValues(_Ordering):
    """An ordering whose first output is the values. The others are constant in their input."""

    def gradient(self, step: Step, grads: list[Tensor | None], x: Tensor) -> list[Tensor | Patch | None]:
        if grads[0] is None:
            return [None]
        shape, axis = self._lines(x.shape)
        place = cached_op(PlaceAlong, shape=shape, axis=axis, chosen=self.count(shape[axis]), mode="clip")
        inputs = densely(grads[0]), step.result(len(grads) - 1)
        return [patch(place, *inputs) if shape == x.shape else view_as(apply2(place, *inputs), x.shape)]


_RESULTS = {
    "indices": ("indices",),
    "value": ("value", "order"),
    "both": ("value", "indices", "order"),
    "mask": ("mask",),
}


class TopK(_Ordering):
    """See `topk`."""

    name = "topk"
    k: int
    ret_typ: str
    dtype: DType

    def output_names(self) -> tuple[str, ...]:
        return ("output0", "output1") if self.ret_typ == "both" else ("output",)

    def results(self) -> tuple[str, ...]:
        return _RESULTS[self.ret_typ]

    def count(self, size: int) -> int:
        return self.k if self.k > 0 else size

    def position_dtype(self) -> DType:
        return self.dtype


class _TopValues(TopK, _OrderedValues):
    pass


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
    op = cached_op(
        _TopValues if ret_typ in ("value", "both") else TopK,
        axis=as_optional_int(axis, "axis"),
        k=as_int(k, "k"),
        is_ascend=as_bool(is_ascend, "is_ascend"),
        ret_typ=as_choice(ret_typ, "ret_typ", tuple(_RESULTS)),
        dtype=as_dtype(dtype),
    )
    return apply1(op, data, common)


class _Sort(_OrderedValues):
    name = "sort"

    def results(self) -> tuple[str, ...]:
        return _RESULTS["value"]


@builds()
def sort(data: T = OMITTED, axis: int | None = -1, is_ascend: bool = True, **common: Unpack[Common]) -> T:
    """The elements in order along `axis`; with None, those of the flattened array."""
    op = cached_op(_Sort, axis=as_optional_int(axis, "axis"), is_ascend=as_bool(is_ascend, "is_ascend"))
    return apply1(op, data, common)


class _ArgSort(_Ordering):
    name = "argsort"
    dtype: DType

    def results(self) -> tuple[str, ...]:
        return _RESULTS["indices"]

    def position_dtype(self) -> DType:
        return self.dtype


@builds()
def argsort(
    data: T = OMITTED, axis: int | None = -1, is_ascend: bool = True, dtype: DTypeLike = None, **common: Unpack[Common]
) -> T:
    """The positions that `sort` takes its elements from. Ties keep their order. For `dtype`, see `topk`."""
    op = cached_op(
        _ArgSort, axis=as_optional_int(axis, "axis"), is_ascend=as_bool(is_ascend, "is_ascend"), dtype=as_dtype(dtype)
    )
    return apply1(op, data, common)
