"""Modules that compute in Python rather than by a symbol, mostly to stand in a SequentialModule."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from nbtensor import ndarray as nd
from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.initializer.base import Filler
from nbtensor.io import DataDesc
from nbtensor.metric import EvalMetric
from nbtensor.model import Params
from nbtensor.module.arguments import Log, OptimizerParams, Shapes, Store
from nbtensor.module.base_module import DEFAULT_INITIALIZER, BaseModule, Given, warn
from nbtensor.module.inputs import as_descriptions
from nbtensor.module.repeats import DEFAULT_OPTIMIZER, DEFAULT_OPTIMIZER_PARAMS


def _described(shapes: Shapes, names: list[str], what: str) -> list[DataDesc]:
    descriptions = as_descriptions(shapes, what)
    if [item.name for item in descriptions] != names:
        raise InvalidArgument(f"{what} must describe {names}, but describes {[item.name for item in descriptions]}")
    return descriptions


class PythonModule(BaseModule):
    """A module without parameters. The methods are those of `Module`.

    A subclass defines `_compute_output_shapes`, `forward`, `get_outputs`, `backward` and `get_input_grads`.
    """

    def __init__(
        self,
        data_names: Sequence[str],
        label_names: Sequence[str] | None,
        output_names: Sequence[str],
        logger: Log = logging,
    ) -> None:
        super().__init__(logger)
        if any(isinstance(names, str) for names in (data_names, label_names, output_names)):
            raise WrongType("data_names, label_names and output_names must be lists of names")
        self._data_names, self._output_names = list(data_names), list(output_names)
        self._label_names = None if label_names is None else list(label_names)
        self._data_shapes: Any = None
        self._label_shapes: Any = None
        self._output_shapes: Any = None
        self._pad = 0  # how many examples only fill the last batch, if `forward` notes that

    @property
    def data_names(self) -> list[str]:
        """The names of the data inputs."""
        return self._data_names

    @property
    def output_names(self) -> list[str]:
        """The names of the outputs."""
        return self._output_names

    @property
    def data_shapes(self) -> Any:
        """The descriptions of the data, as bound."""
        return self._data_shapes

    @property
    def label_shapes(self) -> Any:
        """The descriptions of the labels, or None."""
        return self._label_shapes

    @property
    def output_shapes(self) -> Any:
        """The name and shape of each output."""
        return self._output_shapes

    def _compute_output_shapes(self) -> Any:
        """The value of `output_shapes`, given `data_shapes` and `label_shapes`."""
        raise NotImplementedError(f"{type(self).__name__} must define _compute_output_shapes")

    def bind(
        self,
        data_shapes: Shapes,
        label_shapes: Shapes = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: BaseModule | None = None,
        grad_req: str = "write",
    ) -> None:
        """Note the shapes. There is no memory to keep or to share, so every call binds anew."""
        if grad_req != "write":
            raise InvalidArgument(f"a {type(self).__name__} needs grad_req='write', not {grad_req!r}")
        data = _described(data_shapes, self._data_names, "data_shapes")
        labels = _described(label_shapes, self._label_names or [], "label_shapes") if label_shapes else None
        self._data_shapes, self._label_shapes = data, labels
        self.for_training, self.inputs_need_grad = for_training, inputs_need_grad
        self._output_shapes = self._compute_output_shapes()
        self.binded = True

    def get_params(self) -> tuple[Params, Params]:
        """No parameters and no states."""
        return {}, {}

    def init_params(
        self,
        initializer: Filler | None = DEFAULT_INITIALIZER,
        arg_params: Given = None,
        aux_params: Given = None,
        allow_missing: bool = False,
        force_init: bool = False,
        allow_extra: bool = False,
    ) -> None:
        """There is nothing to set, so given values are skipped, with a warning unless `allow_extra`."""
        if (arg_params or aux_params) and not allow_extra:
            warn(f"a {type(self).__name__} has no parameters, so the given ones are skipped")
        self.params_initialized = True

    def _init_params_for_fit(
        self, initializer: Filler | None, arg_params: Given, aux_params: Given, allow_missing: bool, force_init: bool
    ) -> None:
        if force_init or not self.params_initialized or arg_params or aux_params:  # they may be other modules'
            self.init_params(initializer, arg_params, aux_params, allow_missing, force_init, True)

    def init_optimizer(
        self,
        kvstore: Store = "local",
        optimizer: Any = DEFAULT_OPTIMIZER,
        optimizer_params: OptimizerParams = DEFAULT_OPTIMIZER_PARAMS,
        force_init: bool = False,
    ) -> None:
        """There is nothing to optimize."""
        self.optimizer_initialized = True

    def update(self) -> None:
        """There is nothing to update."""

    def zero_grad(self) -> None:
        """There are no gradients that add up."""

    def install_monitor(self, mon: object) -> None:
        """There are no operators to watch, so a monitor sees only the other modules of a chain."""

    def update_metric(self, eval_metric: EvalMetric, labels: Any, pre_sliced: bool = False) -> None:
        """Update a metric with the outputs, if the module was bound with labels."""
        if pre_sliced:
            raise InvalidArgument(f"a {type(self).__name__} takes no pre-sliced labels")
        if self._label_shapes is not None:
            real_labels = [label[: len(label) - self._pad] for label in labels] if self._pad else labels
            eval_metric.update(real_labels, self._real_outputs(self._pad) if self._pad else self.get_outputs())


class PythonLossModule(PythonModule):
    """A loss that passes its scores on unchanged. `grad_func(scores, labels)` gives their gradient.

    A subclass may instead define `_backward_impl`, which sets `_scores_grad` from `_scores` and `_labels`.
    """

    def __init__(
        self,
        name: str = "pyloss",
        data_names: Sequence[str] = ("data",),
        label_names: Sequence[str] = ("softmax_label",),
        logger: Log = logging,
        grad_func: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        super().__init__(data_names, label_names, [f"{name}_output"], logger)
        if len(data_names) != 1 or len(label_names or ()) != 1:
            raise InvalidArgument(f"a loss takes one input and one label, not {data_names} and {label_names}")
        if grad_func is not None and not callable(grad_func):
            raise WrongType(f"grad_func must be callable, not {type(grad_func).__name__}")
        self._name, self._grad_func = name, grad_func
        self._scores: Any = None
        self._labels: Any = None
        self._scores_grad: Any = None

    def _compute_output_shapes(self) -> Any:
        return [(self._output_names[0], self._data_shapes[0].shape)]

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        """Keep the batch's scores, and in training its labels."""
        has_labels = (self.for_training if is_train is None else is_train) and data_batch.label
        self._scores, self._labels = data_batch.data[0], data_batch.label[0] if has_labels else None
        self._pad = getattr(data_batch, "pad", None) or 0

    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        """The scores."""
        return [self._scores if merge_multi_context else [self._scores]]

    def backward(self, out_grads: Any = None) -> None:
        """Compute the gradient of the scores."""
        if out_grads is not None:
            raise InvalidArgument("a loss ends the chain, so its backward takes no out_grads")
        if not self.for_training or self._labels is None:
            raise MXNetError("backward needs for_training=True, and a forward pass in training mode with labels")
        self._backward_impl()

    def _backward_impl(self) -> None:
        if self._grad_func is None:
            raise NotImplementedError(f"{type(self).__name__} needs a grad_func, or a _backward_impl of its own")
        grad = self._grad_func(self._scores, self._labels)
        grad = grad if isinstance(grad, nd.NDArray) else nd.array(grad, self._scores.ctx, self._scores.dtype)
        if grad.shape != self._scores.shape:
            raise InvalidArgument(f"grad_func gave the shape {grad.shape} for scores of shape {self._scores.shape}")
        self._scores_grad = grad

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        """The gradient of the scores."""
        return [self._scores_grad if merge_multi_context else [self._scores_grad]]
