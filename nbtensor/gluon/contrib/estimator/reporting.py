"""The handlers that report on training: the log and the progress bar."""

import math
import sys
import time
from typing import Any, TextIO

from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.contrib.estimator.events import BatchBegin, BatchEnd, EpochBegin, EpochEnd, TrainEnd
from nbtensor.gluon.contrib.estimator.handlers import Counting, metric_list


def _values(metrics: list[Any]) -> str:
    return ", ".join(f"{name}: {value:.4f}" for item in metrics for name, value in item.get_name_value())


class LoggingHandler(Counting, TrainEnd, EpochBegin, BatchBegin):
    """Logs `metrics` to `estimator.logger` after each epoch, and every `log_interval` batches if that is a number."""

    saved_attributes = (*Counting.saved_attributes, "batch_index", "processed_samples")

    def __init__(self, log_interval: int | str = "epoch", metrics: Any = None, priority: float = math.inf) -> None:
        if log_interval != "epoch" and not (isinstance(log_interval, int) and log_interval > 0):
            raise InvalidArgument(f"log_interval must be 'epoch' or a positive number of batches, not {log_interval!r}")
        self.log_interval, self.metrics, self.priority = log_interval, metric_list(metrics), priority
        self.batch_index = self.processed_samples = 0
        self._train_start = self._epoch_start = self._interval_start = time.perf_counter()

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        super().train_begin(estimator)
        self._train_start, self.batch_index, self.processed_samples = time.perf_counter(), 0, 0
        length = f"{estimator.max_epoch} epochs" if estimator.max_epoch else f"{estimator.max_batch} batches"
        estimator.logger.info("Training for %s with %s", length, type(estimator.trainer.optimizer).__name__)

    def train_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        seconds = time.perf_counter() - self._train_start
        estimator.logger.info("Trained %d epochs in %.1fs. %s", self.current_epoch, seconds, _values(self.metrics))

    def epoch_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._epoch_start = self._interval_start = time.perf_counter()

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        seconds, rate = time.perf_counter() - self._epoch_start, estimator.trainer.learning_rate
        line = "[Epoch %d] Finished in %.3fs at learning rate %g, %s"
        estimator.logger.info(line, self.current_epoch, seconds, rate, _values(self.metrics))
        super().epoch_end(estimator)
        self.batch_index = 0

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        super().batch_end(estimator)
        if isinstance(self.log_interval, int):
            self.processed_samples += sum(len(loss) for loss in kwargs["loss"])
            if self.batch_index % self.log_interval == 0:
                now = time.perf_counter()
                place = f"[Epoch {self.current_epoch}][Batch {self.batch_index}][Samples {self.processed_samples}]"
                estimator.logger.info(
                    "%s time/interval: %.3fs %s", place, now - self._interval_start, _values(self.metrics)
                )
                self._interval_start = now
        self.batch_index += 1


class ProgressBarHandler(EpochBegin, BatchEnd, EpochEnd, TrainEnd):
    """Redraws one line of `stream`, by default stderr, with the epoch's progress and training metrics.

    `fit` adds one by itself when stderr is a terminal.
    """

    priority = -500  # after the metrics have been updated

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream
        self._bar: Any = None

    def _clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def epoch_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._clear()  # an error may have ended the last `fit`

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        run = estimator._run
        if run.batch == run.length:
            self._clear()  # validation logs next
        elif self._bar is not None:
            self._bar.update()
        else:
            from nbtensor.gluon.contrib.estimator.epoch_bar import EpochBar

            metrics, stream = estimator.train_metrics, self._stream or sys.stderr
            self._bar = EpochBar(run.epoch, run.batch, run.length, lambda: _values(metrics), stream)

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._clear()

    def train_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._clear()
