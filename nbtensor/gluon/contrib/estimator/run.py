"""One call of `fit`: its place in the data, and all besides weights that decides how it goes on."""

import collections
import itertools
import numbers
import random
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np

from nbtensor.core import random_keys
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.contrib.estimator.events import EventHandler
from nbtensor.metric import EvalMetric

State = dict[str, Any]


def _generator_states() -> State:
    version, words, spare = random.getstate()
    return {
        "nbtensor": random_keys.get_state(),
        "numpy": np.random.get_state(legacy=False),
        "python": [version, words, spare],
    }


def _restore_generators(states: State) -> None:
    version, words, spare = states["python"]
    random.setstate((version, tuple(words), spare))
    np.random.set_state(states["numpy"])
    random_keys.set_state(states["nbtensor"])


def _totals(metric: object) -> State:
    """The running sums of a metric, and of the counting objects that it holds."""
    totals: State = {}
    for name, value in vars(metric).items():
        if isinstance(value, numbers.Real):
            totals[name] = value
        elif isinstance(value, np.ndarray):
            totals[name] = value.tolist()
        elif type(value).__module__.startswith("nbtensor.metric"):
            totals[name] = _totals(value)
    return totals


def _restore_totals(metric: object, totals: State) -> None:
    for name, value in totals.items():
        if isinstance(value, dict):
            _restore_totals(getattr(metric, name), value)
        else:
            setattr(metric, name, np.array(value) if isinstance(value, list) else value)


class Run:
    """`epoch` epochs are complete, and `batch` batches of the next."""

    def __init__(self, data: Iterable[object], handlers: list[EventHandler], metrics: list[EvalMetric]) -> None:
        self.data, self.handlers, self.metrics = data, handlers, metrics
        self.epoch = self.batch = 0
        self.length: int | None = None
        self.is_stopping = False
        # Set on resuming: puts the whole checkpoint back again.
        self.reload: Callable[[], None] | None = None
        self._sampler: Any = getattr(data, "_batch_sampler", None)
        self._epoch_start: State = {}

    def _order_state(self) -> State:
        """What decides the next pass over the data."""
        return {"generators": _generator_states(), "left_over": list(getattr(self._sampler, "_left_over", ()))}

    def _restore_order(self, state: State) -> None:
        _restore_generators(state["generators"])
        if hasattr(self._sampler, "_left_over"):
            self._sampler._left_over = list(state["left_over"])

    def batches(self) -> Iterator[object]:
        """The rest of the epoch. A resumed one is read again from its start, to reach the same place."""
        if self.batch:
            self._restore_order(self._epoch_start)
        self._epoch_start = self._order_state()
        try:
            self.length = len(self.data) if isinstance(self.data, Sized) else None
        except (TypeError, NotImplementedError):  # a sampler need not know its length
            self.length = None
        batches = iter(self.data)
        if self.batch and self.reload is not None:
            if sum(1 for _ in itertools.islice(batches, self.batch)) < self.batch:
                raise InvalidArgument(f"the checkpoint is {self.batch} batches into an epoch, but train_data has fewer")
            self.reload()
        for batch in batches:
            self.batch += 1
            yield batch
        if not self.batch:
            raise InvalidArgument(
                "train_data gave no batches; it must start again for each epoch, as a DataLoader does"
            )

    def _stateful(self) -> Iterator[tuple[str, EventHandler]]:
        seen: collections.Counter[str] = collections.Counter()
        for kind, item in [(type(handler).__name__, handler) for handler in self.handlers]:
            seen[kind] += 1
            yield f"{kind}{seen[kind]}", item

    def state(self) -> State:
        """Everything that `restore` needs."""
        handlers = {
            key: {name: getattr(handler, name) for name in getattr(handler, "saved_attributes", ())}
            for key, handler in self._stateful()
        }
        return {
            **{"epoch": self.epoch, "batch": self.batch, "epoch_start": self._epoch_start if self.batch else {}},
            **{"order": self._order_state(), "handlers": handlers},
            "metrics": {metric.name: _totals(metric) for metric in self.metrics},
        }

    def restore(self, state: State) -> None:
        """Go back to what `state` returned. Handlers and metrics that were not in that run start afresh."""
        self.epoch, self.batch, self._epoch_start = state["epoch"], state["batch"], state["epoch_start"]
        self._restore_order(state["order"])
        for key, handler in self._stateful():
            saved = state["handlers"].get(key, {})
            for name in saved.keys() & set(getattr(handler, "saved_attributes", ())):
                setattr(handler, name, saved[name])
        for metric in self.metrics:
            _restore_totals(metric, state["metrics"].get(metric.name, {}))
