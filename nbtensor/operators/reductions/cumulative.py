"""Running totals."""

from typing import Unpack

from nbtensor.core.arguments import INT64, DType, DTypeLike, Shape, as_dtype, as_optional_int, resolve_axis
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, computing_dtype
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import densely, unify
from nbtensor.operators.reductions.overflow import Guarded, total_dtype
from nbtensor.operators.reductions.shortcuts import Shortened, apply_shortened
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops.backend import Buffer


class _RunningTotals(Guarded):
    """For each element, the sum up to it along `axis`, or with `backwards` from it on."""

    name = "_running_totals"
    axis: int
    backwards: bool
    dtype: DType

    def infer_shape(self, x: Spec) -> Shape:
        return x.shape

    def infer_dtype(self, x: DType) -> DType:
        return self.dtype

    @kernel()
    def dense(self, plan: Plan, x: Buffer) -> Buffer:
        backend, dtype = plan.backend, plan.dtype
        if x.dtype == dtype:
            return backend.running_totals(x, self.axis, self.backwards)
        totals = backend.running_totals(backend.cast(x, computing_dtype(dtype)), self.axis, self.backwards)
        return totals if totals.dtype == dtype else backend.cast(totals, dtype)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        return [apply1(self.replace(backwards=not self.backwards, dtype=x._spec.dtype), densely(grad))]


class _Cumsum(Shortened):
    name = "_np_cumsum"
    input_names = ("a",)
    axis: int | None
    dtype: DType | None

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        if self.axis is not None:
            inputs[0] = unify(inputs[0], outputs[0])

    def infer_dtype(self, x: DType) -> DType:
        if self.dtype is None:
            return total_dtype(x)
        return INT64 if self.dtype.kind == "b" else self.dtype

    def primitive(self, x: Spec) -> Op | None:
        if self.dtype is not None or (self.axis is None and x.ndim != 1):
            return None
        return _RunningTotals(axis=resolve_axis(self.axis or 0, x.ndim), backwards=False, dtype=x.dtype)

    def expand(self, x: Tensor) -> Tensor:
        dtype = self.infer_dtype(x._spec.dtype)
        x = view_as(x, (x.size,)) if self.axis is None else x
        terms = x.trunc() if x._spec.dtype.kind == "f" and dtype.kind != "f" else x
        return apply1(_RunningTotals(axis=resolve_axis(self.axis or 0, x.ndim), backwards=False, dtype=dtype), terms)


@builds("_np_cumsum", "cumsum")
def cumsum(a: T = OMITTED, axis: int | None = None, dtype: DTypeLike = None, **common: Unpack[Common]) -> T:
    """The running totals along `axis`, by default of the flattened array, and by default in the dtype of `sum`."""
    op = cached_op(_Cumsum, axis=as_optional_int(axis, "axis"), dtype=None if dtype is None else as_dtype(dtype))
    return apply_shortened(op, (a,), common)
