"""The arrays or symbols inside nested arguments and results."""

from collections.abc import Iterator
from typing import Any

from nbtensor.core.array import Value

# A hashable description of where the values were, and of everything else.
Layout = Any


def flatten(nest: Any, values: list[Any]) -> Layout:
    """Append the arrays and symbols in lists, tuples and dicts to `values`, and return the layout."""
    if isinstance(nest, Value):
        values.append(nest)
        return None
    if isinstance(nest, list | tuple):
        return "items", type(nest), tuple([flatten(item, values) for item in nest])
    if isinstance(nest, dict):
        return "named", type(nest), tuple([(key, flatten(item, values)) for key, item in nest.items()])
    return "constant", type(nest), nest


def unflatten(layout: Layout, values: Iterator[Any]) -> Any:
    """The nest with this layout and these values."""
    if layout is None:
        return next(values)
    kind, container, content = layout
    if kind == "items":
        items = [unflatten(item, values) for item in content]
        return container(*items) if hasattr(container, "_fields") else container(items)
    if kind == "named":
        return container({key: unflatten(item, values) for key, item in content})
    return content


def values_in(nest: Any) -> list[Any]:
    """The arrays and symbols in `nest`."""
    values: list[Any] = []
    flatten(nest, values)
    return values


def as_arguments(layout: Layout, values: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments with this layout. Without one, they are just `values`."""
    return (tuple(values), {}) if layout is None else unflatten(layout, iter(values))
