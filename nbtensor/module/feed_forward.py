"""FeedForward: the estimator that MXNet had before Module, written on Module."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor import io, metric, model
from nbtensor import ndarray as nd
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.files import FilePath
from nbtensor.initializer.base import Filler
from nbtensor.metric.base import MetricLike
from nbtensor.module.arguments import BatchCallbacks, Contexts, EpochCallbacks, Log, Store
from nbtensor.module.base_module import DEFAULT_INITIALIZER, Given
from nbtensor.module.module import Module
from nbtensor.optimizer import Optimizer
from nbtensor.symbol import Symbol

if TYPE_CHECKING:
    from nbtensor.monitor import Monitor


class FeedForward:
    """Trains `symbol` on iterators or on arrays, in batches of `numpy_batch_size`. `kwargs` go to the optimizer."""

    def __init__(
        self,
        symbol: Symbol,
        ctx: Contexts = None,
        num_epoch: int | None = None,
        epoch_size: int | None = None,
        optimizer: str | Optimizer = "sgd",
        initializer: Filler | None = DEFAULT_INITIALIZER,
        numpy_batch_size: int = 128,
        arg_params: Given = None,
        aux_params: Given = None,
        allow_extra_params: bool = False,
        begin_epoch: int = 0,
        **kwargs: Any,
    ) -> None:
        self.symbol, self.ctx, self.optimizer, self.initializer = symbol, ctx, optimizer, initializer
        self.num_epoch, self.epoch_size, self.begin_epoch = num_epoch, epoch_size, begin_epoch
        self.arg_params, self.aux_params, self.allow_extra_params = arg_params, aux_params, allow_extra_params
        self.numpy_batch_size, self.kwargs = numpy_batch_size, kwargs

    def _batches(self, data: Any, labels: Any, is_train: bool) -> Any:
        if not isinstance(data, np.ndarray | nd.NDArray):
            if labels is not None:
                raise InvalidArgument("y cannot be given with an iterator, which has the labels")
            return data
        if labels is None and is_train:
            raise InvalidArgument("training on an array needs the labels y")
        labels = np.zeros(len(data)) if labels is None else np.asarray(labels)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        size, last = min(len(data), self.numpy_batch_size), "roll_over" if is_train else "pad"
        return io.NDArrayIter(data, labels, size, shuffle=is_train, last_batch_handle=last)

    def _module(self, data: Any, for_training: bool, **options: Any) -> Module:
        if not for_training and self.arg_params is None:
            raise MXNetError("the model has no parameters: call fit, or pass arg_params")
        arguments = self.symbol.list_arguments()
        labels = [item for item in data.provide_label or () if item[0] in arguments]
        data_names, label_names = ([item[0] for item in items] for items in (data.provide_data, labels))
        module = Module(self.symbol, data_names, label_names, context=self.ctx, **options)
        module.bind(data.provide_data, labels, for_training)
        params = self.arg_params, self.aux_params
        module.init_params(self.initializer, *params, for_training, allow_extra=self.allow_extra_params)
        return module

    def fit(
        self,
        X: Any,
        y: Any = None,
        eval_data: Any = None,
        eval_metric: MetricLike = "acc",
        epoch_end_callback: EpochCallbacks = None,
        batch_end_callback: BatchCallbacks = None,
        kvstore: Store = "local",
        logger: Log | None = None,
        work_load_list: Sequence[float] | None = None,
        monitor: Monitor | None = None,
        eval_end_callback: BatchCallbacks = None,
        eval_batch_end_callback: BatchCallbacks = None,
    ) -> None:
        """Train up to `num_epoch`, leaving the result in `arg_params` and `aux_params`. `eval_data` may be `(X, y)`."""
        data = self._batches(X, y, True)
        if isinstance(eval_data, tuple | list):
            eval_data = self._batches(np.asarray(eval_data[0]), eval_data[1], False)
        module = self._module(data, True, logger=logger or logging, work_load_list=work_load_list)
        data.reset()
        module.fit(
            io.ResizeIter(data, self.epoch_size, reset_internal=False) if self.epoch_size else data,
            eval_data,
            eval_metric,
            epoch_end_callback,
            batch_end_callback,
            kvstore,
            self.optimizer,
            self.kwargs,
            eval_end_callback,
            eval_batch_end_callback,
            begin_epoch=self.begin_epoch,
            num_epoch=self.num_epoch,
            monitor=monitor,
        )
        self.arg_params, self.aux_params = module.get_params()

    def predict(self, X: Any, num_batch: int | None = None, return_data: bool = False, reset: bool = True) -> Any:
        """The output as a NumPy array, or a list of several. With `return_data`, also the data and the labels."""
        data = self._batches(X, None, False)
        batches = []
        for outputs, _, batch in self._module(data, False).iter_predict(data, num_batch, reset):
            inputs = (batch.data, batch.label or []) if return_data else ()
            real = [[x.asnumpy()[: len(x) - (batch.pad or 0)] for x in arrays] for arrays in inputs]
            batches.append([[out.asnumpy() for out in outputs], *real])
        if not batches:
            raise InvalidArgument("X gave no batches")
        kinds = [[np.concatenate(parts) for parts in zip(*kind, strict=True)] for kind in zip(*batches, strict=True)]
        results = tuple(arrays[0] if len(arrays) == 1 else arrays for arrays in kinds)
        return results if return_data else results[0]

    def score(
        self,
        X: Any,
        eval_metric: MetricLike = "acc",
        num_batch: int | None = None,
        batch_end_callback: BatchCallbacks = None,
        reset: bool = True,
    ) -> Any:
        """The value of `eval_metric` on an iterator."""
        if isinstance(X, np.ndarray | nd.NDArray):
            raise InvalidArgument("score needs labels: pass an iterator such as io.NDArrayIter(X, y)")
        eval_metric = metric.create(eval_metric)
        self._module(X, False).score(X, eval_metric, num_batch, batch_end_callback, reset=reset)
        return eval_metric.get()[1]

    def save(self, prefix: FilePath, epoch: int | None = None, remove_amp_cast: bool = True) -> None:
        """Write a checkpoint, by default numbered `num_epoch`."""
        epoch = self.num_epoch if epoch is None else epoch
        if epoch is None or self.arg_params is None:
            raise MXNetError("save needs an epoch, and a model with parameters")
        model.save_checkpoint(prefix, epoch, self.symbol, self.arg_params, self.aux_params, remove_amp_cast)

    @staticmethod
    def load(prefix: FilePath, epoch: int, ctx: Contexts = None, **kwargs: Any) -> FeedForward:
        """The model of a checkpoint, which goes on training from `epoch`."""
        symbol, arg_params, aux_params = model.load_checkpoint(prefix, epoch)
        return FeedForward(symbol, ctx, arg_params=arg_params, aux_params=aux_params, begin_epoch=epoch, **kwargs)

    @staticmethod
    def create(
        symbol: Symbol, X: Any, y: Any = None, ctx: Contexts = None, num_epoch: int | None = None, **kwargs: Any
    ) -> FeedForward:
        """A fitted model. `kwargs` are those of the constructor and of `fit`."""
        of_fit = ("eval_data", "eval_metric", "kvstore", "logger", "work_load_list", "monitor")
        options = {name: kwargs.pop(name) for name in list(kwargs) if name in of_fit or name.endswith("_end_callback")}
        fitted = FeedForward(symbol, ctx, num_epoch, **kwargs)
        fitted.fit(X, y, **options)
        return fitted
