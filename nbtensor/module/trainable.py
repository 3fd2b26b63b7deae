"""What Module and BucketingModule do alike, with their optimizer and with the graph that is current."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbtensor import kvstore as kv
from nbtensor import model
from nbtensor.core.arguments import as_float
from nbtensor.core.context import Context, as_context, cpu
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.files import FilePath
from nbtensor.core.journal import edition
from nbtensor.core.modes import Scope
from nbtensor.io import DataDesc
from nbtensor.metric import EvalMetric
from nbtensor.module.arguments import Log, OptimizerParams, Store
from nbtensor.module.base_module import RowIds
from nbtensor.module.compiled_steps import CompiledSteps
from nbtensor.module.executor_group import ExecutorGroup
from nbtensor.module.inputs import groups_by_context
from nbtensor.module.owner import ParameterOwner
from nbtensor.module.repeats import DEFAULT_OPTIMIZER, DEFAULT_OPTIMIZER_PARAMS, OptimizerRequest, refuse_new_optimizer
from nbtensor.module.scoring import add_batch
from nbtensor.module.updates import Updates, create_updates
from nbtensor.optimizer import Optimizer
from nbtensor.symbol.symbol import GradReq


class Trainable(ParameterOwner):
    """Subclasses bind graphs, and this class runs and trains them."""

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
        self._group2ctxs = groups_by_context(group2ctxs, self._context)
        kv.create().set_gradient_compression(compression)
        self._buffers: Any = None

    def _stays_bound(
        self, first: Any, for_training: bool, inputs_need_grad: bool, force: bool, shared: Any, grad_req: GradReq
    ) -> bool:
        """Whether a `bind` can change only the shapes. `first` is the Module of the default graph."""
        if not self.binded or force or bool(for_training) != bool(self.for_training):
            return False
        binding = first._exec_group.binding
        requests = first._roles.requests(grad_req if for_training else "null", binding.param_names, inputs_need_grad)
        changes = {
            "inputs_need_grad": bool(inputs_need_grad) != bool(self.inputs_need_grad),
            "grad_req": requests != binding.grad_req,
            "shared_module": shared is not None and getattr(shared, "_parameters", None) is not self._parameters,
        }
        if changed := next((name for name, differs in changes.items() if differs), None):
            raise InvalidArgument(f"the module is already bound with another {changed}; pass force_rebind=True")
        return True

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

    def _synchronize(self) -> None:
        self._updates.synchronize()
        if len(self._context) > 1:
            states = [name for name, slot in self._slots.items() if slot.is_aux]
            self._parameters.write({name: self._parameters.average(name) for name in states})

    # ---- the optimizer

    def init_optimizer(
        self,
        kvstore: Store = "local",
        optimizer: str | Optimizer = DEFAULT_OPTIMIZER,
        optimizer_params: OptimizerParams = DEFAULT_OPTIMIZER_PARAMS,
        force_init: bool = False,
    ) -> None:
        """Choose how `update` steps. An optimizer given by name gets `rescale_grad = 1 / batch size` by default.

        A `KVStore` object, or a distributed one, holds the true weights from here on; see `prepare`. A later call
        may change the learning rate, and needs `force_init` for any other change.
        """
        self._require("init_optimizer")
        options = optimizer_params if optimizer_params is DEFAULT_OPTIMIZER_PARAMS else dict(optimizer_params or ())
        if self.optimizer_initialized and not force_init:
            refuse_new_optimizer(self._optimizer_conflicts(kvstore, optimizer, options))
            self._updates.request.renew(self._optimizer, options)
            return
        if self._states_file is not None and edition(self._states_file[0]) != self._states_file[1]:
            raise MXNetError(f"{self._states_file[0]} has changed since its weights were read; load both again")
        size = self._current._exec_group.batch_size
        request = OptimizerRequest(optimizer, options, size)
        updates = create_updates(self._parameters, self.symbol, size, kvstore, optimizer, options, self._updates)
        updates.request = request
        if self._states_file is not None:
            updates.load_states(self._states_file[0])
        self._use(updates)

    def _optimizer_conflicts(self, kvstore: Store, optimizer: str | Optimizer, options: OptimizerParams) -> list[str]:
        if not self.optimizer_initialized:
            return []
        return self._updates.request.conflicts(self._optimizer, self._kvstore, kvstore, optimizer, options)

    def _follow_batch_size(self, size: int) -> None:
        self._updates.request.average_over(self._optimizer, size)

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

    def _write_checkpoint(
        self, prefix: FilePath, epoch: int, with_states: bool, write_graphs: Callable[[], None]
    ) -> None:
        if with_states:
            self._require("saving optimizer states", optimizer=True)

        def write_others() -> None:
            if with_states:  # right after the parameters, whose checksum it notes
                self.save_optimizer_states(model.checkpoint_file(prefix, epoch, "states"))
            write_graphs()

        path, store = model.checkpoint_file(prefix, epoch, "params"), self._updates.store if with_states else None
        model.write_checkpoint(path, *self._params_to_save(), write_others, store)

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
        group.check_results("backward")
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

    def _whole_steps(self, jit: bool | None, observers: Sequence[object]) -> Callable[[Any], bool]:
        return CompiledSteps(self, jit, observers).take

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
        self._group("get_outputs").check_results("get_outputs")
        return self._outputs(merge_multi_context, True)

    def _real_outputs(self, pad: int) -> list[Any]:
        group = self._current._exec_group
        return group.real_outputs(self.get_outputs(), group.batch_size, max(group.batch_size - pad, 0))

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        """The gradients of the data."""
        group = self._group("get_input_grads")
        if not self.inputs_need_grad:
            raise MXNetError("get_input_grads needs a module that was bound with inputs_need_grad=True")
        group.check_results("get_input_grads")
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
        """Update a metric with the last outputs and `labels`, which with `pre_sliced` is a list by context.

        The last batch's padding is left out.
        """
        self._group("update_metric").check_results("update_metric")
        add_batch(eval_metric, self._current, labels, pre_sliced)
