"""Activations with parameters: the LeakyReLU family, `hard_sigmoid`, `smooth_l1` and `SoftmaxActivation`."""

import math
from typing import Unpack

from nbtensor.core.arguments import as_choice, as_float
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds
from nbtensor.operators.elementwise.binary import Binary, masked, slope_operator
from nbtensor.operators.elementwise.parametric import Parametric, Slope
from nbtensor.operators.elementwise.pointwise import Rule, SameShape, unify
from nbtensor.operators.elementwise.unary import Unary
from nbtensor.operators.nn.softmaxes import softmax
from nbtensor.operators.random.sampling import uniform
from nbtensor.operators.shape.broadcasting import broadcast_shape
from nbtensor.operators.shape.reshaping import view_as
from nbtensor.operators.vision.sliding import widened
from nbtensor_ops import activation_formulas as formulas
from nbtensor_ops import maths, parametric_formulas

_SELU_NUMBERS = 1.6732632423543772, 1.0507009873554805


def _with_parameter(formula: Rule, for_x: Rule | None, for_parameter: Rule) -> Binary:
    slopes = for_x, for_parameter
    return Binary(name=f"_{formula.__name__}", formula=formula, slopes=slopes, zero_if=(), broadcasts=True)


def _gelu_second(g: Tensor, x: Tensor) -> Tensor:
    return g * (2 - x.square()) * (x.square() * -0.5).exp() * maths.NORMAL_PEAK


def _elu_second(slope: Slope, g: Tensor, x: Tensor) -> Tensor:
    return masked(apply(slope, (g, x)), x <= 0)


def _smooth_l1_second(slope: Slope, g: Tensor, x: Tensor) -> Tensor:
    curvature = slope.numbers[0]
    return masked(g, (x * curvature).abs() <= 1) * curvature


_PRELU_DERIVATIVE = _with_parameter(formulas.prelu_derivative, None, lambda s, g, x, k: masked(g, x <= 0))
_PRELU = _with_parameter(
    formulas.prelu, lambda s, g, x, k: g * apply2(_PRELU_DERIVATIVE, x, k), lambda s, g, x, k: g * masked(x, x <= 0)
)
_gelu_slope = slope_operator(formulas.gelu_slope, _gelu_second)
_GELU = Unary(name="_gelu", formula=formulas.gelu, slope=_gelu_slope, from_output=False, keeps_zero=True)


class _LeakyReLU(Op):
    name = "LeakyReLU"
    input_names = ("data", "gamma")
    float_only = True
    act_type: str
    slope: float
    lower_bound: float
    upper_bound: float
    training: bool = False

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        data = inputs[0] = outputs[0] = unify(inputs[0], outputs[0])
        if self.act_type == "prelu" and data and inputs[1] in (None, (0,)):
            inputs[1] = data[1:2] or data

    def _prelu(self, x: Tensor, gamma: Tensor) -> Tensor:
        shape = gamma.shape
        if gamma.ndim <= 2 <= x.ndim:  # slopes lie along the batch and channel axes, a vector by preference the second
            is_by_sample = shape == x.shape[:1] != x.shape[1:2]
            leading = shape if is_by_sample else (1,) * (2 - gamma.ndim) + shape
            gamma = view_as(gamma, leading + (1,) * (x.ndim - len(leading)))
        if broadcast_shape(x.shape, gamma.shape) != x.shape:
            raise InvalidArgument(f"gamma has shape {shape}, which does not fit data of shape {x.shape}")
        return apply2(_PRELU, x, gamma)

    def expand(self, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        if gamma is not None:
            return self._prelu(x, gamma)
        if self.act_type == "gelu":
            return apply1(_GELU, x)
        if self.act_type in ("elu", "selu"):
            numbers = _SELU_NUMBERS if self.act_type == "selu" else (self.slope, 1)
            return apply1(Parametric(formula=parametric_formulas.elu, numbers=numbers, second=_elu_second), x)
        if self.act_type == "rrelu" and self.training and x.ndim:
            return apply2(_PRELU, x, uniform(self.lower_bound, self.upper_bound, x.shape, x.dtype, x.ctx))
        slope = self.slope if self.act_type == "leaky" else (self.lower_bound + self.upper_bound) / 2
        return apply1(Parametric(formula=parametric_formulas.leaky, numbers=(slope, 0)), x)


@builds("LeakyReLU")
def leaky_relu(
    data: T = OMITTED,
    gamma: T | None = None,
    act_type: str = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
    **common: Unpack[Common],
) -> T:
    """`selu`, `gelu`, or `x` where it is positive and elsewhere what `act_type` says.

    That is `slope * x` for `leaky`, `slope * (exp(x) - 1)` for `elu`, and `gamma * x` for `prelu`, with one gamma
    for each position on axis 1, or with a matrix on axes 0 and 1. `rrelu` draws each slope between the bounds in
    training, and else uses their mean.
    """
    op = _LeakyReLU(
        act_type=as_choice(act_type, "act_type", ("leaky", "prelu", "elu", "selu", "gelu", "rrelu")),
        slope=as_float(slope, "slope"),
        lower_bound=as_float(lower_bound, "lower_bound"),
        upper_bound=as_float(upper_bound, "upper_bound"),
    )
    if gamma is not None and act_type != "prelu":
        raise InvalidArgument(f"LeakyReLU: only prelu takes a gamma, not {act_type}")
    return apply(op, (data, gamma) if act_type == "prelu" else (data,), common)


class _HardSigmoid(SameShape):
    name = "hard_sigmoid"
    float_only = True
    alpha: float
    beta: float

    def expand(self, x: Tensor) -> Tensor:
        op = Parametric(formula=parametric_formulas.hard_sigmoid, numbers=(self.alpha, self.beta), from_output=True)
        return apply1(op, widened(x)).astype(x.dtype, copy=False)  # float16 would round outputs onto the bounds


@builds()
def hard_sigmoid(data: T = OMITTED, alpha: float = 0.2, beta: float = 0.5, **common: Unpack[Common]) -> T:
    """`alpha * x + beta`, limited to the range from 0 to 1. The gradient is 0 at both bounds."""
    return apply1(_HardSigmoid(alpha=as_float(alpha, "alpha"), beta=as_float(beta, "beta")), data, common)


class _SmoothL1(SameShape):
    name = "smooth_l1"
    float_only = True
    scalar: float

    def expand(self, x: Tensor) -> Tensor:
        numbers = self.scalar * self.scalar, 0
        return apply1(Parametric(formula=parametric_formulas.smooth_l1, numbers=numbers, second=_smooth_l1_second), x)


@builds()
def smooth_l1(data: T = OMITTED, scalar: float = 1.0, **common: Unpack[Common]) -> T:
    """`(scalar * x)**2 / 2` where `abs(x) < 1 / scalar**2`, and elsewhere `abs(x) - 0.5 / scalar**2`."""
    return apply1(_SmoothL1(scalar=as_float(scalar, "scalar")), data, common)


def softmax_by_sample(x: Tensor) -> Tensor:
    """Softmax over all axes but the first."""
    if not x.ndim:
        raise InvalidArgument("the data needs at least one axis")
    rows = view_as(x, (x.shape[0], math.prod(x.shape[1:])))
    return view_as(softmax(rows, axis=1), x.shape)


def softmax_by_channel(x: Tensor) -> Tensor:
    """Softmax over axis 1."""
    if x.ndim < 2:
        raise InvalidArgument(f"the data needs a batch axis and a class axis, but has shape {x.shape}")
    return softmax(x, axis=1)


class _SoftmaxActivation(SameShape):
    name = "SoftmaxActivation"
    float_only = True
    mode: str

    def expand(self, x: Tensor) -> Tensor:
        return softmax_by_channel(x) if self.mode == "channel" else softmax_by_sample(x)


@builds("SoftmaxActivation")
def softmax_activation(data: T = OMITTED, mode: str = "instance", **common: Unpack[Common]) -> T:
    """Softmax over all axes but the first (`instance`), or over axis 1 (`channel`)."""
    return apply1(_SoftmaxActivation(mode=as_choice(mode, "mode", ("instance", "channel"))), data, common)
