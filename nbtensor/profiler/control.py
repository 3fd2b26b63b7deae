"""Configuring, starting and stopping the profiler, and getting its results."""

import atexit
import contextlib
import json
import os
import time
from typing import Any

from nbtensor.core.arguments import as_bool, as_choice, as_float
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.files import FilePath, atomic_write
from nbtensor.core.observation import OBSERVER
from nbtensor.core.plan import forget_plans
from nbtensor.profiler.recorder import Recorder
from nbtensor.profiler.timeline import as_table

RECORDER = Recorder()


class _Session:
    filename = "profile.json"
    memory_prefix: str | None = None
    # Seconds between the writes of a continuous dump, and when the next is due.
    dump_period: float | None = None
    next_dump = 0.0
    is_running = False
    # The process that is to write the files when it exits, if they have not been written by then.
    writes_at_exit: int | None = None


_session = _Session()


def _observe(enabled: bool) -> None:
    if enabled != bool(OBSERVER):
        OBSERVER[:] = [RECORDER] if enabled else []
        forget_plans()
        RECORDER.finish_gradients()


def _check_process(profile_process: str) -> None:
    as_choice(profile_process, "profile_process", ("worker",))


def set_config(
    *,
    filename: FilePath = "profile.json",
    profile_all: bool = False,
    profile_symbolic: bool = True,
    profile_imperative: bool = True,
    profile_memory: bool = True,
    profile_api: bool = True,
    aggregate_stats: bool = True,
    continuous_dump: bool = False,
    dump_period: float = 1.0,
    profile_process: str = "worker",
    gpu_memory_profile_filename_prefix: FilePath | None = None,
) -> None:
    """Choose what is recorded, and where `dump` writes it. Settings that are left out go back to their defaults.

    `profile_symbolic` covers executors and hybridized blocks, and `profile_imperative` all other operators.
    `continuous_dump` writes the files every `dump_period` seconds and on stopping. Totals are always kept
    and there is no C API to time, so `aggregate_stats` and `profile_api` change nothing.
    """
    _check_process(profile_process)
    flags = {"symbolic": profile_symbolic, "imperative": profile_imperative, "memory": profile_memory}
    chosen = [as_bool(flag, f"profile_{name}") or as_bool(profile_all, "profile_all") for name, flag in flags.items()]
    if not as_float(dump_period, "dump_period") > 0:
        raise InvalidArgument(f"dump_period must be positive, not {dump_period}")
    prefix = gpu_memory_profile_filename_prefix
    for path in (filename, *([] if prefix is None else [prefix])):
        if not isinstance(path, str | os.PathLike):
            raise WrongType(f"a profile's file name must be a path, not {path!r}")
        if not os.path.isdir(os.path.dirname(path) or "."):
            raise InvalidArgument(f"cannot write a profile to {os.fspath(path)}: its folder does not exist")
    _session.dump_period = dump_period if as_bool(continuous_dump, "continuous_dump") else None
    _session.filename, _session.memory_prefix = os.fspath(filename), None if prefix is None else os.fspath(prefix)
    RECORDER.times_graphs, RECORDER.times_imperative, RECORDER.notes_memory = chosen
    RECORDER.on_event = _dump_if_due if _session.dump_period else None


def set_state(state: str = "stop", profile_process: str = "worker") -> None:
    """Start recording with `run`, or end it with `stop`. Results add up until `dump`."""
    _check_process(profile_process)
    was_running, _session.is_running = _session.is_running, as_choice(state, "state", ("run", "stop")) == "run"
    _observe(_session.is_running)
    if _session.is_running:
        _session.writes_at_exit, _session.next_dump = os.getpid(), time.monotonic() + (_session.dump_period or 0)
    elif was_running and _session.dump_period:
        _write()


def pause(profile_process: str = "worker") -> None:
    """Record nothing until `resume`."""
    _check_process(profile_process)
    _observe(False)


def resume(profile_process: str = "worker") -> None:
    """Go on recording after `pause`."""
    _check_process(profile_process)
    _observe(_session.is_running)


def scope(name: str, append_mode: bool = True) -> contextlib.AbstractContextManager[None]:
    """A `with` block or decorator that puts `name` before the names of what runs in it.

    Without `append_mode` it replaces the scopes around it.
    """
    if not isinstance(name, str):
        raise WrongType(f"a scope's name must be a string, not {name!r}")
    return RECORDER.scope(name.removesuffix(":"), append_mode)


def _memory_csv() -> str:
    RECORDER.finish_gradients()
    return RECORDER.memory.as_csv()


def _write() -> None:
    with atomic_write(_session.filename) as file:
        file.write(RECORDER.timeline.as_trace().encode())
    if RECORDER.notes_memory:
        prefix = _session.memory_prefix or os.path.join(os.path.dirname(_session.filename), "gpu_memory_profile")
        with atomic_write(f"{prefix}-pid_{os.getpid()}.csv") as file:
            file.write(_memory_csv().encode())


def _dump_if_due() -> None:
    start = time.monotonic()
    if start >= _session.next_dump and _session.writes_at_exit == os.getpid():
        _write()
        # The files grow, so the wait does too: writing never takes more than a tenth of the time.
        _session.next_dump = start + max(_session.dump_period or 0, 10 * (time.monotonic() - start))


def dump(finished: bool = True, profile_process: str = "worker") -> None:
    """Write the Chrome trace and the memory profile. If `finished`, stop, and start both afresh on the next run."""
    _check_process(profile_process)
    if _session.writes_at_exit is not None or not os.path.exists(_session.filename):  # keeps a finished profile
        _write()
    if finished:
        _session.is_running, _session.writes_at_exit = False, None
        _observe(False)
        RECORDER.clear()


def dumps(reset: bool = False, format: str = "table", sort_by: str = "total", ascending: bool = False) -> str:
    """The time of each operator as a `table` or as `json`, or the memory profile as `csv`.

    `sort_by` is `total`, `avg`, `min`, `max` or `count`. With `reset`, the totals start again from zero.
    """
    as_choice(format, "format", ("table", "json", "csv"))
    summary = RECORDER.timeline.summary(sort_by, ascending)
    if reset:
        RECORDER.timeline.totals = {}
    if format == "json":
        return json.dumps({"Time": summary, "Unit": {"Time": "ms"}}, indent=2)
    return as_table(summary) if format == "table" else _memory_csv()


def profiler_set_config(mode: str = "symbolic", filename: FilePath = "profile.json") -> None:
    """The older form of `set_config`. `mode` is `symbolic` or `all`."""
    set_config(filename=filename, profile_imperative=as_choice(mode, "mode", ("symbolic", "all")) == "all")


def profiler_set_state(state: str = "stop") -> None:
    """The older name of `set_state`."""
    set_state(state)


def dump_profile() -> None:
    """The older name of `dump`."""
    dump()


@atexit.register
def _dump_at_exit(*_: Any) -> None:
    if _session.writes_at_exit == os.getpid():
        dump()
