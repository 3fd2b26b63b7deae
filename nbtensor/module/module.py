"""Module: one symbol, trained or evaluated on one or more contexts."""

from __future__ import annotations

import copy
import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nbtensor import model
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.files import FilePath, read_together
from nbtensor.core.modes import Scope
from nbtensor.io import DataDesc
from nbtensor.module.arguments import Contexts, GroupContexts, Log, Shapes
from nbtensor.module.executor_group import Binding, ExecutorGroup, WholeStep
from nbtensor.module.inputs import as_array, joined_batch, named_arrays, order_of, resized
from nbtensor.module.parameters import Buffers, Parameters, Slot, Workspace
from nbtensor.module.roles import Roles
from nbtensor.module.trainable import Trainable
from nbtensor.symbol import Symbol
from nbtensor.symbol.symbol import GradReq

if TYPE_CHECKING:
    from nbtensor.monitor import Monitor

_MAX_GROUPS = 32


class Module(Trainable):
    """Runs `symbol`, whose arguments are the data, the labels, the states and otherwise parameters.

    A batch is divided among several contexts in proportion to `work_load_list`. Parameters in
    `fixed_param_names` get no gradient. States, set with `set_states`, are inputs that last between batches.
    """

    def __init__(
        self,
        symbol: Symbol,
        data_names: Sequence[str] | None = ("data",),
        label_names: Sequence[str] | None = ("softmax_label",),
        logger: Log = logging,
        context: Contexts = None,
        work_load_list: Sequence[float] | None = None,
        fixed_param_names: Sequence[str] | None = None,
        state_names: Sequence[str] | None = None,
        group2ctxs: GroupContexts = None,
        compression_params: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(logger, context, work_load_list, group2ctxs, compression_params)
        if not isinstance(symbol, Symbol):
            raise WrongType(f"a Module needs a Symbol, not {type(symbol).__name__}")
        self._symbol, self._output_names = symbol, symbol.list_outputs()
        # A metric gets the outputs in a dict, so a name that repeats is numbered.
        names = self._output_names
        self._output_keys = [f"{name}#{at}" if names.index(name) < at else name for at, name in enumerate(names)]
        self._roles = Roles(symbol, data_names, label_names, state_names, fixed_param_names)
        self._groups: dict[Hashable, ExecutorGroup] = {}
        self._exec_group: Any = None
        self._monitors: list[Monitor] = []
        self._bound_labels: list[DataDesc] = []
        # Of the last batch: its padding, or that of each part of a list; and its labels if it names them.
        self._pads: list[int] = [0]
        self._named_labels: list[tuple[str, Any]] = []

    def __getstate__(self) -> dict[str, Any]:
        groups = {key: group for key, group in self._groups.items() if group is self._exec_group}
        return super().__getstate__() | {"_groups": groups, "_monitors": []}

    @staticmethod
    def load(prefix: FilePath, epoch: int, load_optimizer_states: bool = False, **kwargs: Any) -> Module:
        """A Module, made with `kwargs`, that takes a checkpoint's values in `bind` and `init_optimizer`."""
        with read_together(model.checkpoint_file(prefix, epoch, "params")):
            symbol, arg_params, aux_params = model.load_checkpoint(prefix, epoch)
            module = Module(symbol, **kwargs)
            module._preload(arg_params, aux_params, is_disposable=True)
            if load_optimizer_states:
                module._preload_states(prefix, epoch)
        return module

    def save_checkpoint(
        self, prefix: FilePath, epoch: int, save_optimizer_states: bool = False, remove_amp_cast: bool = True
    ) -> None:
        """Write `PREFIX-symbol.json` and `PREFIX-EPOCH.params`, and if asked `PREFIX-EPOCH.states`: all, or none."""
        self._write_checkpoint(
            prefix, epoch, save_optimizer_states, lambda: self._symbol.save(model.symbol_file(prefix), remove_amp_cast)
        )

    @property
    def _current(self) -> Module:
        return self

    @property
    def _slots(self) -> Mapping[str, Slot]:
        return self._exec_group.slots

    # ---- binding

    def bind(
        self,
        data_shapes: Shapes,
        label_shapes: Shapes = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: Trainable | None = None,
        grad_req: GradReq = "write",
    ) -> None:
        """Infer shapes from lists of `DataDesc` or `(name, shape)`, and make the arrays.

        `grad_req` is `write`, `add` or `null`, a dict by name, or a list in the order of the arguments. Binding
        again keeps the parameters. With `shared_module`, parameters and gradients of one name are one array.
        """
        self._roles.check_known(grad_req)
        if self._stays_bound(self, for_training, inputs_need_grad, force_rebind, shared_module, grad_req):
            self.reshape(data_shapes, label_shapes)
            self._bound_labels = self._exec_group.label_shapes or self._bound_labels
            return
        if shared_module is None:
            parameters, buffers = self._parameters or Parameters(self._context), Buffers()
        else:
            self._check_sharing(shared_module)
            parameters, buffers = shared_module._parameters, shared_module._buffers
        options = for_training, inputs_need_grad, grad_req
        group = self._first_group(parameters, buffers, Workspace(), data_shapes, label_shapes, *options)
        source = shared_module if shared_module is not None and shared_module.params_initialized else self
        self._adopt(group, source._first_values(group), for_training, inputs_need_grad)
        self._arg_params = self._aux_params = None
        if shared_module is not None:
            self.params_initialized = self.params_initialized or shared_module.params_initialized
            if shared_module.optimizer_initialized:
                self.borrow_optimizer(shared_module)

    def _check_sharing(self, other: Trainable) -> None:
        if not isinstance(other, Trainable):
            raise WrongType(f"shared_module must be a Module, not {type(other).__name__}")
        other._require("sharing with a module", params=False)
        if other._context != self._context:
            raise InvalidArgument(f"shared_module is on {other._context}, but this module is on {self._context}")

    def _first_group(
        self,
        parameters: Parameters,
        buffers: Buffers,
        workspace: Workspace,
        data_shapes: Shapes,
        label_shapes: Shapes,
        for_training: bool,
        inputs_need_grad: bool,
        grad_req: GradReq,
    ) -> ExecutorGroup:
        if inputs_need_grad and not for_training:
            raise InvalidArgument("inputs_need_grad needs for_training=True")
        roles = self._roles
        data, labels = roles.described(data_shapes, label_shapes)
        names = roles.parameter_names(labels, for_training)
        requests = roles.requests(grad_req if for_training else "null", names, inputs_need_grad)
        memory = parameters, buffers, workspace
        binding = Binding(self._symbol, names, roles.states, requests, self._work_loads, self._group2ctxs, *memory)
        return ExecutorGroup(binding, data, labels)

    def _adopt(
        self, group: ExecutorGroup, values: Mapping[str, Tensor], for_training: bool, inputs_need_grad: bool
    ) -> None:
        """Complete a `bind` that can no longer fail."""
        group.enter(values)
        self._parameters, self._buffers = group.binding.parameters, group.binding.buffers
        self.binded, self.for_training, self.inputs_need_grad = True, for_training, inputs_need_grad
        self._groups, self._bound_labels = {}, group.label_shapes
        self._select(group)

    def _select(self, group: ExecutorGroup) -> None:
        key = _key(group.data_shapes, group.label_shapes)
        if key not in self._groups:
            self._groups = dict([*list(self._groups.items())[1 - _MAX_GROUPS :], (key, group)])
            for monitor in self._monitors:
                for executor in group.execs:
                    monitor.install(executor)
        self._exec_group = group

    def _group_for(self, data: list[DataDesc], labels: list[DataDesc]) -> ExecutorGroup:
        return self._groups.get(_key(data, labels)) or ExecutorGroup(self._exec_group.binding, data, labels)

    def reshape(self, data_shapes: Shapes, label_shapes: Shapes = None) -> None:
        """Bind other input shapes to the same parameters and gradients. `forward` does so when it needs to."""
        self._require("reshape", params=False)
        self._select(self._group_for(*self._roles.described(data_shapes, label_shapes)))

    def install_monitor(self, mon: Monitor) -> None:
        """Let a `Monitor` watch the module's executors, also those of later shapes."""
        self._require("install_monitor", params=False)
        if mon not in self._monitors:
            self._monitors.append(mon)
            for group in self._groups.values():
                for executor in group.execs:
                    mon.install(executor)

    # ---- computing

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        """Compute the outputs for a `DataBatch` of any shape. `is_train` defaults to `for_training`."""
        self._require("forward")
        self._forward(data_batch, self.for_training if is_train is None else bool(is_train))

    def _forward(self, batch: Any, is_train: bool, step: WholeStep = None) -> None:
        group, feed = self._group_and_feed(batch, is_train)
        with Scope(False, None):
            group.forward(feed, is_train, step)
        if group is not self._exec_group:
            self._select(group)
        self._pads = [getattr(part, "pad", 0) or 0 for part in (batch if isinstance(batch, list) else [batch])]
        names = [item[0] for item in getattr(batch, "provide_label", None) or ()]
        self._named_labels = list(zip(names, getattr(batch, "label", None) or (), strict=False))

    def _group_and_feed(self, batch: Any, is_train: bool) -> tuple[ExecutorGroup, dict[str, Tensor]]:
        group, roles = self._exec_group, self._roles
        if isinstance(batch, list):
            batch = joined_batch(batch, group.data_shapes, group.label_shapes)
        data = named_arrays(batch, "data", group.data_shapes)
        described = group.label_shapes or self._bound_labels
        if not described and (is_train or group.reads_labels):
            described = roles.label_templates(batch)
        labels = named_arrays(batch, "label", described) if described and getattr(batch, "label", None) else {}
        is_same = all(data[item.name].shape == item.shape for item in group.data_shapes)
        if not is_same or (labels and {n: x.shape for n, x in labels.items()} != dict(group.label_shapes)):
            group = self._group_for(resized(group.data_shapes, data), resized(described, labels))
        return group, data | labels

    def _rerun_without_padding(self, batch: Any) -> Any:
        if not getattr(batch, "pad", None) or self._roles.states:
            return None
        is_plain = self._group_and_feed(batch, False)[0].has_a_row_for_each_example
        return None if is_plain else self._without_padding(batch)

    def _without_padding(self, batch: Any) -> Any:
        """A copy of `batch` with only its real examples, or None if there are none or the graph cannot take it."""
        group = self._group_and_feed(batch, False)[0]
        size, real = group.batch_size, copy.copy(batch)
        if batch.pad >= size or not hasattr(batch, "__dict__"):
            return None
        real.pad = 0
        for kind, described in (("data", group.data_shapes), ("label", group.label_shapes)):
            if getattr(batch, kind, None):
                names = dict(enumerate(order_of(batch, kind, [item.name for item in described])))
                arrays = enumerate(as_array(array, f"the batch's {kind}") for array in getattr(batch, kind))
                setattr(real, kind, [group.real_input(x, names.get(at), size, size - batch.pad) for at, x in arrays])
        try:
            self._group_and_feed(real, False)
        except MXNetError:
            return None
        return real


def _key(data: list[DataDesc], labels: list[DataDesc]) -> Hashable:
    return len(data), *[(item.name, item.shape, item.dtype, item.layout) for item in (*data, *labels)]
