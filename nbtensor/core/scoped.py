"""Class attributes, such as `Context.default_ctx`, that stand for the innermost `with` block of a thread."""

from collections.abc import Callable
from typing import Any

from nbtensor.core.errors import WrongType


class Innermost:
    """A class attribute that is the last item of the list that `stack` returns."""

    def __init__(self, stack: Callable[[], list[Any]]) -> None:
        self.stack = stack

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner = owner

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.stack()[-1]


class HasInnermost(type):
    """Makes assigning to such an attribute replace the item, rather than the attribute."""

    def __setattr__(cls, name: str, value: Any) -> None:
        attribute = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
        if not isinstance(attribute, Innermost):
            super().__setattr__(name, value)
        elif isinstance(value, attribute.owner):
            attribute.stack()[-1] = value
        else:
            raise WrongType(f"{cls.__name__}.{name} must be a {attribute.owner.__name__}, not {value!r}")
