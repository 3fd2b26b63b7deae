"""Where a profiler plugs in. While the list is empty, operators run exactly as without one."""

from typing import Any

# The running profiler, if any. `nbtensor.profiler.recorder.Recorder` has the methods that are called.
OBSERVER: list[Any] = []
