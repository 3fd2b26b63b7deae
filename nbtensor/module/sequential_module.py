"""SequentialModule: modules in a chain, each fed by the outputs of the one before."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from nbtensor.core.arguments import Shape
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.initializer.base import Filler
from nbtensor.io import DataBatch, DataDesc
from nbtensor.metric import EvalMetric
from nbtensor.model import Params
from nbtensor.module.arguments import Log, OptimizerParams, Shapes, Store
from nbtensor.module.base_module import DEFAULT_INITIALIZER, DEFAULT_OPTIMIZER_PARAMS, BaseModule, Given, warn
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
        if self._stays_bound(force_rebind):
            return
        if shared_module is not None or not self._modules or grad_req != "write":
            raise InvalidArgument("a SequentialModule needs modules and grad_req='write', and takes no shared_module")
        self.binded = False
        for position, module in enumerate(self._modules):
            if module in self._rewired:
                if len(module.data_names) != len(data_shapes):
                    raise InvalidArgument(f"module {position} takes {module.data_names}, but gets {data_shapes}")
                data_shapes = [DataDesc(name, x[1]) for name, x in zip(module.data_names, data_shapes, strict=True)]
            labels = label_shapes if module in self._labelled else None
            needs_grad = inputs_need_grad or (for_training and position > 0)
            module.bind(data_shapes, labels, for_training, needs_grad, force_rebind or module.binded)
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
        """Give each module its part. On an error, those that had parameters get them back."""
        if self._keeps_params(force_init):
            return
        names = [name for module in self._modules for name in getattr(module, "_slots", ())]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise InvalidArgument(f"several modules have the parameters {repeated}")
        if not allow_extra and (extras := sorted({*(arg_params or ()), *(aux_params or ())} - set(names))):
            warn(f"no module has the parameters {extras}, so they are skipped; allow_extra=True says that is meant")
        before = []
        for module in self._modules:
            if initializer is None and force_init and all(isinstance(each, Trainable) for each in self._modules):
                module._checked_values(None, arg_params, aux_params, allow_missing)  # spares a copy to go back to
            elif module.params_initialized:
                before.append((module, module.get_params()))
        try:
            for module in self._modules:
                if force_init or not module.params_initialized:
                    module.init_params(initializer, arg_params, aux_params, allow_missing, True, True)
        except MXNetError:
            for module, params in before:
                module.set_params(*params)
            raise
        self.params_initialized = True

    def init_optimizer(
        self,
        kvstore: Store = "local",
        optimizer: str | Optimizer = "sgd",
        optimizer_params: OptimizerParams = DEFAULT_OPTIMIZER_PARAMS,
        force_init: bool = False,
    ) -> None:
        """Give each module an optimizer."""
        self._require("init_optimizer")
        if not isinstance(kvstore, str | None):
            raise InvalidArgument("the modules cannot share a KVStore object; pass its name")
        for module in self._modules:
            module.init_optimizer(kvstore, optimizer, optimizer_params, force_init)
        self.optimizer_initialized = True

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        """Run the modules in order."""
        self._require("forward")
        batch = data_batch
        for module in self._modules:
            module.forward(batch, is_train=is_train)
            batch = DataBatch(
                module.get_outputs(), data_batch.label, provide_label=getattr(data_batch, "provide_label", None)
            )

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
