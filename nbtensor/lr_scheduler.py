"""Learning rates as functions of the number of updates."""

import bisect
import copy
import inspect
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from nbtensor.core.arguments import as_choice, as_float, as_int, as_items, as_number
from nbtensor.core.errors import InvalidArgument, WrongType

__all__ = ["CosineScheduler", "FactorScheduler", "LRScheduler", "MultiFactorScheduler", "PolyScheduler"]

_DEFAULT_RATE = 0.01


def _checked_factor(factor: float) -> float:
    if not 0 <= as_float(factor, "factor") <= 1:
        raise InvalidArgument(f"factor must be from 0 to 1, so that the rate falls, but is {factor}")
    return float(factor)


class LRScheduler:
    """The base of schedules. A subclass defines `__call__(num_update)`.

    The first `warmup_steps` updates rise from `warmup_begin_lr` to `base_lr`, or in the mode `constant` stay there.
    Without a `base_lr`, the schedule starts from the optimizer's `learning_rate`.
    """

    base_lr = _DEFAULT_RATE
    warmup_steps = 0
    _has_own_rate = False
    _optimizer_rate: float | None = None  # the rate from which an optimizer follows this schedule

    def __init__(
        self,
        base_lr: float | None = None,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        self._has_own_rate = base_lr is not None
        self.base_lr = self.warmup_final_lr = _DEFAULT_RATE if base_lr is None else as_float(base_lr, "base_lr")
        self.warmup_steps = as_int(warmup_steps, "warmup_steps")
        self.warmup_begin_lr = as_float(warmup_begin_lr, "warmup_begin_lr")
        self.warmup_mode = as_choice(warmup_mode, "warmup_mode", ("linear", "constant"))
        if self.warmup_steps < 0:
            raise InvalidArgument(f"warmup_steps must not be negative, but is {warmup_steps}")
        self._check_warmup(self.base_lr)

    def _check_warmup(self, rate: float) -> None:
        if (begin := getattr(self, "warmup_begin_lr", -math.inf)) > rate:
            raise InvalidArgument(f"warmup_begin_lr ({begin}) must not exceed base_lr ({rate})")

    def _start_from(self, rate: float) -> None:
        """Begin the schedule again, as if it had been made with `rate`."""
        self._check_warmup(rate)
        self.base_lr = self.warmup_final_lr = rate

    def _for_optimizer(self, rate: float, is_given: bool) -> "LRScheduler":
        """See `starting_at`."""
        is_curve = isinstance(self, _Descent)
        has_rate = self._has_own_rate or self._optimizer_rate is not None or self.base_lr != _DEFAULT_RATE
        if not is_given and (has_rate or is_curve):  # as in MXNet, a curve's default comes before the optimizer's
            self._optimizer_rate = self._optimizer_rate or self.base_lr
            return self
        if self._has_own_rate and (is_curve or self.warmup_steps):
            if not math.isclose(rate, self.warmup_final_lr, rel_tol=1e-6):
                raise InvalidArgument(
                    f"the learning_rate is {rate}, but the base_lr of its lr_scheduler is {self.warmup_final_lr}; "
                    "give only one of them"
                )
            return self
        # A schedule that another optimizer follows from another rate must stay as it is.
        schedule = self if self._optimizer_rate in (None, rate) else copy.copy(self)
        schedule._start_from(rate)
        schedule._optimizer_rate = rate
        return schedule

    def get_warmup_lr(self, num_update: int) -> float:
        """The rate of an update before `warmup_steps`."""
        if num_update >= self.warmup_steps:
            raise InvalidArgument(f"update {num_update} is past the {self.warmup_steps} steps of warm-up")
        if self.warmup_mode == "constant":
            return self.warmup_begin_lr
        return self.warmup_begin_lr + (self.warmup_final_lr - self.warmup_begin_lr) * num_update / self.warmup_steps

    def __call__(self, num_update: int) -> float:
        """The rate for update number `num_update`, which counts from 1."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__")


class FactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after every `step` updates, down to `stop_factor_lr`."""

    _first_rate: float | None = None  # `base_lr` before the first decay

    def __init__(
        self,
        step: int,
        factor: float = 1,
        stop_factor_lr: float = 1e-8,
        base_lr: float | None = None,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        if not as_float(step, "step") >= 1:
            raise InvalidArgument(f"step must be at least 1, but is {step}")
        self.step, self.factor = as_number(step, "step"), _checked_factor(factor)
        self.count: float = 0
        self.stop_factor_lr = as_float(stop_factor_lr, "stop_factor_lr")

    def _start_from(self, rate: float) -> None:
        super()._start_from(rate)
        self.count = 0

    def __call__(self, num_update: int) -> float:
        if num_update < self.warmup_steps:
            return self.get_warmup_lr(num_update)
        if not self.count:
            self._first_rate = self.base_lr
        elif num_update <= self.count and self._first_rate is not None:  # for a Trainer that lags behind another
            decays = max(math.ceil(num_update / self.step) - 1, 0)
            return max(self._first_rate * self.factor**decays, self.stop_factor_lr) if decays else self._first_rate
        while num_update > self.count + self.step:
            self.count += self.step
            self.base_lr = max(self.base_lr * self.factor, self.stop_factor_lr)
            logging.getLogger(__name__).info("Update[%d]: the learning rate is now %.5e", num_update, self.base_lr)
        return self.base_lr


class MultiFactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after each update number in the rising list `step`."""

    _first_rate: float | None = None  # as in FactorScheduler

    def __init__(
        self,
        step: Sequence[int],
        factor: float = 1,
        base_lr: float | None = None,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        if not isinstance(step, list | tuple | range) and getattr(step, "ndim", 0) != 1:
            raise WrongType(f"step must be a list of update numbers, not {step!r}")
        steps = [as_number(number, "step") for number in as_items(step)]
        if not steps or steps[0] < 1 or any(later <= earlier for earlier, later in itertools.pairwise(steps)):
            raise InvalidArgument(f"step must be a rising list of numbers from 1 on, but is {step}")
        self.step, self.factor, self.cur_step_ind = steps, _checked_factor(factor), 0
        self.count: float = 0

    def _start_from(self, rate: float) -> None:
        super()._start_from(rate)
        self.count = self.cur_step_ind = 0

    def __call__(self, num_update: int) -> float:
        if num_update < self.warmup_steps:
            return self.get_warmup_lr(num_update)
        if not self.count:
            self._first_rate = self.base_lr
        elif num_update <= self.count and self._first_rate is not None:
            return self._first_rate * self.factor ** bisect.bisect_left(self.step, num_update)
        while self.cur_step_ind < len(self.step) and num_update > self.step[self.cur_step_ind]:
            self.count = self.step[self.cur_step_ind]
            self.cur_step_ind += 1
            self.base_lr *= self.factor
            logging.getLogger(__name__).info("Update[%d]: the learning rate is now %.5e", num_update, self.base_lr)
        return self.base_lr


class _Descent(LRScheduler):
    """Falls along a curve from `base_lr` to `final_lr` at `max_update`."""

    def __init__(
        self,
        max_update: int,
        base_lr: float | None = None,
        final_lr: float = 0,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        self.max_update, self.final_lr = as_int(max_update, "max_update"), as_float(final_lr, "final_lr")
        self.base_lr_orig, self.max_steps = self.base_lr, self.max_update - self.warmup_steps
        if self.max_steps < 1:
            raise InvalidArgument(f"max_update ({max_update}) must be more than warmup_steps ({warmup_steps})")

    def _start_from(self, rate: float) -> None:
        super()._start_from(rate)
        self.base_lr_orig = rate

    def _height(self, progress: float) -> float:
        raise NotImplementedError

    def __call__(self, num_update: int) -> float:
        if num_update < self.warmup_steps:
            return self.get_warmup_lr(num_update)
        progress = min((num_update - self.warmup_steps) / self.max_steps, 1)
        self.base_lr = self.final_lr + (self.base_lr_orig - self.final_lr) * self._height(progress)
        return self.base_lr


class PolyScheduler(_Descent):
    """Falls from `base_lr` to `final_lr` at `max_update`, as the share of updates left to the power `pwr`."""

    def __init__(
        self,
        max_update: int,
        base_lr: float | None = None,
        pwr: float = 2,
        final_lr: float = 0,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(max_update, base_lr, final_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        self.power = as_float(pwr, "pwr")

    def _height(self, progress: float) -> float:
        return (1 - progress) ** self.power


class CosineScheduler(_Descent):
    """Falls from `base_lr` to `final_lr` at `max_update`, along half a period of the cosine."""

    def _height(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


def starting_at(schedule: Any, rate: float, is_given: bool) -> Callable[[int], float]:
    """`schedule` for an optimizer with the learning rate `rate`, which unless it `is_given` yields to a `base_lr`."""
    if isinstance(schedule, LRScheduler):
        return schedule._for_optimizer(rate, is_given)
    if is_given:
        if inspect.isroutine(schedule) or not hasattr(schedule, "base_lr"):
            raise InvalidArgument(
                "learning_rate would have no effect, since the lr_scheduler has no base_lr and so decides the rate "
                "alone; leave learning_rate out"
            )
        schedule.base_lr = rate
    return schedule
