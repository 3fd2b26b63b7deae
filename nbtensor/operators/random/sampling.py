"""The functions that draw random numbers.

Parameters are numbers, or arrays of one shape. With arrays, each element gets draws of `shape` on further axes.
"""

import functools
from collections.abc import Callable
from typing import Any, Unpack

from nbtensor.core.arguments import (
    INT32,
    DTypeLike,
    ShapeLike,
    as_dtype,
    as_float,
    as_int,
    as_number,
    as_shape,
    fit_number,
)
from nbtensor.core.array import Array, T, Tensor, Value
from nbtensor.core.context import Context, as_context
from nbtensor.core.dispatch import apply, apply1
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.op import OMITTED, Common, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.operators.random.distributions import (
    DISTRIBUTIONS,
    DrawEach,
    DrawLike,
    check_parameters,
    draw_of,
    generator,
)
from nbtensor.operators.shape.creation import Source
from nbtensor_ops.backend import Buffer

Parameter = float | Value
Sizes = ShapeLike | None


def _placement(shape: Sizes, dtype: DTypeLike, ctx: Context | None, common: Common) -> dict[str, Any]:
    """The shape, dtype and context of a draw, which default to those of `out`."""
    out = common.get("out")
    if isinstance(out, Array):
        shape, dtype, ctx = out.shape if shape is None else shape, out.dtype if dtype is None else dtype, ctx or out.ctx
    return {"shape": as_shape(1 if shape is None else shape) or (1,), "dtype": as_dtype(dtype), "ctx": as_context(ctx)}


def _numbers(kind: str, parameters: tuple[Any, ...]) -> tuple[float, ...]:
    # MXNet cannot load a graph that has 2.0 for the count `k`.
    convert = as_number if kind == "negative_binomial" else as_float
    numbers = tuple(map(convert, parameters, DISTRIBUTIONS[kind].conditions))
    check_parameters(kind, numbers)
    return numbers


def _draw(
    kind: str, parameters: tuple[Any, ...], shape: Sizes, dtype: DTypeLike, ctx: Context | None, common: Common
) -> Tensor:
    arrays = [isinstance(parameter, Value) for parameter in parameters]
    if not any(arrays):
        return apply(draw_of(kind, _numbers(kind, parameters), **_placement(shape, dtype, ctx, common)), (), common)
    if not all(arrays):
        raise WrongType(f"{kind}: {' and '.join(DISTRIBUTIONS[kind].conditions)} must both be numbers or both arrays")
    if ctx is not None and isinstance(parameters[0], Array):
        parameters = tuple(parameter.as_in_context(ctx) for parameter in parameters)
    op = DrawEach(
        name=f"_sample_{kind}", kind=kind, shape=as_shape(() if shape is None else shape), dtype=as_dtype(dtype)
    )
    return apply(op, parameters, common)


def _draw_like(kind: str, data: T, parameters: tuple[float, ...], common: Common) -> T:
    return apply1(DrawLike(name=f"_random_{kind}_like", kind=kind, parameters=_numbers(kind, parameters)), data, common)


@builds("_random_uniform", "_sample_uniform", "random_uniform", "uniform")
def uniform(
    low: Parameter = 0,
    high: Parameter = 1,
    shape: Sizes = None,
    dtype: DTypeLike = None,
    ctx: Context | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """Numbers spread evenly from `low` up to, but never reaching, `high`."""
    return _draw("uniform", (low, high), shape, dtype, ctx, common)


@builds("_random_uniform_like")
def uniform_like(data: T = OMITTED, low: float = 0, high: float = 1, **common: Unpack[Common]) -> T:
    """Draws in the shape and dtype of `data`. See `uniform`."""
    return _draw_like("uniform", data, (low, high), common)


@builds("_random_normal", "_sample_normal", "random_normal", "normal")
def normal(
    loc: Parameter = 0,
    scale: Parameter = 1,
    shape: Sizes = None,
    dtype: DTypeLike = None,
    ctx: Context | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """Normally distributed numbers with mean `loc` and standard deviation `scale`."""
    return _draw("normal", (loc, scale), shape, dtype, ctx, common)


def sample_normal(
    mu: Parameter = 0, sigma: Parameter = 1, shape: Sizes = None, dtype: DTypeLike = None, **common: Unpack[Common]
) -> Tensor:
    """`normal`, with the mean `mu` and the standard deviation `sigma`."""
    return normal(mu, sigma, shape, dtype, **common)


@builds("_random_normal_like")
def normal_like(data: T = OMITTED, loc: float = 0, scale: float = 1, **common: Unpack[Common]) -> T:
    """Draws in the shape and dtype of `data`. See `normal`."""
    return _draw_like("normal", data, (loc, scale), common)


@builds("_random_exponential", "_sample_exponential", "random_exponential")
def exponential_at_rate(
    lam: Parameter = 1,
    shape: Sizes = None,
    dtype: DTypeLike = None,
    ctx: Context | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """Exponentially distributed numbers with the mean `1 / lam`."""
    return _draw("exponential", (lam,), shape, dtype, ctx, common)


@builds("_random_exponential_like")
def exponential_like(data: T = OMITTED, lam: float = 1, **common: Unpack[Common]) -> T:
    """Draws in the shape and dtype of `data`. See `exponential_at_rate`."""
    return _draw_like("exponential", data, (lam,), common)


@builds("_random_gamma", "_sample_gamma", "random_gamma")
def gamma(
    alpha: Parameter = 1,
    beta: Parameter = 1,
    shape: Sizes = None,
    dtype: DTypeLike = None,
    ctx: Context | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """Gamma distributed numbers with the shape parameter `alpha` and the scale `beta`."""
    return _draw("gamma", (alpha, beta), shape, dtype, ctx, common)


@builds("_random_gamma_like")
def gamma_like(data: T = OMITTED, alpha: float = 1, beta: float = 1, **common: Unpack[Common]) -> T:
    """Draws in the shape and dtype of `data`. See `gamma`."""
    return _draw_like("gamma", data, (alpha, beta), common)


@builds("_random_poisson", "_sample_poisson", "random_poisson")
def poisson(
    lam: Parameter = 1,
    shape: Sizes = None,
    dtype: DTypeLike = None,
    ctx: Context | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """Poisson distributed counts with the mean `lam`, as floating-point numbers."""
    return _draw("poisson", (lam,), shape, dtype, ctx, common)


@builds("_random_poisson_like")
def poisson_like(data: T = OMITTED, lam: float = 1, **common: Unpack[Common]) -> T:
    """Draws in the shape and dtype of `data`. See `poisson`."""
    return _draw_like("poisson", data, (lam,), common)


@builds("_random_negative_binomial", "_sample_negative_binomial", "random_negative_binomial")
def negative_binomial(
    k: Parameter = 1,
    p: Parameter = 1,
    shape: Sizes = None,
    dtype: DTypeLike = None,
    ctx: Context | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """Counts of the failures before the `k`-th success, where each trial succeeds with probability `p`."""
    return _draw("negative_binomial", (k, p), shape, dtype, ctx, common)


@builds("_random_negative_binomial_like")
def negative_binomial_like(data: T = OMITTED, k: float = 1, p: float = 1, **common: Unpack[Common]) -> T:
    """Draws in the shape and dtype of `data`. See `negative_binomial`."""
    return _draw_like("negative_binomial", data, (k, p), common)


@builds(
    "_random_generalized_negative_binomial",
    "_sample_generalized_negative_binomial",
    "random_generalized_negative_binomial",
)
def generalized_negative_binomial(
    mu: Parameter = 1,
    alpha: Parameter = 1,
    shape: Sizes = None,
    dtype: DTypeLike = None,
    ctx: Context | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """Counts with the mean `mu` and the variance `mu + alpha * mu**2`."""
    return _draw("generalized_negative_binomial", (mu, alpha), shape, dtype, ctx, common)


@builds("_random_generalized_negative_binomial_like")
def generalized_negative_binomial_like(
    data: T = OMITTED, mu: float = 1, alpha: float = 1, **common: Unpack[Common]
) -> T:
    """Draws in the shape and dtype of `data`. See `generalized_negative_binomial`."""
    return _draw_like("generalized_negative_binomial", data, (mu, alpha), common)


def exponential(
    scale: Any = 1, shape: Sizes = None, dtype: DTypeLike = None, ctx: Context | None = None, **common: Unpack[Common]
) -> Tensor:
    """Exponentially distributed numbers with the mean `scale`."""
    if not isinstance(scale, Value) and not as_float(scale, "scale") > 0:
        raise InvalidArgument(f"exponential: scale must be positive, not {scale}")
    return exponential_at_rate(1 / scale, shape, dtype, ctx, **common)


def randn(
    *shape: int,
    loc: Parameter = 0,
    scale: Parameter = 1,
    dtype: DTypeLike = None,
    ctx: Context | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """`normal`, with the size of each axis as an argument."""
    return normal(loc, scale, shape or None, dtype, ctx, **common)


class _Integers(Source):
    name = "_random_randint"
    low: int
    high: int

    def __post_init__(self) -> None:
        self.key, self.varying = (_Integers, self.shape, self.dtype, self.ctx), (self.low, self.high)

    @kernel()
    def on_host(self, plan: Plan, low: int, high: int) -> Buffer:
        return plan.backend.from_host(generator(self.ctx).integers(low, high, self.shape, self.dtype), self.dtype)


@builds("_random_randint", "random_randint")
def randint(
    low: int,
    high: int,
    shape: Sizes = None,
    dtype: DTypeLike = None,
    ctx: Context | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """Integers from `low` to `high - 1`, all equally likely, by default in int32."""
    dtype = INT32 if dtype is None and common.get("out") is None else dtype
    op = _Integers(low=as_int(low, "low"), high=as_int(high, "high"), **_placement(shape, dtype, ctx, common))
    if op.dtype.kind not in "iu":
        raise InvalidArgument(f"randint: needs an integer dtype, not {op.dtype}")
    if op.low >= op.high:
        raise InvalidArgument(f"randint: low ({low}) must be below high ({high})")
    for bound in (op.low, op.high - 1):
        fit_number(bound, op.dtype)
    return apply(op, (), common)


def with_ctx_before_dtype(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A draw as MXNet's older names, such as `random_uniform`, take its arguments by position."""
    position = function.__code__.co_varnames.index("dtype")

    @functools.wraps(function)
    def draw(*arguments: Any, **keywords: Any) -> Tensor:
        later = dict(zip(("ctx", "dtype", "out", "name"), arguments[position:], strict=False))
        return function(*arguments[:position], **later, **keywords)

    return draw
