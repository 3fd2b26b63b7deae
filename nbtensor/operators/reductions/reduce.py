"""Reductions. Reducing everything gives shape (1,), as in MXNet."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Unpack

import numpy as np

from nbtensor.core.arguments import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    Axes,
    DType,
    DTypeLike,
    Shape,
    as_bool,
    as_choice,
    as_dtype,
    as_ints,
    resolve_axes,
)
from nbtensor.core.array import T, Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import Keywords, apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, SPARSE, Common, Op, builds, cached_op, kernel, on_cpu
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, Spec, computing_dtype
from nbtensor.core.step import Step, takes_gradient
from nbtensor.core.storage import Csr, RowSparse, Sparse, Storage, to_dense, values_of
from nbtensor.operators.elementwise.binary import masked
from nbtensor.operators.elementwise.casting import cast, stop_gradient
from nbtensor.operators.elementwise.pointwise import Rule, densely
from nbtensor.operators.linalg.dot import restricted
from nbtensor.operators.linalg.entries import needs_only_stored_gradient
from nbtensor.operators.reductions.base import Reduction
from nbtensor.operators.reductions.lengths import Lengths, lengths_of
from nbtensor.operators.reductions.overflow import Guarded, Prepare, Run, in_float64, total_dtype
from nbtensor.operators.reductions.product import Product
from nbtensor.operators.reductions.shortcuts import Shortened, apply_shortened
from nbtensor.operators.shape.broadcasting import stretch
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer, HostArray


def _fraction_dtype(dtype: DType) -> DType:
    """The dtype of a result that need not be whole."""
    return dtype if dtype.kind == "f" else FLOAT64


class Sum(Reduction, Guarded):
    """See `sum`. Subclasses change the terms before summing, or the total after."""

    name = "sum"

    def infer_dtype(self, x: DType) -> DType:
        return total_dtype(x)

    def guard(self, plan: Plan, prepare: Prepare) -> Run:
        has_room = plan.dtype != plan.inputs[0].dtype
        return prepare(plan) if has_room else super().guard(plan, prepare)

    def terms(self, plan: Plan, values: Buffer) -> Buffer:
        """What to sum, given the stored values."""
        dtype = computing_dtype(plan.dtype)
        return values if values.dtype == dtype else plan.backend.cast(values, dtype)

    def finish(self, plan: Plan, total: Buffer) -> Buffer:
        """The result, given the sums."""
        return total if total.dtype == plan.dtype else plan.backend.cast(total, plan.dtype)

    def _prepare_dense(self, plan: Plan, x: Spec, divisor: int = 1) -> Run:
        backend, dtype = plan.backend, plan.dtype
        add_up = backend.prepare_reduce(formulas.add, x.shape, dtype, self.axes(x.ndim), plan.shape, divisor)
        return add_up if x.dtype == dtype else lambda x: add_up(backend.cast(x, dtype))

    @kernel(DENSE, prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Any:
        return self._prepare_dense(plan, x)

    @kernel(SPARSE)
    def stored_entries(self, plan: Plan, x: Sparse) -> Buffer:
        backend, axes, terms = plan.backend, self.axes(len(x.shape)), self.terms(plan, values_of(x))
        if type(x) is not Csr:
            total = backend.reduce(formulas.add, terms, axes)
            total = total if 0 in axes else to_dense(backend, x.with_values(total))
        elif axes == (0,):
            total = backend.scatter_slices(terms, x.indices, 0, x.shape[1])
        elif axes == (1,):
            total = backend.csr_dot(
                x.indptr, backend.zeros(terms.shape, INT64), terms, backend.full((1,), terms.dtype, 1)
            )
        else:
            total = backend.reduce(formulas.add, terms, (0,)) if axes else to_dense(backend, x.with_values(terms))
        return self.finish(plan, total).reshape(plan.shape)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        shape = x._spec.shape
        # A row-sparse gradient keeps its own rows, so that a lazy update skips the rest of the table.
        if not (grad._spec.stype == x._spec.stype == ROW_SPARSE and grad.size > 1 and 0 not in self.axes(x.ndim)):
            grad = densely(grad)
        if grad._spec.dtype != x._spec.dtype:
            if not takes_gradient(step):
                return [None]
            grad = cast(grad, x._spec.dtype)
        if grad._spec.size != 1 or grad._spec.ndim > len(shape):  # a single number broadcasts as it is
            grad = view_as(grad, self.kept_shape(shape))
        if x._spec.stype == CSR and needs_only_stored_gradient(step.node.inputs[0]):
            return [restricted(grad, x)]
        return [stretch(grad, shape)]


class Mean(Sum):
    """See `mean`."""

    name = "mean"

    def infer_dtype(self, x: DType) -> DType:
        return _fraction_dtype(x)

    def guard(self, plan: Plan, prepare: Prepare) -> Run:
        """A float32 sum can overflow where the mean does not, and is then taken in float64."""
        if plan.dtype != FLOAT32 or self.count(plan.inputs[0].shape) == 1:
            return prepare(plan)
        backend = plan.backend
        if not on_cpu(self, plan.spec):  # to look at the result, we would have to wait for the device
            run_wide = in_float64(plan, prepare)
            return lambda x: backend.cast(run_wide(x), FLOAT32)
        run, rank = prepare(plan), len(plan.shape)
        # The sum of the means is finite only if each of them is.
        add_up = plan.spec.size != 1 and backend.prepare_reduce(formulas.add, plan.shape, FLOAT32, (*range(rank),), ())

        def checked(x: Storage) -> Any:
            means = run(x)
            total: Any = add_up(means) if add_up else means
            return means if math.isfinite(total.item()) else backend.cast(in_float64(plan, prepare)(x), FLOAT32)

        return checked

    @kernel(DENSE, prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Any:
        return self._prepare_dense(plan, x, self.count(x.shape))

    def finish(self, plan: Plan, total: Buffer) -> Buffer:
        count = self.count(plan.inputs[0].shape)
        if count != 1:  # as in most losses, which average one value for each sample
            total = plan.backend.binary(formulas.divide, total, plan.backend.scalar(count, total.dtype))
        return super().finish(plan, total)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        count = self.count(x._spec.shape)
        if count > 1:
            grad = (cast(grad, FLOAT32) if x._spec.dtype == FLOAT16 else grad) / count
        return super().gradient(step, grad, x)


class _SquareSum(Sum):
    name = "_square_sum"

    def terms(self, plan: Plan, values: Buffer) -> Buffer:
        return plan.backend.unary(formulas.square, super().terms(plan, values))

    def _square_sums(self, plan: Plan, values: Buffer, axes: Shape) -> Buffer:
        values = values if values.dtype == plan.dtype else plan.backend.cast(values, plan.dtype)
        return plan.backend.reduce_product(values, values, axes)

    @kernel(DENSE, prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Any:
        axes = self.axes(x.ndim)
        return lambda x: self._square_sums(plan, x, axes).reshape(plan.shape)

    @kernel(ROW_SPARSE, gives=ROW_SPARSE, when=lambda op, x: op.keepdims and 0 not in op.axes(x.ndim))
    def within_rows(self, plan: Plan, x: RowSparse) -> RowSparse:
        return x.with_values(self._square_sums(plan, x.values, self.axes(len(x.shape))))

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        scales = view_as(grad.astype(x._spec.dtype, copy=False) * 2, self.kept_shape(x.shape))
        # A row-sparse gradient keeps its own rows, so that a lazy update skips the rest of the table.
        return [scales * x if grad.stype == ROW_SPARSE else x * scales]


def row_extremes(backend: Backend, x: Csr, is_largest: bool) -> HostArray:
    """The largest or smallest element of each row, stored or not, by SciPy."""
    matrix = x.as_scipy(backend)
    return (matrix.max(1) if is_largest else matrix.min(1)).toarray().ravel()


class Extreme(Reduction):
    """The largest or the smallest element, as `formula` chooses."""

    rearranges = True
    formula: ClassVar[Rule]

    def infer_shape(self, x: Spec) -> Shape:
        if any(x.shape[axis] == 0 for axis in self.axes(x.ndim)):
            raise InvalidArgument(f"has no value over an empty axis of the shape {x.shape}")
        return super().infer_shape(x)

    @kernel(DENSE, prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Any:
        backend, formula, axes = plan.backend, type(self).formula, self.axes(x.ndim)
        if x.dtype.kind == "b":
            return lambda x: backend.cast(backend.reduce(formula, backend.cast(x, INT64), axes), plan.dtype).reshape(
                plan.shape
            )
        return backend.prepare_reduce(formula, x.shape, x.dtype, axes, plan.shape)

    @kernel(CSR, when=lambda op, x: bool(op.axes(2)))
    def with_scipy_on_host(self, plan: Plan, x: Csr) -> Buffer:
        backend, axes, is_largest = plan.backend, self.axes(2), type(self).formula is formulas.maximum
        if len(axes) == 2:
            found = np.asarray(x.as_scipy(backend).max() if is_largest else x.as_scipy(backend).min())
        else:  # our transposition is quicker than SciPy's
            found = row_extremes(backend, x if axes == (1,) else x.transposed(backend), is_largest)
        return backend.from_host(found.reshape(plan.shape), plan.dtype)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        kept = self.kept_shape(x.shape)
        return [masked(view_as(grad, kept), densely(x) == view_as(step.result(), kept))]


class _Max(Extreme):
    name = "max"
    formula = formulas.maximum


class _Min(Extreme):
    name = "min"
    formula = formulas.minimum


def apply_reduction(
    kind: Callable[..., Op], data: Any, axis: Axes, keepdims: bool, exclude: bool, common: Keywords
) -> Any:
    """Check the arguments that reductions share, and apply the operator that `kind` makes of them."""
    axes = None if axis is None else as_ints(axis, "axis") or None
    op = cached_op(kind, axis=axes, keepdims=as_bool(keepdims, "keepdims"), exclude=as_bool(exclude, "exclude"))
    return apply1(op, data, common)


def _in_dtype(name: str, data: Any, dtype: DTypeLike) -> Any:
    """`data` cast to the `dtype` that NumPy's functions pass on. Only those that cannot wrap around are taken."""
    dtype = as_dtype(dtype)
    if dtype.kind != "f" and (dtype != INT64 or name == "mean"):
        choices = "a floating-point one" if name == "mean" else "int64 or a floating-point one"
        raise InvalidArgument(f"{name}: the dtype must be {choices}, not {dtype}")
    return cast(data, dtype)


@builds("sum", "sum_axis")
def sum(
    data: T = OMITTED,
    axis: Axes = None,
    keepdims: bool = False,
    exclude: bool = False,
    *,
    dtype: DTypeLike = None,
    **common: Unpack[Common],
) -> T:
    """The sum over `axis` (by default all), or with `exclude` over the other axes.

    Bools and integers of 8 or 16 bits give int64, and an integer result that overflows is an error.
    With `dtype`, the data is first cast to that.
    """
    data = data if dtype is None else _in_dtype("sum", data, dtype)
    return apply_reduction(Sum, data, axis, keepdims, exclude, common)


@builds()
def mean(
    data: T = OMITTED,
    axis: Axes = None,
    keepdims: bool = False,
    exclude: bool = False,
    *,
    dtype: DTypeLike = None,
    **common: Unpack[Common],
) -> T:
    """The mean over `axis`. Integers and bools give float64. See `sum`."""
    data = data if dtype is None else _in_dtype("mean", data, dtype)
    return apply_reduction(Mean, data, axis, keepdims, exclude, common)


@builds()
def prod(
    data: T = OMITTED,
    axis: Axes = None,
    keepdims: bool = False,
    exclude: bool = False,
    *,
    dtype: DTypeLike = None,
    **common: Unpack[Common],
) -> T:
    """The product over `axis`. See `sum`."""
    data = data if dtype is None else _in_dtype("prod", data, dtype)
    return apply_reduction(Product, data, axis, keepdims, exclude, common)


@builds("max", "max_axis")
def max(
    data: T = OMITTED, axis: Axes = None, keepdims: bool = False, exclude: bool = False, **common: Unpack[Common]
) -> T:
    """The largest element over `axis`. At a tie each winner gets the whole gradient. See `sum`."""
    return apply_reduction(_Max, data, axis, keepdims, exclude, common)


@builds("min", "min_axis")
def min(
    data: T = OMITTED, axis: Axes = None, keepdims: bool = False, exclude: bool = False, **common: Unpack[Common]
) -> T:
    """The smallest element over `axis`. See `max`."""
    return apply_reduction(_Min, data, axis, keepdims, exclude, common)


@builds("_square_sum")
def square_sum(
    data: T = OMITTED, axis: Axes = None, keepdims: bool = False, exclude: bool = False, **common: Unpack[Common]
) -> T:
    """The sum of squares over `axis`. With `keepdims`, sums within rows keep row-sparse storage."""
    return apply_reduction(_SquareSum, data, axis, keepdims, exclude, common)


class _Norm(Shortened):
    """Computed in a wider dtype, since a square can overflow or vanish where the norm does not."""

    name = "norm"
    expands_sparse = True
    ord: int
    axis: Shape | None
    out_dtype: DType | None
    keepdims: bool

    def infer_dtype(self, x: DType) -> DType:
        return self.out_dtype or _fraction_dtype(x)

    def primitive(self, x: Spec) -> Op | None:
        resolve_axes(self.axis or (), x.ndim)
        lengths = Lengths(axis=self.axis, keepdims=self.keepdims, exclude=False, dtype=self.infer_dtype(x.dtype), eps=0)
        return lengths if self.ord == 2 else None

    def _length(self, x: Tensor) -> Tensor:
        squares = densely(square_sum(x, self.axis, self.keepdims))
        is_zero = squares == 0  # where the gradient would be 0 / 0
        return masked((squares + is_zero).sqrt(), squares)

    def _scaled_length(self, x: Tensor) -> Tensor:
        """For float64, which has no wider dtype. Scaling by a power of two rounds nothing."""
        scales = 2 ** sum(stop_gradient(x).abs(), self.axis, keepdims=True).log2().floor().clip(-1000, 1000)
        lengths = self._length(x * (1 / scales))
        return lengths * view_as(scales, lengths.shape)

    def expand(self, x: Tensor) -> Tensor:
        dtype = x._spec.dtype
        result_dtype = self.infer_dtype(dtype)
        if self.ord == 2 and dtype.kind == "f" and x._spec.stype == DENSE:
            return lengths_of(x, self.axis, self.keepdims, result_dtype)
        fits_float32 = dtype == FLOAT16 or (dtype == FLOAT32 and self.ord == 1)
        x = x.astype(FLOAT32 if fits_float32 and result_dtype != FLOAT64 else FLOAT64, copy=False)
        if self.ord == 1:
            result = sum(x.abs(), self.axis, self.keepdims)
        else:
            result = self._scaled_length(x) if dtype == FLOAT64 else self._length(x)
        return result.astype(result_dtype, copy=False)


@builds()
def norm(
    data: T = OMITTED,
    ord: int = 2,
    axis: Axes = None,
    out_dtype: DTypeLike = None,
    keepdims: bool = False,
    **common: Unpack[Common],
) -> T:
    """The L1 or L2 norm over `axis`, by default of all elements. Integers give float64."""
    op: Any = cached_op(
        _Norm,
        ord=as_choice(ord, "ord", (1, 2)),
        axis=as_ints(axis, "axis") or None,
        out_dtype=None if out_dtype is None else as_dtype(out_dtype),
        keepdims=as_bool(keepdims, "keepdims"),
    )
    if op.out_dtype is not None and op.out_dtype.kind != "f":
        raise InvalidArgument(f"norm: out_dtype must be a floating-point dtype, as {op.out_dtype} holds no fraction")
    return apply_shortened(op, (data,), common)


class _Moments(Op):
    name = "moments"
    axes: Shape | None
    keepdims: bool

    def output_names(self) -> tuple[str, ...]:
        return "output0", "output1"

    def infer_dtype(self, x: DType) -> DType:
        return _fraction_dtype(x)

    def expand(self, x: Tensor) -> list[Tensor]:
        dtype, x = self.infer_dtype(x._spec.dtype), x.astype(FLOAT64, copy=False)
        centre = mean(x, self.axes, keepdims=True)
        variance = mean((x - centre).square(), self.axes, self.keepdims)
        return [moment.astype(dtype, copy=False) for moment in (view_as(centre, variance.shape), variance)]


@builds()
def moments(data: T = OMITTED, axes: Axes = None, keepdims: bool = False, **common: Unpack[Common]) -> Any:
    """The mean and the biased variance over `axes`, by default all. Integers give float64."""
    return apply1(_Moments(axes=as_ints(axes, "axes") or None, keepdims=as_bool(keepdims, "keepdims")), data, common)
