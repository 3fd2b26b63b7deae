"""The store of one process."""

from collections.abc import Mapping, Sequence
from typing import Any

from nbtensor.core import storage
from nbtensor.core.array import Tensor, adopt, check_fits
from nbtensor.core.context import backend_of
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.files import FilePath
from nbtensor.core.modes import Scope
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE
from nbtensor.core.writes import check_writable, overwrite
from nbtensor.initializer import Initializer, Load, Mixed
from nbtensor.initializer.deferred import drawn_weight
from nbtensor.kvstore.arguments import Key, Keys, Values, distinct_rows, pairs
from nbtensor.optimizer import Optimizer, Updater
from nbtensor.optimizer.updater import Layout, layout_of
from nbtensor.training.step import Gradients, UpdateRule, take_step
from nbtensor_ops.backend import HostArray


def _replace(key: Key, pushed: Tensor, stored: Tensor) -> None:
    pushed.copyto(stored)


class KVStore:
    """Arrays under keys. Make one with `kv.create`.

    Each method takes a key or a list of keys, and for each key an array or a list of arrays.
    `priority` is a scheduling hint, and changes nothing since calls run at once.
    """

    OPTIMIZER = "optimizer"

    def __init__(self, kind: str) -> None:
        self._type = kind
        self._values: dict[Key, Any] = {}
        self._updater: UpdateRule = _replace

    @property
    def type(self) -> str:
        """The name that the store was created with."""
        return self._type

    @property
    def rank(self) -> int:
        """The number of this process, from 0."""
        return 0

    @property
    def num_workers(self) -> int:
        """How many processes share the store."""
        return 1

    @property
    def bytes_sent(self) -> int:
        """How many bytes this process has addressed to other ranks, through any store."""
        return 0

    @staticmethod
    def is_capable(capability: str) -> bool:
        """Whether the store has a capability. The only one is `optimizer`."""
        if capability.lower() != KVStore.OPTIMIZER:
            raise InvalidArgument(f"unknown capability {capability!r}")
        return True

    def _stored(self, key: Key) -> Any:
        if key not in self._values:
            raise InvalidArgument(f"the key {key!r} has not been initialized in this kvstore")
        return self._values[key]

    def _fitting(self, key: Keys, arrays: Values | None, what: str) -> list[tuple[Key, Tensor]]:
        found = pairs(key, arrays, what)
        for name, array in found:
            check_fits(array, self._stored(name), f"{what} for the key {name!r}")
        return found

    def _new_values(self, key: Keys, value: Values) -> dict[Key, Tensor]:
        """The first array of each key, none of which may be in use."""
        first = dict(reversed(pairs(key, value, "the value")))
        if isinstance(key, list | tuple) and len(first) < len(key):
            raise InvalidArgument(f"the keys {key} have a repeat")
        for name in first.keys() & self._values.keys():
            raise InvalidArgument(f"the key {name!r} is already initialized")
        return dict(reversed(first.items()))

    def _enter(self, values: Mapping[Key, Tensor]) -> None:
        self._values.update({name: array.copy() for name, array in values.items()})

    def init(self, key: Keys, value: Values, initializer: str | Initializer | Mixed | Load | None = None) -> None:
        """Store a copy of `value`, rank 0's if there are several. It fixes the key's shape, dtype and storage type.

        With an `initializer` the values come from that instead, so a table need not exist outside the store.
        """
        with Scope(False, None):
            values = self._new_values(key, value)
            if initializer is not None:
                values = {name: drawn_weight(initializer, str(name), x._spec) for name, x in values.items()}
            self._enter(values)

    def push(self, key: Keys, value: Values, priority: int = 0) -> None:
        """Sum each key's arrays. The sum is the gradient for the optimizer, or without one the new value."""
        pushed: dict[Key, list[Tensor]] = {}
        for name, array in self._fitting(key, value, "the value"):
            pushed.setdefault(name, []).append(array)
        self._push(pushed)

    def _push(self, pushed: Gradients) -> None:
        take_step(self._updater, pushed, self._arrays_of)

    def _arrays_of(self, key: Key) -> Sequence[Tensor]:
        """The array that a push updates, and any that follow it."""
        return [self._values[key]]

    def _whole(self, key: Key) -> Tensor:
        return self._values[key]

    def pull(self, key: Keys, out: Values | None = None, priority: int = 0, ignore_sparse: bool = True) -> None:
        """Copy each key's value into `out`. With `ignore_sparse`, sparse arrays in `out` are left alone."""
        targets = [pair for pair in self._fitting(key, out, "out") if pair[1].stype == DENSE or not ignore_sparse]
        with Scope(False, None):
            for name, target in targets:
                self._whole(name).copyto(target)

    def pushpull(self, key: Keys, value: Values, out: Values | None = None, priority: int = 0) -> None:
        """`push`, then `pull` into `out`, or else into `value`."""
        self._fitting(key, value if out is None else out, "out")
        self.push(key, value)
        self.pull(key, value if out is None else out, ignore_sparse=False)

    def broadcast(self, key: Keys, value: Values, out: Values, priority: int = 0) -> None:
        """`init`, then `pull`."""
        new = self._new_values(key, value)
        for name, target in pairs(key, out, "out"):
            check_fits(target, new[name], f"out for the key {name!r}")
        self.init(key, value)
        self.pull(key, out, ignore_sparse=False)

    def _rows(self, key: Key, rows: HostArray) -> Tensor:
        """A new row_sparse array with the sorted, distinct `rows` of a value."""
        value = self._values[key]
        backend = backend_of(value.ctx)
        indices = backend.from_host(rows, rows.dtype)
        return adopt(
            storage.RowSparse(storage.read_rows(backend, value._data, indices), indices, value.shape), value.ctx
        )

    def row_sparse_pull(self, key: Keys, out: Values | None = None, priority: int = 0, row_ids: Any = None) -> None:
        """Make the row_sparse `out` store just the rows `row_ids`: one array of ids, or one for each of `out`."""
        targets = self._fitting(key, out, "out")
        if row_ids is None:
            raise InvalidArgument("row_sparse_pull needs row_ids")
        is_nested = isinstance(row_ids, list | tuple) and not all(isinstance(item, int) for item in row_ids)
        ids = [array for _, array in pairs([0] * len(row_ids), row_ids, "row_ids")] if is_nested else [row_ids]
        if len(ids) not in (1, len(targets)):
            raise InvalidArgument(f"got {len(ids)} arrays of row_ids for {len(targets)} arrays in out")
        requests = []
        with Scope(False, None):
            for (name, target), wanted in zip(targets, ids * (len(targets) // len(ids)), strict=True):
                if target.stype != ROW_SPARSE or self._values[name].stype == CSR:
                    raise InvalidArgument(f"row_sparse_pull of {name!r} needs a row_sparse out, and a value with rows")
                check_writable(target)
                requests.append(distinct_rows(wanted, len(target), name))
            for (name, target), rows in zip(targets, requests, strict=True):
                overwrite(target, self._rows(name, rows).as_in_context(target.ctx)._data, True)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """Have `optimizer` step the stored values with what is pushed. The key is its index."""
        self._updater = Updater(optimizer)

    def _set_updater(self, updater: UpdateRule) -> None:
        """Have each push call `updater(key, pushed, stored)`. MXNet's tutorials use this private name."""
        self._updater = updater

    def set_gradient_compression(self, compression_params: Mapping[str, object] | None) -> None:
        """Refuse any compression: gradients are summed exactly."""
        if compression_params and compression_params.get("type") != "none":
            raise InvalidArgument("gradient compression is not supported")

    def _optimizer_updater(self) -> Updater:
        if not isinstance(self._updater, Updater):
            raise MXNetError("this kvstore has no optimizer; call set_optimizer first")
        return self._updater

    def save_optimizer_states(self, fname: FilePath, dump_optimizer: bool = False) -> None:
        """Save the states and step counts; with `dump_optimizer` also the hyperparameters and the schedule."""
        self._optimizer_updater()._save(fname, dump_optimizer)

    def load_optimizer_states(self, fname: FilePath) -> None:
        """Restore what `save_optimizer_states` wrote. A failure changes nothing."""
        self._load_states(fname, {key: layout_of(value) for key, value in self._values.items()} or None)

    def _load_states(self, fname: FilePath, weights: Mapping[Key, Layout | None] | None) -> None:
        self._optimizer_updater()._load(fname, weights)

    def barrier(self) -> None:
        """Wait until every rank has called this, and so has pushed all that it pushes before."""

    def _barrier(self) -> None:
        """`barrier`, under the name that MXNet gives it."""
        self.barrier()
