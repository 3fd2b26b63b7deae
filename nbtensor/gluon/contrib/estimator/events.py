"""The events of a training loop. A handler inherits from the class of each event that it wants."""

from collections.abc import Sequence
from typing import Any, ClassVar

from nbtensor.core.errors import WrongType


class WrongSetting(WrongType, ValueError):
    """An Estimator or a handler got the wrong kind of object. MXNet programs catch this as a ValueError."""


class EventHandler:
    """Handlers run in order of their `priority` attribute, which defaults to 0."""

    # The attributes that a checkpoint keeps for a resumed run. Their values must be plain JSON.
    saved_attributes: ClassVar[tuple[str, ...]] = ()


Handlers = EventHandler | Sequence[EventHandler] | None


class TrainBegin(EventHandler):
    """Is told when `fit` starts."""

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        """Called before the first epoch."""


class TrainEnd(EventHandler):
    """Is told when `fit` ends."""

    def train_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        """Called after the last epoch."""


class EpochBegin(EventHandler):
    """Is told when an epoch starts."""

    def epoch_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        """Called before an epoch's first batch is read."""


class EpochEnd(EventHandler):
    """Is told when an epoch ends."""

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool | None:
        """Called after an epoch's last batch. A true result stops training."""
        return False


class BatchBegin(EventHandler):
    """Is told when a batch starts."""

    def batch_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        """Called with the keyword `batch`."""


class BatchEnd(EventHandler):
    """Is told when a batch ends."""

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool | None:
        """Called with `batch`, and `pred`, `label` and `loss` as lists by context. A true result stops training."""
        return False
