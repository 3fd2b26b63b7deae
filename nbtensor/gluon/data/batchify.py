"""Turning a list of examples into a batch."""

import copy
from collections.abc import Sequence
from typing import Any

from nbtensor import ndarray as nd
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.spec import CSR
from nbtensor.ndarray.canonical import is_scipy
from nbtensor.ndarray.conversion import as_host
from nbtensor_ops.backend import HostArray


def default_batchify_fn(data: Sequence[Any]) -> Any:
    """Stack examples along a new first axis, keeping their dtype. Tuples give a list and dicts a dict of batches.

    Examples that are one row of a CSR or SciPy matrix give a CSR batch.
    """
    if not len(data):
        raise InvalidArgument("cannot make a batch of no examples")
    first = data[0]
    if isinstance(first, tuple):
        if any(not isinstance(example, tuple) or len(example) != len(first) for example in data):
            raise InvalidArgument(f"the examples of a batch must all be tuples of {len(first)} fields, like the first")
        return [default_batchify_fn(field) for field in zip(*data, strict=True)]
    if isinstance(first, dict):
        if any(not isinstance(example, dict) or example.keys() != first.keys() for example in data):
            raise InvalidArgument(f"the examples of a batch must all be dicts with the keys {list(first)}")
        return {key: default_batchify_fn([example[key] for example in data]) for key in first}
    if is_scipy(first):
        from scipy import sparse  # slow to import

        _check_rows(data)
        return nd.array(sparse.vstack([row.reshape(1, -1) for row in data], "csr"))
    if isinstance(first, nd.NDArray):
        if first.stype != CSR:
            return nd.stack(*data)
        _check_rows(data)
        return nd.concat(*data, dim=0) if len(data) > 1 else first.copy()
    return from_host(as_host(data, "the batch"))


def from_host(values: HostArray) -> nd.NDArray:
    """A NumPy array as an NDArray of the same dtype."""
    return nd.array(values, dtype=values.dtype.newbyteorder("="))


def moved_to(ctx: Context, batch: Any) -> Any:
    """`batch` with its arrays on `ctx`, however lists, tuples and dicts nest them."""
    if isinstance(batch, nd.NDArray):
        return batch.as_in_context(ctx)
    if isinstance(batch, dict):
        moved = copy.copy(batch)
        moved.update({key: moved_to(ctx, part) for key, part in batch.items()})
        return moved
    if isinstance(batch, list | tuple):
        rebuild: Any = getattr(batch, "_make", type(batch))  # a named tuple has `_make`
        return rebuild([moved_to(ctx, part) for part in batch])
    return batch


def _check_rows(rows: Sequence[Any]) -> None:
    for row in rows:
        if row.shape not in ((1, rows[0].shape[-1]), rows[0].shape[-1:]):
            raise InvalidArgument(
                f"sparse examples must be single rows of one width, but one has shape {row.shape}; "
                "pass a batchify_fn that joins them"
            )
