"""What every module does in terms of forward, backward and update: fit, score and predict."""

from __future__ import annotations

import itertools
import logging
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor import metric
from nbtensor import ndarray as nd
from nbtensor.core.arguments import as_bool, as_int
from nbtensor.core.errors import InvalidArgument, MXNetError, user_frame
from nbtensor.core.files import FilePath
from nbtensor.initializer import Uniform
from nbtensor.initializer.base import Filler
from nbtensor.io import DataBatch
from nbtensor.metric import EvalMetric
from nbtensor.metric.base import MetricLike
from nbtensor.model import BatchEndParam, Params, read_params, write_params
from nbtensor.module.arguments import BatchCallbacks, EpochCallbacks, Log, OptimizerParams, Store
from nbtensor.module.inputs import as_descriptions, batch_size, with_input_names
from nbtensor.module.repeats import DEFAULT_OPTIMIZER, DEFAULT_OPTIMIZER_PARAMS
from nbtensor.ndarray.canonical import is_scipy
from nbtensor.optimizer import Optimizer

if TYPE_CHECKING:
    from nbtensor.monitor import Monitor

DEFAULT_INITIALIZER = Uniform(0.01)

Given = Mapping[str, Any] | None
# From a batch to the ids of the rows that it needs, for each row_sparse parameter.
RowIds = Callable[[Any], Mapping[str, Any]] | None


def warn(message: str) -> None:
    """Warn, at the user's line."""
    warnings.warn(message, stacklevel=user_frame()[2])


def _listed(callbacks: Any) -> Sequence[Callable[..., Any]]:
    return [] if callbacks is None else callbacks if isinstance(callbacks, list | tuple) else [callbacks]


class BaseModule:
    """A computation with parameters. The order of calls is `bind`, `init_params`, `init_optimizer`, then steps."""

    def __init__(self, logger: Log = logging) -> None:
        self.logger: Any = logger  # a subclass may use more of it than `Log` asks for
        self.binded = self.for_training = self.inputs_need_grad = False
        self.params_initialized = self.optimizer_initialized = False
        self._symbol: Any = None

    def _require(self, action: str, params: bool = True, optimizer: bool = False) -> None:
        if not self.binded:
            raise MXNetError(f"call bind before {action}")
        if params and not self.params_initialized:
            raise MXNetError(f"the parameters are not initialized: call init_params or set_params before {action}")
        if optimizer and not self.optimizer_initialized:
            raise MXNetError(f"call init_optimizer before {action}")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"logger": None} if self.logger is logging else vars(self)  # a Python module has no pickle

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, logger=state["logger"] or logging)

    @property
    def symbol(self) -> Any:
        """The symbol that the module computes, if it has one."""
        return self._symbol

    # ---- what subclasses define; `Module` documents each

    def _undefined(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define this method")

    bind: Callable[..., None] = _undefined
    init_params: Callable[..., None] = _undefined
    get_params: Callable[..., tuple[Params, Params]] = _undefined
    init_optimizer: Callable[..., None] = _undefined
    forward: Callable[..., None] = _undefined
    backward: Callable[..., None] = _undefined
    update: Callable[..., None] = _undefined
    zero_grad: Callable[..., None] = _undefined
    update_metric: Callable[..., None] = _undefined
    get_outputs: Callable[..., list[Any]] = _undefined
    get_input_grads: Callable[..., list[Any]] = _undefined
    install_monitor: Callable[..., None] = _undefined

    def get_states(self, merge_multi_context: bool = True) -> list[Any]:
        """The arrays of the module's states, of which it has none by default."""
        return []

    def set_states(self, states: Any = None, value: float | None = None) -> None:
        """Set the module's states, of which it has none by default."""
        if states:
            raise InvalidArgument(f"{type(self).__name__} has no states")

    def prepare(self, data_batch: Any, sparse_row_id_fn: RowIds = None) -> None:
        """Get ready for `data_batch`. By default there is nothing to do."""
        if sparse_row_id_fn is not None:
            raise InvalidArgument(f"{type(self).__name__} cannot pull rows, so it takes no sparse_row_id_fn")

    def _synchronize(self) -> None:
        """At the end of an epoch, bring every copy of the parameters up to date."""

    def _init_params_for_fit(
        self, initializer: Filler | None, arg_params: Given, aux_params: Given, allow_missing: bool, force_init: bool
    ) -> None:
        if force_init or not self.params_initialized or arg_params or aux_params:
            self.init_params(initializer, arg_params, aux_params, allow_missing, force_init)

    def _optimizer_conflicts(self, kvstore: Store, optimizer: str | Optimizer, options: OptimizerParams) -> list[str]:
        """The names of the arguments that the present optimizer cannot honour."""
        return []

    # ---- padding

    def _rerun_without_padding(self, batch: Any) -> Any:
        """`batch` less its padding, if that cannot be cut exactly from the outputs; else None."""

    def _real_outputs(self, pad: int) -> list[Any]:
        """The outputs without their last `pad` examples."""
        return [out[: len(out) - pad] for out in self.get_outputs()]

    # ---- parameters

    def set_params(
        self,
        arg_params: Given,
        aux_params: Given,
        allow_missing: bool = False,
        force_init: bool = True,
        allow_extra: bool = False,
    ) -> None:
        """Copy in new values. With `allow_missing`, parameters that are not given keep theirs."""
        self.init_params(None, arg_params or {}, aux_params or {}, allow_missing, force_init, allow_extra)

    def _own_params(self) -> tuple[Params, Params]:
        """`get_params`, with the module's own arrays where that spares a copy."""
        return self.get_params()

    def _params_to_save(self) -> tuple[Params, Params]:
        is_overridden = not type(self).get_params.__module__.startswith("nbtensor.")
        return self.get_params() if is_overridden else self._own_params()

    def save_params(self, fname: FilePath) -> None:
        """Write the parameters to a `.params` file."""
        write_params(fname, *self._params_to_save())

    def load_params(self, fname: FilePath) -> None:
        """Read the parameters from a `.params` file: all of them, or on an error none."""
        self.set_params(*read_params(fname, is_for_refill=True))

    # ---- loops

    def forward_backward(self, data_batch: Any) -> None:
        """`forward` in training mode, then `backward`."""
        self.forward(data_batch, is_train=True)
        self.backward()

    def _update_metric_from(self, eval_metric: EvalMetric, batch: Any) -> None:
        if isinstance(batch, list):
            self.update_metric(eval_metric, [part.label for part in batch], pre_sliced=True)
        else:
            self.update_metric(eval_metric, batch.label)

    def _evaluated(self, data: Any, num_batch: int | None, reset: bool, row_ids: RowIds) -> Iterator[tuple[Any, Any]]:
        """Each batch, and the form of it that has just had a forward pass."""
        if reset:
            data.reset()
        for batch in itertools.islice(data, num_batch):
            named = with_input_names(batch, data)
            self.prepare(named, sparse_row_id_fn=row_ids)
            computed = self._rerun_without_padding(named) or named
            self.forward(computed, is_train=False)
            yield batch, computed

    def _follow_batch_size(self, size: int) -> None:
        """Make the optimizer of an earlier `fit` average over batches of `size`."""

    def _whole_steps(self, jit: bool | None, observers: Sequence[object]) -> Callable[[Any], bool]:
        """A function that makes a compiled step on a batch, or returns False. `observers` run between the steps."""
        if jit:
            raise InvalidArgument(f"fit cannot honour jit=True, because a {type(self).__name__} has no single graph")
        return lambda _: False

    def _train_on(
        self, batch: Any, eval_metric: EvalMetric, monitor: Monitor | None, whole_step: Callable[[Any], bool]
    ) -> None:
        unpadded = self._rerun_without_padding(batch)
        if unpadded is not None:
            self.forward(unpadded, is_train=False)
            self._update_metric_from(eval_metric, unpadded)
        if monitor is not None:
            monitor.tic()
        if not whole_step(batch):
            self.forward_backward(batch)
            self.update()
        if unpadded is None:
            self._update_metric_from(eval_metric, batch)
        if monitor is not None:
            monitor.toc_print()

    def score(
        self,
        eval_data: Any,
        eval_metric: MetricLike,
        num_batch: int | None = None,
        batch_end_callback: BatchCallbacks = None,
        score_end_callback: BatchCallbacks = None,
        reset: bool = True,
        epoch: int = 0,
        sparse_row_id_fn: RowIds = None,
    ) -> list[tuple[str, Any]]:
        """The names and values of `eval_metric` on `eval_data`. A last batch's padding does not count."""
        self._require("score")
        eval_metric = metric.create(eval_metric)
        eval_metric.reset()
        nbatch = 0
        for eval_batch, computed in self._evaluated(eval_data, num_batch, reset, sparse_row_id_fn):  # noqa: B007 (in locals)
            self._update_metric_from(eval_metric, computed)
            for callback in _listed(batch_end_callback):
                callback(BatchEndParam(epoch, nbatch, eval_metric, locals()))
            nbatch += 1
        for callback in _listed(score_end_callback):
            callback(BatchEndParam(epoch, nbatch, eval_metric, locals()))
        return list(eval_metric.get_name_value())

    def iter_predict(
        self, eval_data: Any, num_batch: int | None = None, reset: bool = True, sparse_row_id_fn: RowIds = None
    ) -> Iterator[tuple[list[Any], int, Any]]:
        """For each batch: copies of the outputs without the padding, the batch's number, and the batch."""
        self._require("predict")
        for nbatch, (batch, computed) in enumerate(self._evaluated(eval_data, num_batch, reset, sparse_row_id_fn)):
            pad = getattr(computed, "pad", None)
            yield [out.copy() for out in (self._real_outputs(pad) if pad else self.get_outputs())], nbatch, batch

    def predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        merge_batches: bool = True,
        reset: bool = True,
        always_output_list: bool = False,
        sparse_row_id_fn: RowIds = None,
    ) -> Any:
        """The outputs for an iterator or an array: a list, or the only one unless `always_output_list`.

        Without `merge_batches`, a list with the outputs of each batch.
        """
        if isinstance(eval_data, nd.NDArray | np.ndarray) or is_scipy(eval_data):
            eval_data, reset = [DataBatch([eval_data])], False
        batches = [outputs for outputs, _, _ in self.iter_predict(eval_data, num_batch, reset, sparse_row_id_fn)]
        if not merge_batches or not batches:
            return batches
        if any(len(outputs) != len(batches[0]) for outputs in batches):
            raise InvalidArgument("the batches have different numbers of outputs; pass merge_batches=False")
        for parts in zip(*batches, strict=True):
            if len(shapes := {part.shape[1:] for part in parts}) > 1:
                raise InvalidArgument(
                    f"an output's rows have the shapes {sorted(shapes)} in different batches, which cannot be "
                    "joined; pass merge_batches=False"
                )
        merged = [nd.concatenate(parts, always_copy=False) for parts in zip(*batches, strict=True)]
        return merged[0] if len(merged) == 1 and not always_output_list else merged

    def _call_at_epoch_end(self, callbacks: Any, epoch: int) -> None:
        needs_copies = not all(getattr(callback, "_only_saves", False) is True for callback in callbacks)
        arg_params, aux_params = self.get_params() if needs_copies else self._params_to_save()
        for callback in callbacks:
            callback(epoch, self.symbol, arg_params, aux_params)

    def fit(
        self,
        train_data: Any,
        eval_data: Any = None,
        eval_metric: MetricLike = "acc",
        epoch_end_callback: EpochCallbacks = None,
        batch_end_callback: BatchCallbacks = None,
        kvstore: Store = "local",
        optimizer: str | Optimizer = DEFAULT_OPTIMIZER,
        optimizer_params: OptimizerParams = DEFAULT_OPTIMIZER_PARAMS,
        eval_end_callback: BatchCallbacks = None,
        eval_batch_end_callback: BatchCallbacks = None,
        initializer: Filler | None = DEFAULT_INITIALIZER,
        arg_params: Given = None,
        aux_params: Given = None,
        allow_missing: bool = False,
        force_rebind: bool = False,
        force_init: bool = False,
        begin_epoch: int = 0,
        num_epoch: int | None = None,
        validation_metric: MetricLike | None = None,
        monitor: Monitor | None = None,
        sparse_row_id_fn: RowIds = None,
        *,
        jit: bool | None = None,
    ) -> None:
        """Bind and initialize whatever is not yet, then train for the epochs from `begin_epoch` up to `num_epoch`.

        A later call goes on training. It may change the learning rate; other changes need `force_init`.
        Epoch-end callbacks get `(epoch, symbol, arg_params, aux_params)`, and the others a `BatchEndParam`.
        A long run changes to compiled steps where it can; `jit=True` starts with them, and `jit=False` never does.
        """
        if num_epoch is None:
            raise InvalidArgument("fit needs num_epoch, the number of the epoch to stop before")
        epochs = range(as_int(begin_epoch, "begin_epoch"), as_int(num_epoch, "num_epoch"))
        jit = None if jit is None else as_bool(jit, "jit")
        eval_metric = metric.create(eval_metric)
        validation_metric = eval_metric if validation_metric is None else metric.create(validation_metric)
        if force_rebind or not self.binded or not self.for_training:
            self.bind(train_data.provide_data, train_data.provide_label, for_training=True, force_rebind=force_rebind)
        if monitor is not None:
            self.install_monitor(monitor)
        self._init_params_for_fit(initializer, arg_params, aux_params, allow_missing, force_init)
        replacing = force_init and self._optimizer_conflicts(kvstore, optimizer, optimizer_params)
        forced = {"force_init": True} if replacing else {}
        is_repeated = self.optimizer_initialized
        self.init_optimizer(kvstore=kvstore, optimizer=optimizer, optimizer_params=optimizer_params, **forced)
        if is_repeated and (shapes := getattr(train_data, "provide_data", None)):
            self._follow_batch_size(batch_size(as_descriptions(shapes, "provide_data")))
        callbacks = batch_end_callback, epoch_end_callback, eval_end_callback, eval_batch_end_callback
        whole_step = self._whole_steps(jit, [*callbacks, eval_metric, validation_metric])

        for epoch in epochs:
            tic, nbatch, totals = time.time(), -1, None
            eval_metric.reset()
            for nbatch, data_batch in enumerate(train_data):
                named = with_input_names(data_batch, train_data)
                self.prepare(named, sparse_row_id_fn=sparse_row_id_fn)
                self._train_on(named, eval_metric, monitor, whole_step)
                totals = eval_metric.get_global_name_value() if batch_end_callback else None  # a callback may reset it
                for callback in _listed(batch_end_callback):
                    callback(BatchEndParam(epoch, nbatch, eval_metric, locals()))
            is_alone = getattr(getattr(self, "_kvstore", None), "num_workers", 1) == 1
            if nbatch < 0 and is_alone:  # one of several ranks may well have no batches
                raise InvalidArgument("train_data gave no batches; if it has been read to its end, call its reset()")
            for name, value in totals or eval_metric.get_global_name_value():
                self.logger.info("Epoch[%d] Train-%s=%f", epoch, name, value)
            self.logger.info("Epoch[%d] Time cost=%.3f", epoch, time.time() - tic)

            self._synchronize()
            if epoch_end_callback:
                self._call_at_epoch_end(_listed(epoch_end_callback), epoch)
            if eval_data is not None:
                scores = self.score(
                    eval_data,
                    validation_metric,
                    batch_end_callback=eval_batch_end_callback,
                    score_end_callback=eval_end_callback,
                    epoch=epoch,
                    sparse_row_id_fn=sparse_row_id_fn,
                )
                for name, value in scores:
                    self.logger.info("Epoch[%d] Validation-%s=%f", epoch, name, value)
                if sparse_row_id_fn is not None and is_alone:  # other ranks may have no eval_data to wait after
                    self._synchronize()
            train_data.reset()
