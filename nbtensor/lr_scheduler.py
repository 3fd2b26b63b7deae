"""Learning rates as functions of the number of updates."""

import itertools
import logging
import math
from collections.abc import Sequence

from nbtensor.core.arguments import as_choice, as_float, as_int, as_items, as_number
from nbtensor.core.errors import InvalidArgument, WrongType

__all__ = ["CosineScheduler", "FactorScheduler", "LRScheduler", "MultiFactorScheduler", "PolyScheduler"]


def _checked_factor(factor: float) -> float:
    if not 0 <= as_float(factor, "factor") <= 1:
        raise InvalidArgument(f"factor must be from 0 to 1, so that the rate falls, but is {factor}")
    return float(factor)


class LRScheduler:
    """The base of schedules. A subclass defines `__call__(num_update)`.

    The first `warmup_steps` updates rise from `warmup_begin_lr` to `base_lr`, or in the mode `constant` stay there.
    """

    def __init__(
        self, base_lr: float = 0.01, warmup_steps: int = 0, warmup_begin_lr: float = 0, warmup_mode: str = "linear"
    ) -> None:
        self.base_lr = self.warmup_final_lr = as_float(base_lr, "base_lr")
        self.warmup_steps = as_int(warmup_steps, "warmup_steps")
        self.warmup_begin_lr = as_float(warmup_begin_lr, "warmup_begin_lr")
        self.warmup_mode = as_choice(warmup_mode, "warmup_mode", ("linear", "constant"))
        if self.warmup_steps < 0:
            raise InvalidArgument(f"warmup_steps must not be negative, but is {warmup_steps}")
        if warmup_begin_lr > base_lr:
            raise InvalidArgument(f"warmup_begin_lr ({warmup_begin_lr}) must not exceed base_lr ({base_lr})")

    def get_warmup_lr(self, num_update: int) -> float:
        """The rate of an update before `warmup_steps`."""
        if num_update >= self.warmup_steps:
            raise InvalidArgument(f"update {num_update} is past the {self.warmup_steps} steps of warm-up")
        if self.warmup_mode == "constant":
            return self.warmup_begin_lr
        return self.warmup_begin_lr + (self.warmup_final_lr - self.warmup_begin_lr) * num_update / self.warmup_steps

    def __call__(self, num_update: int) -> float:
        """The rate for update number `num_update`, which counts from 1 and must never fall."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__")


class FactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after every `step` updates, down to `stop_factor_lr`."""

    def __init__(
        self,
        step: int,
        factor: float = 1,
        stop_factor_lr: float = 1e-8,
        base_lr: float = 0.01,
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

    def __call__(self, num_update: int) -> float:
        if num_update < self.warmup_steps:
            return self.get_warmup_lr(num_update)
        while num_update > self.count + self.step:
            self.count += self.step
            self.base_lr = max(self.base_lr * self.factor, self.stop_factor_lr)
            logging.getLogger(__name__).info("Update[%d]: the learning rate is now %.5e", num_update, self.base_lr)
        return self.base_lr


class MultiFactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after each update number in the rising list `step`."""

    def __init__(
        self,
        step: Sequence[int],
        factor: float = 1,
        base_lr: float = 0.01,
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

    def __call__(self, num_update: int) -> float:
        if num_update < self.warmup_steps:
            return self.get_warmup_lr(num_update)
        while self.cur_step_ind < len(self.step) and num_update > self.step[self.cur_step_ind]:
            self.count = self.step[self.cur_step_ind]
            self.cur_step_ind += 1
            self.base_lr *= self.factor
            logging.getLogger(__name__).info("Update[%d]: the learning rate is now %.5e", num_update, self.base_lr)
        return self.base_lr


class _Descent(LRScheduler):
    """Falls along a curve from the `base_lr` that it was made with to `final_lr` at `max_update`."""

    def __init__(
        self,
        max_update: int,
        base_lr: float = 0.01,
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
        base_lr: float = 0.01,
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
