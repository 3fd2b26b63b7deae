"""The handlers that steer training: updates, metrics, validation and stopping."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from nbtensor import metric
from nbtensor.core.arguments import as_float
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.contrib.estimator.directions import direction
from nbtensor.gluon.contrib.estimator.events import (
    BatchEnd,
    EpochBegin,
    EpochEnd,
    Handlers,
    TrainBegin,
    TrainEnd,
    WrongSetting,
)
from nbtensor.gluon.data.sampler import at_least
from nbtensor.metric import EvalMetric

Metrics = EvalMetric | Sequence["Metrics"] | None


def metric_list(metrics: Metrics) -> list[EvalMetric]:
    """None, a metric or a list of them as a flat list."""
    if isinstance(metrics, metric.CompositeEvalMetric):
        metrics = metrics.metrics
    if isinstance(metrics, list | tuple):
        return [part for item in metrics for part in metric_list(item)]
    if metrics is not None and not isinstance(metrics, EvalMetric):
        raise WrongSetting(f"expected an EvalMetric or a list of them, not {metrics!r}")
    return [] if metrics is None else [metrics]


def period(value: int | None, what: str) -> int | None:
    """A number of epochs or batches; None or 0 means never."""
    return None if value is None else at_least(0, value, what) or None


def is_due(count: int, every: int | None) -> bool:
    """Whether a period ends at `count`."""
    return bool(every and count % every == 0)


def monitored_value(monitor: EvalMetric, estimator: Any) -> float:
    """The value of `monitor`, with a warning if it has none."""
    name, value = monitor.get()
    if math.isnan(value):
        estimator.logger.warning("The monitored metric %r is NaN: it was not updated, or training diverged", name)
    return float(value)


class Counting(TrainBegin, BatchEnd, EpochEnd):
    """Counts the epochs and batches that `fit` has completed."""

    saved_attributes: ClassVar[tuple[str, ...]] = ("current_epoch", "current_batch")
    current_epoch = current_batch = 0

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self.current_epoch = self.current_batch = 0

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool | None:
        self.current_batch += 1
        return False

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool | None:
        self.current_epoch += 1
        return False


class StoppingHandler(Counting):
    """Stops training after `max_epoch` epochs or `max_batch` batches."""

    def __init__(self, max_epoch: int | None = None, max_batch: int | None = None) -> None:
        self.max_epoch, self.max_batch = period(max_epoch, "max_epoch"), period(max_batch, "max_batch")

    @property
    def stop_training(self) -> bool:
        """Whether a limit has been reached."""
        return self.current_epoch >= (self.max_epoch or math.inf) or self.current_batch >= (self.max_batch or math.inf)

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool:
        super().batch_end(estimator)
        return self.stop_training

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool:
        super().epoch_end(estimator)
        return self.stop_training


class GradientUpdateHandler(BatchEnd):
    """Steps the trainer after each batch. A subclass replaces it, to accumulate or clip gradients."""

    def __init__(self, priority: float = -2000) -> None:
        self.priority = priority

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        losses = kwargs["loss"]
        estimator.trainer.step(sum(loss.shape[0] for loss in (losses if isinstance(losses, list) else [losses])))


class MetricHandler(EpochBegin, BatchEnd):
    """Resets `metrics` for each epoch and updates them after each batch. A `metric.Loss` gets the loss."""

    def __init__(self, metrics: Metrics, priority: float = -1000) -> None:
        self.metrics, self.priority = metric_list(metrics), priority

    def epoch_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        for item in self.metrics:
            item.reset()

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        for item in self.metrics:
            if isinstance(item, metric.Loss):
                item.update(0, kwargs["loss"])
            else:
                item.update(kwargs["label"], kwargs["pred"])


class ValidationHandler(Counting):
    """Calls `eval_fn`, such as `estimator.evaluate`, every `epoch_period` epochs and `batch_period` batches."""

    def __init__(
        self,
        val_data: Iterable[object],
        eval_fn: Callable[..., object],
        epoch_period: int | None = 1,
        batch_period: int | None = None,
        priority: float = -1000,
        event_handlers: Handlers = None,
    ) -> None:
        self.val_data, self.eval_fn, self.priority, self.event_handlers = val_data, eval_fn, priority, event_handlers
        self.epoch_period = period(epoch_period, "epoch_period")
        self.batch_period = period(batch_period, "batch_period")

    def _validate(self, estimator: Any) -> None:
        self.eval_fn(val_data=self.val_data, batch_axis=estimator.batch_axis, event_handlers=self.event_handlers)

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        super().batch_end(estimator)
        if is_due(self.current_batch, self.batch_period):
            self._validate(estimator)

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        super().epoch_end(estimator)
        if is_due(self.current_epoch, self.epoch_period):
            self._validate(estimator)


class EarlyStoppingHandler(TrainBegin, EpochEnd, TrainEnd):
    """Stops training once the metric `monitor` has gone `patience` epochs, and at least one, without improving.

    An improvement beats the best value so far, at first `baseline`, by more than `min_delta`.
    `mode` is `min`, `max`, or `auto` to tell from the metric's class or name.
    """

    saved_attributes = ("best", "wait", "current_epoch", "stopped_epoch", "stop_training")

    def __init__(
        self,
        monitor: EvalMetric,
        min_delta: float = 0,
        patience: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
    ) -> None:
        self._sign = direction(monitor, mode)
        if not as_float(min_delta, "min_delta") >= 0:
            raise InvalidArgument(f"min_delta must not be negative, but is {min_delta}")
        self.monitor, self.min_delta, self.patience = monitor, min_delta, at_least(0, patience, "patience")
        self.baseline = None if baseline is None else as_float(baseline, "baseline")
        self.train_begin(None)

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self.best = -self._sign * math.inf if self.baseline is None else self.baseline
        self.wait = self.current_epoch = self.stopped_epoch = 0
        self.stop_training = False

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool:
        value = monitored_value(self.monitor, estimator)
        if self._sign * (value - self.best) > self.min_delta:
            self.best, self.wait = value, 0
        elif self.monitor.num_inst or not math.isnan(value):  # a metric that has not been measured yet does not count
            self.wait += 1
            if self.wait >= self.patience:
                self.stopped_epoch, self.stop_training = self.current_epoch, True
        self.current_epoch += 1
        return self.stop_training

    def train_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        if self.stop_training:
            estimator.logger.info("[Epoch %d] Stopped early: %s did not improve", self.stopped_epoch, self.monitor.name)
