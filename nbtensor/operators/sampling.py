"""Operators that draw random numbers."""

from typing import ClassVar, Unpack

from nbtensor.core.arguments import DTypeLike, ShapeLike, as_dtype, as_float, as_shape
from nbtensor.core.array import Tensor
from nbtensor.core.context import Context, as_context
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import Common, Meta, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.random_keys import next_key
from nbtensor.core.storage import Buffer
from nbtensor.operators.creation import Source
from nbtensor.operators.pointwise import Rule
from nbtensor_ops import random_bits


class _Drawn(Source):
    draw: ClassVar[Rule]

    def offset_and_scale(self) -> tuple[float, float]:
        raise NotImplementedError

    def infer(self) -> Meta:
        if self.dtype.kind != "f":
            raise InvalidArgument(f"needs a floating-point dtype, not {self.dtype}")
        return self.shape, self.dtype

    @kernel()
    def dense(self, plan: Plan) -> Buffer:
        return plan.backend.sample(
            type(self).draw, next_key(self.ctx), self.shape, self.dtype, *self.offset_and_scale()
        )


class _Uniform(_Drawn):
    name = "_random_uniform"
    draw = random_bits.uniform
    low: float
    high: float

    def offset_and_scale(self) -> tuple[float, float]:
        return self.low, self.high - self.low


class _Normal(_Drawn):
    name = "_random_normal"
    draw = random_bits.normal
    loc: float
    scale: float

    def offset_and_scale(self) -> tuple[float, float]:
        return self.loc, self.scale


def _placement(shape: ShapeLike | None, dtype: DTypeLike, ctx: Context | None, out: Tensor | None) -> dict[str, Tensor]:
    """The shape, dtype and context of a draw, which default to those of `out`."""
    if out is not None:
        shape, dtype, ctx = out.shape if shape is None else shape, dtype or out.dtype, ctx or out.ctx
    return {"shape": as_shape(1 if shape is None else shape) or (1,), "dtype": as_dtype(dtype), "ctx": as_context(ctx)}


@builds("_random_uniform", "uniform", "random_uniform")
def uniform(
    low: float = 0,
    high: float = 1,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    ctx: Context | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """Numbers spread evenly from `low` up to `high`."""
    op = _Uniform(
        **_placement(shape, dtype, ctx, common.get("out")), low=as_float(low, "low"), high=as_float(high, "high")
    )
    return apply(op, (), common)


@builds("_random_normal", "normal", "random_normal")
def normal(
    loc: float = 0,
    scale: float = 1,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    ctx: Context | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """Normally distributed numbers with mean `loc` and standard deviation `scale`."""
    if not as_float(scale, "scale") >= 0:
        raise InvalidArgument(f"normal: scale must not be negative, but is {scale}")
    op = _Normal(**_placement(shape, dtype, ctx, common.get("out")), loc=as_float(loc, "loc"), scale=float(scale))
    return apply(op, (), common)
