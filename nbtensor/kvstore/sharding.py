"""Tables whose rows are split over the ranks."""

from collections.abc import Callable, Iterator
from typing import NoReturn

import numpy as np

from nbtensor.core import storage, writes
from nbtensor.core.alignment import sum_row_sparse
from nbtensor.core.arguments import INT64
from nbtensor.core.array import Tensor, adopt
from nbtensor.core.context import backend_of
from nbtensor.core.errors import MXNetError
from nbtensor.core.files import FilePath
from nbtensor.core.spec import DENSE, ROW_SPARSE, Spec, spec_of
from nbtensor.core.storage import RowSparse
from nbtensor.kvstore.arguments import distinct_rows
from nbtensor.kvstore.world import READ, World
from nbtensor.ndarray.streamed import RowSource, row_spans, source_of, streamed
from nbtensor_ops.backend import HostArray

# Row numbers, and the values of those rows.
HostRows = tuple[HostArray, HostArray]
_NO_ROWS = np.empty(0, INT64)


def owners_of(rows: HostArray, ranks: int) -> HostArray:
    """The rank that keeps each row, at the position `row // ranks`.

    Each run of `ranks` rows is dealt out one to a rank, starting at a hashed one. So shards have equal sizes,
    and neither neighbouring ids nor ids with a common stride pile up on one rank.
    """
    runs, places = np.divmod(rows, ranks)
    mixed = runs.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return ((places + (mixed >> np.uint64(33)).astype(INT64)) % ranks).astype(np.min_scalar_type(ranks))


def host_rows(array: Tensor) -> HostRows:
    """The rows that a dense or row_sparse array stores."""
    backend, data = backend_of(array.ctx), array._data
    rows = np.arange(len(array), dtype=INT64) if array.stype == DENSE else backend.to_host(data.indices)
    return rows, backend.to_host(storage.values_of(data))


def sum_of_parts(spec: Spec, rows: HostArray, values: HostArray, counts: HostArray) -> Tensor:
    """The row_sparse sum, in the order of the ranks, of the `counts[r]` rows that came from each rank r."""
    spec = spec.for_gradient()
    backend, bounds = backend_of(spec.ctx), counts.cumsum()[:-1]
    ids, data = backend.from_host(rows, INT64), backend.from_host(values, spec.dtype)
    spans = zip([0, *bounds.tolist()], counts.tolist(), strict=True)
    terms = [RowSparse(data[at : at + n], ids[at : at + n], spec.shape) for at, n in spans if n]
    return adopt(sum_row_sparse(backend, terms) if len(terms) > 1 else RowSparse(data, ids, spec.shape), spec.ctx)


def _blocks_of(array: Tensor) -> Iterator[HostRows]:
    """The rows that an array stores, in blocks."""
    source = source_of(array)
    if source is not None:
        for start, stop in () if source.is_zero else row_spans(array.shape):
            yield np.arange(start, stop, dtype=INT64), source.block(start, stop)
        return
    backend, data = backend_of(array.ctx), array._data
    values = storage.values_of(data)
    for start, stop in row_spans(values.shape):
        rows = np.arange(start, stop) if array.stype == DENSE else backend.to_host(data.indices[start:stop])
        yield rows, backend.to_host(values[start:stop])


class Table:
    """A row_sparse array, of which this rank holds `shard`. The last row of a shard may be padding."""

    def __init__(self, world: World, spec: Spec) -> None:
        self.world, self._spec = world, spec.stored_as(ROW_SPARSE)
        self.shape, self.dtype, self.ctx, self.stype = spec.shape, spec.dtype, spec.ctx, ROW_SPARSE
        self.shard = self._new_shard(self._spec)
        self._fetch = world.register(READ, self._serve_fetch)

    @property
    def version(self) -> int:
        """Differs after any change of the values."""
        return writes.last_write(self.shard)

    def _new_shard(self, whole: Spec) -> Tensor:
        backend, count = backend_of(self.ctx), -(-self.shape[0] // self.world.size)
        zeros = backend.zeros((count, *whole.shape[1:]), whole.dtype)
        return adopt(zeros if whole.stype == DENSE else RowSparse(zeros, backend.arange(count), zeros.shape), self.ctx)

    def _put(self, shard: Tensor, positions: HostArray, values: HostArray) -> None:
        backend = backend_of(self.ctx)
        writes.put_rows(shard, backend.from_host(positions, INT64), backend.from_host(values, shard._spec.dtype))

    def _address(self, rows: HostArray) -> tuple[HostArray, HostArray, HostArray, HostArray]:
        """Tell the owners of `rows` their positions. Gives the order sent, both counts, and the positions received."""
        owners = owners_of(rows, self.world.size)
        order, sent = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=self.world.size)
        received = self.world.exchange_counts(sent)
        return order, sent, received, self.world.exchange_rows(rows[order] // self.world.size, sent, received)

    def _deliver(self, part: HostRows | None, spec: Spec) -> tuple[HostArray, HostArray, HostArray]:
        rows, values = part or (_NO_ROWS, np.empty((0, *self.shape[1:]), spec.dtype))
        order, sent, received, positions = self._address(rows)
        return positions, self.world.exchange_rows(values.take(order, 0), sent, received), received

    # ---- for all ranks together

    def serve_rows(self, shard: Tensor, rows: HostArray | None) -> HostArray:
        """The values of `rows` of the array that `shard` is this rank's part of."""
        order, sent, received, positions = self._address(_NO_ROWS if rows is None else rows)
        backend = backend_of(shard.ctx)
        answer = backend.to_host(storage.read_rows(backend, shard._data, backend.from_host(positions, INT64)))
        by_owner = self.world.exchange_rows(answer, received, sent)
        values = np.empty_like(by_owner)
        values[order] = by_owner
        return values

    def _serve_fetch(self, rows: HostArray | None, *_: int) -> HostArray:
        return self.serve_rows(self.shard, rows)

    def sum_for_shard(self, part: HostRows | None) -> Tensor:
        """The sum of what every rank has for this rank's rows, as a row_sparse array in the shape of `shard`."""
        return sum_of_parts(self.shard._spec, *self._deliver(part, self._spec.for_gradient()))

    def scatter(self, value: Tensor, root: int = 0) -> None:
        """Take the values that `root` has. `value` is not looked at on the other ranks."""
        blocks = _blocks_of(value) if self.world.rank == root else iter(())
        if self.version and self.shard._data.is_full:  # a new shard would double the memory for a while
            writes.fill(self.shard, 0)
        else:
            self.shard = self._new_shard(self._spec)
            writes.note_write(self.shard)
        while True:
            rows, values = next(blocks, (None, None))
            if not self.world.gather(np.array([rows is not None])).any():
                return
            part = None if rows is None or values is None else (rows, values.astype(self.dtype, copy=False))
            self._put(self.shard, *self._deliver(part, self._spec)[:2])

    def assign(self, value: Tensor) -> None:
        """Meet the other ranks, and take the values that rank 0 has."""
        source = source_of(value)
        if isinstance(source, TableRows) and source.table is self:
            return
        if value.stype not in (DENSE, ROW_SPARSE) or not (source is None or source.is_fixed):
            value = value.tostype(ROW_SPARSE)
        self.world.meet(f"setting a table of shape {self.shape}")
        self.scatter(value)

    # ---- for one rank

    def own_part(self, whole: Tensor) -> Tensor:
        """This rank's part of another array with as many rows, such as the optimizer's state."""
        shard, ranks = self._new_shard(whole._spec), self.world.size
        for rows, values in _blocks_of(whole):
            is_used = values.reshape(len(rows), -1).any(axis=1)  # zeros need not take memory
            kept = is_used & (owners_of(rows, ranks) == self.world.rank)
            self._put(shard, rows[kept] // ranks, values[kept])
        return shard

    def fetch(self, rows: HostArray) -> Tensor:
        """A row_sparse array with the sorted, distinct `rows`."""
        backend, values = backend_of(self.ctx), self.world.ask(self._fetch, rows)
        fetched = RowSparse(backend.from_host(values, self.dtype), backend.from_host(rows, INT64), self.shape)
        return adopt(fetched, self.ctx)

    def fetch_ids(self, ids: Tensor, name: str) -> Tensor:
        """`fetch` for unchecked ids in any order. Errors call the table `name`."""
        return self.fetch(distinct_rows(ids, self.shape[0], name))

    def whole(self) -> Tensor:
        """The table as an array that is saved block by block, and gathered only if it is used otherwise."""
        return self.whole_of(self.shard, lambda rows: self.world.ask(self._fetch, rows))

    def whole_of(self, shard: Tensor, fetch: Callable[[HostArray], HostArray]) -> Tensor:
        """`whole` for the array that `shard` is a part of, and that `fetch` reads."""
        spec = spec_of((self.shape[0], *shard.shape[1:]), shard._spec.dtype, shard.stype, self.ctx)
        return streamed(spec, TableRows(self, fetch))


class TableRows(RowSource):
    """Rows that are fetched from their owners."""

    is_fixed = False

    def __init__(self, table: Table, fetch: Callable[[HostArray], HostArray]) -> None:
        self.table, self._fetch, self._version = table, fetch, table.version

    def block(self, start: int, stop: int) -> HostArray:
        if self.table.version != self._version:
            raise MXNetError("this sharded table has changed since it was asked for; save or copy it before a step")
        return self._fetch(np.arange(start, stop, dtype=INT64))

    def write_once(self, path: FilePath, write: Callable[[], None]) -> None:
        self.table.world.write_once(path, write)


class Unavailable(RowSource):
    """Stands in for the values of a sharded parameter."""

    is_fixed = False

    def __init__(self, name: str) -> None:
        self._name = name

    def check_whole(self) -> NoReturn:
        raise MXNetError(
            f"the parameter {self._name!r} is sharded over the ranks, and none has all of it: "
            "fetch rows with row_sparse_data(ids), outside any hybridized block"
        )

    def block(self, start: int, stop: int) -> HostArray:
        self.check_whole()
