"""Softmax and its relatives."""

import math
from typing import Any, ClassVar, Unpack

from nbtensor.core.arguments import (
    FLOAT32,
    FLOAT64,
    DType,
    DTypeLike,
    as_bool,
    as_choice,
    as_dtype,
    as_float,
    as_int,
    resolve_axis,
)
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import Keywords, apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import local
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds, cached_op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, expect_shape, require_float
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.binary import masked
from nbtensor.operators.elementwise.pointwise import SameShape, densely, unify
from nbtensor.operators.lookup.indexing import where
from nbtensor.operators.reductions.shortcuts import Shortened, apply_shortened
from nbtensor.operators.sequence.sequences import checked_lengths
from nbtensor.operators.shape.broadcasting import stretch
from nbtensor.operators.shape.creation import arange, full
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops.backend import Buffer

# Within this factor of 1, a temperature's reciprocal fits every dtype, and the kernel applies it.
_MODEST = 1e30


class Normalise(SameShape):
    """Softmax or its logarithm, of the data times a positive `scale`, along an axis counted from the front."""

    name = "_softmax"
    float_only = True
    axis: int
    logarithm: bool
    scale: float = 1.0

    @kernel()
    def dense(self, plan: Plan, x: Buffer) -> Buffer:
        return plan.backend.softmax(x, self.axis, self.logarithm, self.scale)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        y, grad = step.result(), densely(grad)
        if not local.mode.recording:
            return [
                apply2(cached_op(NormaliseSlopes, axis=self.axis, logarithm=self.logarithm, scale=self.scale), grad, y)
            ]
        if self.logarithm:
            return [(grad - y.exp() * grad.sum(self.axis, keepdims=True)) * self.scale]
        return [y * (grad - (grad * y).sum(self.axis, keepdims=True)) * self.scale]


class NormaliseSlopes(SameShape):
    """The gradient of `Normalise` in one kernel. It is never recorded."""

    name = "_softmax_gradient"
    axis: int
    logarithm: bool
    scale: float

    @kernel()
    def dense(self, plan: Plan, grad: Buffer, y: Buffer) -> Buffer:
        return plan.backend.softmax_gradient(grad, y, self.axis, self.logarithm, self.scale)


class _Softmax(Shortened):
    name = "softmax"
    input_names = ("data", "length")
    free_inputs = (1,)
    logarithm: ClassVar[bool] = False
    axis: int
    temperature: float | None
    dtype: DType | None
    use_length: bool

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        data = inputs[0] = outputs[0] = unify(inputs[0], outputs[0])
        if data and len(inputs) > 1 and inputs[1] is None:
            axis = resolve_axis(self.axis, len(data))
            inputs[1] = data[:axis] + data[axis + 1 :] or (1,)

    def infer_dtype(self, x: DType, *length: DType) -> DType:
        return require_float(self.dtype or x)

    def primitive(self, x: Spec, *length: Spec) -> Op | None:
        temperature = 1.0 if self.temperature is None else self.temperature
        if length or self.dtype is not None or not 1 / _MODEST < temperature < _MODEST:
            return None
        return Normalise(axis=resolve_axis(self.axis, x.ndim), logarithm=self.logarithm, scale=1 / temperature)

    def expand(self, x: Tensor, length: Tensor | None = None) -> Tensor:
        axis = resolve_axis(self.axis, x.ndim)
        dtype = self.infer_dtype(x._spec.dtype)
        # Neither a temperature nor a narrower `dtype` may make the scores overflow.
        x = x.astype(FLOAT64 if FLOAT64 in (dtype, x._spec.dtype) else FLOAT32, copy=False)
        temperature = 1.0 if self.temperature is None else self.temperature
        if not 1 / _MODEST < temperature < _MODEST:
            x, temperature = x / temperature, 1.0
        normalise: Any = cached_op(Normalise, axis=axis, logarithm=self.logarithm, scale=1 / temperature)
        out = apply1(normalise, x) if length is None else self._within(normalise, x, length)
        return out.astype(dtype, copy=False)

    def _within(self, normalise: Normalise, x: Tensor, length: Tensor) -> Tensor:
        before, size, after = x.shape[: normalise.axis], x.shape[normalise.axis], x.shape[normalise.axis + 1 :]
        expect_shape(length._spec, before + after or (1,), "the length")
        if length._spec.dtype.kind == "f":
            length = checked_lengths(view_as(length, (length.size,)), length.size, size, None, self.name)
        positions = view_as(arange(size, ctx=x.ctx, dtype="int64"), (size,) + (1,) * len(after))
        length = view_as(length.astype("int64"), (*before, 1, *after))
        is_kept = (positions < length).astype(x.dtype)
        # An empty row is filled with zeros, so that it gives no NaN before it is masked.
        filler = masked(full((), -math.inf, x.ctx, x.dtype), (length > 0).astype(x.dtype))
        return masked(apply1(normalise, where(is_kept, x, stretch(filler, x.shape))), is_kept)


class _LogSoftmax(_Softmax):
    name = "log_softmax"
    logarithm = True


class _Softmin(_Softmax):
    name = "softmin"

    def primitive(self, x: Spec, *length: Spec) -> None:
        return None

    def expand(self, x: Tensor, length: Tensor | None = None) -> Tensor:
        return super().expand(-x, length)


def _softmax(
    kind: type[_Softmax],
    inputs: tuple[T | None, ...],
    axis: int,
    temperature: float | None,
    dtype: DTypeLike,
    common: Keywords,
) -> T:
    if temperature == 0:
        raise InvalidArgument(f"{kind.name}: temperature must not be 0")
    op = cached_op(
        kind,  # type: ignore[arg-type]
        axis=as_int(axis, "axis"),
        temperature=None if temperature is None else as_float(temperature, "temperature"),
        dtype=None if dtype is None else as_dtype(dtype),
        use_length=len(inputs) > 1,
    )
    return apply_shortened(op, inputs, common)


@builds()
def softmax(
    data: T = OMITTED,
    length: T | None = None,
    axis: int = -1,
    temperature: float | None = None,
    dtype: DTypeLike = None,
    use_length: bool = False,
    **common: Unpack[Common],
) -> T:
    """`exp(x / temperature)`, scaled to sum to 1 along `axis`. With `use_length`, positions from `length` on get 0."""
    if length is not None and not as_bool(use_length, "use_length"):
        raise InvalidArgument("softmax: got a length although use_length is not set")
    return _softmax(
        _Softmax, (data, length) if as_bool(use_length, "use_length") else (data,), axis, temperature, dtype, common
    )


@builds()
def softmin(
    data: T = OMITTED,
    axis: int = -1,
    temperature: float | None = None,
    dtype: DTypeLike = None,
    use_length: bool = False,
    **common: Unpack[Common],
) -> T:
    """The `softmax` of `-data`."""
    as_choice(as_bool(use_length, "use_length"), "use_length", (False,))
    return _softmax(_Softmin, (data,), axis, temperature, dtype, common)


@builds()
def log_softmax(
    data: T = OMITTED,
    axis: int = -1,
    temperature: float | None = None,
    dtype: DTypeLike = None,
    use_length: bool = False,
    **common: Unpack[Common],
) -> T:
    """The logarithm of `softmax`, computed without overflow."""
    as_choice(as_bool(use_length, "use_length"), "use_length", (False,))
    return _softmax(_LogSoftmax, (data,), axis, temperature, dtype, common)
