"""The basic layers of a network: fully connected, activations and dropout."""

import math
from typing import Unpack

from nbtensor.core.arguments import (
    Axes,
    Shape,
    as_bool,
    as_choice,
    as_float,
    as_int,
    as_ints,
    resolve_axes,
    resolve_axis,
)
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, OMITTED, SPARSE, Common, Op, PartialShape, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.random_keys import next_key
from nbtensor.core.spec import CSR, Spec, expect_shape
from nbtensor.core.storage import Sparse, Storage
from nbtensor.operators.elementwise import unary
from nbtensor.operators.elementwise.pointwise import SameShape, densely, unify
from nbtensor.operators.linalg.dot import dot
from nbtensor.operators.nn.csr_input import csr_times_weight
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops.backend import Buffer


class FullyConnected(Op):
    """See `fully_connected`."""

    name = "FullyConnected"
    input_names = ("data", "weight", "bias")
    expands_sparse = True
    num_hidden: int
    no_bias: bool
    flatten: bool

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        data, out = inputs[0], outputs[0]
        width = 0 if not data else math.prod(data[1:]) if self.flatten else data[-1]
        inputs[1] = unify(inputs[1], (self.num_hidden, width))
        if not self.no_bias:
            inputs[2] = inputs[2] or (self.num_hidden,)
        if data:
            leading = data[:1] if self.flatten else data[:-1]
            out = outputs[0] = unify(out, (*leading, self.num_hidden))
            inputs[0] = out and out[:-1] + data[len(leading) :]

    def expand(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not x.ndim:
            raise InvalidArgument("the data needs at least one axis")
        leading = x.shape[:1] if self.flatten else x.shape[:-1]
        width = math.prod(x.shape[len(leading) :])
        expect_shape(weight._spec, (self.num_hidden, width), f"for data of shape {x.shape}, the weight")
        rows = view_as(x, (math.prod(leading), width))
        out = densely(csr_times_weight(rows, weight) if rows.stype == CSR else dot(rows, weight, transpose_b=True))
        if bias is not None:
            if bias.shape != (self.num_hidden, 1):
                expect_shape(bias._spec, (self.num_hidden,), "the bias")
            out = out + view_as(densely(bias), (self.num_hidden,))
        return view_as(out, (*leading, self.num_hidden))


@builds("FullyConnected")
def fully_connected(
    data: T = OMITTED,
    weight: T = OMITTED,
    bias: T | None = None,
    num_hidden: int = OMITTED,
    no_bias: bool = False,
    flatten: bool = True,
    **common: Unpack[Common],
) -> T:
    """`data @ weight.T + bias`, over all axes of `data` but the first, or without `flatten` over its last."""
    op = FullyConnected(
        num_hidden=as_int(num_hidden, "num_hidden"),
        no_bias=as_bool(no_bias, "no_bias"),
        flatten=as_bool(flatten, "flatten"),
    )
    if op.no_bias and bias is not None:
        raise InvalidArgument("FullyConnected: got a bias although no_bias is set")
    return apply(op, (data, weight) if op.no_bias else (data, weight, bias), common)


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
