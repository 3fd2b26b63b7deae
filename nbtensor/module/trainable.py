"""What Module and BucketingModule do alike, with their parameters and with the graph that is current."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbtensor import kvstore as kv
from nbtensor.core.arguments import as_float
from nbtensor.core.array import Tensor
from nbtensor.core.context import Context, as_context, backend_of, cpu
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.files import FilePath
from nbtensor.core.modes import Scope
from nbtensor.initializer.base import Filler
from nbtensor.io import DataDesc
from nbtensor.metric import EvalMetric
from nbtensor.model import Params
from nbtensor.module.arguments import Log, OptimizerParams, Store
from nbtensor.module.base_module import DEFAULT_INITIALIZER, DEFAULT_OPTIMIZER_PARAMS, BaseModule, Given, RowIds, warn
from nbtensor.module.executor_group import ExecutorGroup
from nbtensor.module.inputs import as_array, batch_axis
from nbtensor.module.parameters import Slot, seen_from_cpu, snapshot, values_for
from nbtensor.module.updates import Updates, create_updates
from nbtensor.optimizer import Optimizer


def _merged(arg_params: Given, aux_params: Given) -> dict[str, Any]:
    for what, params in (("arg_params", arg_params), ("aux_params", aux_params)):
        if not isinstance(params, Mapping | None):
            raise WrongType(f"{what} must be a dict from names to arrays, not {type(params).__name__}")
    return {**(arg_params or {}), **(aux_params or {})}


class Trainable(BaseModule):
    """Subclasses bind graphs. `_current` is the Module in use, and `_slots` the parameters that belong here."""

    @property
    def _current(self) -> Any:
        raise NotImplementedError

    @property
    def _slots(self) -> Mapping[str, Slot]:
        raise NotImplementedError

    def __init__(
        self,
        logger: Log,
        context: Any,
        work_load_list: Sequence[float] | None,
        group2ctxs: Any,
        compression: Mapping[str, object] | None,
    ) -> None:
        super().__init__(logger)
        contexts = [cpu()] if context is None else context if isinstance(context, list | tuple) else [context]
        self._context: list[Context] = [as_context(ctx) for ctx in contexts]
        loads = [1] * len(contexts) if work_load_list is None else work_load_list
        self._work_loads = [as_float(load, "a work load") for load in loads]
        if not contexts or len(loads) != len(contexts) or not min(loads) >= 0 or not sum(loads) > 0:
            raise InvalidArgument(f"each of the contexts {contexts} needs a work load of 0 or more, but got {loads}")
        for groups in group2ctxs if isinstance(group2ctxs, list | tuple) else [group2ctxs or {}]:
            for group, places in groups.items():
                for ctx in places if isinstance(places, list | tuple) else [places]:
                    if any(backend_of(as_context(ctx)) is not backend_of(own) for own in self._context):
                        raise InvalidArgument(f"group2ctxs puts {group!r} on {ctx}, but a graph runs on one device")
        kv.create().set_gradient_compression(compression)
        self._parameters: Any = None
        self._buffers: Any = None
        self._updates: Any = None
        # What `load` read, until `bind` and `init_optimizer` can apply it.
        self._arg_params: Given = None
        self._aux_params: Given = None
        self._states_file: FilePath | None = None
        self._owns_loaded = False  # whether nobody else has those arrays, so that `bind` may keep their memory

    def _preload(
        self, arg_params: Given, aux_params: Given, states_file: FilePath | None, is_disposable: bool = False
    ) -> None:
        if states_file is not None:
            os.stat(states_file)
        self._arg_params, self._aux_params, self._states_file = arg_params, aux_params, states_file
        self.params_initialized, self._owns_loaded = True, is_disposable

    # ---- names and shapes

    @property
    def data_names(self) -> list[str]:
        """The names of the data inputs."""
        return list(self._current._roles.data)

    @property
    def label_names(self) -> list[str]:
        """The names of the labels."""
        return list(self._current._roles.label_names)

    @property
    def output_names(self) -> list[str]:
        """The names of the outputs."""
        return list(self._current._output_names)

    def _group(self, action: str, params: bool = True) -> ExecutorGroup:
        self._require(action, params)
        return self._current._exec_group

    @property
    def data_shapes(self) -> list[DataDesc]:
        """The descriptions of the data, as last bound or computed."""
        return list(self._group("asking for shapes", False).data_shapes)

    @property
    def label_shapes(self) -> list[DataDesc] | None:
        """The descriptions of the labels, or None."""
        return list(self._group("asking for shapes", False).label_shapes) or None

    # MXNet's tutorials read these private names, also before binding.

    @property
    def _data_shapes(self) -> list[DataDesc] | None:
        return self.data_shapes if self.binded else None

    @property
    def _label_shapes(self) -> list[DataDesc] | None:
        return self.label_shapes if self.binded else None

    @property
    def output_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        """The name and shape of each output."""
        return list(zip(self.output_names, [out.shape for out in self._outputs(True, False)], strict=True))

    # ---- parameters

    def get_params(self) -> tuple[Params, Params]:
        """Copies, on the CPU, of the arguments that are parameters and of the auxiliary states."""
        self._owns_loaded = False
        return self._collect_params(snapshot)

    def _own_params(self) -> tuple[Params, Params]:
        return self._collect_params(seen_from_cpu)

    def _collect_params(self, take: Callable[[Tensor], Tensor]) -> tuple[Params, Params]:
        if self.params_initialized and not self.binded:
            return dict(self._arg_params or {}), dict(self._aux_params or {})
        self._require("get_params")
        whole = self._parameters.average if self._updates is None else self._updates.whole
        groups: tuple[Params, Params] = {}, {}
        with Scope(False, None):
            for name, slot in self._slots.items():
                groups[slot.is_aux][name] = take(whole(name))
        return groups

    def _first_values(self, group: ExecutorGroup) -> dict[str, Tensor]:
        """Values for the parameters that a group adds, if the module has been loaded or initialized. Disposable."""
        slots = {name: group.slots[name] for name in group.new_arrays}
        if self.params_initialized and not self.binded:
            loaded = _merged(self._arg_params, self._aux_params)
            if missing := [name for name in slots if name not in loaded]:
                raise InvalidArgument(f"the loaded parameters lack {missing}; are they in data_names or label_names?")
            values = values_for(slots, loaded, None, self._owns_loaded)
            borrowed = () if self._owns_loaded else [name for name, x in values.items() if x is loaded[name]]
            return values | {name: snapshot(values[name]) for name in borrowed}
        return self._parameters.late_values(slots) if self.params_initialized else {}

    def _extras(self, given: Mapping[str, object]) -> list[str]:
        return [name for name in given if name not in self._slots and name not in self._current._roles.arguments]

    def _take_extras(self, names: list[str], arg_params: Given, aux_params: Given, allow_extra: bool) -> None:
        if names and not allow_extra:
            warn(f"the symbol has no parameters {names}, so they are skipped; allow_extra=True says that is meant")

    def init_params(
        self,
        initializer: Filler | None = DEFAULT_INITIALIZER,
        arg_params: Given = None,
        aux_params: Given = None,
        allow_missing: bool = False,
        force_init: bool = False,
        allow_extra: bool = False,
    ) -> None:
        """Set every parameter, or on an error none: from `arg_params` and `aux_params`, or else by `initializer`.

        A dict that is given must be complete, unless `allow_missing`. Parameters that have been set stay
        as they are without `force_init`.
        """
        if self._keeps_params(force_init):
            return
        given = _merged(arg_params, aux_params)
        values = self._checked_values(initializer, arg_params, aux_params, allow_missing)
        self._take_extras(self._extras(given), arg_params, aux_params, allow_extra)
        if self._updates is None:
            self._parameters.write(values, () if self.params_initialized else values.keys() - given.keys())
        else:
            self._updates.write(values)
        if initializer is not None:
            self._parameters.initializer = initializer
        self.params_initialized = True

    def _checked_values(
        self, initializer: Filler | None, arg_params: Given, aux_params: Given, allow_missing: bool
    ) -> dict[str, Tensor]:
        """What `init_params` is to write."""
        given, slots = _merged(arg_params, aux_params), self._slots
        drawn = [name for name in slots if (arg_params, aux_params)[slots[name].is_aux] is None and name not in given]
        if drawn and initializer is None and not allow_missing:
            raise InvalidArgument(f"the parameters {drawn} are missing, and there is no initializer")
        missing = [name for name in slots if name not in given and name not in drawn]
        if missing and not allow_missing:
            raise InvalidArgument(f"the parameters {missing} are missing; allow_missing=True does without them")
        return values_for(slots, given, initializer)

    def set_params(
        self,
        arg_params: Given,
        aux_params: Given,
        allow_missing: bool = False,
        force_init: bool = True,
        allow_extra: bool = False,
    ) -> None:
        """Copy in new values: all of them, or on an error none. With `allow_missing`, the others keep theirs."""
        # Only here does MXNet refuse unknown names. Programs that load a part of a network rely on that.
        if allow_missing and not allow_extra and self.binded:
            extras = [
                name for name in self._extras(_merged(arg_params, aux_params)) if name not in self._parameters.waiting
            ]
            if extras:
                raise InvalidArgument(f"the symbol has no parameters {extras}; allow_extra=True skips them")
        super().set_params(arg_params, aux_params, allow_missing, force_init, allow_extra)

    def _synchronize(self) -> None:
        self._updates.synchronize()
        if len(self._context) > 1:
            states = [name for name, slot in self._slots.items() if slot.is_aux]
            self._parameters.write({name: self._parameters.average(name) for name in states})

    # ---- the optimizer

    def init_optimizer(
        self,
        kvstore: Store = "local",
        optimizer: str | Optimizer = "sgd",
        optimizer_params: OptimizerParams = DEFAULT_OPTIMIZER_PARAMS,
        force_init: bool = False,
    ) -> None:
        """Choose how `update` steps. An optimizer given by name gets `rescale_grad = 1 / batch size` by default.

        A `KVStore` object, or a distributed one, holds the true weights from here on; see `prepare`.
        """
        self._require("init_optimizer")
        if self.optimizer_initialized and not force_init:
            self.logger.warning("The module already has an optimizer, and keeps it; pass force_init=True")
            return
        options = (
            None
            if optimizer_params is DEFAULT_OPTIMIZER_PARAMS and not isinstance(optimizer, str)
            else optimizer_params
        )
        size = self._current._exec_group.batch_size
        updates = create_updates(self._parameters, self.symbol, size, kvstore, optimizer, options, self._updates)
        if self._states_file is not None:
            updates.load_states(self._states_file)
        self._use(updates)

    def _use(self, updates: Updates) -> None:
        self._updates, self._optimizer, self._kvstore = updates, updates.optimizer, updates.store
        self.optimizer_initialized, self._states_file = True, None

    def borrow_optimizer(self, shared_module: "Trainable") -> None:
        """Step with the optimizer, and the state, of the module that this one was bound to share with."""
        shared_module._require("borrow_optimizer", optimizer=True)
        if shared_module._parameters is not self._parameters:
            raise InvalidArgument("an optimizer can be borrowed only from the shared_module that bind was given")
        self._use(shared_module._updates)

    def save_optimizer_states(self, fname: FilePath) -> None:
        """Save the optimizer's states and step counts."""
        self._require("save_optimizer_states", optimizer=True)
        self._updates.save_states(fname)

    def load_optimizer_states(self, fname: FilePath) -> None:
        """Restore what `save_optimizer_states` wrote. A failure changes nothing."""
        self._require("load_optimizer_states", optimizer=True)
        self._updates.load_states(fname)

    # ---- steps

    def prepare(self, data_batch: Any, sparse_row_id_fn: RowIds = None) -> None:
        """Pull from the kvstore the rows that `sparse_row_id_fn(data_batch)` gives for each row_sparse parameter.

        The module then sees those rows alone. Without a KVStore object it has every row anyway.
        """
        self._require("prepare", params=False)
        if sparse_row_id_fn is None:
            return
        row_ids, slots = sparse_row_id_fn(data_batch), self._slots
        if not isinstance(row_ids, Mapping):
            raise WrongType(f"sparse_row_id_fn must return a dict from names to row ids, not {type(row_ids).__name__}")
        for name in row_ids:
            if name not in slots or slots[name].is_aux:
                raise InvalidArgument(f"sparse_row_id_fn gave rows for {name!r}, which is not a parameter")
        if self._updates is not None:
            self._updates.include(row_ids)
            self._updates.pull_rows(row_ids)

    def backward(self, out_grads: Any = None) -> None:
        """Store the gradients of the last forward pass. `out_grads` is needed for outputs that are not losses."""
        group = self._group("backward")
        if not self.for_training:
            raise MXNetError("backward needs a module that was bound with for_training=True")
        if self._current._lacks_labels:
            warn(f"the last batch had no labels, so the gradient is for whatever {self.label_names} held before")
        with Scope(False, None):
            group.backward(out_grads)

    def update(self) -> None:
        """Step the parameters by their gradients, summed over the contexts. Gradients are left as they are."""
        self._require("update", optimizer=True)
        buffers = self._buffers
        names = self._names_to_update()
        with Scope(False, None):
            self._updates.include(names)
            self._updates.step({name: buffers.gradients[name] for name in names})
        buffers.fresh.difference_update(names)

    def _names_to_update(self) -> Sequence[str]:
        return self._current._exec_group.trained

    def _all_groups(self) -> list[ExecutorGroup]:
        return list(self._current._groups.values())

    def zero_grad(self) -> None:
        """Set every gradient to zero, for all shapes and buckets. With `grad_req='add'` nothing else does."""
        self._require("zero_grad", params=False)
        grads = {id(grad): grad for name in self._slots for grad in self._buffers.gradients.get(name, ())}
        for group in self._all_groups():
            grads.update({id(grad): grad for executor in group.execs for grad in executor.grad_arrays})
        with Scope(False, None):
            for grad in grads.values():
                if grad is not None:
                    grad[:] = 0

    # ---- results

    def _outputs(self, merge: bool, params: bool) -> list[Any]:
        group = self._group("get_outputs", params)
        return group.gathered([executor.outputs for executor in group.execs], group.output_axes, merge)

    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        """The outputs, which the next forward pass may overwrite. Unmerged, each is a list by context."""
        return self._outputs(merge_multi_context, True)

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        """The gradients of the data."""
        group = self._group("get_input_grads")
        if not self.inputs_need_grad:
            raise MXNetError("get_input_grads needs a module that was bound with inputs_need_grad=True")
        return group.input_grads(merge_multi_context)

    def get_states(self, merge_multi_context: bool = True) -> list[Any]:
        """The arrays of `state_names`."""
        return self._group("get_states").states(merge_multi_context)

    def set_states(self, states: Any = None, value: float | None = None) -> None:
        """Copy in an array, or a list of them by context, for each state; or fill them all with `value`."""
        group = self._group("set_states")
        if (states is None) == (value is None):
            raise InvalidArgument("set_states needs either states or value, and not both")
        with Scope(False, None):
            if value is None:
                group.set_states(states)
                return
            for array in self._buffers.states.values():
                array[:] = as_float(value, "value")

    def update_metric(self, eval_metric: EvalMetric, labels: Any, pre_sliced: bool = False) -> None:
        """Update a metric with the last outputs and `labels`, which with `pre_sliced` is a list by context."""
        group, current = self._group("update_metric"), self._current
        described = group.label_shapes or [DataDesc(name, ()) for name in current._roles.label_names]
        for index, executor in enumerate(group.execs):
            given = labels[index] if pre_sliced else labels
            given = [] if given is None else given if isinstance(given, list | tuple) else [given]
            named = {}
            for position, label in enumerate(given[: len(group.label_shapes) or None]):
                item = described[position] if position < len(described) else DataDesc(f"label{position}", ())
                axis = batch_axis(item) if item.shape else 0
                named[item.name] = label if pre_sliced else group.share(as_array(label, "a label"), axis, index)
            outputs = dict(zip(current._output_keys, executor.outputs, strict=True))
            eval_metric.update_dict(named, outputs)
