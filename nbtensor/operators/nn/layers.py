"""The basic layers of a network: activations, softmax and dropout."""

import math
from typing import ClassVar, Unpack

from nbtensor.core.arguments import (
    FLOAT32,
    FLOAT64,
    Axes,
    DType,
    DTypeLike,
    Shape,
    as_bool,
    as_choice,
    as_dtype,
    as_float,
    as_int,
    as_ints,
    resolve_axes,
    resolve_axis,
)
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import Keywords, apply, apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, OMITTED, SPARSE, Common, Op, PartialShape, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.random_keys import next_key
from nbtensor.core.spec import Spec, expect_shape, require_float
from nbtensor.core.step import Step
from nbtensor.core.storage import Sparse, Storage
from nbtensor.operators.elementwise import unary
from nbtensor.operators.elementwise.binary import masked
from nbtensor.operators.elementwise.pointwise import SameShape, densely, unify
from nbtensor.operators.lookup.indexing import where
from nbtensor.operators.sequence.sequences import checked_lengths
from nbtensor.operators.shape.broadcasting import stretch
from nbtensor.operators.shape.creation import arange, full
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops.backend import Buffer

_ACTIVATIONS = {
    "relu": unary.RELU,
    "sigmoid": unary.SIGMOID,
    "tanh": unary.TANH,
    "softrelu": unary.SOFTRELU,
    "softsign": unary.SOFTSIGN,
}


class Activation(unary.Unary):
    """See `activation`."""

    name = "Activation"
    act_type: str

    def __post_init__(self) -> None:
        self.key = self.name, self.act_type

    def attributes(self) -> dict[str, str]:
        return {"act_type": self.act_type}


def _as_activation(op: unary.Unary, act_type: str) -> Activation:
    fields = {field: getattr(op, field) for field in op.fields}
    return Activation(**fields | {"name": Activation.name}, act_type=act_type)  # type: ignore[arg-type]


_BY_TYPE = {act_type: _as_activation(op, act_type) for act_type, op in _ACTIVATIONS.items()}


@builds("Activation")
def activation(data: T = OMITTED, act_type: str = OMITTED, **common: Unpack[Common]) -> T:
    """Apply `relu`, `sigmoid`, `tanh`, `softsign` or `softrelu`, which is `log(1 + exp(x))`."""
    return apply1(_BY_TYPE[as_choice(act_type, "act_type", tuple(_BY_TYPE))], data, common)


class Normalise(SameShape):
    """Softmax or its logarithm along an axis counted from the front."""

    name = "_softmax"
    float_only = True
    axis: int
    logarithm: bool

    @kernel()
    def dense(self, plan: Plan, x: Buffer) -> Buffer:
        return plan.backend.softmax(x, self.axis, self.logarithm)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        y, grad = step.result(), densely(grad)
        if self.logarithm:
            return [grad - y.exp() * grad.sum(self.axis, keepdims=True)]
        return [y * (grad - (grad * y).sum(self.axis, keepdims=True))]


class _Softmax(Op):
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

    def expand(self, x: Tensor, length: Tensor | None = None) -> Tensor:
        axis = resolve_axis(self.axis, x.ndim)
        dtype = self.infer_dtype(x._spec.dtype)
        # Neither a temperature nor a narrower `dtype` may make the scores overflow.
        x = x.astype(FLOAT64 if FLOAT64 in (dtype, x._spec.dtype) else FLOAT32, copy=False)
        x = x if self.temperature in (None, 1) else x / self.temperature
        normalise = Normalise(axis=axis, logarithm=self.logarithm)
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
    op = kind(
        axis=as_int(axis, "axis"),
        temperature=None if temperature is None else as_float(temperature, "temperature"),
        dtype=None if dtype is None else as_dtype(dtype),
        use_length=len(inputs) > 1,
    )
    return apply(op, inputs, common)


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


class _DropoutMask(Op):
    name = "_dropout_mask"
    float_only = True
    p: float
    axes: Shape

    def infer_shape(self, x: Spec) -> Shape:
        shared = resolve_axes(self.axes, x.ndim)
        return tuple(1 if axis in shared else size for axis, size in enumerate(x.shape))

    @kernel(SPARSE, gives=SPARSE, when=lambda op, x: not op.axes)
    def stored_entries(self, plan: Plan, x: Sparse) -> Sparse:
        return x.with_values(plan.backend.dropout_mask(next_key(plan.spec.ctx), x.values.shape, plan.dtype, self.p))

    @kernel(ANY)
    def dense(self, plan: Plan, x: Storage) -> Buffer:
        return plan.backend.dropout_mask(next_key(plan.spec.ctx), plan.shape, plan.dtype, self.p)


class _Dropout(SameShape):
    name = "Dropout"
    expands_sparse = True
    p: float
    mode: str
    axes: Shape
    training: bool = False

    def expand(self, x: Tensor) -> Tensor:
        if self.p == 0 or not (self.training or self.mode == "always"):
            return x
        return x * apply1(_DropoutMask(p=self.p, axes=self.axes), x)


@builds("Dropout")
def dropout(
    data: T = OMITTED,
    p: float = 0.5,
    mode: str = "training",
    axes: Axes = (),
    cudnn_off: bool | None = None,
    **common: Unpack[Common],
) -> T:
    """In training (or with mode `always`), zero each element with probability `p` and scale up the rest.

    One choice is shared along `axes`. Sparse storage is kept. `cudnn_off` is a tuning hint, and unused.
    """
    if not 0 <= as_float(p, "p") <= 1:
        raise InvalidArgument(f"Dropout: p must be from 0 to 1, not {p}")
    op = _Dropout(p=float(p), mode=as_choice(mode, "mode", ("training", "always")), axes=as_ints(axes, "axes"))
    return apply1(op, data, common)


class _DivSqrtDim(SameShape):
    name = "_contrib_div_sqrt_dim"
    float_only = True

    def expand(self, x: Tensor) -> Tensor:
        return x / math.sqrt(x.shape[resolve_axis(-1, x.ndim)])


@builds("_contrib_div_sqrt_dim")
def div_sqrt_dim(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """`data` over the square root of its last axis's size, as attention scales its scores."""
    return apply1(_DivSqrtDim(), data, common)
