"""`attribute`: giving the same attributes to many symbols."""

import threading
from collections.abc import Mapping
from typing import Self

from nbtensor.core.errors import InvalidArgument
from nbtensor.core.scoped import HasInnermost, Innermost

__all__ = ["AttrScope", "current"]


class AttrScope(metaclass=HasInnermost):
    """A `with` block whose string attributes, such as `lr_mult="0.1"`, go to each symbol made inside it."""

    current = Innermost(lambda: _scopes.stack)

    def __init__(self, **kwargs: str) -> None:
        for key, value in kwargs.items():
            if not isinstance(value, str):
                raise InvalidArgument(f"the attribute {key!r} must be a string, not {value!r}")
        self._attr = kwargs

    def get(self, attr: Mapping[str, str] | None) -> dict[str, str]:
        """This scope's attributes, overridden by `attr`."""
        return {**self._attr, **(attr or {})}

    def __enter__(self) -> Self:
        _scopes.stack.append(AttrScope(**current().get(self._attr)))
        return self

    def __exit__(self, *_: object) -> None:
        _scopes.stack.pop()


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.stack: list[AttrScope] = [AttrScope()]


_scopes: _Scopes = _Scopes()


def current() -> AttrScope:
    """A scope with the attributes of all the enclosing `with` blocks in this thread."""
    return _scopes.stack[-1]
