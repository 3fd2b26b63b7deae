"""Probability distributions, and the operators that draw from them with numbers or with arrays as parameters.

Uniform and normal draws with numbers run on the device. The rest use NumPy's generator on the host, with a key from
the same stream.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbtensor.core.arguments import DType, Shape
from nbtensor.core.array import Tensor
from nbtensor.core.context import Context
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.op import OPERATORS, Op, PartialShape, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.random_keys import next_key
from nbtensor.core.spec import Spec, common_shape, require_float
from nbtensor.core.step import Step, leads_to_a_variable
from nbtensor.operators.elementwise.pointwise import SameShape, unify
from nbtensor.operators.shape.creation import Source
from nbtensor_ops import formulas, random_bits
from nbtensor_ops.backend import Buffer

# What a parameter must be, and the test for it.
Condition = tuple[str, Callable[[Any], Any]]

_FINITE: Condition = "finite", lambda x: abs(x) < np.inf
_POSITIVE: Condition = "positive and finite", lambda x: (x > 0) & (x < np.inf)
_NOT_NEGATIVE: Condition = "finite and not negative", lambda x: (x >= 0) & (x < np.inf)
_CHANCE: Condition = "above 0 and at most 1", lambda x: (x > 0) & (x <= 1)


class Distribution(NamedTuple):
    """`draw(generator, *parameters, shape)` takes numbers, or NumPy arrays that broadcast to the shape."""

    conditions: dict[str, Condition]
    draw: Callable[..., Any]


def _generalized_negative_binomial(rng: Any, mu: Any, alpha: Any, shape: Shape) -> Any:
    spread = np.where(alpha > 0, alpha, 1)
    return rng.poisson(np.where(alpha > 0, rng.gamma(1 / spread, spread * mu, shape), mu))


DISTRIBUTIONS = {
    "uniform": Distribution(
        {"low": _FINITE, "high": _FINITE}, lambda rng, low, high, shape: low + (high - low) * rng.random(shape)
    ),
    "normal": Distribution({"loc": _FINITE, "scale": _NOT_NEGATIVE}, lambda rng, *given: rng.normal(*given)),
    "exponential": Distribution({"lam": _POSITIVE}, lambda rng, lam, shape: rng.exponential(1 / lam, shape)),
    "gamma": Distribution({"alpha": _POSITIVE, "beta": _POSITIVE}, lambda rng, *given: rng.gamma(*given)),
    "poisson": Distribution({"lam": _NOT_NEGATIVE}, lambda rng, *given: rng.poisson(*given)),
    "negative_binomial": Distribution(
        {"k": _POSITIVE, "p": _CHANCE}, lambda rng, *given: rng.negative_binomial(*given)
    ),
    "generalized_negative_binomial": Distribution(
        {"mu": _NOT_NEGATIVE, "alpha": _NOT_NEGATIVE}, _generalized_negative_binomial
    ),
}


def generator(ctx: Context) -> "np.random.Generator":
    """A host generator that starts from the next key of a context's stream."""
    return np.random.Generator(np.random.PCG64(next_key(ctx)))


def check_parameters(kind: str, parameters: Any) -> None:
    """Refuse numbers, or NumPy arrays, for which the distribution does not exist."""
    for (name, (wanted, holds)), given in zip(DISTRIBUTIONS[kind].conditions.items(), parameters, strict=True):
        fits = holds(given)
        if fits is not True and not np.all(fits):
            raise InvalidArgument(f"{kind}: {name} must be {wanted}, not {np.ravel(given)[np.argmin(fits)]}")
    if kind == "uniform" and np.any(parameters[0] > parameters[1]):
        raise InvalidArgument("uniform: low must not exceed high")


def _highest(low: Any, high: Any, dtype: DType) -> Any:
    """The largest uniform draw. Rounding to `dtype` would otherwise reach `high` now and then."""
    with np.errstate(over="ignore"):
        return np.maximum(np.nextafter(np.asarray(high, dtype), dtype.type(-np.inf)), np.asarray(low, dtype))


def _draw_on_host(plan: Plan, kind: str, parameters: Any) -> Buffer:
    try:
        numbers = DISTRIBUTIONS[kind].draw(generator(plan.spec.ctx), *parameters, plan.shape)
    except ValueError as error:
        raise InvalidArgument(f"{kind}: {error}") from None
    if kind == "uniform":
        numbers = np.minimum(numbers, _highest(parameters[0], parameters[1], plan.dtype))
    return plan.backend.from_host(np.asarray(numbers), plan.dtype)


class Draw(Source):
    """Draws with numbers as `parameters`."""

    name: str
    kind: str
    parameters: tuple[float, ...]

    def __post_init__(self) -> None:
        self.key, self.varying = (self.name, self.shape, self.dtype, self.ctx), self.parameters

    def attributes(self) -> dict[str, Any]:
        named = zip(DISTRIBUTIONS[self.kind].conditions, self.parameters, strict=True)
        return {**dict(named), "shape": self.shape, "dtype": self.dtype}

    def infer_dtype(self, *inputs: DType) -> DType:
        return require_float(self.dtype)

    @kernel(when=lambda op: op.kind == "uniform")
    def uniform(self, plan: Plan, low: float, high: float) -> Buffer:
        backend, dtype = plan.backend, self.dtype
        numbers = backend.sample(random_bits.uniform, next_key(self.ctx), self.shape, dtype, low, high - low)
        if (low, high) == (0, 1):
            return numbers
        return backend.binary(formulas.minimum, numbers, backend.scalar(_highest(low, high, dtype), dtype))

    @kernel(when=lambda op: op.kind == "normal")
    def normal(self, plan: Plan, loc: float, scale: float) -> Buffer:
        return plan.backend.sample(random_bits.normal, next_key(self.ctx), self.shape, self.dtype, loc, scale)

    @kernel()
    def on_host(self, plan: Plan, *parameters: float) -> Buffer:
        return _draw_on_host(plan, self.kind, parameters)


def draw_of(kind: str, parameters: tuple[float, ...], shape: Shape, dtype: DType, ctx: Context) -> Draw:
    """The operator that draws from the distribution called `kind`."""
    return Draw(name=f"_random_{kind}", kind=kind, parameters=parameters, shape=shape, dtype=dtype, ctx=ctx)


class DrawLike(SameShape):
    """Draws with numbers as `parameters`, in the shape and dtype of the input."""

    float_only = True
    expands_sparse = True
    name: str
    kind: str
    parameters: tuple[float, ...]

    def attributes(self) -> dict[str, Any]:
        return dict(zip(DISTRIBUTIONS[self.kind].conditions, self.parameters, strict=True))

    def expand(self, x: Tensor) -> Tensor:
        return apply(draw_of(self.kind, self.parameters, x.shape, x._spec.dtype, x.ctx), ())


class DrawEach(Op):
    """Draws of `shape` for each element of the inputs, which are the parameters."""

    input_names = ("first", "second")
    unsaved = ("kind",)
    name: str
    kind: str
    shape: Shape
    dtype: DType

    def infer_shape(self, *parameters: Spec) -> Shape:
        return common_shape(parameters) + self.shape

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        out = outputs[0] or ()
        inputs[:] = [unify(*inputs, out[: len(out) - len(self.shape)] or None)] * len(inputs)

    def infer_dtype(self, *inputs: DType) -> DType:
        return require_float(self.dtype)

    @kernel()
    def on_host(self, plan: Plan, *parameters: Buffer) -> Buffer:
        spaced = parameters[0].shape + (1,) * len(self.shape)
        given = [plan.backend.to_host(values).astype("float64").reshape(spaced) for values in parameters]
        check_parameters(self.kind, given)
        return _draw_on_host(plan, self.kind, given)

    def gradient(self, step: Step, grad: Tensor, *parameters: Tensor) -> list[None]:
        # A zero would suit a policy gradient and ruin an autoencoder, and the true slope the other way round.
        if self.kind in ("uniform", "normal", "gamma", "exponential") and leads_to_a_variable(step):
            raise MXNetError(
                f"{self.name} passes no gradient to its recorded parameters. Detach them to treat the draw as a "
                "constant, or scale and shift a standard draw to differentiate it"
            )
        return [None] * len(parameters)


for _kind in DISTRIBUTIONS:
    OPERATORS.update({f"_random_{_kind}": Draw, f"_random_{_kind}_like": DrawLike, f"_sample_{_kind}": DrawEach})
