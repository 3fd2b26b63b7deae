"""What each thread is doing: recording, training, tracing or building symbols."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from nbtensor.core.errors import NeedsValues

READS_VALUES = "it reads the values of an array"


class Mode:
    """One thread's flags."""

    __slots__ = ("builder", "recording", "shared", "step", "training", "undo")

    def __init__(self) -> None:
        self.recording = False
        self.training = False
        # While set, operators are handed to `builder.apply(op, inputs, common)` instead of running.
        self.builder: Any = None
        # During one backward pass or Program run: work that operators on one CSR matrix share.
        self.shared: dict[Any, dict[str, Any]] | None = None
        # During a backward pass: its Step, whose node is the one that new operators work for.
        self.step: Any = None
        # During a compiled step: the statistics that it has moved, with their old values.
        self.undo: Any = None


class _Local(threading.local):
    def __init__(self) -> None:
        self.mode = Mode()


local = _Local()


class Scope:
    """Sets the recording and training flags for a `with` block; None leaves a flag as it is."""

    __slots__ = ("_outer", "_recording", "_training")

    def __init__(self, recording: bool | None, training: bool | None) -> None:
        self._recording, self._training = recording, training
        # A scope may be nested, or shared by threads. Each thread has the flags to go back to, then its earlier item.
        self._outer: dict[Mode, Any] = {}

    def __enter__(self) -> None:
        mode, outer = local.mode, self._outer
        outer[mode] = mode.recording, mode.training, outer.get(mode)
        if self._recording is not None:
            mode.recording = self._recording
        if self._training is not None:
            mode.training = self._training

    def __exit__(self, *_: object) -> None:
        mode = local.mode
        recording, training, self._outer[mode] = self._outer[mode]  # no calls here, since Ctrl-C lands after them
        if self._recording is not None:
            mode.recording = recording
        if self._training is not None:
            mode.training = training


@contextlib.contextmanager
def building(builder: Any) -> Iterator[None]:
    """Hand this thread's operators to `builder`; with None, run them even inside a trace."""
    mode = local.mode
    outer = mode.builder
    try:
        mode.builder = builder
        yield
    finally:
        mode.builder = outer


def is_aliased() -> bool:
    """Whether `import mxnet` gives nbtensor in this process. Gluon then names things as MXNet 1.x does."""
    return sys.modules.get("mxnet") is sys.modules["nbtensor"]


def refuse_tracing(what: str) -> None:
    """In a trace, give up: `what` needs the values of arrays."""
    if local.mode.builder is not None:
        raise NeedsValues(f"{what} depends on values, so it cannot be part of a graph")


def refuse_in_step(what: str, is_over: Callable[[], bool] | None = None) -> None:
    """In the trace of a compiled step, give up: `what` would happen only once. `is_over` says when to try again."""
    if getattr(local.mode.builder, "is_step", False):
        error = NeedsValues(what)
        error.is_over = is_over
        raise error


def shared_work(matrix: Any) -> dict[str, Any]:
    """Where kernels keep what they derive from the buffers of a CSR matrix, until the current pass ends."""
    shared = local.mode.shared
    if shared is None:
        return {}
    # The entry holds the matrix, so that no other buffer can get these ids.
    return shared.setdefault((id(matrix.values), id(matrix.indices), id(matrix.indptr)), {"matrix": matrix})
