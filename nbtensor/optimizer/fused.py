"""The optimizers whose step is one fused kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from nbtensor.core.arguments import as_bool
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import local
from nbtensor.core.plan import Plan, plan_for
from nbtensor.core.spec import DENSE
from nbtensor.core.writes import check_writable, note_write
from nbtensor.operators.elementwise.pointwise import Rule
from nbtensor.optimizer.base import Index, LazyOptimizer, at_least_zero, check_pair, decay_rate, register, zero_state
from nbtensor.optimizer.room import Room
from nbtensor.optimizer.rules import state_arrays, step_operator, stores_every_row
from nbtensor_ops import update_rules

if TYPE_CHECKING:
    from nbtensor.optimizer.settings import Settings, SettingsButRate

# The state of a built-in optimizer.
State = Tensor | tuple[Tensor, ...] | list[Tensor] | None
# The rate, and then a rule's own hyperparameters in the order of `update_rules`.
Numbers = tuple[float, float, float, float, float]


class Fused(LazyOptimizer):
    """An optimizer that applies one of `update_rules`."""

    _state_arrays = staticmethod(state_arrays)

    def _rule(self, state: State) -> Rule:
        raise NotImplementedError

    def _numbers(self, index: Index) -> Numbers:
        """Called once for each step, after it has been counted."""
        raise NotImplementedError

    def _plan(self, rule: Rule, weight: Tensor, grad: Tensor, states: Sequence[Tensor]) -> Plan:
        try:
            specs = [weight._spec, grad._spec]
            for array in states:
                specs.append(array._spec)
        except AttributeError:
            check_pair(weight, grad)
            raise InvalidArgument("the state must be what create_state returned for this weight") from None
        return plan_for(step_operator(rule, self.lazy_update, len(states)), specs)

    @property
    def _has_own_update(self) -> bool:
        """A subclass that does may keep any state."""
        return type(self).update is not Fused.update

    def _upgraded(self, state: Any) -> Any:
        return state if self._has_own_update else super()._upgraded(state)

    def _check(self, weight: Tensor, grad: Tensor, state: Any) -> None:
        if not self._has_own_update:
            self._plan(self._rule(state), weight, grad, self._state_arrays(state))

    def _may_allocate(self, weight: Tensor, grad: Tensor, state: Any) -> bool:
        if self._has_own_update:
            return False
        is_direct = grad.stype == DENSE or self._is_lazy(weight, grad)
        return not (is_direct and all(map(stores_every_row, (weight, *self._state_arrays(state)))))

    def _make_room(self, weight: Tensor, grad: Tensor, state: Any) -> Room:
        if self._has_own_update:
            return Room(weight.ctx)
        return Room(weight.ctx, self._prepare_tables(weight, grad, self._state_arrays(state)))

    def _count_step(self, index: Index, weight: Tensor, rescale_grad: float) -> tuple[float, ...]:
        """Count a step of one weight, and return the `STEP_NUMBERS` of `update_rules`."""
        self._update_count(index)
        rate, a, b, c, d = self._numbers(index)
        key = self._rounding_key(index, weight) if weight._spec.dtype.itemsize == 2 else 0
        return rate, self._get_wd(index), rescale_grad, self.clip_gradient or 0.0, a, b, c, d, key

    def update(self, index: Index, weight: Tensor, grad: Tensor, state: Any) -> None:
        """Step `weight` and `state` in place. The step is never recorded."""
        states = self._state_arrays(state)
        plan = self._plan(self._rule(state), weight, grad, states)
        if local.mode.builder is not None:
            check_writable(weight)
        hyper = self._count_step(index, weight, self.rescale_grad)
        buffers = [weight._data, grad._data]
        rows = None if grad._spec.stype == DENSE or not self._is_lazy(weight, grad) else grad._data.indices
        note_write(weight, rows)
        for array in states:
            note_write(array, rows)
            buffers.append(array._data)
        plan.run(*buffers, hyper)


@register
class SGD(Fused):
    """Gradient descent, with `momentum` if that is not 0. Lazy by default."""

    _with_momentum: Rule = staticmethod(update_rules.sgd_momentum)

    def __init__(self, momentum: float = 0.0, lazy_update: bool = True, **kwargs: Unpack[Settings]) -> None:
        self.momentum = at_least_zero(momentum, "momentum")
        super().__init__(lazy_update, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight) if self.momentum else None

    def _rule(self, state: State) -> Rule:
        is_plain = state is None and not self.momentum
        return update_rules.sgd if is_plain else self._with_momentum

    def _numbers(self, index: Index) -> Numbers:
        return self._get_lr(index), self.momentum, 0.0, 0.0, 0.0


@register
class NAG(SGD):
    """SGD with Nesterov's momentum. By default it is lazy only without momentum, as in MXNet."""

    _with_momentum = staticmethod(update_rules.nesterov)

    def __init__(self, momentum: float = 0.0, lazy_update: bool | None = None, **kwargs: Unpack[Settings]) -> None:
        super().__init__(momentum, not momentum if lazy_update is None else lazy_update, **kwargs)


@register
class Adam(Fused):
    """Adam, by default lazy and at the rate 0.001. The bias correction counts the weight's steps, not the row's."""

    _default_rate = 0.001

    def __init__(
        self,
        learning_rate: float | None = None,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        lazy_update: bool = True,
        **kwargs: Unpack[SettingsButRate],
    ) -> None:
        self.beta1, self.beta2 = decay_rate(beta1, "beta1"), decay_rate(beta2, "beta2")
        self.epsilon = at_least_zero(epsilon, "epsilon")
        super().__init__(lazy_update, learning_rate=learning_rate, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight), zero_state(weight)

    def _rule(self, state: State) -> Rule:
        return update_rules.adam

    def _numbers(self, index: Index) -> Numbers:
        steps = self._index_update_count[index]
        rate = self._get_lr(index) * math.sqrt(1 - self.beta2**steps) / (1 - self.beta1**steps)
        return rate, 1 - self.beta1, 1 - self.beta2, self.epsilon, 0.0


@register
class AdamW(Adam):
    """Adam whose decay shrinks the weight by `learning_rate * wd`, outside the averages. `wd` is 0.01 by default.

    As in PyTorch, `epsilon` is added after the bias correction.
    """

    def __init__(
        self,
        learning_rate: float | None = None,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        lazy_update: bool = True,
        **kwargs: Unpack[SettingsButRate],
    ) -> None:
        kwargs.setdefault("wd", 0.01)
        super().__init__(learning_rate, beta1, beta2, epsilon, lazy_update, **kwargs)

    def _rule(self, state: State) -> Rule:
        return update_rules.adamw

    def _numbers(self, index: Index) -> Numbers:
        steps = self._index_update_count[index]
        first, second = 1 - self.beta1**steps, math.sqrt(1 - self.beta2**steps)
        return self._get_lr(index), 1 - self.beta1, 1 - self.beta2, self.epsilon * second, second / first


@register
class AdaGrad(Fused):
    """Divides each element's rate by the root of `eps` plus its summed squared gradients. Lazy by default."""

    def __init__(self, eps: float = 1e-7, lazy_update: bool = True, **kwargs: Unpack[Settings]) -> None:
        self.float_stable_eps = at_least_zero(eps, "eps")
        super().__init__(lazy_update, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight)

    def _rule(self, state: State) -> Rule:
        return update_rules.adagrad

    def _numbers(self, index: Index) -> Numbers:
        return self._get_lr(index), self.float_stable_eps, 0.0, 0.0, 0.0


@register
class GroupAdaGrad(AdaGrad):
    """AdaGrad with one number of state for each row, which sums the row's mean squared gradient. Lazy by default."""

    def __init__(self, eps: float = 1e-5, lazy_update: bool = True, **kwargs: Unpack[Settings]) -> None:
        super().__init__(eps, lazy_update, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight, (*weight.shape[:1], 1))

    def _rule(self, state: State) -> Rule:
        return update_rules.row_adagrad


@register
class Ftrl(Fused):
    """FTRL-Proximal, whose L1 penalty `lamda1` makes weights exactly 0. By default lazy for a row_sparse weight.

    The default rate is 0.1.
    """

    _default_rate = 0.1

    def __init__(
        self,
        lamda1: float = 0.01,
        learning_rate: float | None = None,
        beta: float = 1,
        lazy_update: bool | None = None,
        **kwargs: Unpack[SettingsButRate],
    ) -> None:
        self.lamda1, self.beta = at_least_zero(lamda1, "lamda1"), at_least_zero(beta, "beta")
        super().__init__(lazy_update, learning_rate=learning_rate, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight), zero_state(weight)

    def _rule(self, state: State) -> Rule:
        return update_rules.ftrl

    def _numbers(self, index: Index) -> Numbers:
        return self._get_lr(index), self.lamda1, self.beta, 0.0, 0.0


@register
class RMSProp(Fused):
    """RMSProp with decay `gamma1`. If `centered`, it divides by the deviation and has momentum `gamma2`.

    The default rate is 0.001.
    """

    _default_rate = 0.001

    def __init__(
        self,
        learning_rate: float | None = None,
        gamma1: float = 0.9,
        gamma2: float = 0.9,
        epsilon: float = 1e-8,
        centered: bool = False,
        clip_weights: float | None = None,
        lazy_update: bool = False,
        **kwargs: Unpack[SettingsButRate],
    ) -> None:
        self.gamma1, self.gamma2 = decay_rate(gamma1, "gamma1"), at_least_zero(gamma2, "gamma2")
        self.epsilon, self.centered = at_least_zero(epsilon, "epsilon"), as_bool(centered, "centered")
        self.clip_weights = None if clip_weights is None else at_least_zero(clip_weights, "clip_weights")
        super().__init__(lazy_update, learning_rate=learning_rate, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return tuple(zero_state(weight) for _ in range(3 if self.centered else 1))

    def _rule(self, state: State) -> Rule:
        return update_rules.rmsprop_centered if self.centered else update_rules.rmsprop

    def _numbers(self, index: Index) -> Numbers:
        return self._get_lr(index), self.gamma1, self.epsilon, self.clip_weights or 0.0, self.gamma2


@register
class AdaDelta(Fused):
    """AdaDelta with decay `rho`. Its steps do not depend on the learning rate."""

    def __init__(
        self, rho: float = 0.9, epsilon: float = 1e-5, lazy_update: bool = False, **kwargs: Unpack[Settings]
    ) -> None:
        self.rho, self.epsilon = decay_rate(rho, "rho"), at_least_zero(epsilon, "epsilon")
        super().__init__(lazy_update, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight), zero_state(weight)

    def _rule(self, state: State) -> Rule:
        return update_rules.adadelta

    def _numbers(self, index: Index) -> Numbers:
        return self._get_lr(index), self.rho, self.epsilon, 0.0, 0.0
