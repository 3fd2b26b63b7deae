"""One case of the sweep."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Case(NamedTuple):
    """One operator on one set of inputs. An input is the shape of normal numbers, or a function that makes it."""

    name: str
    inputs: list[Any]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    gradient: str | None = "default"  # the storage type of the gradients, or None to time no backward pass
    peer: str = "torch"
    is_random: bool = False
