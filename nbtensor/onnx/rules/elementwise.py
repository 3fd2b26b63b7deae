"""Rules for the operators that work element by element."""

import math
import operator
from collections.abc import Callable

import numpy as np

from nbtensor.core.arguments import FLOAT16, FLOAT32, FLOAT64
from nbtensor.onnx.graph import Value
from nbtensor.onnx.rules import functions
from nbtensor.onnx.rules.table import Call, rule

_NATIVE = {
    **{name: name.capitalize() for name in ("sqrt", "exp", "log", "erf", "sigmoid", "reciprocal")},
    **{name: name.capitalize() for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{name}": f"A{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "floor": lambda x: x.op("Floor"),
    "ceil": lambda x: x.op("Ceil"),
    "trunc": functions.trunc,
    "fix": functions.trunc,
    "round": functions.round_half_away,
    "rint": functions.round_half_down,
}
# These take integers as they are.
_EXACT: dict[str, Callable[[Value], Value]] = {
    "abs": abs,
    "negative": operator.neg,
    "sign": functions.sign,
    "square": lambda x: x * x,
    "relu": lambda x: x.op("Relu") if x.is_float else (x < 0).where(0, x),
    "logical_not": lambda x: x.equals(0),
}
_OF_FLOATS: dict[str, Callable[[Value], Value]] = {
    **{name: operator.methodcaller("op", kind) for name, kind in _NATIVE.items()},
    "rsqrt": lambda x: 1 / x.op("Sqrt"),
    "cbrt": functions.cbrt,
    "rcbrt": lambda x: 1 / functions.cbrt(x),
    "expm1": functions.expm1,
    "log1p": functions.log1p,
    "log2": lambda x: x.astype(FLOAT64).op("Log") / math.log(2),
    "log10": lambda x: x.astype(FLOAT64).op("Log") / math.log(10),
    "softsign": lambda x: x.op("IsInf").where(x.op("Sign"), x / (1 + abs(x))),
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "gamma": functions.gamma,
    "gammaln": functions.log_gamma,
    "erfinv": functions.erfinv,
    "_gelu": lambda x: x * ((x / math.sqrt(2)).op("Erf") + 1) * 0.5,
    "_log_popularity": lambda x: x.checked((x > 0) & (x < math.inf), "a popularity must be positive").op("Log"),
}
_ARITHMETIC: dict[str, Callable[[Value, Value], Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": lambda a, b: a / functions.divisor(b),
    "mod": functions.modulo,
    "power": lambda a, b: _as_float(a).op("Pow", _as_float(b)),
    "hypot": lambda a, b: functions.hypot(_as_float(a), _as_float(b)),
    "maximum": lambda a, b: a.op("Max", b) if a.is_float else (a < b).where(b, a),
    "minimum": lambda a, b: a.op("Min", b) if a.is_float else (a > b).where(b, a),
}
_TRUTHS: dict[str, Callable[[Value, Value], Value]] = {
    "equal": lambda a, b: a.equals(b),
    "not_equal": lambda a, b: ~a.equals(b),
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "lesser": operator.lt,
    "lesser_equal": operator.le,
    "logical_and": lambda a, b: ~(a.equals(0) | b.equals(0)),
    "logical_or": lambda a, b: ~(a.equals(0) & b.equals(0)),
    "logical_xor": lambda a, b: a.equals(0).op("Xor", b.equals(0)),
}
_SHORT = _ARITHMETIC | _TRUTHS
BINARY: dict[str, Callable[[Value, Value], Value]] = {
    **{f"broadcast_{name}": function for name, function in _SHORT.items()},
    **{f"{'elemwise' * (name in ('add', 'sub', 'mul', 'div'))}_{name}": function for name, function in _SHORT.items()},
    "_masked": lambda x, flag: flag.equals(0).where(0, x),
    "_weighted": lambda x, weight: weight.equals(0).where(0, x * weight),
    "_spared": lambda x, weight: (weight.equals(0) & ~(abs(x) < math.inf)).where(0, x),
    "_prelu": lambda x, slope: x.op("PRelu", slope) if x.dtype == FLOAT32 else (x > 0).where(x, x * slope),
}
_WITH_SCALAR = {
    **{f"_{name}_scalar": name for name in _SHORT if name not in ("add", "sub")},
    **{f"_r{name}_scalar": name for name in ("div", "mod", "power")},
    **{"_plus_scalar": "add", "_minus_scalar": "sub", "_rminus_scalar": "sub"},
}
COPIES = ("_copyto", "BlockGrad", "make_loss", "MakeLoss", "_contrib_gradientmultiplier", "_read_ahead")


def _as_float(x: Value) -> Value:
    return x if x.is_float else x.astype(FLOAT64)


@rule(*_ROUNDINGS, *_EXACT, *_OF_FLOATS, "Activation", is_pointwise=True)
def _unary(call: Call, x: Value) -> Value:
    name = getattr(call.op, "act_type", call.op.name)
    if name == "softrelu":
        return x.op("Softplus") if x.dtype == FLOAT32 else _softrelu(_as_float(x))
    if name in _ROUNDINGS:
        return _ROUNDINGS[name](x) if x.is_float else x
    return _EXACT[name](x) if name in _EXACT else _OF_FLOATS[name](_as_float(x))


def _softrelu(x: Value) -> Value:
    return x.op("Relu") + functions.log1p((-abs(x)).op("Exp"))


@rule(*BINARY)
def _binary(call: Call, a: Value, b: Value) -> Value:
    return BINARY[call.op.name](a, b)


@rule(*_WITH_SCALAR, is_pointwise=True)
def _with_scalar(call: Call, x: Value) -> Value:
    name, number = _WITH_SCALAR[call.op.name], call.op.scalar
    if x.is_float:
        fits = not math.isfinite(number) or number == 0 or 1e-37 < abs(number) < 1e38
    else:
        fits = number % 1 == 0 and np.iinfo(x.dtype).min <= number <= np.iinfo(x.dtype).max
    if name in _TRUTHS and call.inputs[0].dtype == call.op._needed_dtype == FLOAT16:
        number = float(np.float16(number))
    x = x if fits else x.astype(FLOAT64)
    other = call.graph.constant(number if x.is_float else int(number), x.dtype)
    return _SHORT[name](*((other, x) if call.op.is_reversed else (x, other)))


@rule("add_n")
def _add_n(call: Call, first: Value, *others: Value) -> Value:
    return sum(others, first)


@rule("clip", is_pointwise=True)
def _clip(call: Call, x: Value) -> Value:
    bounds = call.op.a_min, call.op.a_max
    if call.dtype.kind == "f":
        return _as_float(x).clip(*bounds)
    limits = np.iinfo(x.dtype)
    return x.clip(*[int(min(max(bound, limits.min), limits.max)) for bound in bounds])


@rule(*COPIES, "Cast", "cast_storage", "_loss_gradient", widens=False, is_pointwise=True)
def _unchanged(call: Call, x: Value, *others: Value) -> Value:
    return x


@rule("_leaky")
def _leaky(call: Call, x: Value) -> Value:
    slope = float(call.op.numbers[0])
    return x.op("LeakyRelu", alpha=slope) if x.dtype == FLOAT32 else (x > 0).where(x, x * slope)


@rule("_elu")
def _elu(call: Call, x: Value) -> Value:
    alpha, scale = map(float, call.op.numbers)
    if x.dtype == FLOAT32:
        return x.op("Selu", alpha=alpha, gamma=scale)
    return scale * (x > 0).where(x, alpha * functions.expm1(x))


@rule("_hard_sigmoid")
def _hard_sigmoid(call: Call, x: Value) -> Value:
    alpha, beta = call.op.numbers
    return (x * alpha + beta).clip(0, 1)


@rule("_smooth_l1")
def _smooth_l1(call: Call, x: Value) -> Value:
    curvature = call.graph.constant(call.op.numbers[0], x.dtype)
    return (abs(x) * curvature > 1).where(abs(x) - 0.5 / curvature, 0.5 * curvature * x * x)


@rule("where")
def _where(call: Call, condition: Value, x: Value, y: Value) -> Value:
    return condition.equals(0).with_axis(*range(call.inputs[0].ndim, len(call.shape))).where(y, x)
