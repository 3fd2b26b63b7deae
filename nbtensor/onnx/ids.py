"""From a user's ids to positions. An id that nbtensor refuses makes the file fail too."""

from typing import Any

import numpy as np

from nbtensor.core.arguments import INT64, Shape
from nbtensor.onnx.graph import BOOL, Value
from nbtensor.operators.lookup.ids import first_ambiguous
from nbtensor_ops.backend import HostArray

_FAR = 2**62


def whole_numbers(ids: Value, limit: Value | None, caller: str) -> Value:
    """Ids as int64, without their fractions. A float must be exact, unless all numbers below `limit` are."""
    if not ids.is_float:
        return ids.astype(INT64)
    first, numbers = first_ambiguous(ids.dtype), ids.widened()
    is_valid = abs(numbers) < first
    if limit is not None:
        is_valid |= (limit <= first) & numbers.equals(numbers)
    return numbers.clip(-_FAR, _FAR).astype(INT64).checked(is_valid, f"{caller}: an id is NaN or may have been rounded")


def positions_of(ids: Value, size: Any, mode: str, caller: str) -> Value:
    """Checked positions on an axis of `size`, in one of the kernels' `ID_MODES`. ONNX itself would wrap negatives."""
    limit = ids.graph.constant(size, INT64)
    if ids.dtype == np.uint64:
        ids = ids.op("Mod" if mode == "wrap" else "Min", limit.astype(ids.dtype))
    at = whole_numbers(ids, None if mode == "wrap" else limit, caller)
    if mode == "wrap":
        return at.op("Mod", limit)
    if mode == "clip":
        return at.clip(0, limit - 1)
    if mode == "python":
        at = (at < 0).where(at + limit, at)
    elif mode == "padded":
        at = at.equals(-1).where(0, at)
    return at.checked((at >= (-1 if mode == "optional" else 0)) & (at < limit), f"{caller}: an id is out of range")


def search(ordered: HostArray, keys: Value) -> tuple[Value, Value]:
    """By bisection, a position in the sorted int64 array for each key, and whether the key is there."""
    graph, left = keys.graph, len(ordered)
    at = graph.full(keys.op("Shape"), 0, INT64)
    if not left:
        return at, at.astype(BOOL)
    stored = graph.constant(ordered)
    while left > 1:
        middle, left = at + left // 2, left - left // 2
        at = (stored.take(middle) <= keys).where(middle, at)
    return at, stored.take(at).equals(keys)


def rows_by_key(table: Value, shape: Shape, ordered: HostArray, slots: HostArray | None, keys: Value) -> Value:
    """The row of each key, or zeros. The row for `ordered[i]` is `slots[i]`, or without slots `i`."""
    graph = keys.graph
    at, is_found = search(ordered, keys)
    if not len(ordered):
        table, slots = graph.full((1, *shape[1:]), 0, table.dtype), None
    rows = table.op("Gather", at if slots is None else graph.constant(slots).take(at))
    return is_found.with_axis(*range(1 - len(shape), 0)).where(rows.widened(), 0)
