"""The optimizers whose step is one fused kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from nbtensor.core.arguments import as_bool
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import local
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan, plan_for
from nbtensor.core.spec import DENSE
from nbtensor.core.writes import check_writable, note_write
from nbtensor.operators.elementwise.pointwise import Rule
from nbtensor.operators.updates import _UpdateInPlace
from nbtensor.optimizer.base import Index, LazyOptimizer, at_least_zero, check_pair, decay_rate, register, zero_state
from nbtensor_ops import update_rules

if TYPE_CHECKING:
    from nbtensor.optimizer.settings import Settings, SettingsButRate

# The state of a built-in optimizer.
State = Tensor | tuple[Tensor, ...] | list[Tensor] | None
Constants = tuple[float, float, float, float]


@functools.cache
def _step_operator(rule: Rule, lazy: bool | None, state_count: int) -> Op:
    """The step without its hyperparameters, which go straight to the plan: building an Op costs more than a step."""
    name = next(name for name, value in vars(update_rules).items() if value is rule)
    needed = 1 if rule is update_rules.row_adagrad else update_rules.STATE_COUNTS[rule]
    if state_count != needed:
        raise InvalidArgument(
            f"a step of {name} needs {needed} state arrays, but got {state_count}; "
            "the state was made by another optimizer, or with other settings"
        )
    states = ("state",) * state_count
    return _UpdateInPlace(name=f"the {name} step", rule=rule, state_names=states, lazy=lazy, hyper=(), options={})


def state_arrays(state: Any) -> Sequence[Tensor]:
    """A state of no, one or several arrays as a sequence."""
    return () if state is None else state if type(state) is tuple or type(state) is list else (state,)


class _Fused(LazyOptimizer):
    def _rule(self, state: State) -> tuple[Rule, Constants]:
        """The rule to apply, and its own hyperparameters in the order of `update_rules`."""
        raise NotImplementedError

    def _rate(self, index: Index) -> float:
        return self._get_lr(index)

    def _plan(self, rule: Rule, weight: Tensor, grad: Tensor, states: Sequence[Tensor]) -> Plan:
        try:
            specs = [weight._spec, grad._spec]
            for array in states:
                specs.append(array._spec)
        except AttributeError:
            check_pair(weight, grad)
            raise InvalidArgument("the state must be what create_state returned for this weight") from None
        return plan_for(_step_operator(rule, self.lazy_update, len(states)), specs)

    def _check(self, weight: Tensor, grad: Tensor, state: Any) -> None:
        if type(self).update is _Fused.update:  # a subclass may keep any state
            self._plan(self._rule(state)[0], weight, grad, state_arrays(state))

    def update(self, index: Index, weight: Tensor, grad: Tensor, state: Any) -> None:
        """Step `weight` and `state` in place. The step is never recorded."""
        rule, constants = self._rule(state)
        states = state_arrays(state)
        plan = self._plan(rule, weight, grad, states)
        if local.mode.builder is not None:
            check_writable(weight)
        self._update_count(index)
        clip = -1.0 if self.clip_gradient is None else self.clip_gradient
        hyper = (self._rate(index), self._get_wd(index), self.rescale_grad, clip, *constants)
        buffers = [weight._data, grad._data]
        rows = None if grad._spec.stype == DENSE or not self._is_lazy(weight, grad) else grad._data.indices
        note_write(weight, rows)
        for array in states:
            note_write(array, rows)
            buffers.append(array._data)
        plan.run(*buffers, hyper)


@register
class SGD(_Fused):
    """Gradient descent, with `momentum` if that is not 0. Lazy by default."""

    _with_momentum: Rule = staticmethod(update_rules.sgd_momentum)

    def __init__(self, momentum: float = 0.0, lazy_update: bool = True, **kwargs: Unpack[Settings]) -> None:
        self.momentum = at_least_zero(momentum, "momentum")
        super().__init__(lazy_update, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight) if self.momentum else None

    def _rule(self, state: State) -> tuple[Rule, Constants]:
        is_plain = state is None and not self.momentum
        return update_rules.sgd if is_plain else self._with_momentum, (self.momentum, 0.0, 0.0, 0.0)


@register
class NAG(SGD):
    """SGD with Nesterov's momentum. By default it is lazy only without momentum, as in MXNet."""

    _with_momentum = staticmethod(update_rules.nesterov)

    def __init__(self, momentum: float = 0.0, lazy_update: bool | None = None, **kwargs: Unpack[Settings]) -> None:
        super().__init__(momentum, not momentum if lazy_update is None else lazy_update, **kwargs)


@register
class Adam(_Fused):
    """Adam. Lazy by default; the bias correction counts the steps of the weight, not of the row."""

    def __init__(
        self,
        learning_rate: float = 0.001,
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

    def _rule(self, state: State) -> tuple[Rule, Constants]:
        return update_rules.adam, (1 - self.beta1, 1 - self.beta2, self.epsilon, 0.0)

    def _rate(self, index: Index) -> float:
        steps = self._index_update_count[index]
        return self._get_lr(index) * math.sqrt(1 - self.beta2**steps) / (1 - self.beta1**steps)


@register
class AdaGrad(_Fused):
    """Divides each element's rate by the root of `eps` plus its summed squared gradients. Lazy by default."""

    def __init__(self, eps: float = 1e-7, lazy_update: bool = True, **kwargs: Unpack[Settings]) -> None:
        self.float_stable_eps = at_least_zero(eps, "eps")
        super().__init__(lazy_update, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight)

    def _rule(self, state: State) -> tuple[Rule, Constants]:
        return update_rules.adagrad, (self.float_stable_eps, 0.0, 0.0, 0.0)


@register
class GroupAdaGrad(AdaGrad):
    """AdaGrad with one number of state for each row, which sums the row's mean squared gradient. Lazy by default."""

    def __init__(self, eps: float = 1e-5, lazy_update: bool = True, **kwargs: Unpack[Settings]) -> None:
        super().__init__(eps, lazy_update, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight, (*weight.shape[:1], 1))

    def _rule(self, state: State) -> tuple[Rule, Constants]:
        return update_rules.row_adagrad, (self.float_stable_eps, 0.0, 0.0, 0.0)


@register
class Ftrl(_Fused):
    """FTRL-Proximal, whose L1 penalty `lamda1` makes weights exactly 0. By default lazy for a row_sparse weight."""

    def __init__(
        self,
        lamda1: float = 0.01,
        learning_rate: float | None = None,
        beta: float = 1,
        lazy_update: bool | None = None,
        **kwargs: Unpack[SettingsButRate],
    ) -> None:
        self.lamda1, self.beta = at_least_zero(lamda1, "lamda1"), at_least_zero(beta, "beta")
        if learning_rate is None and kwargs.get("lr_scheduler") is None:
            learning_rate = 0.1  # unlike Adam's, this default leaves a scheduler's base_lr alone
        super().__init__(lazy_update, learning_rate=learning_rate, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight), zero_state(weight)

    def _rule(self, state: State) -> tuple[Rule, Constants]:
        return update_rules.ftrl, (self.lamda1, self.beta, 0.0, 0.0)


@register
class RMSProp(_Fused):
    """RMSProp with decay `gamma1`. If `centered`, it divides by the deviation and has momentum `gamma2`."""

    def __init__(
        self,
        learning_rate: float = 0.001,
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

    def _rule(self, state: State) -> tuple[Rule, Constants]:
        rule = update_rules.rmsprop_centered if self.centered else update_rules.rmsprop
        return rule, (self.gamma1, self.epsilon, self.clip_weights or -1.0, self.gamma2)


@register
class AdaDelta(_Fused):
    """AdaDelta with decay `rho`. Its steps do not depend on the learning rate."""

    def __init__(
        self, rho: float = 0.9, epsilon: float = 1e-5, lazy_update: bool = False, **kwargs: Unpack[Settings]
    ) -> None:
        self.rho, self.epsilon = decay_rate(rho, "rho"), at_least_zero(epsilon, "epsilon")
        super().__init__(lazy_update, **kwargs)

    def create_state(self, index: Index, weight: Tensor) -> Any:
        return zero_state(weight), zero_state(weight)

    def _rule(self, state: State) -> tuple[Rule, Constants]:
        return update_rules.adadelta, (self.rho, self.epsilon, 0.0, 0.0)
