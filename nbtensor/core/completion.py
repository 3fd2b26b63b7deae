"""Carrying a change of several arrays through to its end, whatever interrupts it."""

import collections
from collections.abc import Callable, Iterable

from nbtensor.core.launch import launched_ranks


def run_to_end(steps: Iterable[Callable[[], object]], give_up: Callable[[], None] = lambda: None) -> None:
    """Run steps that can each be repeated. After an error, such as Ctrl-C, do the rest before raising it.

    If that fails too, `give_up` is called, to keep the half-made change from being used.
    """
    pending = collections.deque(steps)

    def run_pending() -> None:
        while pending:
            pending[0]()
            pending.popleft()

    try:
        run_pending()
    except BaseException:
        try:
            if launched_ranks() == 1:  # one rank cannot repeat a step that all take together
                run_pending()
        finally:
            if pending:
                give_up()
        raise
