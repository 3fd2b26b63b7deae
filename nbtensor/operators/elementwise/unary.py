"""Elementwise functions of one array. Those that map 0 to 0 keep sparse storage."""

import math
from collections.abc import Callable
from typing import Any, Unpack

from nbtensor.core.arguments import FLOAT16, FLOAT32, DType
from nbtensor.core.array import Hollow, T, Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.modes import local
from nbtensor.core.op import OMITTED, OPERATORS, SPARSE, Common, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, Spec, one_dtype
from nbtensor.core.step import Step
from nbtensor.core.storage import Sparse
from nbtensor.operators.elementwise.binary import (
    HYPOT,
    relu_slope,
    sigmoid_slope,
    slope_operator,
    softrelu_slope,
    square_slope,
    tanh_slope,
)
from nbtensor.operators.elementwise.integers import needs_checks
from nbtensor.operators.elementwise.pointwise import Pointwise, Rule, check_dtype, densely, evaluate
from nbtensor.operators.elementwise.scalar import combine
from nbtensor_ops import activation_formulas, formulas

# The slopes of these take one step, so they round nothing to float16 on the way.
_ONE_STEP_SLOPES = {
    *(formulas.negative, formulas.absolute, formulas.square, formulas.relu),
    *(formulas.sigmoid, formulas.tanh, formulas.softrelu, formulas.log, activation_formulas.gelu),
}
# These slopes serve once the input has been overwritten. They lose what the output has rounded away.
_FROM_OUTPUT_IF_NEED_BE: dict[Rule, Rule] = {formulas.sigmoid: sigmoid_slope, formulas.tanh: tanh_slope}


class Unary(Pointwise):
    """`slope` takes the output's gradient and the input, or with `from_output` the output."""

    formula: Rule
    slope: Rule | None
    from_output: bool
    keeps_zero: bool

    def infer_dtype(self, *inputs: DType) -> DType:
        return check_dtype(self.formula, one_dtype(inputs))

    @kernel(DENSE, prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Callable[..., Any]:
        if needs_checks(self.formula, x.dtype):
            return lambda values: evaluate(plan.backend, self.formula, values)
        return plan.backend.prepare_unary(self.formula, x.shape, x.dtype)

    @kernel(SPARSE, gives=SPARSE, when=lambda op, x: op.keeps_zero)
    def stored_entries(self, plan: Plan, x: Sparse) -> Sparse:
        return x.with_values(evaluate(plan.backend, self.formula, x.values))

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        slope = self.slope
        if slope is None:
            return [None]
        if self.formula in _FROM_OUTPUT_IF_NEED_BE and isinstance(x, Hollow) and local.mode.builder is None:
            return [_FROM_OUTPUT_IF_NEED_BE[self.formula](grad, step.result())]
        if self.formula in _ONE_STEP_SLOPES or x._spec.dtype != FLOAT16:
            return [slope(grad, step.result() if self.from_output else x)]
        if self.formula in _FLOAT16_SLOPES and grad._spec.stype == x._spec.stype == DENSE:
            return [_FLOAT16_SLOPES[self.formula](grad, x)]
        wide = x.astype(FLOAT32)
        return [slope(grad.astype(FLOAT32), apply1(self, wide) if self.from_output else wide).astype(FLOAT16)]


def _unary(name: str, formula: Rule, slope: Rule | None, from_output: bool = False, keeps_zero: bool = True) -> Unary:
    OPERATORS[name] = Unary
    return Unary(name=name, formula=formula, slope=slope, from_output=from_output, keeps_zero=keeps_zero)


def _hypot_with_one(x: Tensor) -> Tensor:
    """`sqrt(x**2 + 1)`, without the square that may overflow."""
    return combine(HYPOT, densely(x), 1)


def _one_minus_square(x: Tensor) -> Any:
    """Without the square, whose rounding would be most of the difference near 1."""
    return (1 - x) * (1 + x)


def _over_square(grad: Tensor, divisor: Tensor) -> Tensor:
    return grad / divisor / divisor


_sigmoid_slope: Rule = slope_operator(
    formulas.sigmoid_input_slope, lambda g, x: -(_sigmoid_slope(g, x) * (x * 0.5).tanh())
)
_tanh_slope: Rule = slope_operator(formulas.tanh_input_slope, lambda g, x: -2 * _tanh_slope(g, x) * x.tanh())
_exp_slope: Rule = slope_operator(formulas.exp_input_slope, lambda g, x: _exp_slope(g, x))
_sqrt_slope: Rule = slope_operator(formulas.sqrt_input_slope, lambda g, x: _sqrt_slope(g, x) / x * -0.5)
_reciprocal_slope: Rule = slope_operator(formulas.reciprocal_input_slope, lambda g, x: _reciprocal_slope(g, x) / x * -2)
# These functions are so cheap that the casts to float32 would be most of their gradients' time.
_FLOAT16_SLOPES: dict[Rule, Rule] = {
    formulas.exp: _exp_slope,
    formulas.sqrt: _sqrt_slope,
    formulas.reciprocal: _reciprocal_slope,
}

ABS = _unary("abs", formulas.absolute, lambda g, x: g * x.sign())
SIGN = _unary("sign", formulas.sign, None)
NEGATIVE = _unary("negative", formulas.negative, lambda g, x: -g)
SQUARE: Unary = _unary("square", formulas.square, square_slope)
RELU = _unary("relu", formulas.relu, relu_slope, from_output=True)
ROUND = _unary("round", formulas.round_half_away, None)
RINT = _unary("rint", formulas.round_half_down, None)
FLOOR = _unary("floor", formulas.floor, None)
CEIL = _unary("ceil", formulas.ceil, None)
TRUNC = _unary("trunc", formulas.trunc, None)
FIX = _unary("fix", formulas.trunc, None)
LOGICAL_NOT = _unary("logical_not", formulas.logical_not, None, keeps_zero=False)
RECIPROCAL = _unary("reciprocal", formulas.reciprocal, lambda g, y: -(g * y * y), from_output=True, keeps_zero=False)
SQRT = _unary("sqrt", formulas.sqrt, lambda g, y: g / (2 * densely(y)), from_output=True)
RSQRT = _unary("rsqrt", formulas.rsqrt, lambda g, y: -0.5 * g * y * y * y, from_output=True, keeps_zero=False)
CBRT = _unary("cbrt", formulas.cbrt, lambda g, y: g / (3 * apply1(SQUARE, densely(y))), from_output=True)
RCBRT = _unary("rcbrt", formulas.rcbrt, lambda g, y: g * y.square().square() / -3, from_output=True, keeps_zero=False)
EXP = _unary("exp", formulas.exp, lambda g, y: g * y, from_output=True, keeps_zero=False)
EXPM1 = _unary("expm1", formulas.expm1, lambda g, x: g * apply1(EXP, densely(x)))
LOG = _unary("log", formulas.log, lambda g, x: g / x, keeps_zero=False)
LOG1P = _unary("log1p", formulas.log1p, lambda g, x: g / (x + 1))
LOG2 = _unary("log2", formulas.log2, lambda g, x: g / math.log(2) / x, keeps_zero=False)
LOG10 = _unary("log10", formulas.log10, lambda g, x: g / math.log(10) / x, keeps_zero=False)
SIGMOID = _unary("sigmoid", formulas.sigmoid, _sigmoid_slope, keeps_zero=False)
SOFTSIGN = _unary("softsign", formulas.softsign, lambda g, x: _over_square(g, x.abs() + 1))
ERF = _unary("erf", formulas.erf, lambda g, x: g * (-apply1(SQUARE, densely(x))).exp() * (2 / math.sqrt(math.pi)))
DEGREES = _unary("degrees", formulas.degrees, lambda g, x: g.degrees())
RADIANS = _unary("radians", formulas.radians, lambda g, x: g.radians())
SIN = _unary("sin", formulas.sin, lambda g, x: g * apply1(COS, densely(x)))
COS: Unary = _unary("cos", formulas.cos, lambda g, x: -(g * x.sin()), keeps_zero=False)
TAN = _unary("tan", formulas.tan, lambda g, y: g * (y.square() + 1), from_output=True)
ARCSIN = _unary("arcsin", formulas.asin, lambda g, x: g * apply1(RSQRT, _one_minus_square(x)))
ARCCOS = _unary("arccos", formulas.acos, lambda g, x: -g * apply1(RSQRT, _one_minus_square(x)), keeps_zero=False)
ARCTAN = _unary("arctan", formulas.atan, lambda g, x: _over_square(g, _hypot_with_one(x)))
SINH = _unary("sinh", formulas.sinh, lambda g, x: g * apply1(COSH, densely(x)))
COSH: Unary = _unary("cosh", formulas.cosh, lambda g, x: g * x.sinh(), keeps_zero=False)
TANH = _unary("tanh", formulas.tanh, lambda g, x: _tanh_slope(g, densely(x) if g._spec.stype == DENSE else x))
ARCSINH = _unary("arcsinh", formulas.asinh, lambda g, x: g / _hypot_with_one(x))
ARCCOSH = _unary(
    "arccosh", formulas.acosh, lambda g, x: g * apply1(RSQRT, x - 1) * apply1(RSQRT, x + 1), keeps_zero=False
)
ARCTANH = _unary("arctanh", formulas.atanh, lambda g, x: g / _one_minus_square(x))
SOFTRELU = Unary(
    name="Activation", formula=formulas.softrelu, slope=softrelu_slope, from_output=False, keeps_zero=False
)


@builds()
def abs(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The absolute value."""
    return apply1(ABS, data, common)


@builds()
def sign(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """-1, 0 or 1, by the sign."""
    return apply1(SIGN, data, common)


@builds()
def negative(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The negation."""
    return apply1(NEGATIVE, data, common)


@builds()
def square(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The square."""
    return apply1(SQUARE, data, common)


@builds()
def relu(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """`max(x, 0)`. Its gradient at 0 is 0."""
    return apply1(RELU, data, common)


@builds()
def round(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The nearest integer; halves go away from zero."""
    return apply1(ROUND, data, common)


@builds()
def rint(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The nearest integer; halves go down."""
    return apply1(RINT, data, common)


@builds()
def floor(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The largest integer that is not above the number."""
    return apply1(FLOOR, data, common)


@builds()
def ceil(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The smallest integer that is not below the number."""
    return apply1(CEIL, data, common)


@builds()
def trunc(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The number without its fraction."""
    return apply1(TRUNC, data, common)


@builds()
def fix(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The same as `trunc`."""
    return apply1(FIX, data, common)


@builds()
def logical_not(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """1 for zero, else 0."""
    return apply1(LOGICAL_NOT, data, common)


@builds()
def reciprocal(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """`1 / x`."""
    return apply1(RECIPROCAL, data, common)


@builds()
def sqrt(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The square root."""
    return apply1(SQRT, data, common)


@builds()
def rsqrt(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """`1 / sqrt(x)`."""
    return apply1(RSQRT, data, common)


@builds()
def cbrt(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The cube root."""
    return apply1(CBRT, data, common)


@builds()
def rcbrt(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """`1 / cbrt(x)`."""
    return apply1(RCBRT, data, common)


@builds()
def exp(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The exponential."""
    return apply1(EXP, data, common)


@builds()
def expm1(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """`exp(x) - 1`, accurate near 0."""
    return apply1(EXPM1, data, common)


@builds()
def log(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The natural logarithm."""
    return apply1(LOG, data, common)


@builds()
def log1p(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """`log(1 + x)`, accurate near 0."""
    return apply1(LOG1P, data, common)


@builds()
def log2(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The logarithm to base 2."""
    return apply1(LOG2, data, common)


@builds()
def log10(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The logarithm to base 10."""
    return apply1(LOG10, data, common)


@builds()
def sigmoid(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """`1 / (1 + exp(-x))`."""
    return apply1(SIGMOID, data, common)


@builds()
def softsign(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """`x / (1 + abs(x))`."""
    return apply1(SOFTSIGN, data, common)


@builds()
def erf(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The error function."""
    return apply1(ERF, data, common)


@builds()
def degrees(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """Radians as degrees."""
    return apply1(DEGREES, data, common)


@builds()
def radians(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """Degrees as radians."""
    return apply1(RADIANS, data, common)


@builds()
def sin(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The sine."""
    return apply1(SIN, data, common)


@builds()
def cos(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The cosine."""
    return apply1(COS, data, common)


@builds()
def tan(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The tangent."""
    return apply1(TAN, data, common)


@builds()
def arcsin(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The inverse sine."""
    return apply1(ARCSIN, data, common)


@builds()
def arccos(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The inverse cosine."""
    return apply1(ARCCOS, data, common)


@builds()
def arctan(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The inverse tangent."""
    return apply1(ARCTAN, data, common)


@builds()
def sinh(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The hyperbolic sine."""
    return apply1(SINH, data, common)


@builds()
def cosh(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The hyperbolic cosine."""
    return apply1(COSH, data, common)


@builds()
def tanh(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The hyperbolic tangent."""
    return apply1(TANH, data, common)


@builds()
def arcsinh(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The inverse hyperbolic sine."""
    return apply1(ARCSINH, data, common)


@builds()
def arccosh(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The inverse hyperbolic cosine."""
    return apply1(ARCCOSH, data, common)


@builds()
def arctanh(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The inverse hyperbolic tangent."""
    return apply1(ARCTANH, data, common)
