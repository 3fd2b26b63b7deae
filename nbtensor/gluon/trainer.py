"""The Trainer, which applies an optimizer to parameters."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

from nbtensor import kvstore as kv
from nbtensor import optimizer as optimizers
from nbtensor.core.arguments import as_bool, as_float
from nbtensor.core.array import Tensor, leaf_of
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.files import FilePath
from nbtensor.core.graph import Leaf
from nbtensor.core.modes import Scope
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.parameter_dict import by_path
from nbtensor.optimizer import archive
from nbtensor.optimizer.base import Index
from nbtensor.optimizer.updater import Layout, layout_of
from nbtensor.training.step import Gradients, sum_over_contexts, take_step

if TYPE_CHECKING:
    from nbtensor.gluon.checkpoints import Checkpointer
    from nbtensor.gluon.compiled_step import CompiledStep
    from nbtensor.gluon.distributed import ParameterStore

__all__ = ["Trainer"]


class StaleGradient(MXNetError, UserWarning):
    """A parameter got no gradient since its last step. MXNet raises a UserWarning for that."""


class LossScaling(Protocol):
    """What a Trainer asks of the loss scaler that `contrib.amp.init_trainer` gives it."""

    def _factor_in(self, gradients: Sequence[Tensor]) -> float | None: ...

    def _count_step(self, has_overflowed: bool) -> None: ...


def _distinct_parameters(params: Any) -> dict[Index, Parameter]:
    """Each parameter under the position at which it first appears. A dict is taken in the order of its keys."""
    if hasattr(params, "keys"):
        params = [param for _, param in sorted(by_path(params).items())]  # saved states depend on this order
    if not isinstance(params, list | tuple):
        raise WrongType(f"params must be a list or dict of Parameters, not {type(params).__name__}")
    first: dict[int, int] = {}
    for index, param in enumerate(params):
        if not isinstance(param, Parameter):
            raise WrongType(f"params must hold Parameters, but has a {type(param).__name__}")
        first.setdefault(id(param), index)
    return {index: params[index] for index in first.values()}


class Trainer:
    """Steps `params`, a list or dict, with an Optimizer or with the name of one and its `optimizer_params`.

    Gradients on several contexts are summed, and with `kvstore="dist_sync"` those of all MPI ranks too. Within one
    process a row_sparse parameter needs no kvstore. `update_on_kvstore` is a hint that changes no result.
    """

    _checkpointer: Checkpointer | None = None
    _amp_loss_scaler: LossScaling | None = None
    _has_compiled = False
    _kv_initialized = True  # scripts ask before they use `_kvstore`

    def __init__(
        self,
        params: Mapping[str, Parameter] | Sequence[Parameter],
        optimizer: str | optimizers.Optimizer,
        optimizer_params: Mapping[str, object] | None = None,
        kvstore: str | kv.KVStore | None = "device",
        compression_params: Mapping[str, object] | None = None,
        update_on_kvstore: bool | None = None,
    ) -> None:
        self._by_index = _distinct_parameters(params)
        if not isinstance(optimizer, optimizers.Optimizer):
            optimizer = optimizers.create(optimizer, **(optimizer_params or {}))
        elif optimizer_params:
            raise InvalidArgument("optimizer_params cannot be given with an Optimizer object")
        if update_on_kvstore is not None:
            as_bool(update_on_kvstore, "update_on_kvstore")
        store = kvstore if isinstance(kvstore, kv.KVStore) else kv.create(kvstore or "local")
        store.set_gradient_compression(compression_params)
        self._store: ParameterStore | None = None
        if store.type.startswith("dist"):
            from nbtensor.gluon.distributed import ParameterStore  # a single process does without it
            from nbtensor.gluon.rank_checkpoints import RankCheckpointer

            self._store = ParameterStore(store.type, self._by_index, optimizer)
            self._checkpointer = RankCheckpointer(self._by_index, self._store)  # now, to serve another rank's save
        else:
            for param in self._by_index.values():
                if param._table is not None:
                    raise InvalidArgument(f"the parameter {param.name!r} is sharded, and needs kvstore='dist_sync'")
        self._shares_statistics_next = bool(kvstore) and self._store is None
        self._optimizer, self._scale = optimizer, optimizer.rescale_grad
        self._updater = optimizers.Updater(optimizer) if self._store is None else self._store._optimizer_updater()
        self._introduce_parameters()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checkpointer": self._store and self._checkpointer}  # it follows the originals' writes

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._introduce_parameters()  # a copy of an optimizer knows none

    def _introduce_parameters(self) -> None:
        self._updater._impose(param_dict=self._by_index)
        for index, param in self._by_index.items():
            param._follow(self._updater, index)

    @property
    def optimizer(self) -> Any:
        """The optimizer in use."""
        return self._updater._own_optimizer()

    @property
    def learning_rate(self) -> float:
        """The current learning rate."""
        return self._updater._own_optimizer().learning_rate

    def set_learning_rate(self, lr: float) -> None:
        """Change the learning rate of an optimizer that has no scheduler."""
        self._optimizer.set_learning_rate(lr)

    # MXNet's private attributes, which training scripts read.

    @property
    def _params(self) -> list[Parameter]:
        return [*self._by_index.values()]

    @property
    def _updaters(self) -> list[optimizers.Updater]:
        return [self._updater]

    @property
    def _kvstore(self) -> kv.KVStore | None:
        return self._store

    @property
    def _update_on_kvstore(self) -> bool:
        return self._store is not None

    def _pending(self, ignore_stale_grad: bool) -> tuple[Gradients, list[Leaf]]:
        """The new gradients, and the variables that hold them. Raises for a parameter that cannot be stepped."""
        gradients: dict[Index, list[Tensor]] = {}
        fresh = []
        for index, param in self._by_index.items():
            if param._grad_req == "null":
                continue
            for array in (param._arrays or param._copies()).values():
                leaf: Leaf = array._entry[0]  # type: ignore[index, assignment]  # it has a gradient
                if leaf.is_fresh:
                    fresh.append(leaf)
                    gradients.setdefault(index, []).append(leaf.grad)
                elif not ignore_stale_grad:
                    raise self._stale(param, array)
            if type(param.lr_mult) is not float or type(param.wd_mult) is not float:
                self._check_multipliers(param)
        return gradients, fresh

    @staticmethod
    def _stale(param: Parameter, array: Tensor) -> StaleGradient:
        return StaleGradient(
            f"the gradient of the parameter {param.name!r} on {array.ctx} is stale: no backward pass has "
            "reached it since the last step. If the model uses only some of its parameters at a time, "
            "pass ignore_stale_grad=True to skip the others"
        )

    @staticmethod
    def _check_multipliers(param: Parameter) -> None:
        for multiplier in (param.lr_mult, param.wd_mult):
            as_float(multiplier, f"each multiplier of the parameter {param.name!r}")

    def _checked_size(self, batch_size: float) -> float:
        size = as_float(batch_size, "batch_size") if type(batch_size) is not int else batch_size
        if not 0 < size < math.inf and (size or self._store is None):
            raise InvalidArgument(f"batch_size must be positive and finite, but is {batch_size}")
        return size

    def _arrays_of(self, index: Index) -> list[Tensor]:
        return [*self._by_index[index]._arrays.values()]

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Sum each gradient over the contexts, divide it by `batch_size`, and update.

        Every parameter is checked before any is changed. A lack of memory changes none, and Ctrl-C takes effect
        after all have changed. A parameter that no backward pass has reached since its last step is an error, or
        with `ignore_stale_grad` is skipped. On several ranks, the gradients are divided and then summed over the
        ranks; a rank with an empty batch may pass 0.
        """
        self._update(batch_size, ignore_stale_grad, is_summed=False)

    def compile(self, loss_fn: Callable[..., Any]) -> CompiledStep:
        """A fast function for a whole step: `result = step(*batch, batch_size=n, ignore_stale_grad=False)`.

        It records `result = loss_fn(*batch)`, goes backward from that, or from its first item if it is a tuple, and
        steps. `loss_fn` is traced twice for each set of shapes, and after that only if something that it reads has
        changed. What cannot be traced runs as usual, and `step.explain()` says so. The gradient buffers of this
        trainer's parameters may be left as they were.
        """
        from nbtensor.gluon.compiled_step import CompiledStep  # brings in the code generators

        if self._amp_loss_scaler is not None:
            raise MXNetError("a compiled step cannot scale its loss; use the plain loop, or leave out amp.init_trainer")
        step = CompiledStep(self, loss_fn)
        self._has_compiled = True
        return step

    def _why_not_native(self) -> str | None:
        """What keeps a compiled step from updating the weights itself, if anything here does."""
        if self._store is not None or any(len(param._arrays) > 1 for param in self._by_index.values()):
            return "gradients are summed over several contexts or ranks"
        if type(self).step is not Trainer.step or "step" in vars(self):
            return f"this {type(self).__name__} has a step of its own"
        return None

    def allreduce_grads(self) -> None:
        """Replace each gradient with its sum over contexts and ranks, so that it can be changed before `update`."""
        with Scope(False, None):
            sums = sum_over_contexts(self._pending(ignore_stale_grad=True)[0])
            for index, summed in (sums if self._store is None else self._store.sums(sums)).items():
                for array in self._by_index[index].list_data():
                    if array.grad is not summed:
                        summed.copyto(array.grad)
                    cast(Leaf, leaf_of(array)).is_fresh = True

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """The rest of `step`, after `allreduce_grads`."""
        self._update(batch_size, ignore_stale_grad, is_summed=True)

    def _update(self, batch_size: float, ignore_stale_grad: bool, is_summed: bool) -> None:
        size = self._checked_size(batch_size)
        gradients, fresh = self._pending(ignore_stale_grad or not size)
        if is_summed:  # every context has the sum
            gradients = {index: terms[:1] for index, terms in gradients.items()}

        scaler = self._amp_loss_scaler
        factor: float | None = 1
        if scaler is not None:
            with Scope(False, None):
                sums = sum_over_contexts(gradients)  # a sum may overflow where its terms do not
                factor = scaler._factor_in([*sums.values()])
            gradients = {index: [total] for index, total in sums.items()}

        def use_up_gradients() -> None:
            for leaf in fresh:
                leaf.is_fresh = False
            if scaler is not None:
                scaler._count_step(has_overflowed=factor is None)

        if factor is None:
            return use_up_gradients()
        optimizer = self._optimizer
        rescale_grad = optimizer.rescale_grad
        try:
            optimizer.rescale_grad = self._scale / ((size or 1) * factor)
            if self._store is None:
                take_step(self._updater, gradients, self._arrays_of, sum_over_contexts, use_up_gradients)
            else:
                self._store.step(gradients if size else {}, is_summed)
                use_up_gradients()
        finally:
            optimizer.rescale_grad = rescale_grad  # the optimizer's other users have batches of their own
        if self._shares_statistics_next:
            self._share_statistics()

    def _share_statistics(self) -> None:
        """As MXNet's kvstore does at the first step, give every context the first one's running averages."""
        self._shares_statistics_next = False
        with Scope(False, None):
            for param in self._by_index.values():
                if param._grad_req == "null" and len(param._arrays or ()) > 1:
                    first, *replicas = param.list_data()
                    for replica in replicas:
                        first.copyto(replica)

    def save_states(self, fname: FilePath) -> None:
        """Save the optimizer's states, step counts, hyperparameters and schedule. Weights are not included."""
        if self._store is None:
            self._updater._save(fname, dump_optimizer=True)
        else:
            self._store.save_optimizer_states(fname, dump_optimizer=True)

    def load_states(self, fname: FilePath) -> None:
        """Restore what `save_states` wrote for the same parameters and kind of optimizer. A failure changes nothing."""
        layouts, rescale_grad = self._layouts(), self._optimizer.rescale_grad
        if self._store is None:
            self._updater._load(fname, layouts)
        else:
            self._store.adopt_new()
            self._store._load_states(fname, layouts)
        self._optimizer.rescale_grad = rescale_grad  # in files of release 0.1 it is divided by the batch size

    def _checkpoints(self) -> Checkpointer:
        if self._checkpointer is None:
            from nbtensor.gluon.checkpoints import Checkpointer  # training does without it

            self._checkpointer = Checkpointer(self._by_index, self._updater)
        return self._checkpointer

    def save_checkpoint(self, folder: FilePath, extra: object = None) -> None:
        """Save the parameters, the optimizer's state and schedule, the state of `mx.random`, and a JSON value `extra`.

        The save replaces the checkpoint in `folder` whole or not at all, and writes only the rows that differ from it.
        """
        self._checkpoints().save(folder, extra)

    def load_checkpoint(self, folder: FilePath) -> Any:
        """Restore what `save_checkpoint` saved, in place, and return its `extra`.

        Raises `FileNotFoundError` if `folder` has no checkpoint. One that is damaged or does not fit changes nothing.
        """
        extra = self._checkpoints().load(folder)
        if self._updater.states:  # the first step is over
            self._shares_statistics_next = False
        return extra

    def _check_states(self, fname: FilePath) -> None:
        """Raise what `load_states` would once the parameters have been loaded, which settles a hashed table's shape."""
        hashed = {index: None for index, param in self._by_index.items() if param._saved_beside}
        self._updater._check_snapshot(archive.read_file(fname), os.fspath(fname), self._layouts() | hashed)

    def _layouts(self) -> dict[Index, Layout | None]:
        return {index: layout_of(param) if param._has_shape else None for index, param in self._by_index.items()}
