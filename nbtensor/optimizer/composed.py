"""The rarer optimizers, whose steps are written with ordinary operators."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from nbtensor import ndarray as nd
from nbtensor.core import storage, writes
from nbtensor.core.alignment import values_at
from nbtensor.core.arguments import FLOAT16, FLOAT32, as_bool, as_choice, as_int
from nbtensor.core.array import Tensor, adopt
from nbtensor.core.context import backend_of
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import Scope
from nbtensor.core.spec import CSR
from nbtensor.core.storage import Csr, Sparse
from nbtensor.optimizer.base import Index, LazyOptimizer, at_least_zero, check_pair, decay_rate, register, zero_state
from nbtensor.optimizer.fused import SGD, state_arrays

if TYPE_CHECKING:
    from nbtensor.optimizer.settings import LazySettings, LazySettingsButPrecision, LazySettingsButRate, Settings


def _read(array: Tensor, pattern: Sparse | None) -> Tensor:
    """What `array` holds on `pattern`, or everywhere, as a dense array to compute with."""
    backend, data = backend_of(array.ctx), array._data
    values = adopt(storage.as_dense(backend, data) if pattern is None else values_at(backend, data, pattern), array.ctx)
    return values.astype(FLOAT32) if array.dtype == FLOAT16 else values


def _write(array: Tensor, pattern: Sparse | None, values: Tensor) -> None:
    """The reverse of `_read`."""
    new = values.astype(array.dtype, copy=False)._data
    if isinstance(pattern, Csr):
        writes.overwrite(array, pattern.with_values(new), is_disposable=False)
    elif pattern is None:
        backend_of(array.ctx).assign(writes.buffer_to_refill(array), new)
    else:
        writes.put_rows(array, pattern.indices, new)


class _Composed(LazyOptimizer):
    _state_count: int

    def __init__(self, lazy_update: bool = False, **kwargs: Unpack[Settings]) -> None:
        super().__init__(lazy_update, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return tuple(zero_state(weight) for _ in range(self._state_count)) or None

    def _check(self, weight: Tensor, grad: Tensor, state: Any) -> None:
        check_pair(weight, grad)
        if weight._spec.dtype.kind != "f":
            raise InvalidArgument(f"{type(self).__name__} needs a floating-point weight, not {weight._spec.dtype}")
        if [(x.shape, x.dtype) for x in state_arrays(state)] != [(weight.shape, weight.dtype)] * self._state_count:
            raise InvalidArgument("the state must be what create_state returned for this weight")

    def _clipped(self, grad: Tensor) -> Tensor:
        limit = self.clip_gradient
        return grad if limit is None or limit < 0 else grad.clip(-limit, limit)

    def _stepped(self, lr: float, wd: float, t: int, weight: Tensor, grad: Tensor, *states: Tensor) -> Sequence[Tensor]:
        """The weight and the states after step number `t`. `grad` is rescaled, but not clipped."""
        raise NotImplementedError

    def update(self, index: Index, weight: Tensor, grad: Tensor, state: Any) -> None:
        """Step `weight` and `state` in place. The step is never recorded."""
        self._check(weight, grad, state)
        pattern = weight._data if weight.stype == CSR else grad._data if self._is_lazy(weight, grad) else None
        arrays = (weight, *state_arrays(state))
        with Scope(False, None):
            writes.check_writable(weight)
            self._update_count(index)
            old = [_read(array, pattern) for array in arrays]
            rates = self._get_lr(index), self._get_wd(index), self._index_update_count[index]
            new = self._stepped(*rates, old[0], _read(grad, pattern) * self.rescale_grad, *old[1:])
            for array, values in reversed(list(zip(arrays, new, strict=True))):  # a state may be the old weight
                _write(array, pattern, values)


class _Moments(_Composed):
    _state_count = 2

    def __init__(self, beta1: float, beta2: float, **kwargs: Unpack[LazySettings]) -> None:
        self.beta1, self.beta2 = decay_rate(beta1, "beta1"), decay_rate(beta2, "beta2")
        super().__init__(**kwargs)

    def _averages(self, grad: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, Tensor]:
        return self.beta1 * mean + (1 - self.beta1) * grad, self.beta2 * square + (1 - self.beta2) * grad.square()


@register
class Adamax(_Moments):
    """Adam with the largest recent gradient in place of the root mean square."""

    def __init__(
        self,
        learning_rate: float = 0.002,
        beta1: float = 0.9,
        beta2: float = 0.999,
        **kwargs: Unpack[LazySettingsButRate],
    ) -> None:
        super().__init__(beta1, beta2, learning_rate=learning_rate, **kwargs)

    def _stepped(self, lr: float, wd: float, t: int, weight: Tensor, grad: Tensor, *states: Tensor) -> Sequence[Tensor]:
        grad = self._clipped(grad + wd * weight)
        mean, peak = self.beta1 * states[0] + (1 - self.beta1) * grad, nd.maximum(self.beta2 * states[1], grad.abs())
        return weight - lr / (1 - self.beta1**t) * mean / (peak + (peak == 0)), mean, peak


@register
class Nadam(_Moments):
    """Adam with Nesterov's momentum, which warms up at the pace `schedule_decay`."""

    _progress = ("m_schedule",)

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        schedule_decay: float = 0.004,
        **kwargs: Unpack[LazySettingsButRate],
    ) -> None:
        self.epsilon = at_least_zero(epsilon, "epsilon")
        self.schedule_decay, self.m_schedule = at_least_zero(schedule_decay, "schedule_decay"), 1.0
        super().__init__(beta1, beta2, learning_rate=learning_rate, **kwargs)

    def _stepped(self, lr: float, wd: float, t: int, weight: Tensor, grad: Tensor, *states: Tensor) -> Sequence[Tensor]:
        grad = self._clipped(grad + wd * weight)
        now, soon = (self.beta1 * (1 - 0.5 * 0.96 ** (step * self.schedule_decay)) for step in (t, t + 1))
        self.m_schedule *= now  # as in MXNet, all weights advance one product
        mean, square = self._averages(grad, *states)
        blend = (1 - now) / (1 - self.m_schedule) * grad + soon / (1 - self.m_schedule * soon) * mean
        return weight - lr * blend / ((square / (1 - self.beta2**t)).sqrt() + self.epsilon), mean, square


@register
class FTML(_Moments):
    """Follow the Moving Leader."""

    _state_count = 3

    def __init__(
        self, beta1: float = 0.6, beta2: float = 0.999, epsilon: float = 1e-8, **kwargs: Unpack[LazySettings]
    ) -> None:
        self.epsilon = at_least_zero(epsilon, "epsilon")
        super().__init__(beta1, beta2, **kwargs)

    def _stepped(self, lr: float, wd: float, t: int, weight: Tensor, grad: Tensor, *states: Tensor) -> Sequence[Tensor]:
        if not lr:  # the rule divides by the rate, and a rate of 0 means that the weight is frozen
            return weight, *states
        old_scale, square, leader = states
        leader, square = self._averages(self._clipped(grad + wd * weight), leader, square)
        scale = (1 - self.beta1**t) / lr * ((square / (1 - self.beta2**t)).sqrt() + self.epsilon)
        leader = leader - (scale - self.beta1 * old_scale) * weight
        return -leader / scale, scale, square, leader


@register
class LAMB(_Moments):
    """Adam with each step scaled to the weight's norm, held between the bounds. Lazily, the norm of the step's rows."""

    _mixes_rows = True

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        bias_correction: bool = True,
        **kwargs: Unpack[LazySettingsButRate],
    ) -> None:
        self.epsilon, self.bias_correction = (
            at_least_zero(epsilon, "epsilon"),
            as_bool(bias_correction, "bias_correction"),
        )
        self.lower_bound = None if lower_bound is None else at_least_zero(lower_bound, "lower_bound")
        self.upper_bound = None if upper_bound is None else at_least_zero(upper_bound, "upper_bound")
        super().__init__(beta1, beta2, learning_rate=learning_rate, **kwargs)

    def _stepped(self, lr: float, wd: float, t: int, weight: Tensor, grad: Tensor, *states: Tensor) -> Sequence[Tensor]:
        mean, square = self._averages(self._clipped(grad), *states)
        first, second = (1 - self.beta1**t, 1 - self.beta2**t) if self.bias_correction else (1, 1)
        step = mean / first / ((square / second).sqrt() + self.epsilon) + wd * weight
        size = min(max(float(weight.norm()), self.lower_bound or 0), self.upper_bound or math.inf)
        length = float(step.norm())
        return weight - lr * (size / length if size and length else 1) * step, mean, square


@register
class Signum(_Composed):
    """Steps by the sign of the momentum, or without any of the gradient. `wd_lh` is a decay outside the sign."""

    def __init__(
        self,
        learning_rate: float = 0.01,
        momentum: float = 0.9,
        wd_lh: float = 0.0,
        **kwargs: Unpack[LazySettingsButRate],
    ) -> None:
        self.momentum, self.wd_lh = decay_rate(momentum, "momentum"), at_least_zero(wd_lh, "wd_lh")
        self._state_count = 1 if momentum else 0
        super().__init__(learning_rate=learning_rate, **kwargs)

    def _stepped(self, lr: float, wd: float, t: int, weight: Tensor, grad: Tensor, *states: Tensor) -> Sequence[Tensor]:
        if not states:
            return [(1 - lr * (wd + self.wd_lh)) * weight - lr * grad.sign()]
        velocity = self.momentum * states[0] - (1 - self.momentum) * (self._clipped(grad) + wd * weight)
        return (1 - lr * self.wd_lh) * weight + lr * velocity.sign(), velocity


@register
class SGLD(_Composed):
    """Langevin dynamics: half a step of SGD, plus normal noise whose variance is the learning rate."""

    _state_count = 0
    _is_random = True

    def _stepped(self, lr: float, wd: float, t: int, weight: Tensor, grad: Tensor, *states: Tensor) -> Sequence[Tensor]:
        noise = nd.random.normal(0, math.sqrt(lr), weight.shape, weight.dtype, weight.ctx)
        return [weight - lr / 2 * (self._clipped(grad) + wd * weight) + noise]


@register
class DCASGD(_Composed):
    """SGD with a term, weighted by `lamda`, that compensates for a gradient that is one step late."""

    def __init__(self, momentum: float = 0.0, lamda: float = 0.04, **kwargs: Unpack[LazySettings]) -> None:
        self.momentum, self.lamda = at_least_zero(momentum, "momentum"), at_least_zero(lamda, "lamda")
        self._state_count = 2 if momentum else 1
        super().__init__(**kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        previous = weight.detach().copy()
        return (zero_state(weight), previous) if self.momentum else (previous,)

    def _stepped(self, lr: float, wd: float, t: int, weight: Tensor, grad: Tensor, *states: Tensor) -> Sequence[Tensor]:
        grad = self._clipped(grad)
        step = -lr * (grad + wd * weight + self.lamda * grad.square() * (weight - states[-1]))
        if len(states) == 1:
            return weight + step, weight
        step = self.momentum * states[0] + step
        return weight + step, step, weight


@register
class LBSGD(SGD):
    """SGD for large batches: one step with the mean of every `batch_scale` gradients, at a multiple of the rate.

    The multiple rises to `batch_scale` over `warmup_epochs`, by `warmup_strategy`: `linear`, `power2` or `sqrt`.
    With `lars` it is the ratio of the weight's norm to the gradient's. `num_epochs` enters none of these.
    """

    _POWERS = {"linear": 1, "power2": 2, "sqrt": 0.5}

    def __init__(
        self,
        momentum: float = 0.0,
        multi_precision: bool = False,
        warmup_strategy: str = "linear",
        warmup_epochs: float = 5,
        batch_scale: int = 1,
        updates_per_epoch: int = 32,
        begin_epoch: int = 0,
        num_epochs: int = 60,
        **kwargs: Unpack[LazySettingsButPrecision],
    ) -> None:
        self.warmup_strategy = as_choice(warmup_strategy, "warmup_strategy", (*self._POWERS, "lars"))
        self.batch_scale, self.num_epochs = as_int(batch_scale, "batch_scale"), as_int(num_epochs, "num_epochs")
        if self.batch_scale < 1:
            raise InvalidArgument(f"batch_scale must be at least 1, but is {batch_scale}")
        self.warmup_epochs = at_least_zero(warmup_epochs, "warmup_epochs")
        self.updates_per_epoch = at_least_zero(updates_per_epoch, "updates_per_epoch")
        self.init_updates = at_least_zero(begin_epoch, "begin_epoch") * updates_per_epoch
        self._mixes_rows = warmup_strategy == "lars" or self.batch_scale > 1
        super().__init__(momentum, multi_precision=multi_precision, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        """The momentum, and a list of the gradients' sum so far, if there is one."""
        return super().create_state(index, weight), []

    def _check(self, weight: Tensor, grad: Tensor, state: Any) -> None:
        self._plan(self._rule(state[0])[0], weight, grad, state_arrays(state[0]))

    def _rate(self, index: Index) -> float:
        return self._scaled_rate

    def _copy_stepped(self, source: Tensor, target: Tensor, grad: Tensor) -> None:
        if self.batch_scale == 1:
            super()._copy_stepped(source, target, grad)
        else:  # the step covered the rows of earlier gradients too
            source.copyto(target)

    def update(self, index: Index, weight: Tensor, grad: Tensor, state: Any) -> None:
        """Add `grad` to the sum, and step if that is now complete."""
        self._check(weight, grad, state)
        momentum, gathered = state
        seen = (
            self.init_updates + self._index_update_count.get(index, self.begin_num_update) - self.begin_num_update + 1
        )
        with Scope(False, None):
            summed = gathered.pop() + grad if gathered else grad.copy()
            if seen % self.batch_scale:
                gathered.append(summed)
                self._update_count(index)
                return
            mean, warmup = summed / self.batch_scale, self.warmup_epochs * self.updates_per_epoch
            if self.warmup_strategy == "lars":
                size, length = (float(_read(array, None).norm()) ** 2 for array in (weight, mean))
                multiple = min(max(math.sqrt(size / (length + self._get_wd(index) * size + 1e-18)), 0.01), 100)
            else:
                progress = 1 if seen >= warmup else (seen / warmup) ** self._POWERS[self.warmup_strategy]
                multiple = 1 + (self.batch_scale - 1) * progress
        self._scaled_rate = self._get_lr(index) * multiple  # as in MXNet, before the step is counted
        super().update(index, weight, mean, momentum)
