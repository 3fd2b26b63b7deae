"""The Updater: an optimizer together with the state of each weight."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from nbtensor import lr_scheduler
from nbtensor.core.arguments import FLOAT32, DTypeLike, Shape
from nbtensor.core.array import Tensor, hollow
from nbtensor.core.completion import run_to_end
from nbtensor.core.context import Context
from nbtensor.core.derived import forget_derived
from nbtensor.core.errors import FormatError, InvalidArgument, MXNetError, WrongType
from nbtensor.core.files import FilePath
from nbtensor.core.held_signals import uninterrupted
from nbtensor.core.modes import Scope, local
from nbtensor.core.spec import Spec, spec_of
from nbtensor.core.storage import values_of
from nbtensor.ndarray.streamed import assemble_all
from nbtensor.optimizer import archive
from nbtensor.optimizer.base import Index, LazyOptimizer, Optimizer, check_pair
from nbtensor.optimizer.books import Books
from nbtensor.optimizer.room import Room, check_room
from nbtensor.tables.file_state import in_files, to_save
from nbtensor.tables.mapped import check_not_table
from nbtensor.tables.table_files import Claim, file_of
from nbtensor_ops.dtypes import is_half

# The shape of a weight, and the name of its dtype.
Layout = tuple[tuple[int, ...], str]
# The index of a weight, its gradient and the weight.
Step = tuple[Index, Tensor, Tensor]
# A weight, a copy of it on another context, and its gradient.
Replica = tuple[Tensor, Tensor, Tensor]
# Attributes of an optimizer that describe the model, or that are saved on their own.
_NOT_SETTINGS = (
    *("param_dict", "sym_info", "idx2name", "lr_scheduler"),
    *("num_update", "_index_update_count", "_earlier_updates", "_books"),
)
_SNAPSHOT = {"optimizer": str, "states": dict, "layouts": dict, "counts": dict, "num_update": int, "progress": dict}


class Weight(Protocol):
    """An array, or what stands for one: a Parameter or a sharded table."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DTypeLike: ...


def layout_of(weight: Weight) -> Layout:
    """What a state must agree with."""
    return weight.shape, np.dtype(weight.dtype).name


def _settings(owner: object, skipped: tuple[str, ...] = ()) -> dict[str, Any]:
    attributes = getattr(owner, "__dict__", {})
    return {name: value for name, value in attributes.items() if name not in skipped and archive.is_storable(value)}


class Updater:
    """Call it with `(index, grad, weight)`, or three lists, to step weights. State is made on first use.

    Updaters that share an optimizer each count their own steps.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise WrongType(f"expected an Optimizer, not {optimizer!r}")
        self.optimizer = optimizer
        self.states: dict[Index, Any] = {}
        self._layouts: dict[Index, Layout] = {}
        self._checked: dict[Index, tuple[Spec, Spec]] = {}
        self._allocating: set[Index] = set()  # the weights whose steps need memory
        self._claims: dict[Index, Claim] = {}  # keep other processes from training the weights that are in files
        self._books = Books(optimizer)

    def __del__(self) -> None:
        if "_books" in vars(self):  # an optimizer that lives on must not keep the model
            self._books.withdraw(self.optimizer)

    def _impose(self, **attributes: object) -> None:
        """Give the optimizer these attributes, such as a `param_dict`, whenever this Updater uses it."""
        self._books.impose(self.optimizer, attributes)

    def _own_optimizer(self) -> Optimizer:
        """The optimizer, with this Updater's step counts and parameters."""
        if self.optimizer._books is not self._books:
            self._books.open(self.optimizer)
        return self.optimizer

    def __call__(self, index: Any, grad: Any, weight: Any) -> None:
        if not isinstance(index, list | tuple):
            index, grad, weight = [index], [grad], [weight]
        elif not len(index) == len(grad) == len(weight):
            raise InvalidArgument(f"got {len(index)} indices, {len(grad)} gradients and {len(weight)} weights")
        self._step_all(list(zip(index, grad, weight, strict=True)))

    def _step_all(
        self, steps: list[Step], replicas: Sequence[Replica] = (), finish: Callable[[], None] | None = None
    ) -> None:
        """Check all `steps` and their memory. Then apply them, copy to `replicas` and `finish`, with Ctrl-C held."""
        if local.mode.recording:
            with Scope(False, None):
                return self._step_all(steps, replicas, finish)
        optimizer, states = self._own_optimizer(), self.states
        checked = self._checked
        for index, grad, weight in steps:
            try:
                if checked[index] == (weight._spec, grad._spec) and index in states:
                    continue
            except (KeyError, AttributeError):
                pass
            self._prepare(index, grad, weight)
        if self._allocating or replicas:
            rooms = [self._make_room(*step) for step in steps if step[0] in self._allocating]
            check_room([*rooms, *[optimizer._room_to_copy(*replica) for replica in replicas]])

        def apply() -> None:
            if optimizer.aggregate_num > 0 and not isinstance(optimizer, LazyOptimizer):  # ours gain nothing by it
                self._step_in_lists(steps)
            else:
                for index, grad, weight in steps:
                    optimizer.update_multi_precision(index, weight, grad, states[index])
                    forget_derived(weight)
            for replica in replicas:
                optimizer._copy_stepped(*replica)
            if finish is not None:
                finish()

        uninterrupted(apply)

    def _step_in_lists(self, steps: list[Step]) -> None:
        optimizer, size = self.optimizer, self.optimizer.aggregate_num
        alike: dict[object, list[Step]] = {}
        for step in steps:
            alike.setdefault((step[2].dtype, step[2].ctx), []).append(step)
        for group in alike.values():
            for start in range(0, len(group), size):
                indices, grads, weights = map(list, zip(*group[start : start + size], strict=True))
                optimizer.update_multi_precision(indices, weights, grads, [self.states[index] for index in indices])
                forget_derived(*weights)

    def _has_master(self, weight: Tensor) -> bool:
        return self.optimizer.multi_precision and is_half(weight._spec.dtype)

    def _arranges_own_master(self) -> bool:
        """Whether a user's optimizer decides where in a state the float32 copy is."""
        return type(self.optimizer).update_multi_precision is not Optimizer.update_multi_precision

    def _make_room(self, index: Index, grad: Tensor, weight: Tensor) -> Room:
        optimizer, state = self.optimizer, self.states[index]
        if not self._has_master(weight):
            return optimizer._make_room(weight, grad, state)
        if self._arranges_own_master():
            return Room(weight.ctx)
        step, copy = optimizer._make_room(state[0], grad, state[1]), optimizer._room_to_copy(state[0], weight, grad)
        wide_grad = values_of(grad._data).size * FLOAT32.itemsize
        return Room(weight.ctx, wide_grad + step.temporary + copy.temporary, step.kept + copy.kept)

    def _prepare(self, index: Index, grad: Tensor, weight: Tensor) -> None:
        optimizer = self.optimizer
        try:
            check_pair(weight, grad)
            if (file := file_of(weight)) is not None:
                self._claims[index] = file.claim()
            path = None if file is None else file.path
            if index not in self.states:
                state = in_files(optimizer.create_state_multi_precision(index, weight), path)
            else:
                state, made_for = self.states[index], self._layouts.get(index, layout_of(weight))
                if state is not None and made_for != layout_of(weight):
                    raise InvalidArgument(f"its state was made for {made_for}, but it is {layout_of(weight)}")
                state = in_files(state, path)
                assemble_all(state)  # in case a load was cut short
                state = self.sync_state_context(state, weight.ctx)
            if not self._has_master(weight):
                state = optimizer._upgraded(state)
                optimizer._check(weight, grad, state)
            elif not self._arranges_own_master():
                state = self._checked_with_master(state, weight, grad)
        except (InvalidArgument, WrongType) as error:
            name = getattr(optimizer.param_dict.get(index), "name", optimizer.idx2name.get(index, index))
            raise type(error)(f"cannot update the weight {name!r}: {error}") from None
        if self._has_master(weight) or optimizer._may_allocate(weight, grad, state):
            self._allocating.add(index)
        self.states[index], self._layouts[index] = state, layout_of(weight)
        self._checked[index] = weight._spec, grad._spec

    def _checked_with_master(self, state: Any, weight: Tensor, grad: Tensor) -> tuple[Tensor, Any]:
        master, inner = state if isinstance(state, tuple) and len(state) == 2 else (None, None)
        if not (isinstance(master, Tensor) and (master.shape, master.dtype) == (weight.shape, FLOAT32)):
            raise InvalidArgument("its state was made without multi_precision")
        inner = self.optimizer._upgraded(inner)
        wide_grad = hollow(spec_of(grad.shape, FLOAT32, grad.stype, grad.ctx), "only a spec", None)
        self.optimizer._check(master, wide_grad, inner)
        return master, inner

    def sync_state_context(self, state: Any, context: Context) -> Any:
        """`state` with its arrays on `context`."""
        if type(state) in (tuple, list):
            return type(state)(self.sync_state_context(item, context) for item in state)
        return state.as_in_context(context) if isinstance(state, Tensor) else state

    def get_states(self, dump_optimizer: bool = False) -> bytes:
        """The states and step counts as bytes; with `dump_optimizer` also the hyperparameters and the schedule."""
        return archive.to_bytes(self._to_save(dump_optimizer))

    def set_states(self, states: bytes) -> None:
        """Restore what `get_states` returned, for the same kind of optimizer. A failure changes nothing."""
        if not isinstance(states, bytes | bytearray | memoryview):
            raise WrongType(f"set_states needs the bytes from get_states, not {type(states).__name__}")
        self._restore(archive.from_bytes(states, "the states"), "the states")

    def _save(self, path: FilePath, dump_optimizer: bool = False) -> None:
        """`get_states`, streamed to a file."""
        for index in self._own_optimizer().param_dict:
            check_not_table(path, self._path_of(index))
        archive.write_file(path, self._to_save(dump_optimizer))

    def _to_save(self, dump_optimizer: bool) -> dict[str, Any]:
        snapshot = self._snapshot(dump_optimizer)
        return snapshot | {"states": {index: to_save(state) for index, state in snapshot["states"].items()}}

    def _path_of(self, index: Index) -> str | None:
        """The file of the parameter with this index, if it lives in one."""
        return getattr(self._own_optimizer().param_dict.get(index), "_path", None)

    def _load(self, path: FilePath, weights: Mapping[Index, Layout | None] | None = None) -> None:
        """`set_states`, streamed from a file. `weights` are those that it may have state for."""
        self._restore(archive.read_file(path), os.fspath(path), weights)

    def _snapshot(self, dump_optimizer: bool) -> dict[str, Any]:
        optimizer, scheduler = self._own_optimizer(), self.optimizer.lr_scheduler
        snapshot = {
            "optimizer": type(optimizer).__name__,
            "states": self.states,
            "layouts": self._layouts,
            "counts": optimizer._index_update_count,
            "num_update": optimizer.num_update,
            "progress": {name: getattr(optimizer, name) for name in optimizer._progress},
        }
        if dump_optimizer:
            snapshot["settings"] = _settings(optimizer, _NOT_SETTINGS)
            snapshot["schedule"] = None if scheduler is None else (type(scheduler).__name__, _settings(scheduler))
        return snapshot

    def _scheduler_for(self, schedule: Any) -> Any:
        """The object that is to take a saved schedule's attributes."""
        if schedule is None:
            return None
        kind, attributes = schedule
        if not isinstance(attributes, dict):
            raise ValueError("its schedule is damaged")
        if type(self.optimizer.lr_scheduler).__name__ == kind:
            return self.optimizer.lr_scheduler
        if kind not in lr_scheduler.__all__:
            raise ValueError(f"it was saved with a {kind} as its lr_scheduler; give the optimizer one first")
        return object.__new__(getattr(lr_scheduler, kind))

    def _check_snapshot(self, snapshot: object, name: str, weights: Mapping[Index, Layout | None] | None) -> None:
        try:
            if not (
                isinstance(snapshot, dict)
                and all(isinstance(snapshot.get(key), kind) for key, kind in _SNAPSHOT.items())
                and isinstance(snapshot.get("settings", {}), dict)
                and all(isinstance(count, int) for count in snapshot["counts"].values())
            ):
                raise ValueError("it does not hold the state of an optimizer")
            if snapshot["optimizer"] != type(self.optimizer).__name__:
                raise ValueError(f"it holds the state of {snapshot['optimizer']}, not {type(self.optimizer).__name__}")
            if weights is not None:
                for index, layout in snapshot["layouts"].items():
                    if index not in weights:
                        raise ValueError(f"it has state for a weight {index!r}, which this model lacks")
                    if weights[index] not in (None, layout):
                        raise ValueError(f"its weight {index!r} is {layout}, but this model's is {weights[index]}")
            self._scheduler_for(snapshot.get("schedule"))
        except (ValueError, TypeError, MXNetError) as error:
            raise FormatError(f"cannot load {name}: {error}") from None

    def _restore(self, snapshot: Any, name: str, weights: Mapping[Index, Layout | None] | None = None) -> None:
        self._check_snapshot(snapshot, name, weights)
        states = {index: in_files(state, self._path_of(index)) for index, state in snapshot["states"].items()}
        snapshot = snapshot | {"states": states}
        run_to_end([lambda: self._take_snapshot(snapshot)])
        assemble_all(snapshot)  # only now, so that the old state has made room

    def _take_snapshot(self, snapshot: dict[str, Any]) -> None:
        optimizer, scheduler, counts = self._own_optimizer(), None, snapshot["counts"]
        attributes = snapshot.get("settings", {}) | snapshot["progress"]
        if "settings" in snapshot:
            scheduler = attributes["lr_scheduler"] = self._scheduler_for(snapshot.get("schedule"))
        counted = max(counts.values(), default=attributes.get("begin_num_update", optimizer.begin_num_update))
        attributes["_earlier_updates"] = max(snapshot["num_update"] - counted, 0)
        attributes["_index_update_count"], attributes["num_update"] = counts, snapshot["num_update"]
        if scheduler is not None:
            vars(scheduler).update(snapshot["schedule"][1])
        vars(optimizer).update(attributes)
        self.states, self._layouts, self._checked = snapshot["states"], snapshot["layouts"], {}


def get_updater(optimizer: Optimizer) -> Updater:
    """A new Updater, with no state yet."""
    return Updater(optimizer)
