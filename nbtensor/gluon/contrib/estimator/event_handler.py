"""The handlers, under the module name that MXNet programs import them from."""

from nbtensor.gluon.contrib.estimator.checkpoints import CheckpointHandler
from nbtensor.gluon.contrib.estimator.events import (
    BatchBegin,
    BatchEnd,
    EpochBegin,
    EpochEnd,
    EventHandler,
    TrainBegin,
    TrainEnd,
)
from nbtensor.gluon.contrib.estimator.handlers import (
    EarlyStoppingHandler,
    GradientUpdateHandler,
    MetricHandler,
    StoppingHandler,
    ValidationHandler,
)
from nbtensor.gluon.contrib.estimator.reporting import LoggingHandler, ProgressBarHandler

__all__ = [
    "BatchBegin", "BatchEnd", "CheckpointHandler", "EarlyStoppingHandler", "EpochBegin", "EpochEnd",
    "EventHandler", "GradientUpdateHandler", "LoggingHandler", "MetricHandler", "ProgressBarHandler",
    "StoppingHandler", "TrainBegin", "TrainEnd", "ValidationHandler",
]  # fmt: skip
