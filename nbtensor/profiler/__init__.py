"""`profiler`: the time of each operator and the memory of each array. It costs nothing until it is started."""

from nbtensor.missing import explain_missing
from nbtensor.profiler.annotations import Counter, Domain, Event, Frame, Marker, Task
from nbtensor.profiler.control import (
    dump,
    dump_profile,
    dumps,
    pause,
    profiler_set_config,
    profiler_set_state,
    resume,
    scope,
    set_config,
    set_state,
)

__all__ = [
    "Counter", "Domain", "Event", "Frame", "Marker", "Task", "dump", "dump_profile", "dumps", "pause",
    "profiler_set_config", "profiler_set_state", "resume", "scope", "set_config", "set_state",
]  # fmt: skip

explain_missing(__name__)
