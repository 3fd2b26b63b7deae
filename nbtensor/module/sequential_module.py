"""SequentialModule: modules in a chain, each fed by the outputs of the one before."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from nbtensor.core.arguments import Shape
from nbtensor.core.completion import run_to_end
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.initializer.base import Filler
from nbtensor.io import DataBatch, DataDesc
from nbtensor.metric import EvalMetric
from nbtensor.model import Params
from nbtensor.module.arguments import Log, OptimizerParams, Shapes, Store
from nbtensor.module.base_module import DEFAULT_INITIALIZER, BaseModule, Given, warn
from nbtensor.module.module import Module
from nbtensor.module.repeats import DEFAULT_OPTIMIZER, DEFAULT_OPTIMIZER_PARAMS, refuse_new_optimizer
from nbtensor.module.trainable import Trainable
from nbtensor.optimizer import Optimizer

if TYPE_CHECKING:
    from nbtensor.monitor import Monitor


class SequentialModule(BaseModule):
    """Chains modules with `add`. The methods are those of `Module`; parameter names must not repeat."""

    META_TAKE_LABELS, META_AUTO_WIRING = "take_labels", "auto_wiring"

    def __init__(self, logger: Log = logging) -> None:
        super().__init__(logger)
        self._modules: list[Any] = []
        self._labelled: list[Any] = []
        self._rewired: list[Any] = []
        self._last_pad = 0  # the padding of the batch that the last module was given

    def add(self, module: BaseModule, take_labels: bool = False, auto_wiring: bool = False) -> Self:
        """Append a module. It gets the labels with `take_labels`; `auto_wiring` matches its inputs by position."""
        if not isinstance(module, BaseModule):
            raise WrongType(f"add needs a module, not {type(module).__name__}")
        self._modules.append(module)
        self._labelled += [module] * bool(take_labels)
        self._rewired += [module] * bool(auto_wiring)
        self.binded = self.params_initialized = self.optimizer_initialized = False
        return self

    @property
    def data_names(self) -> list[str]:
        """Those of the first module."""
        return self._modules[0].data_names if self._modules else []

    @property
    def output_names(self) -> list[str]:
        """Those of the last module."""
        return self._modules[-1].output_names if self._modules else []

    @property
    def data_shapes(self) -> list[DataDesc]:
        """Those of the first module."""
        return self._modules[0].data_shapes

    @property
    def label_shapes(self) -> list[DataDesc] | None:
        """Those of the first module that takes labels, or None."""
        return self._labelled[0].label_shapes if self._labelled else None

    @property
    def output_shapes(self) -> list[tuple[str, Shape]]:
        """Those of the last module."""
        return self._modules[-1].output_shapes

    def bind(
        self,
        data_shapes: Collection[Sequence[object]],
        label_shapes: Shapes = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: None = None,
        grad_req: str = "write",
    ) -> None:
        """Bind each module to the output shapes of the one before."""
        if shared_module is not None or not self._modules or grad_req != "write":
            raise InvalidArgument("a SequentialModule needs modules and grad_req='write', and takes no shared_module")
        force_rebind = force_rebind or not self.binded or bool(for_training) != bool(self.for_training)
        if not force_rebind and bool(inputs_need_grad) != bool(self.inputs_need_grad):
            raise InvalidArgument("the module is already bound with another inputs_need_grad; pass force_rebind=True")
        self.binded = False
        for position, module in enumerate(self._modules):
            if module in self._rewired:
                if len(module.data_names) != len(data_shapes):
                    raise InvalidArgument(f"module {position} takes {module.data_names}, but gets {data_shapes}")
                data_shapes = [DataDesc(name, x[1]) for name, x in zip(module.data_names, data_shapes, strict=True)]
            labels = label_shapes if module in self._labelled else None
            needs_grad = inputs_need_grad or (for_training and position > 0)
            module.bind(data_shapes, labels, for_training, needs_grad, force_rebind)
            data_shapes = module.output_shapes
        self.binded, self.for_training, self.inputs_need_grad = True, for_training, inputs_need_grad

    def get_params(self) -> tuple[Params, Params]:
        """The parameters of all the modules."""
        return self._joined_params(lambda module: module.get_params())

    def _own_params(self) -> tuple[Params, Params]:
        return self._joined_params(lambda module: module._params_to_save())

    def _joined_params(self, params_of: Callable[[BaseModule], tuple[Params, Params]]) -> tuple[Params, Params]:
        self._require("get_params")
        parts = [params_of(module) for module in self._modules]
        arg_params, aux_params = ({k: v for part in parts for k, v in part[kind].items()} for kind in (0, 1))
        return arg_params, aux_params

    def init_params(
        self,
        initializer: Filler | None = DEFAULT_INITIALIZER,
        arg_params: Given = None,
        aux_params: Given = None,
        allow_missing: bool = False,
        force_init: bool = False,
        allow_extra: bool = False,
    ) -> None:
        """Give each module its part: all of them, or on an error none."""
        self._require("init_params or set_params", params=False)
        if self.params_initialized and not force_init:
            for module in self._modules:
                module.init_params(initializer, arg_params, aux_params, allow_missing, False, True)
            return
        names = [name for module in self._modules for name in getattr(module, "_slots", ())]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise InvalidArgument(f"several modules have the parameters {repeated}")
        if not allow_extra and (extras := sorted({*(arg_params or ()), *(aux_params or ())} - set(names))):
            warn(f"no module has the parameters {extras}, so they are skipped; allow_extra=True says that is meant")
        modules = [module for module in self._modules if force_init or not module.params_initialized]
        for module in self._modules:
            if module not in modules:
                module._init_params_for_fit(initializer, arg_params, aux_params, allow_missing, False)
        if all(type(module).init_params is Trainable.init_params for module in modules):
            plans = [
                module._steps_to_set(initializer, arg_params, aux_params, allow_missing, True) for module in modules
            ]
            # No module counts as whole, by its last step, until all have been written.
            run_to_end([step for plan in plans for step in plan[:-1]] + [plan[-1] for plan in plans])
        else:
            self._set_or_undo(modules, initializer, arg_params, aux_params, allow_missing, True, True)
        self.params_initialized = True

    @staticmethod
    def _set_or_undo(modules: list[Any], *arguments: Any) -> None:
        """`init_params` of modules that cannot check first, at the cost of a copy to go back to."""
        before = [(module, module.get_params()) for module in modules if module.params_initialized]
        try:
            for module in modules:
                module.init_params(*arguments)
        except BaseException:
            for module, params in before:
                module.set_params(*params)
            raise

    def _init_params_for_fit(
        self, initializer: Filler | None, arg_params: Given, aux_params: Given, allow_missing: bool, force_init: bool
    ) -> None:
        if force_init or not self.params_initialized:
            self.init_params(initializer, arg_params, aux_params, allow_missing, force_init)
            return
        for module in self._modules:
            module._init_params_for_fit(initializer, arg_params, aux_params, allow_missing, False)

    def _follow_batch_size(self, size: int) -> None:
        for module in self._modules:
            module._follow_batch_size(size)

    def _optimizer_conflicts(self, kvstore: Store, optimizer: str | Optimizer, options: OptimizerParams) -> list[str]:
        found = [name for module in self._modules for name in module._optimizer_conflicts(kvstore, optimizer, options)]
        return list(dict.fromkeys(found))

    def init_optimizer(
        self,
        kvstore: Store = "local",
        optimizer: str | Optimizer = DEFAULT_OPTIMIZER,
        optimizer_params: OptimizerParams = DEFAULT_OPTIMIZER_PARAMS,
        force_init: bool = False,
    ) -> None:
        """Give each module an optimizer."""
        self._require("init_optimizer")
        if not isinstance(kvstore, str | None):
            raise InvalidArgument("the modules cannot share a KVStore object; pass its name")
        if not force_init:
            refuse_new_optimizer(self._optimizer_conflicts(kvstore, optimizer, optimizer_params))
        for module in self._modules:
            module.init_optimizer(kvstore, optimizer, optimizer_params, force_init)
        self.optimizer_initialized = True

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        """Run the modules in order."""
        self._require("forward")
        batch, pad = data_batch, getattr(data_batch, "pad", None)
        described = getattr(data_batch, "provide_label", None)
        for module in self._modules:
            module.forward(batch, is_train=is_train)
            outputs = module.get_outputs()
            if pad and module is not self._modules[-1]:
                pad = len(outputs[0]) - len(module._real_outputs(pad)[0])  # the next module's examples are these rows
            batch = DataBatch(outputs, data_batch.label, pad, provide_label=described)
        self._last_pad = pad or 0

    def _rerun_without_padding(self, batch: Any) -> Any:
        if not getattr(batch, "pad", None) or not all(isinstance(module, Module) for module in self._modules):
            return None
        groups = [module._exec_group for module in self._modules]
        if all(group.has_a_row_for_each_example and not any(group.example_axes) for group in groups):
            return None
        # Unless every graph can take another size of batch, the padding is cut from the outputs after all.
        if any(
            module._roles.states or not group.takes_any_size
            for module, group in zip(self._modules, groups, strict=True)
        ):
            return None
        return self._modules[0]._without_padding(batch)

    def _real_outputs(self, pad: int) -> list[Any]:
        return self._modules[-1]._real_outputs(self._last_pad)

    def backward(self, out_grads: Any = None) -> None:
        """Run the modules' backward passes, from the last to the first."""
        self._require("backward")
        for module in reversed(self._modules):
            module.backward(out_grads=out_grads)
            out_grads = None if module is self._modules[0] else module.get_input_grads()

    def _each(self, action: str, **needs: bool) -> Iterator[BaseModule]:
        self._require(action, **needs)
        return iter(self._modules)

    def update(self) -> None:
        """Update every module."""
        for module in self._each("update", optimizer=True):
            module.update()

    def zero_grad(self) -> None:
        """Set every module's gradients to zero."""
        for module in self._each("zero_grad", params=False):
            module.zero_grad()

    def install_monitor(self, mon: Monitor) -> None:
        """Let a `Monitor` watch every module."""
        for module in self._each("install_monitor", params=False):
            module.install_monitor(mon)

    def update_metric(self, eval_metric: EvalMetric, labels: Any, pre_sliced: bool = False) -> None:
        """Update a metric with the outputs of each module that takes labels."""
        self._require("update_metric")
        for module in self._labelled:
            module.update_metric(eval_metric, labels, pre_sliced)

    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        """The outputs of the last module."""
        self._require("get_outputs")
        return self._modules[-1].get_outputs(merge_multi_context)

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        """The gradients of the first module's data."""
        self._require("get_input_grads")
        return self._modules[0].get_input_grads(merge_multi_context)
