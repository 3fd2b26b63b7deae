"""Operators whose gradient is, by definition, not their derivative."""

from typing import Unpack

from nbtensor.core.arguments import as_float
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.op import OMITTED, Common, builds
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.casting import Identity, stop_gradient
from nbtensor.operators.elementwise.nonfinite import isfinite
from nbtensor.operators.elementwise.pointwise import SameShape
from nbtensor.operators.lookup.indexing import where


class _GradientMultiplier(Identity):
    name = "_contrib_gradientmultiplier"
    scalar: float

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        return [grad * self.scalar]


@builds("_contrib_gradientmultiplier")
def gradientmultiplier(data: T = OMITTED, scalar: float = 1.0, **common: Unpack[Common]) -> T:
    """A copy whose gradient is multiplied by `scalar`. A negative one reverses it."""
    return apply1(_GradientMultiplier(scalar=as_float(scalar, "scalar")), data, common)


def _straight_through(x: Tensor, value: Tensor) -> Tensor:
    """`value`, with the gradient of `x` wherever that is finite."""
    value = stop_gradient(value)
    return where(isfinite(x), value + (x - stop_gradient(x)), value)


class _RoundSte(SameShape):
    name = "_contrib_round_ste"

    def expand(self, x: Tensor) -> Tensor:
        return _straight_through(x, x.round())


@builds("_contrib_round_ste")
def round_ste(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """`round`, with the gradient of the identity."""
    return apply1(_RoundSte(), data, common)


class _SignSte(SameShape):
    name = "_contrib_sign_ste"

    def expand(self, x: Tensor) -> Tensor:
        return _straight_through(x, x.sign())


@builds("_contrib_sign_ste")
def sign_ste(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """`sign`, with the gradient of the identity."""
    return apply1(_SignSte(), data, common)
