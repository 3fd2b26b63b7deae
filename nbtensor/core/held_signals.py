"""Putting off Ctrl-C until a change of several arrays is complete."""

from __future__ import annotations

import threading
from _signal import SIGINT, SIGTERM, getsignal, signal  # type: ignore[import-not-found]  # `signal` adds slow enums
from collections.abc import Callable
from types import FrameType


def _run_holding(number: int, action: Callable[[], None]) -> None:
    handler = getsignal(number)
    arrived: list[FrameType | None] = []
    if not callable(handler):  # no Python code would run
        return action()

    def hold(_: int, frame: FrameType | None) -> None:
        if arrived:
            handler(number, arrived.pop())
        else:
            arrived.append(frame)

    try:
        signal(number, hold)
        action()
        signal(number, handler)
    except BaseException:
        signal(number, handler)
        raise
    finally:
        if arrived:
            handler(number, arrived.pop())


def uninterrupted(action: Callable[[], None]) -> None:
    """Call `action`, and only then the Python handler of a SIGINT or SIGTERM that came meanwhile.

    A second signal is handled at once, so that an action which hangs can be stopped.
    """
    if threading.get_ident() != threading.main_thread().ident:  # handlers run only there
        action()
    elif callable(getsignal(SIGTERM)):
        _run_holding(SIGTERM, lambda: _run_holding(SIGINT, action))
    else:
        _run_holding(SIGINT, action)
