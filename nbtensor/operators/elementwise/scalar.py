"""Elementwise operators on an array and a number, and `clip`.

The result has the array's dtype, unless that is an integer one and the number has a fraction. The number is never
rounded in a way that would change the result by more than the result's own rounding does.
"""

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from nbtensor.core.arguments import FLOAT16, FLOAT32, FLOAT64, INT64, DType, Shape, as_number, fit_number
from nbtensor.core.array import Array, T, Tensor, Value
from nbtensor.core.dispatch import Keywords, apply, apply1, apply2
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.op import BUILDERS, OMITTED, OPERATORS, SPARSE, Common, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, Spec, one_dtype
from nbtensor.core.step import Step, takes_gradient
from nbtensor.core.storage import Sparse, Storage, as_dense, values_of, with_values
from nbtensor.operators.elementwise import binary
from nbtensor.operators.elementwise.binary import Binary, masked
from nbtensor.operators.elementwise.integers import limits
from nbtensor.operators.elementwise.parametric import Slope
from nbtensor.operators.elementwise.pointwise import (
    COMPARISONS,
    LOGICAL,
    Rule,
    SameShape,
    check_dtype,
    densely,
    evaluate,
)
from nbtensor.operators.elementwise.slopes import hypot_slope, widened
from nbtensor_ops import formulas, parametric_formulas
from nbtensor_ops.backend import Buffer

NUMBER_TYPES: tuple[Any, ...] = (int, float, numbers.Real, np.bool_)

_TRUTHS = COMPARISONS | LOGICAL
# The powers of floats that need no logarithm.
_PLAIN_POWERS: dict[float, Rule] = {
    **{2: formulas.square, 3: formulas.cube, 0.5: formulas.half_power},
    **{-1: formulas.reciprocal, -2: formulas.inverse_square, -0.5: formulas.inverse_half_power},
}


def _dtype_for(k: float, compares: bool) -> DType:
    """The narrowest floating-point dtype in which to compute with `k`.

    A comparison rounds it as the array's own values were rounded, so that an array of 0.1 equals 0.1.
    """
    size = abs(k)
    if not 0 < size < math.inf:
        return FLOAT16
    if 2**-14 <= size <= 65504 and (compares or (math.frexp(k)[0] * 2**11).is_integer()):
        return FLOAT16
    return FLOAT32 if 2**-126 <= size < 2**127 else FLOAT64


def with_fractions(dtype: DType) -> DType:
    """The dtype for the result of an array of `dtype` and a fraction: one that holds the array's values."""
    return dtype if dtype.kind == "f" else FLOAT32 if dtype.itemsize < 4 else FLOAT64


def _whole_comparison(formula: Rule, k: float, dtype: DType) -> tuple[Rule, int]:
    """A formula and a number that an integer `dtype` holds, which give what `formula` gives with `k`."""
    low, high = limits(dtype)
    if formula in LOGICAL:
        return formula, int(k != 0)
    if low <= k <= high and k % 1 == 0:
        return formula, int(k)
    if low <= k <= high and formula not in (formulas.equal, formulas.not_equal):
        return formula, math.floor(k) if formula in (formulas.greater, formulas.lesser_equal) else math.ceil(k)
    return formulas.greater_equal if formula(low, k) else formulas.lesser, low  # the same for every element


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
        self._is_whole, self._is_bit = k % 1 == 0, k in (0, 1)
        self._needed_dtype = _dtype_for(k, self.formula in _TRUTHS)
        self._of_one = _PLAIN_POWERS.get(k) if self.name == "_power_scalar" else None
        kind = self._is_whole, self._is_bit, k == 1, self._needed_dtype.itemsize, self._of_one
        self.key = self.name, self.keeps_zero(k), *kind
        self.varying = (k,)

    def attributes(self) -> dict[str, Any]:
        return {"scalar": self.scalar}

    def infer_dtype(self, *inputs: DType) -> DType:
        dtype = check_dtype(self.formula, one_dtype(inputs))
        if self.formula in _TRUTHS or self._is_bit:
            return dtype
        return with_fractions(dtype) if not self._is_whole else INT64 if dtype.kind == "b" else dtype

    def gives_mask(self, x: Spec) -> bool:
        return self.formula in _TRUTHS or (x.is_mask and self.name == "_rminus_scalar" and self.scalar == 1)

    def _computing_dtype(self, plan: Plan) -> DType:
        """Kernels on float16 compute in float32 anyway, and take the number in that."""
        return FLOAT64 if plan.dtype.kind == "f" and self._needed_dtype == FLOAT64 else plan.dtype

    def _on_floats(self, plan: Plan, shape: Shape, dtype: DType) -> Callable[..., Buffer]:
        """The operator as a function of floats of `dtype` and the number."""
        if self._of_one:
            power = plan.backend.prepare_unary(self._of_one, shape, dtype)
            return lambda values, k: power(values)
        run = plan.backend.prepare_with_number(self.formula, shape, dtype, self.is_reversed)
        if self.formula in _TRUTHS and dtype == self._needed_dtype == FLOAT16:
            return lambda values, k: run(values, float(np.float16(k)))
        return run

    def _evaluate(self, plan: Plan, values: Buffer, k: float) -> Buffer:
        backend, formula, dtype = plan.backend, self.formula, self._computing_dtype(plan)
        if values.dtype != dtype:
            values = backend.cast(values, dtype)
        if dtype.kind == "f":
            result = self._on_floats(plan, values.shape, dtype)(values, k)
            return result if dtype == plan.dtype else backend.cast(result, plan.dtype)
        if self._of_one is formulas.square:
            return evaluate(backend, formulas.square, values)
        if formula in _TRUTHS:
            formula, k = _whole_comparison(formula, k, dtype)
        operands = values, backend.scalar(fit_number(k, dtype), dtype)
        return evaluate(backend, formula, *(operands[::-1] if self.is_reversed else operands))

    @kernel(DENSE, prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Callable[..., Buffer]:
        if x.dtype.kind != "f" or self._computing_dtype(plan) != x.dtype:
            return functools.partial(self._evaluate, plan)
        return self._on_floats(plan, x.shape, x.dtype)

    @kernel(SPARSE, gives=SPARSE, when=lambda op, x: op.keeps_zero(op.scalar))
    def stored_entries(self, plan: Plan, x: Sparse, k: float) -> Sparse:
        return x.with_values(self._evaluate(plan, x.values, k))

    @kernel(SPARSE, when=lambda op, x: op.formula in (formulas.add, formulas.subtract))
    def dense_result(self, plan: Plan, x: Sparse, k: float) -> Buffer:
        return self._evaluate(plan, as_dense(plan.backend, x), k)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        if self.slope is None:
            return [None]
        if grad._spec.dtype is x._spec.dtype:
            return [self.slope(step, grad, x, self.scalar)]
        if not takes_gradient(step):
            return [None]
        return [self.slope(step, grad, x.astype(grad.dtype), self.scalar).astype(x.dtype)]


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
_define(binary.DIV, "rdiv", widened(FLOAT32, lambda s, g, x, k: -(g * s.result()) / x), _never)
_define(binary.MOD, "mod", lambda s, g, x, k: g, lambda k: True, "rmod")
_define(binary.MOD, "rmod", widened(FLOAT64, lambda s, g, x, k: -masked(g * (k / x).floor(), x)), _never)
_define(binary.POWER, "power", widened(FLOAT32, _power_slope), lambda k: k > 0, "rpower")
_define(
    binary.POWER,
    "rpower",
    widened(FLOAT32, lambda s, g, x, k: g * s.result() * (math.log(k or 1) if k >= 0 else math.nan)),
    _never,
)
_define(binary.HYPOT, "hypot", widened(FLOAT64, hypot_slope), _never)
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
        self.varying = self.a_min, self.a_max
        self._has_fraction = any(math.isfinite(bound) and bound % 1 != 0 for bound in self.varying)
        self.key = Clip, self.a_min <= 0 <= self.a_max, self._has_fraction

    def infer_dtype(self, x: DType) -> DType:
        return with_fractions(x) if self._has_fraction else x

    @kernel(DENSE, when=lambda op, x: x.dtype.kind == "f", prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Callable[..., Buffer]:
        run = plan.backend.prepare_parametric(parametric_formulas.clip, x.shape, x.dtype)
        return lambda values, low, high: run(values, values, low, high)

    @kernel(DENSE)
    @kernel(SPARSE, gives=SPARSE, when=lambda op, x: op.key[1])
    def stored_entries(self, plan: Plan, x: Storage, low: float, high: float) -> Storage:
        backend, dtype, values = plan.backend, plan.dtype, values_of(x)
        if values.dtype != dtype:
            values = backend.cast(values, dtype)
        if dtype.kind == "f":
            run = backend.prepare_parametric(parametric_formulas.clip, values.shape, dtype)
            return with_values(x, run(values, values, low, high))
        least, greatest = limits(dtype)
        if low > greatest or high < least:
            raise InvalidArgument(f"clip: no number from {low} to {high} fits in {dtype}")
        for formula, bound in ((formulas.maximum, max(low, least)), (formulas.minimum, min(high, greatest))):
            values = backend.binary(formula, values, backend.scalar(int(bound), dtype))
        return with_values(x, values)

    @kernel(SPARSE)
    def dense_result(self, plan: Plan, x: Sparse, low: float, high: float) -> Storage:
        return self.stored_entries(plan, as_dense(plan.backend, x), low, high)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        if not takes_gradient(step):
            return [None]
        dtype = x._spec.dtype
        if dtype.kind == "f" and grad._spec.stype == DENSE:
            # A number that equals a bound was rounded as the bound would be.
            with np.errstate(over="ignore"):
                low, high = np.array(self.varying, dtype).tolist()
            return [apply(Slope(formula=parametric_formulas.clip_slope, numbers=(low, high)), (grad, densely(x)))]
        is_inside = densely(step.result()) == densely(x).astype(grad.dtype, copy=False)
        return [masked(grad, is_inside).astype(x.dtype, copy=False)]


@builds()
def clip(data: T = OMITTED, a_min: float = OMITTED, a_max: float = OMITTED, **common: Unpack[Common]) -> T:
    """Limit the values to a range. The gradient passes at both bounds."""
    low, high = as_number(a_min, "a_min"), as_number(a_max, "a_max")
    if not low <= high:
        raise InvalidArgument(f"clip: a_min ({low}) must not exceed a_max ({high})")
    return apply1(Clip(a_min=low, a_max=high), data, common)
