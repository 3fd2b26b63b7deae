"""A program's own entries in the timeline. They are kept only while the profiler runs."""

import math
from typing import Any, Self

from nbtensor.core.arguments import as_choice, as_number
from nbtensor.core.errors import MXNetError
from nbtensor.core.observation import OBSERVER
from nbtensor.profiler.control import RECORDER
from nbtensor.profiler.timeline import now


class _Named:
    def __init__(self, domain: Any, name: str) -> None:
        self.name, self._category = str(name), str(domain)

    def __str__(self) -> str:
        return self.name


class Task(_Named):
    """A span of time in a Domain: from `start` to `stop`, or a `with` block."""

    _started_at: int | None = None

    def start(self) -> None:
        """Begin the span."""
        self._started_at = now()

    def stop(self) -> None:
        """End the span."""
        if self._started_at is None:
            raise MXNetError(f"{self.name!r} cannot stop, as it has not been started")
        if OBSERVER:
            RECORDER.timeline.add_span(self._category, self.name, self._started_at, now())
        self._started_at = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Frame(Task):
    """A Task that stands for one turn of a loop."""


class Event(Task):
    """A Task outside any Domain."""

    def __init__(self, name: str) -> None:
        super().__init__("event", name)


class Counter(_Named):
    """A number that the trace plots over time."""

    def __init__(self, domain: Any, name: str, value: float | None = None) -> None:
        super().__init__(domain, name)
        self._value: float = 0
        if value is not None:
            self.set_value(value)

    def set_value(self, value: float) -> None:
        """Set the number. The trace leaves out NaN and the infinities, which JSON does not have."""
        self._value = as_number(value, "a counter's value")
        if OBSERVER and abs(self._value) < math.inf:
            RECORDER.timeline.add(self._category, self.name, now(), ph="C", args={self.name: self._value})

    def increment(self, delta: float = 1) -> None:
        """Add to the number."""
        self.set_value(self._value + delta)

    def decrement(self, delta: float = 1) -> None:
        """Subtract from the number."""
        self.set_value(self._value - delta)

    def __iadd__(self, delta: float) -> Self:
        self.increment(delta)
        return self

    def __isub__(self, delta: float) -> Self:
        self.decrement(delta)
        return self


class Marker(_Named):
    """An instant in the trace."""

    def mark(self, scope: str = "process") -> None:
        """Mark the present, with a line across the `global` trace, the `process` or the `thread`."""
        as_choice(scope, "scope", ("global", "process", "thread", "task", "marker"))
        if OBSERVER:
            RECORDER.timeline.add(
                self._category, self.name, now(), ph="i", s={"global": "g", "process": "p"}.get(scope, "t")
            )


class Domain:
    """A category of tasks, frames, counters and markers."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return self.name

    def new_task(self, name: str) -> Task:
        """A Task in this domain."""
        return Task(self, name)

    def new_frame(self, name: str) -> Frame:
        """A Frame in this domain."""
        return Frame(self, name)

    def new_counter(self, name: str, value: float | None = None) -> Counter:
        """A Counter in this domain."""
        return Counter(self, name, value)

    def new_marker(self, name: str) -> Marker:
        """A Marker in this domain."""
        return Marker(self, name)
