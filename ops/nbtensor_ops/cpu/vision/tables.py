"""A cache, bounded in bytes, for the tables that are worked out from the sizes of images and windows."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from nbtensor_ops.cpu.memory import Buffer

Table = TypeVar("Table")

MAX_BYTES = 32 << 20
# For the key and the small objects around a table's arrays.
_BYTES_PER_ENTRY = 2048

_tables: dict[tuple[Any, ...], Any] = {}
_held = 0


def _keep(key: tuple[Any, ...], table: Any, size: int) -> None:
    global _held
    if size <= MAX_BYTES:
        if _held + size > MAX_BYTES:
            _tables.clear()
            _held = 0
        _held += size  # first, so that an interruption can only overstate it
        _tables[key] = table


def remembered(bytes_of: Callable[[Any], int]) -> Callable[[Callable[..., Table]], Callable[..., Table]]:
    """Cache a pure function. `bytes_of` measures a result that is not None."""

    def decorate(make: Callable[..., Table]) -> Callable[..., Table]:
        @functools.wraps(make)
        def fetch(*arguments: Any) -> Any:
            key = make, arguments
            try:
                return _tables[key]
            except KeyError:
                pass
            table = make(*arguments)
            _keep(key, table, _BYTES_PER_ENTRY + (0 if table is None else bytes_of(table)))
            return table

        return fetch

    return decorate


def lattice(*axes: Buffer) -> Buffer:
    """Every sum of one number from each axis, with the last axis changing fastest."""
    sums: Buffer = functools.reduce(np.add.outer, axes).ravel()
    return sums
