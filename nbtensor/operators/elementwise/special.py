"""Special functions. SciPy computes those without a formula, on the host."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Unpack

import numpy as np

from nbtensor.core.arguments import FLOAT16, FLOAT32
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.op import OMITTED, Common, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import Rule, SameShape
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer


class _Special(SameShape):
    float_only = True

    def slope(self, grad: Tensor, x: Tensor) -> Tensor:
        """The gradient of `x`, which is not float16."""
        raise NotImplementedError

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        if x._spec.dtype == FLOAT16:
            return [self.slope(grad.astype(FLOAT32), x.astype(FLOAT32)).astype(FLOAT16)]
        return [self.slope(grad, x)]


class _Compiled(_Special):
    formula: ClassVar[Rule]

    @kernel(prepares=True)
    def dense(self, plan: Plan, x: Spec) -> Callable[..., Buffer]:
        return plan.backend.prepare_unary(type(self).formula, x.shape, x.dtype)


class _WithScipy(_Special):
    def values(self, special: Any, x: Any) -> Any:
        """The values at `x`, given `scipy.special`."""
        return getattr(special, self.name)(x)

    @kernel()
    def on_host(self, plan: Plan, x: Buffer) -> Buffer:
        from scipy import special

        with np.errstate(over="ignore"):  # too large for the dtype is infinite, as in other operators
            values = np.asarray(self.values(special, plan.backend.to_host(x).astype("float64")), plan.dtype)
        return plan.backend.from_host(values, plan.dtype)


class _Polygamma(_WithScipy):
    name = "_polygamma"
    order: int

    def values(self, special: Any, x: Any) -> Any:
        return special.polygamma(self.order, x) if self.order else special.digamma(x)

    def slope(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad * apply1(_Polygamma(order=self.order + 1), x)


class _Gamma(_WithScipy):
    name = "gamma"

    def slope(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad * apply1(self, x) * apply1(_Polygamma(order=0), x)


@builds()
def gamma(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The gamma function of each element."""
    return apply1(_Gamma(), data, common)


class _LogGamma(_Compiled):
    name = "gammaln"
    formula = formulas.lgamma

    def slope(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad * apply1(_Polygamma(order=0), x)


@builds()
def gammaln(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The logarithm of the gamma function's magnitude."""
    return apply1(_LogGamma(), data, common)


class _InverseErf(_Compiled):
    name = "erfinv"
    formula = formulas.erfinv

    def slope(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad * apply1(self, x).square().exp() * (math.sqrt(math.pi) / 2)


@builds()
def erfinv(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The inverse of `erf`."""
    return apply1(_InverseErf(), data, common)
