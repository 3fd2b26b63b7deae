"""The keys, values and row ids that a store's methods take."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.core.arguments import INT64
from nbtensor.core.array import Array, Tensor
from nbtensor.core.errors import InvalidArgument, OutOfRange, WrongType
from nbtensor.ndarray.conversion import as_host
from nbtensor.operators.lookup.ids import refuse_rounded_on_host
from nbtensor_ops.backend import HostArray

Key = int | str
# Lists are spelt Sequence, since `list[int]` is no `list[int | str]`. Other sequences than tuples are refused.
Keys = Key | np.integer | Sequence[Key | np.integer]
# An array or a list of them for one key, or a list of those for several.
Values = Tensor | Sequence[Tensor | Sequence[Tensor]]


def as_key(key: object) -> Key:
    """A name or a number."""
    if not isinstance(key, int | str | np.integer):
        raise WrongType(f"a key must be an integer or a string, not {key!r}")
    return key if isinstance(key, str) else int(key)


def pairs(keys: object, values: Any, what: str) -> list[tuple[Key, Tensor]]:
    """Each array with its key. A key has an array or a list of them; so has each of a list of keys."""
    if isinstance(keys, list | tuple):
        if not isinstance(values, list | tuple) or len(keys) != len(values):
            raise InvalidArgument(f"{len(keys)} keys need a list of as many items as {what}")
        return [pair for key, value in zip(keys, values, strict=True) for pair in pairs(key, value, what)]
    arrays = values if isinstance(values, list | tuple) else [values]
    if not arrays or not all(isinstance(array, Array) for array in arrays):
        raise WrongType(f"{what} for the key {keys!r} must be an NDArray or a list of them, not {values!r}")
    return [(as_key(keys), array) for array in arrays]


def distinct_rows(row_ids: object, rows: int, key: Key) -> HostArray:
    """The sorted int64 rows, without repeats, that `row_ids` names in a table of `rows`."""
    ids = as_host(row_ids, "row_ids").reshape(-1)
    refuse_rounded_on_host(ids, rows, f"the row ids of {key!r}")
    if ids.size and not (ids.min() >= 0 and ids.max() < rows):
        wrong = ids[~((ids >= 0) & (ids < rows))][0]
        raise OutOfRange(f"the row id {wrong} is out of range for {key!r}, which has {rows} rows")
    ids = np.sort(ids.astype(INT64))
    return ids[np.concatenate([[True], ids[1:] != ids[:-1]])] if ids.size else ids
