"""The arrays or symbols inside nested arguments and results."""

from collections.abc import Hashable, Iterator, Sequence
from enum import Enum
from numbers import Number
from types import FunctionType, ModuleType, NoneType
from typing import Any, Literal

import numpy as np

from nbtensor.core.array import Value
from nbtensor.core.context import Context

# A hashable description of where the values were, and of everything else. None is the place of one value.
Layout = (
    tuple[Literal["items"], type, tuple["Layout", ...]]
    | tuple[Literal["named"], type, tuple[tuple[Hashable, "Layout"], ...]]
    | tuple[Literal["constant"], type, object]
    | None
)
_FIXED = (NoneType, Number, str, bytes, range, type, Enum, FunctionType, ModuleType, Context, np.dtype, np.generic)


def flatten(nest: object, values: list[Any]) -> Layout:
    """Append the arrays and symbols in lists, tuples and dicts to `values`, and return the layout."""
    if isinstance(nest, Value):
        values.append(nest)
        return None
    if isinstance(nest, list | tuple):
        return "items", type(nest), tuple([flatten(item, values) for item in nest])
    if isinstance(nest, dict):
        return "named", type(nest), tuple([(key, flatten(item, values)) for key, item in nest.items()])
    return "constant", type(nest), nest


def unflatten(layout: Layout, values: Iterator[object]) -> Any:
    """The nest with this layout and these values."""
    if layout is None:
        return next(values)
    container = layout[1]
    if layout[0] == "items":
        items = [unflatten(item, values) for item in layout[2]]
        return container(*items) if hasattr(container, "_fields") else container(items)
    if layout[0] == "named":
        return container({key: unflatten(item, values) for key, item in layout[2]})
    return layout[2]


def constants_in(layout: Layout) -> list[object]:
    """All in a nest that is neither a value nor a container."""
    if layout is None:
        return []
    if layout[0] == "constant":
        return [layout[2]]
    items = layout[2] if layout[0] == "items" else [item for _, item in layout[2]]
    return [constant for item in items for constant in constants_in(item)]


def is_fixed(layout: Layout) -> bool:
    """Whether the constants in a nest are the same whenever they compare equal. An object such as a batch is not."""
    return all(isinstance(constant, _FIXED) for constant in constants_in(layout))


def values_in(nest: object) -> list[Any]:
    """The arrays and symbols in `nest`."""
    values: list[Any] = []
    flatten(nest, values)
    return values


def as_arguments(layout: Layout, values: Sequence[Value]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments with this layout. Without one, they are just `values`."""
    return (tuple(values), {}) if layout is None else unflatten(layout, iter(values))
