"""Applying a module's gradients: directly, or through a kvstore that holds the true weights."""

from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from nbtensor import kvstore as kv
from nbtensor import optimizer as optimizers
from nbtensor.core.array import Tensor, alias
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.files import FilePath
from nbtensor.core.spec import ROW_SPARSE
from nbtensor.core.writes import replace_storage
from nbtensor.kvstore import KVStore
from nbtensor.module.arguments import OptimizerParams, Store
from nbtensor.module.parameters import Parameters
from nbtensor.module.repeats import OptimizerRequest, differing_settings, given_settings
from nbtensor.ndarray.streamed import RowSource, stream_into
from nbtensor.operators.shape.creation import zeros_of
from nbtensor.optimizer import Optimizer
from nbtensor.optimizer.base import Index
from nbtensor.optimizer.updater import Layout, layout_of
from nbtensor.symbol import Symbol
from nbtensor.training.step import take_step


class Updates:
    """Steps the module's own arrays, which are always whole. The optimizer knows weights by their position."""

    store: Any = None
    request: OptimizerRequest

    def __init__(self, parameters: Parameters, optimizer: Optimizer, names: list[str]) -> None:
        self.parameters, self.optimizer = parameters, optimizer
        self.keys: dict[str, int | str] = {name: index for index, name in enumerate(names)}
        self.updater = optimizers.get_updater(optimizer)
        if not optimizer.idx2name:  # other modules may share the optimizer
            self.updater._impose(idx2name=dict(enumerate(names)))

    def _enter(self, names: Collection[str]) -> None:
        """Hand these parameters to the store, if there is one."""

    def include(self, names: Collection[str]) -> None:
        """Take on a bucket's own parameters. Their keys are their names, whatever order the buckets come in."""
        optimizer, is_by_name = self.optimizer, bool(self.optimizer.sym_info)
        for name in [name for name in names if name not in self.keys]:
            self._enter([name])
            self.keys[name] = optimizer.idx2name[name] = name
            attributes = self.parameters.slots[name].attributes if is_by_name else {}
            for kind in ("lr_mult", "wd_mult"):
                if f"__{kind}__" in attributes:
                    getattr(optimizer, kind).setdefault(name, float(attributes[f"__{kind}__"]))
            if is_by_name and not name.endswith(("_weight", "_gamma")):
                optimizer.wd_mult.setdefault(name, 0.0)

    def step(self, gradients: Mapping[str, list[Tensor]]) -> None:
        """Update each parameter with the sum of its gradients."""
        arrays = {self.keys[name]: self.parameters.arrays[name] for name in gradients}
        take_step(self.updater, {self.keys[name]: terms for name, terms in gradients.items()}, arrays.__getitem__)

    def pull_rows(self, row_ids: Mapping[str, Any]) -> None:
        """Fetch the rows of row_sparse parameters that a batch needs."""

    def synchronize(self) -> None:
        """Let the module see its whole tables again, if that is free."""

    def write(self, values: Mapping[str, Tensor]) -> None:
        """Set the true weights, after `synchronize`."""
        self.parameters.write(values)

    def whole(self, name: str) -> Tensor:
        """The true value of a parameter, not necessarily a copy."""
        return self.parameters.average(name)

    def save_states(self, path: FilePath) -> None:
        """Write the optimizer's state."""
        self.updater._save(path)

    def load_states(self, path: FilePath) -> None:
        """Read the optimizer's state: all of it, or on an error none."""
        weights: dict[Any, Layout] = {
            key: layout_of(self.parameters.arrays[name][0]) for name, key in self.keys.items()
        }
        self.updater._load(path, dict.fromkeys(self.parameters.waiting) | weights)


class _StoreUpdates(Updates):
    """The store runs the optimizer, which knows weights by name. The module has the rows that it last pulled."""

    def __init__(self, parameters: Parameters, optimizer: Optimizer, names: list[str], store: KVStore) -> None:
        self.parameters, self.optimizer, self.store = parameters, optimizer, store
        self.keys = {name: name for name in names}
        self._enter(names)
        store.set_optimizer(optimizer)

    def _is_table(self, name: str) -> bool:
        return self.parameters.slots[name].spec.stype == ROW_SPARSE

    def _show(self, name: str, value: Tensor) -> None:
        """Point the module's array at the storage of `value`."""
        replace_storage(self.parameters.arrays[name][0], value._data)
        self.parameters.mirror(name)

    def pull_rows(self, row_ids: Mapping[str, Any]) -> None:
        pulled = {name: zeros_of(self.parameters.arrays[name][0]) for name in sorted(row_ids) if self._is_table(name)}
        for name, rows in pulled.items():
            self.store.row_sparse_pull(name, out=rows, row_ids=row_ids[name])
        for name, rows in pulled.items():
            self._show(name, rows)

    def whole(self, name: str) -> Tensor:
        return self.store._whole(name) if name in self.keys else super().whole(name)

    def save_states(self, path: FilePath) -> None:
        self.store.save_optimizer_states(path)

    def load_states(self, path: FilePath) -> None:
        self.store.load_optimizer_states(path)


class _LocalStoreUpdates(_StoreUpdates):
    """The store is given the module's own memory, so that no step copies a weight back."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name in self.keys:  # a pickle keeps values, but not that arrays share them
            self._show(name, self.whole(name))
        self._enter(self.keys)

    def _enter(self, names: Collection[str]) -> None:
        for name in names:
            self.store._values[name] = alias(self.parameters.arrays[name][0], None)

    def step(self, gradients: Mapping[str, list[Tensor]]) -> None:
        take_step(self.store._updater, dict(gradients.items()), self._arrays_of)

    def _arrays_of(self, key: Index) -> list[Tensor]:
        """A table of which the module shows only the pulled rows has no replicas to keep up."""
        whole, (first, *replicas) = self.store._whole(key), self.parameters.arrays[str(key)]
        return [whole, *replicas] if first._data is whole._data else [whole]

    def synchronize(self) -> None:
        for name in self.keys:
            if self._is_table(name):
                self._show(name, self.whole(name))


class _NotPulled(RowSource):
    """Stands in for a sharded table until `prepare` has fetched rows of it."""

    is_fixed = False

    def __init__(self, name: str) -> None:
        self._name = name

    def check_whole(self) -> NoReturn:
        raise MXNetError(
            f"the rows of {self._name!r} are in a distributed kvstore: call prepare(batch, sparse_row_id_fn) "
            "before forward, or pass sparse_row_id_fn to fit, score or predict"
        )


class _DistributedUpdates(_StoreUpdates):
    """Tables are sharded over the ranks, and the module has none of their rows until it pulls some."""

    def __getstate__(self) -> NoReturn:
        raise MXNetError("a module whose weights are in a distributed kvstore cannot be pickled; use save_checkpoint")

    def _enter(self, names: Collection[str]) -> None:
        self.store.init(list(names), [self.parameters.arrays[name][0] for name in names])
        self._refresh(names)

    def _refresh(self, names: Collection[str]) -> None:
        for name in filter(self._is_table, names):
            for array in self.parameters.arrays[name]:
                stream_into(array, _NotPulled(name))
        self._pull_dense(names)

    def _pull_dense(self, names: Collection[str]) -> None:
        for name in names:
            if not self._is_table(name):
                self.store.pull(name, self.parameters.arrays[name][0])
                self.parameters.mirror(name)

    def step(self, gradients: Mapping[str, list[Tensor]]) -> None:
        self.store.push(list(gradients), list(gradients.values()))
        self._pull_dense(gradients)

    def synchronize(self) -> None:
        self.store.barrier()  # ranks with more batches have stepped since this one last pulled
        self._pull_dense(self.keys)

    def write(self, values: Mapping[str, Tensor]) -> None:
        stored = [name for name in values if name in self.keys]
        for name in stored:
            if self._is_table(name):
                self.store._values[name].assign(values[name])
            else:
                self.store.barrier()
                self.store._shared(values[name]).copyto(self.store._values[name])
        self._refresh(stored)
        self.parameters.write({name: value for name, value in values.items() if name not in stored})


def _as_optimizer(
    optimizer: str | Optimizer, options: OptimizerParams, symbol: Symbol, names: list[str], rescale_grad: float
) -> Optimizer:
    positions = dict(enumerate(names))
    if isinstance(optimizer, str):
        settings = {"rescale_grad": rescale_grad, **dict(options or ())}
        return optimizers.create(optimizer, sym=symbol, param_idx2name=positions, **settings)
    if not isinstance(optimizer, optimizers.Optimizer):
        raise WrongType(f"optimizer must be a name or an Optimizer, not {optimizer!r}")
    if differing := differing_settings(optimizer, given_settings(options)):
        raise InvalidArgument(
            f"optimizer_params cannot change the {differing[0]} of an Optimizer object; pass it to the constructor"
        )
    return optimizer


def create_updates(
    parameters: Parameters,
    symbol: Symbol,
    batch_size: int,
    kvstore: Store,
    optimizer: str | Optimizer,
    options: OptimizerParams,
    old: Updates | None,
) -> Updates:
    """The updates that `init_optimizer` asks for, in place of `old`."""
    if not isinstance(kvstore, str | kv.KVStore | None):
        raise WrongType(f"kvstore must be a name, a KVStore or None, not {kvstore!r}")
    store = kv.create(kvstore) if isinstance(kvstore, str) else kvstore
    names = [name for name, slot in parameters.slots.items() if not slot.is_aux]
    if store is not None and (old is None or store is not old.store):
        for name in sorted(store._values.keys() & names):
            raise InvalidArgument(f"the kvstore already has the key {name!r}; give each module a store of its own")
    workers = store.num_workers if store is not None else 1
    optimizer = _as_optimizer(optimizer, options, symbol, names, 1 / (max(batch_size, 1) * workers))
    if isinstance(old, _DistributedUpdates):
        if store is not old.store:
            raise InvalidArgument(f"the weights are in a {old.store.type} kvstore; pass that same KVStore object")
        old.optimizer = optimizer
        store.set_optimizer(optimizer)
        return old
    if old is not None:
        old.synchronize()
    if store is not None and "dist" in store.type:
        return _DistributedUpdates(parameters, optimizer, names, store)
    for name in names:
        parameters.mirror(name)  # a table that was put off for sharding is made once, for all contexts
    if isinstance(kvstore, kv.KVStore):
        return _LocalStoreUpdates(parameters, optimizer, names, kvstore)
    return Updates(parameters, optimizer, names)
