"""The exceptions and warnings that nbtensor raises."""

import os
import sys
import warnings
from collections.abc import Callable

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class MXNetError(RuntimeError):
    """The base of nbtensor's errors, under the name that MXNet programs catch."""


class InvalidArgument(MXNetError, ValueError):
    """An argument has a shape, dtype or value that the call cannot work with."""


class WrongType(MXNetError, TypeError):
    """An argument is not the kind of object that the call takes."""


class OutOfRange(MXNetError, IndexError):
    """An id or index lies outside its array."""


class FormatError(MXNetError, ValueError):
    """A file is damaged, or is not in the format that its reader takes. The message names the file."""


class NeedsValues(MXNetError):
    """A traced block did something that no graph can follow. It must then run without one."""

    is_over: Callable[[], bool] | None = None  # whether another try might succeed


class StorageFallbackWarning(UserWarning):
    """An operator had no kernel for its sparse inputs and computed on dense copies."""


class StorageFallbackError(MXNetError):
    """In strict mode, an operator would have computed on dense copies."""


def user_frame() -> tuple[str, int, int]:
    """The file and line of the nearest caller outside nbtensor, and its `stacklevel` from our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    return frame.f_code.co_filename, frame.f_lineno, level


def warn_of_rounded_integer(number: int, exact_dtype: str) -> None:
    """Say, at the user's line, that the default dtype changes `number`."""
    problem = f"the default dtype float32 rounds the integer {number}; pass dtype='{exact_dtype}' to keep it"
    warnings.warn(problem, stacklevel=user_frame()[2])
