"""The store of an MPI job. Every rank has each dense value; a row_sparse one is sharded by row."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nbtensor.core.array import Tensor, adopt
from nbtensor.core.context import cpu
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.files import FilePath
from nbtensor.core.held_signals import uninterrupted
from nbtensor.core.modes import Scope
from nbtensor.core.spec import CSR, ROW_SPARSE
from nbtensor.kvstore.arguments import Key
from nbtensor.kvstore.local import KVStore
from nbtensor.kvstore.reduction import sum_over_ranks
from nbtensor.kvstore.sharding import Table
from nbtensor.kvstore.world import READ, STEP, the_world
from nbtensor.ndarray.streamed import assemble_all
from nbtensor.optimizer import Optimizer, Updater, archive
from nbtensor.optimizer.updater import Layout, layout_of
from nbtensor.training.step import Gradients, sum_over_contexts, take_step
from nbtensor_ops.backend import HostArray


def _map_arrays(state: Any, change: Callable[[Tensor], object]) -> Any:
    if type(state) in (tuple, list):
        return type(state)(_map_arrays(item, change) for item in state)
    return change(state) if isinstance(state, Tensor) else state


def _row_states(state: object, rows: int) -> list[Tensor]:
    """The arrays in `state` that have something for each of `rows` rows."""
    found: list[Tensor] = []
    _map_arrays(state, found.append)
    return [array for array in found if array.shape[:1] == (rows,)]


class DistributedStore(KVStore):
    """Every rank calls `init`, `set_optimizer`, `load_optimizer_states` and `barrier`. The rest are free."""

    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self._world = the_world()
        self._world.meet("the creation of a kvstore")
        self._step = self._world.register(STEP, self._serve_push)
        self._read_state = self._world.register(READ, self._serve_state)

    @property
    def rank(self) -> int:
        return self._world.rank

    @property
    def num_workers(self) -> int:
        return self._world.size

    @property
    def bytes_sent(self) -> int:
        return self._world.bytes_sent

    def barrier(self) -> None:
        self._world.meet("a barrier")

    # ---- values

    def _check_optimizer(self, optimizer: Optimizer | None, has_table: bool) -> None:
        name = type(optimizer).__name__
        if getattr(optimizer, "_is_random", False):
            raise InvalidArgument(f"{name} cannot run on several ranks, whose weights its noise would drive apart")
        if has_table and getattr(optimizer, "_mixes_rows", False):
            raise InvalidArgument(f"{name} cannot step a sharded table, since it does not treat each row on its own")

    def _shared(self, value: Tensor, root: int = 0) -> Any:
        """What the store keeps of the value that `root` has."""
        if value.stype == ROW_SPARSE:
            table = Table(self._world, value._spec)
            table.scatter(value, root)
            return table
        return self._replicated(value, root)

    def _replicated(self, value: Tensor, root: int) -> Tensor:
        values = value.asnumpy()
        self._world.broadcast(values, root)
        return adopt(values, cpu()).as_in_context(value.ctx)

    def _enter(self, values: Mapping[Key, Tensor]) -> None:
        for key, value in values.items():
            if value.stype == CSR:
                raise InvalidArgument(f"a distributed kvstore cannot hold the csr value of {key!r}")
            if value._spec is not value._spec.for_gradient():
                raise InvalidArgument(f"the value of {key!r} is bfloat16, which only a Trainer shares among ranks")
            self._check_optimizer(getattr(self._updater, "optimizer", None), value.stype == ROW_SPARSE)
        self._world.meet(f"init of {[(key, value.stype, *layout_of(value)) for key, value in values.items()]}")
        self._values.update({key: self._shared(value) for key, value in values.items()})

    def _whole(self, key: Key) -> Tensor:
        value = self._values[key]
        return value.whole() if isinstance(value, Table) else value

    def _rows(self, key: Key, rows: HostArray) -> Tensor:
        value = self._values[key]
        return value.fetch(rows) if isinstance(value, Table) else super()._rows(key, rows)

    # ---- steps

    def _push(self, pushed: Gradients) -> None:
        self._ask_for_step(self._step, pushed)

    def _ask_for_step(self, service: int, pushed: Gradients) -> None:
        """Whatever can fail on this rank alone is done here, before the others join in."""
        with Scope(False, None):
            sums = sum_over_contexts(pushed).items()
            rows = {key: [x.tostype(ROW_SPARSE) if x.stype == CSR else x] for key, x in sums}
        self._world.ask(service, rows)

    def _serve_push(self, pushed: Gradients | None, *_: int) -> None:
        with self._agreed_settings(bool(pushed)) as factor:
            take_step(self._updater, pushed or {}, self._arrays_of, functools.partial(self._sum_over_ranks, factor))

    def _sum_over_ranks(self, factor: float, pushed: Gradients) -> dict[Key, Tensor]:
        own = {key: grad if factor == 1 else grad * factor for key, grad in sum_over_contexts(pushed).items()}
        return sum_over_ranks(self._world, self._values, own)

    @contextlib.contextmanager
    def _agreed_settings(self, has_pushed: bool) -> Iterator[float]:
        """Use the settings of the first rank that pushed, so that the ranks' weights stay equal.

        Gives the factor that keeps this rank's gradients at the scale that it asked for.
        """
        if not isinstance(self._updater, Updater):
            yield 1
            return
        optimizer = self._updater.optimizer
        own = optimizer.rescale_grad, optimizer.lr, optimizer.wd
        everyone = self._world.gather(np.array([has_pushed, *own], np.float64))
        rescale, lr, wd = everyone[everyone[:, 0].argmax(), 1:].tolist()
        try:
            optimizer.rescale_grad, optimizer.lr, optimizer.wd = rescale, lr, wd
            yield 1 if own[0] == rescale else own[0] / rescale
        finally:
            optimizer.rescale_grad, optimizer.lr, optimizer.wd = own

    def _arrays_of(self, key: Key) -> Sequence[Tensor]:
        value = self._values[key]
        return [value.shard if isinstance(value, Table) else value]

    def _tables(self) -> dict[Key, Table]:
        return {key: value for key, value in self._values.items() if isinstance(value, Table)}

    def set_optimizer(self, optimizer: Optimizer) -> None:
        updater = Updater(optimizer)
        self._check_optimizer(optimizer, bool(self._tables()))
        self._world.meet(f"set_optimizer with {type(optimizer).__name__}")
        self._updater = updater

    # ---- optimizer state, in the files that one process would write

    def _serve_state(self, rows: HostArray | None, table_number: int, position: int) -> HostArray:
        key, table = list(self._tables().items())[table_number]
        return table.serve_rows(_row_states(self._optimizer_updater().states[key], len(table.shard))[position], rows)

    def _whole_state(self, table_number: int, table: Table, state: object) -> object:
        positions = {id(shard): position for position, shard in enumerate(_row_states(state, len(table.shard)))}

        def whole(shard: Tensor) -> Tensor:
            if id(shard) not in positions:
                return shard
            details = table_number, positions[id(shard)]
            return table.whole_of(shard, lambda rows: self._world.ask(self._read_state, rows, details))

        return _map_arrays(state, whole)

    def save_optimizer_states(self, fname: FilePath, dump_optimizer: bool = False) -> None:
        updater = self._optimizer_updater()

        def write() -> None:
            snapshot = updater._snapshot(dump_optimizer)
            states, layouts = dict(snapshot["states"]), dict(snapshot["layouts"])
            for number, (key, table) in enumerate(self._tables().items()):
                if key in states:
                    states[key], layouts[key] = self._whole_state(number, table, states[key]), layout_of(table)
            archive.write_file(fname, snapshot | {"states": states, "layouts": layouts})

        self._world.write_once(fname, write)

    def _own_state(self, table: Table, state: object) -> object:
        return _map_arrays(state, lambda array: table.own_part(array) if array.shape[:1] == table.shape[:1] else array)

    def _load_states(self, fname: FilePath, weights: Mapping[Key, Layout | None] | None) -> None:
        updater, name = self._optimizer_updater(), os.fspath(fname)

        def read() -> Any:
            snapshot = archive.read_file(fname)
            updater._check_snapshot(snapshot, name, weights)
            return snapshot

        snapshot = self._world.together("loading the optimizer's state", read)
        states, layouts = snapshot["states"], snapshot["layouts"]

        def take_own_parts() -> None:
            updater._take_snapshot(snapshot)  # the old shards make room for the new
            for key, table in self._tables().items():
                if key in states:
                    states[key], layouts[key] = self._own_state(table, states[key]), layout_of(table.shard)

        uninterrupted(take_own_parts)
        assemble_all(states)
