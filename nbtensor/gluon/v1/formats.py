"""MXNet's *formats*, which say how a flat list of arrays or symbols was nested.

A format is a list of formats, 0 for one array or symbol, -1 for None, or the number of outputs of a group of symbols.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from nbtensor.core.array import Array, Value
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.nesting import Layout

Format = int | list["Format"]


def flattened(args: Any, inout_str: str) -> tuple[list[Any], Format]:
    """The items of nested lists, and their format. `inout_str` says what they are, for an error."""
    if args is None:
        return [None], -1
    if isinstance(args, Value):
        count = 1 if isinstance(args, Array) else len(args)  # type: ignore[arg-type]
        return [args], count if count > 1 else 0
    if not isinstance(args, list | tuple):
        raise InvalidArgument(f"the {inout_str} must be NDArrays, Symbols or lists of them, not {type(args).__name__}")
    parts = [flattened(item, inout_str) for item in args]
    return [item for items, _ in parts for item in items], [form for _, form in parts]


def _nested(items: Iterator[Any], form: Format, holds_none: bool) -> Any:
    if isinstance(form, list):
        return [_nested(items, part, holds_none) for part in form]
    if form < 0 and not holds_none:
        return None
    taken = list(itertools.islice(items, max(form, 1)))
    if len(taken) < max(form, 1):
        raise InvalidArgument("there are fewer items than their format has places")
    return taken if form > 0 else taken[0]


def regrouped(args: Iterable[Any], fmt: Format, holds_none: bool = True) -> Any:
    """Undo `flattened`. Without `holds_none`, `args` has no item for a None."""
    return _nested(iter(args), fmt, holds_none)


def format_of(layout: Layout) -> Format:
    """The format of a nest with this layout. Any constant counts as None."""
    if layout is None:
        return 0
    if layout[0] == "constant":
        return -1
    return [format_of(item) for item in (layout[2] if layout[0] == "items" else [item for _, item in layout[2]])]
