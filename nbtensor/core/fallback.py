"""Telling users when an operator leaves the fast path, and strict mode, which forbids that."""

import contextlib
import os
import warnings
from collections.abc import Iterator

from nbtensor.core.errors import StorageFallbackError, StorageFallbackWarning, user_frame

_strict = os.environ.get("NBTENSOR_STRICT", "0") not in ("", "0")
_reported: set[tuple[str, str, int]] = set()


def set_strict(enabled: bool) -> bool:
    """Make dense fallbacks errors rather than warnings, in all threads. Returns the previous setting."""
    global _strict
    previous, _strict = _strict, bool(enabled)
    return previous


def is_strict() -> bool:
    """Whether a dense fallback is an error."""
    return _strict


@contextlib.contextmanager
def strict_mode(enabled: bool = True) -> Iterator[None]:
    """`set_strict` for the length of a `with` block."""
    previous = set_strict(enabled)
    try:
        yield
    finally:
        set_strict(previous)


def report_fallback(problem: str) -> None:
    """Warn of `problem` once for each line of the user's that meets it, or raise in strict mode."""
    filename, line, level = user_frame()
    if _strict:
        raise StorageFallbackError(f"{problem}, which strict mode forbids ({filename}:{line})")
    if (problem, filename, line) not in _reported:
        warnings.warn(f"{problem} ({filename}:{line})", StorageFallbackWarning, stacklevel=level)
        _reported.add((problem, filename, line))
