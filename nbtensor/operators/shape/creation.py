"""Operators that make arrays from nothing, or from the shape of another."""

import math
from collections.abc import Sequence
from typing import ClassVar, Unpack

import numpy as np

from nbtensor.core import storage
from nbtensor.core.arguments import (
    INT64,
    DType,
    DTypeLike,
    Shape,
    ShapeLike,
    as_bool,
    as_choice,
    as_dtype,
    as_float,
    as_int,
    as_number,
    as_optional_int,
    as_shape,
    fit_number,
    resolve_axis,
)
from nbtensor.core.array import Array, T, Tensor
from nbtensor.core.context import Context, as_context
from nbtensor.core.dispatch import apply, apply1
from nbtensor.core.errors import InvalidArgument, warn_of_rounded_integer
from nbtensor.core.op import ANY, OMITTED, Common, Op, builds, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, STYPES, Spec
from nbtensor.core.step import Step
from nbtensor.core.storage import Storage
from nbtensor.operators.elementwise.pointwise import SameShape
from nbtensor_ops.backend import Buffer


class Source(Op):
    """An operator without inputs. Whatever binds a symbol replaces `ctx`."""

    input_names = ()
    unsaved: ClassVar[tuple[str, ...]] = ("ctx",)
    shape: Shape
    dtype: DType
    ctx: Context

    def infer_shape(self) -> Shape:
        return self.shape

    def infer_dtype(self, *inputs: DType) -> DType:
        return self.dtype


class Zeros(Source):
    """See `zeros`."""

    name = "_zeros"
    bfloat16_inputs = ()
    unsaved = ("ctx", "stype")
    stype: str

    @kernel(when=lambda op: op.stype == DENSE)
    @kernel(gives=CSR, when=lambda op: op.stype == CSR)
    @kernel(gives=ROW_SPARSE)
    def zeros(self, plan: Plan) -> Storage:
        return storage.zeros(plan.backend, self.shape, self.dtype, self.stype)


@builds("_zeros", "_zeros_without_dtype")
def zeros(
    shape: ShapeLike,
    ctx: Context | None = None,
    dtype: DTypeLike = None,
    stype: str | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """An array of zeros, by default float32 and dense."""
    stype = as_choice(stype or DENSE, "stype", STYPES)
    return apply(Zeros(shape=as_shape(shape), dtype=as_dtype(dtype), ctx=as_context(ctx), stype=stype), (), common)


class Full(Source):
    """See `full`."""

    name = "_full"
    bfloat16_inputs = ()
    value: float

    def __post_init__(self) -> None:
        self.key, self.varying = (Full, self.shape, self.dtype, self.ctx), (fit_number(self.value, self.dtype),)

    @kernel()
    def dense(self, plan: Plan, value: float) -> Buffer:
        return plan.backend.full(self.shape, self.dtype, value)


def full(
    shape: ShapeLike, val: float, ctx: Context | None = None, dtype: DTypeLike = None, **common: Unpack[Common]
) -> Tensor:
    """An array that holds `val` throughout, by default float32."""
    op = Full(shape=as_shape(shape), dtype=as_dtype(dtype), ctx=as_context(ctx), value=as_number(val, "val"))
    return apply(op, (), common)


@builds("_full")
def _saved_full(
    shape: ShapeLike, value: float, ctx: Context | None = None, dtype: DTypeLike = None, **common: Unpack[Common]
) -> Tensor:
    return full(shape, value, ctx, dtype, **common)


@builds("_ones")
def ones(shape: ShapeLike, ctx: Context | None = None, dtype: DTypeLike = None, **common: Unpack[Common]) -> Tensor:
    """An array of ones, by default float32."""
    return full(shape, 1, ctx, dtype, **common)


def zeros_of(x: Tensor | Spec, stype: str | None = None) -> Tensor:
    """Zeros with the spec of `x`, whose values it neither reads nor depends on."""
    spec = x if isinstance(x, Spec) else x._spec
    return apply(Zeros(shape=spec.shape, dtype=spec.dtype, ctx=spec.ctx, stype=stype or spec.stype), ())


def ones_of(x: Tensor | Spec) -> Tensor:
    """Dense ones with the shape and dtype of `x`, whose values it neither reads nor depends on."""
    spec = x if isinstance(x, Spec) else x._spec
    return apply(cached_op(Full, shape=spec.shape, dtype=spec.dtype, ctx=spec.ctx, value=1), ())


def filled_gradients(step: Step, grads: Sequence[Tensor | None]) -> list[Tensor]:
    """The gradients of several outputs, with zeros like the output for each that nothing used."""
    return [zeros_of(spec) if grad is None else grad for grad, spec in zip(grads, step.node.plan.outputs, strict=True)]


class _Arange(Source):
    name = "_arange"
    unsaved = ("ctx", "shape")
    start: float
    stop: float
    step: float
    repeat: int

    @kernel()
    def dense(self, plan: Plan) -> Buffer:
        numbers = self.start + self.step * np.arange(self.shape[0] // self.repeat)
        return plan.backend.from_host(numbers.repeat(self.repeat), self.dtype)


def _check_step(name: str, step: float, dtype: DType) -> None:
    if dtype.kind != "f" and step % 1:
        raise InvalidArgument(f"{name}: the step {step} has a fraction, which the integer dtype {dtype} would lose")


def _warn_of_rounding(numbers: range) -> None:
    # The largest are at the ends, and of two neighbours there at least one is rounded if any number is.
    for number in (*numbers[:2], *numbers[-2:]):
        if 2**24 < abs(number) < 2**63 and int(np.float32(number)) != number:
            warn_of_rounded_integer(number, "int64")
            return


@builds("_arange")
def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    repeat: int = 1,
    infer_range: bool | None = None,
    ctx: Context | None = None,
    dtype: DTypeLike = None,
    **common: Unpack[Common],
) -> Tensor:
    """The numbers from `start` (or 0) up to but not including `stop`, each `repeat` times; by default float32."""
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop, step = as_number(start, "start"), as_number(stop, "stop"), as_number(step, "step")
    if step == 0 or as_int(repeat, "repeat") < 1 or not math.isfinite(start + stop + step):
        raise InvalidArgument(f"arange: cannot count from {start} to {stop} in steps of {step}, {repeat} times each")
    if infer_range is not None and as_bool(infer_range, "infer_range"):
        raise InvalidArgument("arange: infer_range is not supported; give a stop")
    are_whole = all(isinstance(number, int) for number in (start, stop, step))
    count = max(0, int(-((start - stop) // step)) if are_whole else math.ceil((stop - start) / step))
    if dtype is None and start % 1 == step % 1 == 0:
        _warn_of_rounding(range(int(start), int(start + step * count), int(step)))
    dtype = as_dtype(dtype)
    _check_step("arange", step, dtype)
    for end in (start, start + step * (count - 1))[: 2 * count]:
        fit_number(end, dtype)
    op = _Arange(
        shape=as_shape(count * repeat),
        dtype=dtype,
        ctx=as_context(ctx),
        start=start,
        stop=stop,
        step=step,
        repeat=int(repeat),
    )
    return apply(op, (), common)


class _Linspace(Source):
    name = "_linspace"
    unsaved = ("ctx", "shape")
    start: float
    stop: float
    num: int
    endpoint: bool

    @kernel()
    def dense(self, plan: Plan) -> Buffer:
        return plan.backend.from_host(np.linspace(self.start, self.stop, self.num, self.endpoint), self.dtype)


@builds("_linspace")
def linspace(
    start: float,
    stop: float,
    num: int,
    endpoint: bool = True,
    ctx: Context | None = None,
    dtype: DTypeLike = None,
    **common: Unpack[Common],
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, which counts only with `endpoint`; by default float32."""
    start, stop, dtype = as_float(start, "start"), as_float(stop, "stop"), as_dtype(dtype)
    if not math.isfinite(stop - start):
        raise InvalidArgument(f"linspace: cannot space numbers from {start} to {stop}")
    shape, endpoint = as_shape(as_int(num, "num"), "num"), as_bool(endpoint, "endpoint")
    for end in (start, stop if endpoint else stop - (stop - start) / max(num, 1)):
        fit_number(end, dtype)
    op = _Linspace(
        shape=shape, dtype=dtype, ctx=as_context(ctx), start=start, stop=stop, num=shape[0], endpoint=endpoint
    )
    return apply(op, (), common)


class _ArangeLike(Op):
    name = "_contrib_arange_like"
    start: float
    step: float
    repeat: int
    axis: int | None

    def infer_shape(self, x: Spec) -> Shape:
        shape = x.shape if self.axis is None else (x.shape[resolve_axis(self.axis, x.ndim)],)
        _check_step(self.name, self.step, x.dtype)
        for end in (self.start, self.start + self.step * (max(math.prod(shape) - 1, 0) // self.repeat)):
            fit_number(end, x.dtype)
        return shape

    @kernel(ANY)
    def dense(self, plan: Plan, x: Storage) -> Buffer:
        numbers = self.start + self.step * (np.arange(plan.spec.size) // self.repeat)
        return plan.backend.from_host(numbers.reshape(plan.shape), plan.dtype)


@builds("_contrib_arange_like")
def arange_like(
    data: T = OMITTED,
    start: float = 0,
    step: float = 1,
    repeat: int = 1,
    ctx: Context | None = None,
    axis: int | None = None,
    **common: Unpack[Common],
) -> T:
    """Numbers from `start`, each `repeat` times, in the dtype of `data` and its shape, or the size of its `axis`."""
    if as_int(repeat, "repeat") < 1:
        raise InvalidArgument(f"arange_like: repeat must be at least 1, not {repeat}")
    if ctx and isinstance(data, Array) and as_context(ctx) is not data.ctx:
        raise InvalidArgument(f"arange_like: ctx is {ctx}, but the data is on {data.ctx}")
    start, step = as_number(start, "start"), as_number(step, "step")
    op = _ArangeLike(start=start, step=step, repeat=int(repeat), axis=as_optional_int(axis, "axis"))
    return apply1(op, data, common)


class _Eye(Source):
    name = "_eye"
    k: int

    def attributes(self) -> dict[str, object]:
        return {"N": self.shape[0], "M": self.shape[1], "k": self.k, "dtype": self.dtype}

    @kernel()
    def dense(self, plan: Plan) -> Buffer:
        return plan.backend.from_host(np.eye(self.shape[0], self.shape[1], self.k, self.dtype), self.dtype)


@builds("_eye")
def eye(
    N: int, M: int = 0, k: int = 0, ctx: Context | None = None, dtype: DTypeLike = None, **common: Unpack[Common]
) -> Tensor:
    """An `N` by `M` (by default `N`) matrix with ones on the diagonal `k` places above the main one."""
    return apply(
        _Eye(shape=as_shape((N, M or N)), dtype=as_dtype(dtype), ctx=as_context(ctx), k=as_int(k, "k")), (), common
    )


class _ZerosLike(SameShape):
    name = "zeros_like"
    bfloat16_inputs = (0,)

    @kernel(DENSE)
    @kernel(CSR, gives=CSR)
    @kernel(ROW_SPARSE, gives=ROW_SPARSE)
    def zeros(self, plan: Plan, x: Storage) -> Storage:
        return storage.zeros(plan.backend, plan.shape, plan.dtype, plan.spec.stype)


@builds()
def zeros_like(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """Zeros with the shape, dtype and storage type of `data`."""
    return apply1(_ZerosLike(), data, common)


class _OnesLike(SameShape):
    name = "ones_like"

    @kernel(ANY)
    def dense(self, plan: Plan, x: Storage) -> Buffer:
        return plan.backend.full(plan.shape, plan.dtype, 1)


@builds()
def ones_like(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """Dense ones with the shape and dtype of `data`."""
    return apply1(_OnesLike(), data, common)


class _ShapeArray(Op):
    name = "shape_array"

    def numbers(self, x: Spec) -> Shape:
        return x.shape

    def infer_shape(self, x: Spec) -> Shape:
        return (len(self.numbers(x)),)

    def infer_dtype(self, *inputs: DType) -> DType:
        return INT64

    @kernel(ANY)
    def dense(self, plan: Plan, x: Storage) -> Buffer:
        return plan.backend.from_host(np.array(self.numbers(plan.inputs[0]), INT64), INT64)


class _SizeArray(_ShapeArray):
    name = "size_array"

    def numbers(self, x: Spec) -> Shape:
        return (x.size,)


@builds()
def shape_array(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The shape of `data` as an int64 array."""
    return apply1(_ShapeArray(), data, common)


@builds()
def size_array(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The number of elements of `data` as an int64 array of one."""
    return apply1(_SizeArray(), data, common)
