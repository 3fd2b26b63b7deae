"""Raises an exception at each line that an operation runs, as Ctrl-C or a failed allocation might."""

import itertools
import sys
from pathlib import Path

import nbtensor
import nbtensor_ops
from nbtensor.core.modes import local

LIBRARY = tuple(str(Path(package.__file__).parent) for package in (nbtensor, nbtensor_ops))
ERRORS = [KeyboardInterrupt, MemoryError]


def interrupt(action, moment, error):
    """Runs `action`, raising `error` at the `moment`-th line of the library. Says whether it got that far."""
    lines = itertools.count()

    def on_line(frame, event, argument):
        if event == "line" and next(lines) == moment:
            raise error
        return on_line

    previous, modes = sys.gettrace(), {name: getattr(local.mode, name) for name in local.mode.__slots__}
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(LIBRARY) else None)
    try:
        action()
    except error:
        pass
    finally:
        sys.settrace(previous)
        for name, value in modes.items():  # the lines that restore these make no calls, so nothing real stops them
            setattr(local.mode, name, value)
    return next(lines) > moment


def interrupted_everywhere(prepare, error):
    """`prepare()` gives a fresh `(action, subject)`. Yields the subject after an interruption at each line in turn."""
    prepare()[0]()  # a first call also makes plans and loads kernels
    for moment in itertools.count():
        action, subject = prepare()
        if not interrupt(action, moment, error):
            assert moment, "the action ran no line of the library"
            return
        yield subject
