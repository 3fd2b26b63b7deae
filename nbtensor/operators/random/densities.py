"""Probability densities. The shape of the parameters is the beginning of the samples' shape.

A sample outside the support has the density 0, and parameters that make no distribution give NaN.
"""

import math
from typing import ClassVar, Unpack

from nbtensor.core.arguments import FLOAT64, DType, as_bool
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, PartialShape, builds
from nbtensor.core.spec import common_shape
from nbtensor.operators.elementwise.binary import masked
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.elementwise.special import gammaln
from nbtensor.operators.shape.reshaping import view_as
from nbtensor.operators.widened import Widened


def _log_gamma(parameter: Tensor) -> Tensor:
    """`gammaln`, but NaN for a negative number."""
    return gammaln(parameter) + (parameter >= 0).log() * 0


def _times_log(factor: Tensor, x: Tensor) -> Tensor:
    """`factor * log(x)`, which is 0 if both are."""
    return factor * (x + (factor == 0) * (x == 0)).log()


class _Density(Widened):
    is_log: bool
    # The axes of one sample.
    own_axes: ClassVar[int] = 0

    def __post_init__(self) -> None:
        self.is_log = as_bool(self.is_log, "is_log")
        super().__post_init__()

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        inputs[1:] = [unify(*inputs[1:])] * (len(inputs) - 1)

    def aligned(self, x: Tensor, parameters: tuple[Tensor, ...]) -> list[Tensor]:
        """The parameters, in a shape that broadcasts against the samples."""
        shape = common_shape([parameter._spec for parameter in parameters])
        split = max(len(shape) - self.own_axes, 0)
        batch, own = shape[:split], x.shape[x.ndim - self.own_axes :]
        if not self.own_axes <= len(shape) <= x.ndim or shape != x.shape[:split] + own:
            raise InvalidArgument(f"parameters of shape {shape} do not fit samples of shape {x.shape}")
        return [view_as(parameter, batch + (1,) * (x.ndim - len(shape)) + own) for parameter in parameters]

    def log_density(self, x: Tensor, *parameters: Tensor) -> Tensor:
        raise NotImplementedError

    def compute(self, x: Tensor, *parameters: Tensor) -> Tensor:
        logarithm = self.log_density(x, *self.aligned(x, parameters))
        return logarithm if self.is_log else logarithm.exp()


class _Normal(_Density):
    name = "_random_pdf_normal"
    input_names = ("sample", "mu", "sigma")

    def log_density(self, x: Tensor, *parameters: Tensor) -> Tensor:
        mu, sigma = parameters
        return (-sigma.log() - math.log(2 * math.pi) / 2) - ((x - mu) / (sigma * math.sqrt(2))).square()


@builds(_Normal.name, "random_pdf_normal")
def random_pdf_normal(
    sample: T = OMITTED, mu: T = OMITTED, sigma: T = OMITTED, is_log: bool = False, **common: Unpack[Common]
) -> T:
    """The density, or its logarithm, of normal distributions with the mean `mu` and the deviation `sigma`."""
    return apply(_Normal(is_log=is_log), (sample, mu, sigma), common)


class _Uniform(_Density):
    name = "_random_pdf_uniform"
    input_names = ("sample", "low", "high")

    def log_density(self, x: Tensor, *parameters: Tensor) -> Tensor:
        low, high = parameters
        is_inside = (x < low) + (x > high) == 0
        # The product carries a sample's NaN.
        return masked(x, is_inside) * 0 + is_inside.log() - (high - low).log()


@builds(_Uniform.name, "random_pdf_uniform")
def random_pdf_uniform(
    sample: T = OMITTED, low: T = OMITTED, high: T = OMITTED, is_log: bool = False, **common: Unpack[Common]
) -> T:
    """The density, or its logarithm, of uniform distributions from `low` to `high`."""
    return apply(_Uniform(is_log=is_log), (sample, low, high), common)


class _NonNegative(_Density):
    """A distribution of finite numbers from 0 on."""

    def inside(self, x: Tensor, *parameters: Tensor) -> Tensor:
        """The logarithm of the density, for samples in the support."""
        raise NotImplementedError

    def log_density(self, x: Tensor, *parameters: Tensor) -> Tensor:
        is_outside = (x < 0) + (x == math.inf)
        is_inside = is_outside == 0
        # A stand-in keeps NaN out of the gradients.
        logarithm = self.inside(masked(x, is_inside) + is_outside, *parameters)
        return logarithm + is_inside.log()


class _Exponential(_NonNegative):
    name = "_random_pdf_exponential"
    input_names = ("sample", "lam")

    def inside(self, x: Tensor, *parameters: Tensor) -> Tensor:
        (rate,) = parameters
        return rate.log() - rate * x


@builds(_Exponential.name, "random_pdf_exponential")
def random_pdf_exponential(sample: T = OMITTED, lam: T = OMITTED, is_log: bool = False, **common: Unpack[Common]) -> T:
    """The density, or its logarithm, of exponential distributions with the rate `lam`."""
    return apply(_Exponential(is_log=is_log), (sample, lam), common)


class _Gamma(_NonNegative):
    name = "_random_pdf_gamma"
    input_names = ("sample", "alpha", "beta")

    def inside(self, x: Tensor, *parameters: Tensor) -> Tensor:
        alpha, rate = parameters
        return _times_log(alpha - 1, x) - rate * x + (alpha * rate.log() - _log_gamma(alpha))


@builds(_Gamma.name, "random_pdf_gamma")
def random_pdf_gamma(
    sample: T = OMITTED, alpha: T = OMITTED, beta: T = OMITTED, is_log: bool = False, **common: Unpack[Common]
) -> T:
    """The density, or its logarithm, of gamma distributions with the shape `alpha` and the rate `beta`.

    As in MXNet, the `beta` of `random.gamma` is the scale instead, which is one over the rate.
    """
    return apply(_Gamma(is_log=is_log), (sample, alpha, beta), common)


class _Counts(_NonNegative):
    def wide_dtype(self, dtype: DType) -> DType:
        return FLOAT64  # the logarithms of factorials are large, and nearly cancel


class _Poisson(_Counts):
    name = "_random_pdf_poisson"
    input_names = ("sample", "lam")

    def inside(self, x: Tensor, *parameters: Tensor) -> Tensor:
        (rate,) = parameters
        return _times_log(x, rate) - gammaln(x + 1) - rate


@builds(_Poisson.name, "random_pdf_poisson")
def random_pdf_poisson(sample: T = OMITTED, lam: T = OMITTED, is_log: bool = False, **common: Unpack[Common]) -> T:
    """The probability, or its logarithm, of each count in Poisson distributions with the mean `lam`."""
    return apply(_Poisson(is_log=is_log), (sample, lam), common)


def _log_arrangements(x: Tensor, successes: Tensor) -> Tensor:
    return gammaln(x + successes) - gammaln(x + 1) - _log_gamma(successes)


class _NegativeBinomial(_Counts):
    name = "_random_pdf_negative_binomial"
    input_names = ("sample", "k", "p")

    def inside(self, x: Tensor, *parameters: Tensor) -> Tensor:
        k, p = parameters
        return _log_arrangements(x, k) + _times_log(x, 1 - p) + k * p.log()


@builds(_NegativeBinomial.name, "random_pdf_negative_binomial")
def random_pdf_negative_binomial(
    sample: T = OMITTED, k: T = OMITTED, p: T = OMITTED, is_log: bool = False, **common: Unpack[Common]
) -> T:
    """The probability, or its logarithm, of so many failures before the `k`th success, which has the chance `p`."""
    return apply(_NegativeBinomial(is_log=is_log), (sample, k, p), common)


class _Dispersed(_Counts):
    name = "_random_pdf_generalized_negative_binomial"
    input_names = ("sample", "mu", "alpha")

    def inside(self, x: Tensor, *parameters: Tensor) -> Tensor:
        mu, alpha = parameters
        odds = mu * alpha
        return _log_arrangements(x, 1 / alpha) + _times_log(x, odds / (1 + odds)) - odds.log1p() / alpha


@builds(_Dispersed.name, "random_pdf_generalized_negative_binomial")
def random_pdf_generalized_negative_binomial(
    sample: T = OMITTED, mu: T = OMITTED, alpha: T = OMITTED, is_log: bool = False, **common: Unpack[Common]
) -> T:
    """`random_pdf_negative_binomial` for the mean `mu` and the variance `mu + alpha * mu**2`, with `alpha` above 0."""
    return apply(_Dispersed(is_log=is_log), (sample, mu, alpha), common)


class _Dirichlet(_NonNegative):
    name = "_random_pdf_dirichlet"
    input_names = ("sample", "alpha")
    own_axes = 1

    def inside(self, x: Tensor, *parameters: Tensor) -> Tensor:
        return _times_log(parameters[0] - 1, x)

    def log_density(self, x: Tensor, *parameters: Tensor) -> Tensor:
        (alpha,) = parameters
        return super().log_density(x, alpha).sum(-1) + (gammaln(alpha.sum(-1)) - _log_gamma(alpha).sum(-1))


@builds(_Dirichlet.name, "random_pdf_dirichlet")
def random_pdf_dirichlet(sample: T = OMITTED, alpha: T = OMITTED, is_log: bool = False, **common: Unpack[Common]) -> T:
    """The density, or its logarithm, of Dirichlet distributions. Samples and concentrations lie on the last axis.

    A sample is not checked to add up to 1.
    """
    return apply(_Dirichlet(is_log=is_log), (sample, alpha), common)
