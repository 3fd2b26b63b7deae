"""Elementwise operators on an array and a number, and `clip`. The number takes the array's dtype."""

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from nbtensor.core.arguments import DType, as_number, fit_number
from nbtensor.core.array import Array, T, Tensor, Value
from nbtensor.core.dispatch import Keywords, apply1, apply2
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.op import BUILDERS, OMITTED, OPERATORS, SPARSE, Common, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, Spec, one_dtype
from nbtensor.core.step import Step
from nbtensor.core.storage import Sparse, Storage, as_dense, values_of, with_values
from nbtensor.operators.elementwise import binary
from nbtensor.operators.elementwise.binary import Binary, masked
from nbtensor.operators.elementwise.pointwise import Rule, SameShape, check_dtype, densely, evaluate
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer

NUMBER_TYPES: tuple[Any, ...] = (int, float, numbers.Real, np.bool_)

# Smaller numbers may round to zero in the array's dtype.
_TINY = 1e-7


def _stays_sparse(op: "WithScalar", x: Spec) -> bool:
    as_given, as_integer, is_tiny = op.key[1:]
    return as_given and (as_integer or (x.dtype.kind == "f" and not is_tiny))


class WithScalar(SameShape):
    """`slope(step, grad, x, scalar)` is the gradient; `keeps_zero(scalar)` says whether 0 maps to 0."""

    name: str
    formula: Rule
    is_reversed: bool
    slope: Rule | None
    keeps_zero: Callable[[float], bool]
    scalar: float

    def __post_init__(self) -> None:
        k = self.scalar
        self.key = self.name, self.keeps_zero(k), self.keeps_zero(int(k) if math.isfinite(k) else k), abs(k) < _TINY
        self.varying = (k,)

    def attributes(self) -> dict[str, Any]:
        return {"scalar": self.scalar}

    def infer_dtype(self, *inputs: DType) -> DType:
        return check_dtype(self.formula, one_dtype(inputs))

    def _evaluate(self, plan: Plan, values: Buffer, k: float) -> Buffer:
        if self.formula is formulas.power and k == 2 and not self.is_reversed:
            return evaluate(plan.backend, formulas.square, values)
        operands = values, plan.backend.scalar(fit_number(k, plan.dtype), plan.dtype)
        return evaluate(plan.backend, self.formula, *(operands[::-1] if self.is_reversed else operands))

    @kernel(DENSE, prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Callable[..., Buffer]:
        if x.dtype.kind != "f" or self.formula is formulas.power:
            return functools.partial(self._evaluate, plan)
        scalar, dtype = plan.backend.scalar, x.dtype
        if self.is_reversed:
            reversed_run = plan.backend.prepare_binary(self.formula, (), x.shape, dtype)
            return lambda values, k: reversed_run(scalar(k, dtype), values)
        run = plan.backend.prepare_binary(self.formula, x.shape, (), dtype)
        return lambda values, k: run(values, scalar(k, dtype))

    @kernel(SPARSE, gives=SPARSE, when=_stays_sparse)
    def stored_entries(self, plan: Plan, x: Sparse, k: float) -> Sparse:
        return x.with_values(self._evaluate(plan, x.values, k))

    @kernel(SPARSE, when=lambda op, x: op.formula in (formulas.add, formulas.subtract))
    def dense_result(self, plan: Plan, x: Sparse, k: float) -> Buffer:
        return self._evaluate(plan, as_dense(plan.backend, x), k)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        return [None if self.slope is None else self.slope(step, grad, x, self.scalar)]


# For each operator on two arrays, the names of its forms with a number on the right and on the left.
_FORMS: dict[str, tuple[str, str]] = {}
_TEMPLATES: dict[str, WithScalar] = {}


def _make(name: str, k: float) -> WithScalar:
    return _TEMPLATES[name].replace(scalar=as_number(k, "the scalar"))


_recent = functools.lru_cache(1024, typed=True)(_make)


def with_scalar(name: str, k: float) -> WithScalar:
    """The operator called `name` with this number."""
    return _recent(name, k) if k or math.copysign(1, k) > 0 else _make(name, k)  # the cache takes -0.0 for 0.0


def _define(op: Binary, short: str, slope: Rule | None, keeps_zero: Callable[[float], bool], mirror: str = "") -> None:
    name, is_reversed = f"_{short}_scalar", short.startswith("r")
    _TEMPLATES[name] = WithScalar(
        name=name, formula=op.formula, is_reversed=is_reversed, slope=slope, keeps_zero=keeps_zero, scalar=1
    )
    if not is_reversed:
        _FORMS[op.name] = name, f"_{mirror or short}_scalar"

    def build(data: Any = None, scalar: float = 1.0, is_int: bool = False, **common: Unpack[Common]) -> Any:
        return apply1(with_scalar(name, int(scalar) if is_int and scalar == int(scalar) else scalar), data, common)

    old_name = "_" + ("R" + short[1:].title() if is_reversed else short.title().replace("_", "")) + "Scalar"
    OPERATORS[name], BUILDERS[name], BUILDERS[old_name] = WithScalar, build, build


def _never(k: float) -> bool:
    return False


def _power_slope(step: Step, g: Tensor, x: Tensor, k: float) -> Tensor:
    if k == 2:
        return binary.square_slope(g, x)
    return g * 0 if k == 0 else g * (x if k > 1 else densely(x)) ** (k - 1) * k


_define(binary.ADD, "plus", lambda s, g, x, k: g, lambda k: k == 0)
_define(binary.SUB, "minus", lambda s, g, x, k: g, lambda k: k == 0, "rminus")
_define(binary.SUB, "rminus", lambda s, g, x, k: -g, lambda k: k == 0)
_define(binary.MUL, "mul", lambda s, g, x, k: g * k, lambda k: True)
_define(binary.DIV, "div", lambda s, g, x, k: g / k, lambda k: True, "rdiv")
_define(binary.DIV, "rdiv", lambda s, g, x, k: -(g * s.result()) / x, _never)
_define(binary.MOD, "mod", lambda s, g, x, k: g, lambda k: True, "rmod")
_define(binary.MOD, "rmod", lambda s, g, x, k: -masked(g * (k / x).floor(), x), _never)
_define(binary.POWER, "power", _power_slope, lambda k: k > 0, "rpower")
_define(binary.POWER, "rpower", lambda s, g, x, k: g * s.result() * (math.log(k or 1) if k >= 0 else math.nan), _never)
_define(binary.HYPOT, "hypot", lambda s, g, x, k: g * x / s.result(), _never)
_define(binary.MAXIMUM, "maximum", lambda s, g, x, k: masked(g, densely(x) >= k), lambda k: k <= 0)
_define(binary.MINIMUM, "minimum", lambda s, g, x, k: masked(g, densely(x) <= k), lambda k: k >= 0)
_define(binary.EQUAL, "equal", None, lambda k: k != 0)
_define(binary.NOT_EQUAL, "not_equal", None, lambda k: k == 0)
_define(binary.GREATER, "greater", None, lambda k: not k < 0, "lesser")
_define(binary.GREATER_EQUAL, "greater_equal", None, lambda k: not k <= 0, "lesser_equal")
_define(binary.LESSER, "lesser", None, lambda k: not k > 0, "greater")
_define(binary.LESSER_EQUAL, "lesser_equal", None, lambda k: not k >= 0, "greater_equal")
_define(binary.LOGICAL_AND, "logical_and", None, lambda k: True)
_define(binary.LOGICAL_OR, "logical_or", None, lambda k: k == 0)
_define(binary.LOGICAL_XOR, "logical_xor", None, lambda k: k == 0)

_ON_NUMBERS: dict[Rule, Rule] = {
    **{formulas.add: operator.add, formulas.subtract: operator.sub, formulas.multiply: operator.mul},
    **{formulas.divide: operator.truediv, formulas.modulo: operator.mod, formulas.power: operator.pow},
    **{formulas.maximum: max, formulas.minimum: min, formulas.hypot: math.hypot},
}


def combine(op: Binary, a: Any, b: Any, common: Keywords = None) -> Any:
    """`op` on whatever Python's operators take: arrays (broadcast), symbols (of one shape) or numbers."""
    if isinstance(a, Value):
        if isinstance(b, NUMBER_TYPES):
            return apply1(with_scalar(_FORMS[op.name][0], b), a, common)
        if isinstance(b, Value):
            return apply2(op if isinstance(a, Array) else op.strict, a, b, common)
    elif isinstance(a, NUMBER_TYPES):
        if isinstance(b, Value):
            return apply1(with_scalar(_FORMS[op.name][1], a), b, common)
        if isinstance(b, NUMBER_TYPES):
            return _ON_NUMBERS[op.formula](a, b) if op.formula in _ON_NUMBERS else op.formula(a + 0, b + 0)
    raise WrongType(f"{op.name}: cannot combine {type(a).__name__} with {type(b).__name__}; use nd.array to convert")


class Clip(SameShape):
    """See `clip`."""

    name = "clip"
    a_min: float
    a_max: float

    def __post_init__(self) -> None:
        self.key, self.varying = (Clip, self.a_min <= 0 <= self.a_max), (self.a_min, self.a_max)

    @kernel(DENSE)
    @kernel(SPARSE, gives=SPARSE, when=lambda op, x: op.key[1])
    def stored_entries(self, plan: Plan, x: Storage, low: float, high: float) -> Storage:
        backend, dtype, values = plan.backend, plan.dtype, values_of(x)
        for formula, bound in ((formulas.maximum, low), (formulas.minimum, high)):
            if dtype.kind in "iu":
                bound = int(min(max(bound, np.iinfo(dtype).min), np.iinfo(dtype).max))
            values = backend.binary(formula, values, backend.scalar(bound, dtype))
        return with_values(x, values)

    @kernel(SPARSE)
    def dense_result(self, plan: Plan, x: Sparse, low: float, high: float) -> Storage:
        return self.stored_entries(plan, as_dense(plan.backend, x), low, high)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        return [masked(grad, densely(step.result()) == densely(x))]


@builds()
def clip(data: T = OMITTED, a_min: float = OMITTED, a_max: float = OMITTED, **common: Unpack[Common]) -> T:
    """Limit the values to a range. The gradient passes at both bounds."""
    low, high = as_number(a_min, "a_min"), as_number(a_max, "a_max")
    if not low <= high:
        raise InvalidArgument(f"clip: a_min ({low}) must not exceed a_max ({high})")
    return apply1(Clip(a_min=low, a_max=high), data, common)
