"""Callbacks for `Module.fit`. They log through the root logger, in the lines that MXNet's log parsers read."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from nbtensor.core.arguments import as_int
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.files import FilePath
from nbtensor.model import BatchEndParam, Params, only_saves, save_checkpoint
from nbtensor.symbol import Symbol

__all__ = [
    "LogValidationMetricsCallback", "ProgressBar", "Speedometer", "do_checkpoint", "log_train_metric",
    "module_checkpoint",
]  # fmt: skip


def _positive(value: int, what: str) -> int:
    if as_int(value, what) < 1:
        raise InvalidArgument(f"{what} must be at least 1, not {value}")
    return int(value)


def do_checkpoint(prefix: FilePath, period: int = 1) -> Callable[..., None]:
    """An epoch-end callback that saves a checkpoint every `period` epochs, numbered by the epochs completed."""
    period = max(1, as_int(period, "period"))

    def save(iter_no: int, sym: Symbol | None, arg: Params, aux: Params) -> None:
        if (iter_no + 1) % period == 0:
            save_checkpoint(prefix, iter_no + 1, sym, arg, aux)

    return only_saves(save)


def module_checkpoint(
    mod: Any, prefix: FilePath, period: int = 1, save_optimizer_states: bool = False
) -> Callable[..., None]:
    """`do_checkpoint` through `mod.save_checkpoint`, which can also save the optimizer's state."""
    period = max(1, as_int(period, "period"))

    def save(iter_no: int, sym: object = None, arg: object = None, aux: object = None) -> None:
        if (iter_no + 1) % period == 0:
            mod.save_checkpoint(prefix, iter_no + 1, save_optimizer_states=save_optimizer_states)

    return only_saves(save)


def log_train_metric(period: int, auto_reset: bool = False) -> Callable[[BatchEndParam], None]:
    """A batch-end callback that logs the training metric every `period` batches."""
    period = _positive(period, "period")

    def log(param: BatchEndParam) -> None:
        if param.nbatch % period == 0 and param.eval_metric is not None:
            for name, value in param.eval_metric.get_name_value():
                logging.info("Iter[%d] Batch[%d] Train-%s=%f", param.epoch, param.nbatch, name, value)
            if auto_reset:
                param.eval_metric.reset_local()

    return log


class Speedometer:
    """A batch-end callback that logs speed and metrics every `frequent` batches.

    With `auto_reset` each line covers the batches since the last one; the epoch's total is unaffected.
    """

    def __init__(self, batch_size: int, frequent: int = 50, auto_reset: bool = True) -> None:
        self.batch_size, self.frequent, self.auto_reset = batch_size, _positive(frequent, "frequent"), auto_reset
        self._timed_from, self._started, self._last_batch = 0, 0.0, math.inf

    def __call__(self, param: BatchEndParam) -> None:
        is_new_pass, self._last_batch = param.nbatch <= self._last_batch, param.nbatch
        if not is_new_pass:
            if param.nbatch % self.frequent:
                return
            self._log(param, time.perf_counter() - self._started)
        self._timed_from, self._started = param.nbatch, time.perf_counter()

    def _log(self, param: BatchEndParam, seconds: float) -> None:
        speed = (param.nbatch - self._timed_from) * self.batch_size / seconds if seconds else math.inf
        if param.eval_metric is None:
            logging.info("Iter[%d] Batch [%d]\tSpeed: %.2f samples/sec", param.epoch, param.nbatch, speed)
            return
        values = "".join(f"\t{name}={value:f}" for name, value in param.eval_metric.get_name_value())
        first = param.nbatch - self.frequent if self.auto_reset else 0
        logging.info(
            "Epoch[%d] Batch [%d-%d]\tSpeed: %.2f samples/sec%s", param.epoch, first, param.nbatch, speed, values
        )
        if self.auto_reset:
            param.eval_metric.reset_local()


class ProgressBar:
    """A batch-end callback that logs a bar of `length` characters, which is full at batch `total`."""

    def __init__(self, total: int, length: int = 80) -> None:
        if not total > 0:
            raise InvalidArgument(f"total must be positive, not {total}")
        self.total, self.bar_len = total, _positive(length, "length")

    def __call__(self, param: BatchEndParam) -> None:
        bar = "=" * round(self.bar_len * param.nbatch / self.total)
        logging.info("[%s] %d%%\r", bar.ljust(self.bar_len, "-"), math.ceil(100 * param.nbatch / self.total))


class LogValidationMetricsCallback:
    """An evaluation-end callback that logs the validation metrics."""

    def __call__(self, param: BatchEndParam) -> None:
        for name, value in param.eval_metric.get_name_value() if param.eval_metric else ():
            logging.info("Epoch[%d] Validation-%s=%f", param.epoch, name, value)
