"""Summing what the ranks push: dense arrays by Allreduce, row_sparse ones as rows."""

from collections.abc import Mapping

import numpy as np

from nbtensor.core import storage
from nbtensor.core.arguments import FLOAT16, FLOAT32, INT64, DType
from nbtensor.core.array import Tensor, adopt
from nbtensor.core.context import backend_of
from nbtensor.core.spec import DENSE
from nbtensor.kvstore.arguments import Key
from nbtensor.kvstore.sharding import Table, host_rows, sum_of_parts
from nbtensor.kvstore.world import World
from nbtensor_ops.backend import HostArray

# What a rank has for a key is a number of rows, or one of these.
_NOTHING, _DENSE = -1, -2
# Smaller arrays are joined into one Allreduce, since copying them costs less than a message each.
_SMALL_BYTES = 1 << 18


def _dense_values(pushed: Tensor | None, stored: Tensor) -> HostArray:
    if pushed is None:
        values = np.zeros(stored.size, stored._spec.for_gradient().dtype)
    else:
        backend = backend_of(pushed.ctx)
        values = backend.to_host(storage.as_dense(backend, pushed._data)).reshape(-1)
    return values.astype(FLOAT32) if values.dtype == FLOAT16 else values  # MPI cannot add float16


def _sum_dense(world: World, stored: Mapping[Key, Tensor], pushed: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    batches: dict[tuple[DType, Key | None], dict[Key, HostArray]] = {}
    for key, array in stored.items():
        values = _dense_values(pushed.get(key), array)
        batches.setdefault((values.dtype, None if values.nbytes < _SMALL_BYTES else key), {})[key] = values
    sums = {}
    for batch in batches.values():
        parts, start = list(batch.values()), 0
        total = world.sum(parts[0] if len(parts) == 1 else np.concatenate(parts))
        for key in batch:
            spec = stored[key]._spec.for_gradient()
            values = total[start : start + spec.size].reshape(spec.shape)
            sums[key], start = adopt(backend_of(spec.ctx).from_host(values, spec.dtype), spec.ctx), start + spec.size
    return sums


def _sum_rows(world: World, stored: Tensor, pushed: Tensor | None, counts: HostArray) -> Tensor:
    nothing = np.empty(0, INT64), np.empty((0, *stored.shape[1:]), stored._spec.for_gradient().dtype)
    rows, values = nothing if pushed is None else host_rows(pushed)
    return sum_of_parts(stored._spec, world.gather_rows(rows, counts), world.gather_rows(values, counts), counts)


def sum_over_ranks(
    world: World, stored: Mapping[Key, Tensor | Table], pushed: Mapping[Key, Tensor]
) -> dict[Key, Tensor]:
    """The sum for each key that any rank pushed; for a Table, just this rank's rows. All ranks call this together."""
    offers = [
        _NOTHING if key not in pushed else _DENSE if pushed[key].stype == DENSE else len(pushed[key]._data.indices)
        for key in stored
    ]
    all_offers = world.gather(np.array(offers, INT64))
    is_pushed, is_dense = (all_offers != _NOTHING).any(0).tolist(), (all_offers == _DENSE).any(0).tolist()
    sums, dense = {}, {}
    for column, (key, value) in enumerate(stored.items()):
        if not is_pushed[column]:
            continue
        if isinstance(value, Table):
            own_rows = value.sum_for_shard(host_rows(pushed[key]) if key in pushed else None)
            sums[key] = own_rows.tostype(DENSE) if is_dense[column] else own_rows
        elif is_dense[column]:
            dense[key] = value
        else:
            sums[key] = _sum_rows(world, value, pushed.get(key), all_offers[:, column].clip(0))
    sums |= _sum_dense(world, dense, pushed)
    return {key: sums[key] for key in stored if key in sums}
