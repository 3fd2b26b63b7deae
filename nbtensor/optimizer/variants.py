"""The rarer relatives of Adam and SGD whose step is also one fused kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from nbtensor.core.array import Tensor
from nbtensor.operators.elementwise.pointwise import Rule
from nbtensor.optimizer.base import Index, at_least_zero, copied_state, decay_rate, register, zero_state
from nbtensor.optimizer.fused import Fused, Numbers, State
from nbtensor.optimizer.rules import state_arrays, state_dtype
from nbtensor_ops import update_rules

if TYPE_CHECKING:
    from nbtensor.optimizer.settings import Settings, SettingsButRate


@register
class Adamax(Fused):
    """Adam with the largest recent gradient in place of the root mean square. The default rate is 0.002."""

    _default_rate = 0.002

    def __init__(
        self,
        learning_rate: float | None = None,
        beta1: float = 0.9,
        beta2: float = 0.999,
        lazy_update: bool = False,
        **kwargs: Unpack[SettingsButRate],
    ) -> None:
        self.beta1, self.beta2 = decay_rate(beta1, "beta1"), decay_rate(beta2, "beta2")
        super().__init__(lazy_update, learning_rate=learning_rate, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight), zero_state(weight)

    def _rule(self, state: State) -> Rule:
        return update_rules.adamax

    def _numbers(self, index: Index) -> Numbers:
        rate = self._get_lr(index) / (1 - self.beta1 ** self._index_update_count[index])
        return rate, 1 - self.beta1, self.beta2, 0.0, 0.0


@register
class Nadam(Fused):
    """Adam with Nesterov's momentum, which warms up at the pace `schedule_decay`. The default rate is 0.001."""

    _default_rate = 0.001
    _progress = ("m_schedule",)
    m_schedule = 1.0

    def __init__(
        self,
        learning_rate: float | None = None,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        schedule_decay: float = 0.004,
        lazy_update: bool = False,
        **kwargs: Unpack[SettingsButRate],
    ) -> None:
        self.beta1, self.beta2 = decay_rate(beta1, "beta1"), decay_rate(beta2, "beta2")
        self.epsilon = at_least_zero(epsilon, "epsilon")
        self.schedule_decay = at_least_zero(schedule_decay, "schedule_decay")
        super().__init__(lazy_update, learning_rate=learning_rate, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight), zero_state(weight)

    def _rule(self, state: State) -> Rule:
        return update_rules.nadam

    def _numbers(self, index: Index) -> Numbers:
        steps = self._index_update_count[index]
        now, soon = (self.beta1 * (1 - 0.5 * 0.96 ** (step * self.schedule_decay)) for step in (steps, steps + 1))
        self.m_schedule *= now  # as in MXNet, all weights advance one product
        of_grad, of_mean = (1 - now) / (1 - self.m_schedule), soon / (1 - self.m_schedule * soon)
        total, correction = of_grad + of_mean, math.sqrt(1 - self.beta2**steps)
        rate = self._get_lr(index) * total * correction
        return rate, 1 - self.beta1, 1 - self.beta2, self.epsilon * correction, of_grad / total


@register
class FTML(Fused):
    """Follow the Moving Leader."""

    def __init__(
        self,
        beta1: float = 0.6,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        lazy_update: bool = False,
        **kwargs: Unpack[Settings],
    ) -> None:
        self.beta1, self.beta2 = decay_rate(beta1, "beta1"), decay_rate(beta2, "beta2")
        self.epsilon = at_least_zero(epsilon, "epsilon")
        super().__init__(lazy_update, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight), zero_state(weight), zero_state(weight)

    def _rule(self, state: State) -> Rule:
        return update_rules.ftml

    def _numbers(self, index: Index) -> Numbers:
        steps = self._index_update_count[index]
        correction = math.sqrt(1 - self.beta2**steps)
        rate = self._get_lr(index) * correction / (1 - self.beta1**steps)
        return rate, 1 - self.beta1, 1 - self.beta2, self.epsilon * correction, 0.0


@register
class Signum(Fused):
    """Steps by the sign of the momentum, or without any of the gradient. `wd_lh` is a decay outside the sign."""

    def __init__(
        self,
        learning_rate: float | None = None,
        momentum: float = 0.9,
        wd_lh: float = 0.0,
        lazy_update: bool = False,
        **kwargs: Unpack[SettingsButRate],
    ) -> None:
        self.momentum, self.wd_lh = decay_rate(momentum, "momentum"), at_least_zero(wd_lh, "wd_lh")
        super().__init__(lazy_update, learning_rate=learning_rate, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight) if self.momentum else None

    def _upgraded(self, state: Any) -> Any:
        return super()._upgraded(state[0] if type(state) is tuple and len(state) == 1 else state)

    def _rule(self, state: State) -> Rule:
        return update_rules.sign_sgd if state is None and not self.momentum else update_rules.signum

    def _numbers(self, index: Index) -> Numbers:
        return self._get_lr(index), 1 - self.momentum, self.wd_lh, 0.0, 0.0


@register
class DCASGD(Fused):
    """SGD with a term, weighted by `lamda`, that compensates for a gradient that is one step late."""

    def __init__(
        self, momentum: float = 0.0, lamda: float = 0.04, lazy_update: bool = False, **kwargs: Unpack[Settings]
    ) -> None:
        self.momentum, self.lamda = at_least_zero(momentum, "momentum"), at_least_zero(lamda, "lamda")
        super().__init__(lazy_update, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        """The momentum or None, and the weight before the last step."""
        return zero_state(weight) if self.momentum else None, copied_state(weight, state_dtype(weight))

    def _upgraded(self, state: Any) -> Any:
        return super()._upgraded((None, *state) if type(state) is tuple and len(state) == 1 else state)

    @staticmethod
    def _state_arrays(state: Any) -> Sequence[Tensor]:
        return [array for array in state_arrays(state) if array is not None]

    def _rule(self, state: State) -> Rule:
        is_plain = len(self._state_arrays(state)) < 2 and not self.momentum
        return update_rules.dcasgd if is_plain else update_rules.dcasgd_momentum

    def _numbers(self, index: Index) -> Numbers:
        return self._get_lr(index), self.momentum, self.lamda, 0.0, 0.0
