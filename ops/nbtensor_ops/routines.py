"""Sequences of launches that are written once, and either run at once or are recorded for replay."""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor_ops.launcher import empty, producer_parts
from nbtensor_ops.layout import Shape

# Where launches go: a `Recording`, whose buffers are `Place`s, or `AT_ONCE`. Each has `launch`, `temporary`, `release`.
Stage = Any
AT_ONCE: Stage = types.SimpleNamespace(launch=operator.call, temporary=empty, release=lambda *buffers: None)

# Takes a stage, the result's buffer, and the inputs. It looks at no values, and releases its temporaries.
Steps = Callable[..., None]
Run = Callable[..., np.ndarray[Any, np.dtype[Any]]]


def routine(steps: Steps, shape: Shape, dtype: np.dtype[Any]) -> Run:
    """A function of the inputs that runs `steps` on a new buffer, and returns that."""

    def run(*inputs: Any) -> Any:
        out = empty(shape, dtype)
        steps(AT_ONCE, out, *inputs)
        return out

    vars(run)["routine"] = steps, shape, dtype
    return run


def routine_parts(run: Run) -> tuple[Steps, Shape, np.dtype[Any]] | None:
    """What `routine` would make `run` from, if that is a routine or a `launcher.producer`, or a partial one."""
    if isinstance(run, functools.partial):
        given = run.args
        return routine_parts(run.func) and parts_of(rearranged(run.func, lambda *inputs: (*given, *inputs)))
    parts = producer_parts(run)
    if parts is None:
        return getattr(run, "routine", None)
    kernel, size, grain, fixed, shape, dtype = parts
    return (lambda on, out, *inputs: on.launch(kernel, size, grain, *inputs, *fixed, out)), shape, dtype


def parts_of(run: Run) -> tuple[Steps, Shape, np.dtype[Any]]:
    """`routine_parts` of a function that is known to have them."""
    parts = routine_parts(run)
    assert parts is not None
    return parts


def chained(first: Run, second: Run) -> Run:
    """The routine that applies one routine to the result of another."""
    (begin, *between), (finish, shape, dtype) = parts_of(first), parts_of(second)

    def steps(on: Stage, out: Any, *inputs: Any) -> None:
        middle = on.temporary(*between)
        begin(on, middle, *inputs)
        finish(on, out, middle)
        on.release(middle)

    return routine(steps, shape, dtype)


def rearranged(run: Run, arrange: Callable[..., tuple[Any, ...]]) -> Run:
    """The routine that gives another the inputs which `arrange` makes of its own."""
    steps, shape, dtype = parts_of(run)
    return routine(lambda on, out, *inputs: steps(on, out, *arrange(*inputs)), shape, dtype)


def reshaped(buffer: Any, shape: Shape) -> Any:
    """A view of a buffer of either stage."""
    return buffer.reshape(shape) if isinstance(buffer, np.ndarray) else buffer.view(shape)
