"""Reductions. Reducing everything gives shape (1,), as in MXNet."""

import functools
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
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, Spec
from nbtensor.core.step import Step
from nbtensor.core.storage import Csr, RowSparse, Sparse, to_dense, values_of
from nbtensor.operators.elementwise.binary import masked
from nbtensor.operators.elementwise.pointwise import Rule, densely
from nbtensor.operators.shape.broadcasting import stretch
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer, HostArray


@functools.lru_cache(256)
def _reduced(op: "Reduction", shape: Shape) -> tuple[Shape, int]:
    """`shape` with 1 for each reduced axis, and how many elements go into each result."""
    axes = op.axes(len(shape))
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape)), math.prod(shape[a] for a in axes)


class Reduction(Op):
    """Combines the elements along some axes with `formula`."""

    formula: ClassVar[Rule]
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

    def infer_shape(self, x: Spec) -> Shape:
        axes = self.axes(x.ndim)
        remaining = tuple(size for axis, size in enumerate(x.shape) if axis not in axes) or (1,)
        return self.kept_shape(x.shape) if self.keepdims else remaining

    @kernel(DENSE, prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Any:
        backend, formula, axes = plan.backend, type(self).formula, self.axes(x.ndim)
        if x.dtype.kind == "b":
            return lambda x: backend.cast(backend.reduce(formula, backend.cast(x, INT64), axes), plan.dtype).reshape(
                plan.shape
            )
        return backend.prepare_reduce(formula, x.shape, x.dtype, axes, plan.shape)


class Sum(Reduction):
    """See `sum`. Subclasses change the terms before summing, or the total after."""

    name = "sum"
    formula = formulas.add

    def infer_dtype(self, x: DType) -> DType:
        return INT64 if x.kind == "b" else x

    def working_dtype(self, dtype: DType) -> DType:
        """The dtype to sum in, for a result in `dtype`."""
        return FLOAT32 if dtype == FLOAT16 else dtype

    def terms(self, plan: Plan, values: Buffer) -> Buffer:
        """What to sum, given the stored values."""
        dtype = self.working_dtype(plan.dtype)
        return values if values.dtype == dtype else plan.backend.cast(values, dtype)

    def finish(self, plan: Plan, total: Buffer) -> Buffer:
        """The result, given the sums."""
        return total if total.dtype == plan.dtype else plan.backend.cast(total, plan.dtype)

    @kernel(DENSE, prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Any:
        dtype = self.working_dtype(plan.dtype)
        add_up = plan.backend.prepare_reduce(formulas.add, x.shape, dtype, self.axes(x.ndim), plan.shape)
        if type(self) is Sum and dtype == x.dtype:  # `terms` and `finish` would change nothing
            return add_up
        return lambda x: self.finish(plan, add_up(self.terms(plan, x)))

    @kernel(CSR, when=lambda op, x: op.axes(2) == (0,) and on_cpu(op, x))
    def with_scipy(self, plan: Plan, x: Csr) -> Buffer:
        backend, terms = plan.backend, self.terms(plan, x.values)
        total = x.with_values(terms).as_scipy(backend).T @ np.ones(x.shape[0], terms.dtype)
        return self.finish(plan, backend.from_host(total, terms.dtype)).reshape(plan.shape)

    @kernel(SPARSE)
    def stored_entries(self, plan: Plan, x: Sparse) -> Buffer:
        backend, axes, terms = plan.backend, self.axes(len(x.shape)), self.terms(plan, values_of(x))
        if type(x) is not Csr:
            total = backend.reduce(formulas.add, terms, axes)
            total = total if 0 in axes else to_dense(backend, x.with_values(total))
        elif axes == (0,):
            columns, sums = backend.sum_by_position(x.indices, x.shape[1], terms)
            total = to_dense(backend, RowSparse(sums, columns, x.shape[1:]))
        elif axes == (1,):
            total = backend.csr_dot(
                x.indptr, backend.zeros(terms.shape, INT64), terms, backend.full((1,), terms.dtype, 1)
            )
        else:
            total = backend.reduce(formulas.add, terms, (0,)) if axes else to_dense(backend, x.with_values(terms))
        return self.finish(plan, total).reshape(plan.shape)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        shape, grad = x._spec.shape, densely(grad)
        if grad._spec.size != 1 or grad._spec.ndim > len(shape):  # a single number broadcasts as it is
            grad = view_as(grad, self.kept_shape(shape))
        return [stretch(grad, shape)]


class Mean(Sum):
    """See `mean`."""

    name = "mean"

    def infer_dtype(self, x: DType) -> DType:
        return FLOAT32 if x.kind == "b" else x

    def working_dtype(self, dtype: DType) -> DType:
        return super().working_dtype(dtype) if dtype.kind == "f" else FLOAT64

    def finish(self, plan: Plan, total: Buffer) -> Buffer:
        count = _reduced(self, plan.inputs[0].shape)[1]
        if count != 1:  # as in most losses, which average one value for each sample
            total = plan.backend.binary(formulas.divide, total, plan.backend.scalar(count, total.dtype))
        return super().finish(plan, total)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        count = _reduced(self, x._spec.shape)[1]
        if count > 1:
            grad = grad * (1 / count) if x._spec.dtype == FLOAT16 else grad / count
        return super().gradient(step, grad, x)


class _SquareSum(Sum):
    name = "_square_sum"

    def terms(self, plan: Plan, values: Buffer) -> Buffer:
        return plan.backend.unary(formulas.square, super().terms(plan, values))

    @kernel(ROW_SPARSE, gives=ROW_SPARSE, when=lambda op, x: op.keepdims and 0 not in op.axes(x.ndim))
    def within_rows(self, plan: Plan, x: RowSparse) -> RowSparse:
        sums = plan.backend.reduce(formulas.add, self.terms(plan, x.values), self.axes(len(x.shape)))
        return x.with_values(self.finish(plan, sums))

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        scales = view_as(grad * 2, self.kept_shape(x.shape))
        # A row-sparse gradient keeps its own rows, so that a lazy update skips the rest of the table.
        return [scales * x if grad.stype == ROW_SPARSE else x * scales]


class _Product(Reduction):
    name = "prod"
    formula = formulas.multiply

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        # Dividing the product by each factor fails at zeros, so they count as ones and are masked.
        axes, is_zero = self.axes(x.ndim), x == 0
        if not axes:
            return [grad]
        factors = x + is_zero
        others_are_nonzero = is_zero.sum(axes, keepdims=True) == is_zero
        scaled = view_as(grad, self.kept_shape(x.shape)) * factors.prod(axes, keepdims=True)
        return [masked(scaled / factors, others_are_nonzero)]


def row_extremes(backend: Backend, x: Csr, is_largest: bool) -> HostArray:
    """The largest or smallest element of each row, stored or not, by SciPy."""
    matrix = x.as_scipy(backend)
    return (matrix.max(1) if is_largest else matrix.min(1)).toarray().ravel()


class _Extreme(Reduction):
    def infer_shape(self, x: Spec) -> Shape:
        if any(x.shape[axis] == 0 for axis in self.axes(x.ndim)):
            raise InvalidArgument(f"has no value over an empty axis of the shape {x.shape}")
        return super().infer_shape(x)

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


class _Max(_Extreme):
    name = "max"
    formula = formulas.maximum


class _Min(_Extreme):
    name = "min"
    formula = formulas.minimum


def apply_reduction(
    kind: Callable[..., Op], data: Any, axis: Axes, keepdims: bool, exclude: bool, common: Keywords
) -> Any:
    """Check the arguments that reductions share, and apply the operator that `kind` makes of them."""
    axes = None if axis is None else as_ints(axis, "axis") or None
    op = cached_op(kind, axis=axes, keepdims=as_bool(keepdims, "keepdims"), exclude=as_bool(exclude, "exclude"))
    return apply1(op, data, common)


@builds("sum", "sum_axis")
def sum(
    data: T = OMITTED, axis: Axes = None, keepdims: bool = False, exclude: bool = False, **common: Unpack[Common]
) -> T:
    """The sum over `axis` (by default all), or with `exclude` over the other axes. Bools are counted in int64."""
    return apply_reduction(Sum, data, axis, keepdims, exclude, common)


@builds()
def mean(
    data: T = OMITTED, axis: Axes = None, keepdims: bool = False, exclude: bool = False, **common: Unpack[Common]
) -> T:
    """The mean over `axis`. See `sum`."""
    return apply_reduction(Mean, data, axis, keepdims, exclude, common)


@builds()
def prod(
    data: T = OMITTED, axis: Axes = None, keepdims: bool = False, exclude: bool = False, **common: Unpack[Common]
) -> T:
    """The product over `axis`. See `sum`."""
    return apply_reduction(_Product, data, axis, keepdims, exclude, common)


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


class _Norm(Op):
    name = "norm"
    expands_sparse = True
    ord: int
    axis: Shape | None
    out_dtype: DType | None
    keepdims: bool

    def infer_dtype(self, x: DType) -> DType:
        return self.out_dtype or (x if x.kind == "f" else FLOAT32)

    def expand(self, x: Tensor) -> Tensor:
        dtype = x._spec.dtype
        result_dtype = self.infer_dtype(dtype)
        # A float32 square can overflow or vanish where the norm does not.
        is_wide = FLOAT64 in (dtype, result_dtype) or (self.ord == 2 and dtype != FLOAT16)
        x = x.astype(FLOAT64 if is_wide else FLOAT32, copy=False)
        if self.ord == 1:
            return sum(x.abs(), self.axis, self.keepdims).astype(result_dtype, copy=False)
        squares = densely(square_sum(x, self.axis, self.keepdims))
        is_zero = squares == 0  # where the gradient would be 0 / 0
        return masked((squares + is_zero).sqrt(), squares).astype(result_dtype, copy=False)


@builds()
def norm(
    data: T = OMITTED,
    ord: int = 2,
    axis: Axes = None,
    out_dtype: DTypeLike = None,
    keepdims: bool = False,
    **common: Unpack[Common],
) -> T:
    """The L1 or L2 norm over `axis`, by default of all elements."""
    op = _Norm(
        ord=as_choice(ord, "ord", (1, 2)),
        axis=as_ints(axis, "axis") or None,
        out_dtype=None if out_dtype is None else as_dtype(out_dtype),
        keepdims=as_bool(keepdims, "keepdims"),
    )
    return apply1(op, data, common)


class _Moments(Op):
    name = "moments"
    axes: Shape | None
    keepdims: bool

    def output_names(self) -> tuple[str, ...]:
        return "output0", "output1"

    def expand(self, x: Tensor) -> list[Tensor]:
        centre = mean(x, self.axes, keepdims=True)
        variance = mean((x - centre).square(), self.axes, self.keepdims)
        return [view_as(centre, variance.shape), variance]


@builds()
def moments(data: T = OMITTED, axes: Axes = None, keepdims: bool = False, **common: Unpack[Common]) -> Any:
    """The mean and the biased variance over `axes`, by default all."""
    return apply1(_Moments(axes=as_ints(axes, "axes") or None, keepdims=as_bool(keepdims, "keepdims")), data, common)
