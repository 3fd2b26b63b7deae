"""Timed events, as a Chrome trace and as totals by name."""

import json
import math
import os
import threading
import time
from typing import Any

from nbtensor.core.errors import InvalidArgument

# A trace with more events than this is too large for its viewers. Totals go on counting.
MAX_EVENTS = 1_000_000
SORT_KEYS = ("total", "avg", "min", "max", "count")

now = time.perf_counter_ns


class Timeline:
    """Events from any thread. Times are nanoseconds of `now`."""

    def __init__(self) -> None:
        self.events: list[tuple[Any, ...]] = []
        self.dropped = 0
        # By category and name: the count, and the total, least and greatest time.
        self.totals: dict[tuple[str, str], tuple[int, int, float, int]] = {}
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._lock._at_fork_reinit)  # type: ignore[attr-defined]

    def add(self, category: str, name: str, start: int, **fields: Any) -> None:
        """An event with these further fields of Chrome's format."""
        if len(self.events) < MAX_EVENTS:
            self.events.append((category, name, start, threading.get_native_id(), fields))
        else:
            self.dropped += 1

    def add_span(self, category: str, name: str, start: int, stop: int, **details: Any) -> None:
        """Something that took time."""
        self.add(category, name, start, ph="X", dur=(stop - start) / 1000, args=details)
        with self._lock:
            count, total, least, most = self.totals.get((category, name), (0, 0, math.inf, 0))
            elapsed = stop - start
            self.totals[category, name] = count + 1, total + elapsed, min(least, elapsed), max(most, elapsed)

    def as_trace(self) -> str:
        """JSON for Perfetto or chrome://tracing."""
        process = os.getpid()
        events = [
            {"name": name, "cat": category, "ts": start / 1000, "pid": process, "tid": thread, **fields}
            for category, name, start, thread, fields in list(self.events)
        ]
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "droppedEvents": self.dropped})

    def summary(self, sort_by: str, ascending: bool) -> dict[str, dict[str, dict[str, float]]]:
        """By category and name: `Count`, and `Total`, `Min`, `Max` and `Avg` in milliseconds."""
        if sort_by not in SORT_KEYS:
            raise InvalidArgument(f"sort_by must be one of {', '.join(SORT_KEYS)}, not {sort_by!r}")
        with self._lock:
            rows = {
                key: {"Count": n, "Total": total / 1e6, "Min": least / 1e6, "Max": most / 1e6, "Avg": total / n / 1e6}
                for key, (n, total, least, most) in self.totals.items()
            }
        categories: dict[str, dict[str, dict[str, float]]] = {}
        for category, name in sorted(rows, key=lambda key: rows[key][sort_by.title()], reverse=not ascending):
            categories.setdefault(category, {})[name] = rows[category, name]
        return categories


def as_table(summary: dict[str, dict[str, dict[str, float]]]) -> str:
    """A summary as text."""
    from tabulate import tabulate

    titles = "Name", "Total Count", "Time (ms)", "Min Time (ms)", "Max Time (ms)", "Avg Time (ms)"
    lines = []
    for category, totals in summary.items():
        rows = [(name, *row.values()) for name, row in totals.items()]
        table = tabulate(rows, titles, "plain", floatfmt=".4f", disable_numparse=[0], preserve_whitespace=True)
        lines += [category, "=" * table.index("\n"), table, ""]
    return "\n".join(lines)
