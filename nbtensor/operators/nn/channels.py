"""The primitives of the normalisations, which are closed under differentiation.

Each sees its float32 or float64 data as the `cube` (outer, channels, inner), whatever its shape.
Every other input has one number for each channel.
"""

import math
from typing import Any

from nbtensor.core.arguments import FLOAT32, FLOAT64, Shape
from nbtensor.core.array import Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply
from nbtensor.core.op import Op, cached_op, kernel, on_cpu
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.shape.creation import filled_gradients, zeros_of
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer


class _PerChannel(Op):
    float_only = True
    cube: Shape

    def affine(self, *inputs: Tensor) -> Tensor:
        return apply(cached_op(Affine, cube=self.cube), inputs)

    def scaled(self, x: Tensor, scale: Tensor) -> Tensor:
        zeros = zeros_of(scale)
        return self.affine(x, zeros, scale, zeros)

    def sums(self, a: Tensor, b: Tensor, center: Tensor) -> Any:
        return apply(cached_op(_Sums, cube=self.cube), (a, b, center))


class Affine(_PerChannel):
    """`(x - center) * scale + shift`, and with two more inputs `+ extra * extra_scale`."""

    name = "_channel_affine"

    def infer_shape(self, x: Spec, *others: Spec) -> Shape:
        return x.shape

    @kernel()
    def dense(self, plan: Plan, x: Buffer, center: Buffer, scale: Buffer, shift: Buffer, *more: Buffer) -> Buffer:
        second = (more[0].reshape(self.cube), more[1]) if more else ()
        return plan.backend.channel_affine(x.reshape(self.cube), center, scale, shift, *second).reshape(plan.shape)

    def gradient(
        self, step: Step, grad: Tensor, x: Tensor, center: Tensor, scale: Tensor, shift: Tensor, *more: Tensor
    ) -> list[Tensor | None]:
        grad = densely(grad)
        grads = [self.scaled(grad, scale) if step.needs[0] else None, None, None, None]
        if any(step.needs[1:4]):
            total, product = self.sums(grad, x, center)
            grads[1:] = -total * scale if step.needs[1] else None, product, total
        if more:
            grads += self.scaled(grad, more[1]), self.sums(grad, more[0], zeros_of(center))[1]
        return grads


class Rescale(_PerChannel):
    """`(x - moving_mean) / sqrt(moving_var + eps) * gamma + beta`, which is BatchNorm in prediction."""

    name = "_rescale"
    eps: float

    def infer_shape(self, x: Spec, *parameters: Spec) -> Shape:
        return x.shape

    @kernel(prepares=True)
    def dense(self, plan: Plan, data: Spec, each: Spec, *others: Spec) -> Any:
        backend, shape, eps = plan.backend, each.shape, plan.backend.scalar(self.eps, plan.dtype)
        pad = backend.prepare_binary(formulas.add, shape, (), plan.dtype)
        invert = backend.prepare_unary(formulas.rsqrt, shape, plan.dtype)
        multiply = backend.prepare_binary(formulas.multiply, shape, shape, plan.dtype)

        def run(x: Buffer, gamma: Buffer, beta: Buffer, mean: Buffer, variance: Buffer) -> Buffer:
            scale = multiply(gamma, invert(pad(variance, eps)))
            return backend.channel_affine(x.reshape(self.cube), mean, scale, beta).reshape(plan.shape)

        return run

    def gradient(
        self, step: Step, grad: Tensor, x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor
    ) -> list[Tensor | None]:
        grad, inverse = densely(grad), (variance + self.eps).rsqrt()
        scale = gamma * inverse
        grads = [self.scaled(grad, scale) if step.needs[0] else None, None, None, None, None]
        if any(step.needs[1:]):
            total, product = self.sums(grad, x, mean)
            grads[1:3] = product * inverse, total
            if any(step.needs[3:]):
                grads[3:] = -total * scale, product * inverse * scale * inverse / -2
        return grads


class _TwiceScaled(Affine):
    """`Affine` whose `scale` is multiplied by a last input. The product of the two may be too small for the dtype."""

    name = "_channel_affine_twice_scaled"

    @kernel()
    def dense(self, plan: Plan, x: Buffer, center: Buffer, scale: Buffer, shift: Buffer, *more: Buffer) -> Buffer:
        backend, factor = plan.backend, more[2]
        if plan.spec.ctx.device_type != "gpu" and backend.to_host(factor).min(initial=1) < 1e-12:
            zeros = backend.zeros(factor.shape, factor.dtype)
            return super().dense(plan, super().dense(plan, x, center, factor, zeros), zeros, scale, shift, *more)
        return super().dense(plan, x, center, backend.binary(formulas.multiply, scale, factor), shift, *more)

    def gradient(
        self, step: Step, grad: Tensor, x: Tensor, center: Tensor, scale: Tensor, shift: Tensor, *more: Tensor
    ) -> list[Tensor | None]:
        factor = more[2]
        grads = super().gradient(step, grad, x, center, scale * factor, shift, *more)
        of_product = self.sums(densely(grad), x, center)[1] if grads[2] is None else grads[2]
        return [*grads[:2], of_product * factor, *grads[3:], of_product * scale]


class _Sums(_PerChannel):
    name = "_channel_sums"

    def output_names(self) -> tuple[str, ...]:
        return ("total", "product")

    def infer_shape(self, a: Spec, b: Spec, center: Spec) -> list[Shape]:
        return [center.shape] * 2

    @kernel()
    def dense(self, plan: Plan, a: Buffer, b: Buffer, center: Buffer) -> Any:
        return plan.backend.channel_sums(a.reshape(self.cube), b.reshape(self.cube), center)

    def gradient(self, step: Step, grads: list[Tensor | None], a: Tensor, b: Tensor, center: Tensor) -> list[Tensor]:
        of_total, of_product = map(densely, filled_gradients(step, grads))
        return [self.affine(b, center, of_product, of_total), self.scaled(a, of_product), -of_product * step.result(0)]


class Standardise(_PerChannel):
    """`(x - mean) / sqrt(variance + eps) * gamma + beta`, with each channel's statistics.

    `spread` is that square root and `inverse` its reciprocal. They may fit the dtype where the variance does not.
    """

    name = "_standardise"
    eps: float

    def output_names(self) -> tuple[str, ...]:
        return ("output", "mean", "variance", "inverse", "spread")

    def infer_shape(self, x: Spec, gamma: Spec, beta: Spec) -> list[Shape]:
        return [x.shape, *[gamma.shape] * 4]

    def _statistics(self, backend: Backend, x: Buffer) -> list[Buffer]:
        """The mean, the variance and `1 / sqrt(variance + eps)`."""
        mean, variance = backend.channel_moments(x.reshape(self.cube))
        padded = backend.binary(formulas.add, variance, backend.scalar(self.eps, x.dtype))
        return [mean, variance, backend.unary(formulas.rsqrt, padded)]

    def _outputs(self, plan: Plan, x: Buffer, gamma: Buffer, beta: Buffer, statistics: list[Buffer]) -> list[Buffer]:
        scale = plan.backend.binary(formulas.multiply, gamma, statistics[2])
        out = plan.backend.channel_affine(x.reshape(self.cube), statistics[0], scale, beta)
        return [out.reshape(plan.shape), *statistics, plan.backend.unary(formulas.reciprocal, statistics[2])]

    @kernel(when=lambda op, x, *_: on_cpu(op, x) and x.dtype == FLOAT32)
    def widening(self, plan: Plan, x: Buffer, gamma: Buffer, beta: Buffer) -> list[Buffer]:
        backend = plan.backend
        statistics = self._statistics(backend, x)
        if not backend.to_host(statistics[1]).max(initial=0) < math.inf:  # the spread may fit where its square does not
            statistics = [backend.cast(part, FLOAT32) for part in self._statistics(backend, backend.cast(x, FLOAT64))]
        return self._outputs(plan, x, gamma, beta, statistics)

    @kernel()
    def dense(self, plan: Plan, x: Buffer, gamma: Buffer, beta: Buffer) -> list[Buffer]:
        backend = plan.backend
        mean, variance, inverse = self._statistics(backend, x)
        # A variance that overflows gives NaN, where it would give `beta`. To try again, a GPU would have to wait.
        inverse = backend.binary(formulas.add, inverse, backend.binary(formulas.subtract, variance, variance))
        return self._outputs(plan, x, gamma, beta, [mean, variance, inverse])

    def gradient(
        self, step: Step, grads: list[Tensor | None], x: Tensor, gamma: Tensor, beta: Tensor
    ) -> list[Tensor | None]:
        grad = zeros_of(x) if grads[0] is None else densely(grads[0])
        mean, inverse = step.result(1), step.result(3)
        total, product = self.sums(grad, x, mean)
        of_gamma = product * inverse
        if not step.needs[0]:
            return [None, of_gamma, total]
        scale, count = gamma * inverse, self.cube[0] * self.cube[2]
        # What reaches x through the mean, and through the variance for each standard deviation from the mean.
        offset, slope = scale * total, scale * of_gamma
        offset = offset if grads[1] is None else offset - densely(grads[1])
        slope = slope if grads[2] is None else slope - 2 * densely(grads[2]) * step.result(4)
        slope = slope if grads[3] is None else slope + densely(grads[3]) * inverse * inverse
        slope = slope if grads[4] is None else slope - densely(grads[4])
        inputs = x, mean, slope / -count, offset / -count, grad, scale, inverse
        return [apply(cached_op(_TwiceScaled, cube=self.cube), inputs), of_gamma, total]
