"""`name`: how symbols that were given no name get one."""

import threading
from typing import Self

from nbtensor.core.scoped import HasInnermost, Innermost

__all__ = ["NameManager", "Prefix", "current"]


class NameManager(metaclass=HasInnermost):
    """Numbers unnamed symbols: `fullyconnected0`, `fullyconnected1`. As a `with` block it counts afresh."""

    current = Innermost(lambda: _managers.stack)

    def __init__(self) -> None:
        self._counter: dict[str, int] = {}

    def get(self, name: str | None, hint: str) -> str:
        """`name` if there is one, else `hint` and the next number for that hint."""
        if name:
            return name
        number = self._counter.get(hint, 0)
        self._counter[hint] = number + 1
        return f"{hint}{number}"

    def __enter__(self) -> Self:
        _managers.stack.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _managers.stack.pop()


class Prefix(NameManager):
    """A `with` block that puts `prefix` before the name of each operator, given or automatic."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def get(self, name: str | None, hint: str) -> str:
        """The prefix, then the name that `NameManager` gives."""
        return self._prefix + super().get(name, hint)


class _Managers(threading.local):
    def __init__(self) -> None:
        self.stack: list[NameManager] = [NameManager()]


_managers: _Managers = _Managers()


def current() -> NameManager:
    """The manager of the innermost `with` block in this thread."""
    return _managers.stack[-1]
