"""The Estimator."""

import contextlib
import copy
import logging
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from nbtensor import metric
from nbtensor.core.arguments import as_bool
from nbtensor.core.context import Context, backend_of, current_context
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.gluon import loss as losses
from nbtensor.gluon.contrib.estimator.batch_processor import BatchProcessor
from nbtensor.gluon.contrib.estimator.checkpoints import CheckpointHandler
from nbtensor.gluon.contrib.estimator.compiled_batches import CompiledBatches
from nbtensor.gluon.contrib.estimator.events import EventHandler, Handlers, WrongSetting
from nbtensor.gluon.contrib.estimator.handlers import (
    GradientUpdateHandler,
    MetricHandler,
    Metrics,
    StoppingHandler,
    ValidationHandler,
    metric_list,
)
from nbtensor.gluon.contrib.estimator.reporting import LoggingHandler, ProgressBarHandler
from nbtensor.gluon.contrib.estimator.run import Run
from nbtensor.gluon.data.sampler import at_least
from nbtensor.gluon.initial_values import InitLike
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.trainer import Trainer
from nbtensor.metric import EvalMetric


class _AbsentDevice(InvalidArgument, AssertionError):
    """MXNet programs catch this as an AssertionError."""


def _usable(ctx: object) -> Context:
    if not isinstance(ctx, Context):
        raise WrongSetting(f"context must be a Context such as mx.cpu(), or a list of them, not {ctx!r}")
    try:
        backend_of(ctx)
    except MXNetError as error:
        raise _AbsentDevice(f"the context {ctx} is not available: {error}") from None
    return ctx


def _contexts_of(parameter: Parameter) -> list[Context]:
    """Where a parameter is, or will be once its shape is known; nowhere before `initialize`."""
    with contextlib.suppress(RuntimeError):
        return list(parameter.list_ctx())
    return []


def _loss_metric(loss: Callable[..., object]) -> metric.Loss:
    return metric.Loss(getattr(loss, "__name__", type(loss).__name__).lower())


def _rename(metrics: list[EvalMetric], stage: str) -> list[EvalMetric]:
    for item in metrics:
        item.name = f"{stage} {item.name.removeprefix('training ').removeprefix('validation ')}"
    return metrics


def _with_defaults(given: Any, defaults: list[EventHandler]) -> list[EventHandler]:
    """The handlers `given`, and the defaults of whose class there is none, in the order that they run."""
    handlers = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for handler in handlers:
        if not isinstance(handler, EventHandler):
            raise WrongSetting(f"an event handler must inherit from TrainBegin, BatchEnd or the like: got {handler!r}")
    handlers += [item for item in defaults if not any(isinstance(handler, type(item)) for handler in handlers)]
    return handlers


def _in_order(handlers: list[EventHandler]) -> list[EventHandler]:
    return sorted(handlers, key=lambda item: (isinstance(item, CheckpointHandler), getattr(item, "priority", 0)))


class Estimator:
    """Trains `net` on `loss`, and validates `val_net` on `val_loss`, which default to them.

    `val_net` may share all, some or none of its parameters with `net`; its own must be initialized.
    Without `train_metrics` there is the loss, after an accuracy for a softmax loss, and `val_metrics`
    default to copies. The default trainer is SGD with a learning rate of 0.001.
    """

    def __init__(
        self,
        net: Any,
        loss: Any,
        train_metrics: Metrics = None,
        val_metrics: Metrics = None,
        initializer: InitLike = None,
        trainer: Trainer | None = None,
        context: Context | list[Context] | None = None,
        val_net: Any = None,
        val_loss: Any = None,
        batch_processor: BatchProcessor | None = None,
    ) -> None:
        self.net, self.loss = net, loss
        self.val_net, self.val_loss = net if val_net is None else val_net, loss if val_loss is None else val_loss
        if not hasattr(net, "collect_params"):
            raise WrongSetting(f"net must be a Block, not {type(net).__name__}")
        for name in ("loss", "val_net", "val_loss"):
            if not callable(getattr(self, name)):
                raise WrongSetting(f"{name} must be a Block or a function, not {getattr(self, name)!r}")
        for name, value, kind in (("trainer", trainer, Trainer), ("batch_processor", batch_processor, BatchProcessor)):
            if value is not None and not isinstance(value, kind):
                raise WrongSetting(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
        self._choose_metrics(metric_list(train_metrics), metric_list(val_metrics))
        self.context = self._initialize(initializer, context)
        self.trainer = Trainer(net.collect_params(), "sgd", {"learning_rate": 0.001}) if trainer is None else trainer
        self.batch_processor = batch_processor or BatchProcessor()
        self.logger = logging.Logger("Estimator", logging.INFO)
        self.logger.addHandler(logging.StreamHandler(sys.stdout))
        self.max_epoch: int | None = None
        self.max_batch: int | None = None
        self.batch_axis = 0
        self._run: Run | None = None

    def _choose_metrics(self, train: list[EvalMetric], val: list[EvalMetric]) -> None:
        if any(item is other for item in train for other in val):
            raise InvalidArgument("train_metrics and val_metrics must be separate objects")
        if not train:
            is_softmax = isinstance(self.loss, losses.SoftmaxCrossEntropyLoss)
            train = [*([metric.Accuracy()] if is_softmax else []), _loss_metric(self.loss)]
            val = val or [*copy.deepcopy(train[:-1]), _loss_metric(self.val_loss)]
        self._train_metrics = _rename(train, "training")
        self._val_metrics = _rename(val or copy.deepcopy(train), "validation")

    def _initialize(self, initializer: InitLike, context: Any) -> list[Context]:
        parameters = list(self.net.collect_params().values())
        places = [_contexts_of(parameter) for parameter in parameters]
        given = [] if context is None else context if isinstance(context, list | tuple) else [context]
        contexts = [_usable(ctx) for ctx in given] or next(filter(None, places), [current_context()])
        if initializer is not None and all(places):
            raise InvalidArgument(
                "net is already initialized, so the initializer would have no effect; leave it out, or call "
                "net.initialize(initializer, force_reinit=True)"
            )
        if not all(places):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*already initialized")
                self.net.initialize(ctx=contexts, **({} if initializer is None else {"init": initializer}))
        return contexts

    @property
    def train_metrics(self) -> list[EvalMetric]:
        """The metrics of the current or last epoch of training."""
        return self._train_metrics

    @property
    def val_metrics(self) -> list[EvalMetric]:
        """The metrics of the last validation."""
        return self._val_metrics

    def _tell(self, handlers: list[EventHandler], event: str, run: Run | None = None, **details: object) -> None:
        for handler in handlers:
            method = getattr(handler, event, None)
            if method is not None and method(self, **details) and run is not None:
                run.is_stopping = True

    def evaluate(self, val_data: Iterable[object], batch_axis: int = 0, event_handlers: Handlers = None) -> None:
        """Run `val_net` over `val_data`, leaving the results in `val_metrics`."""
        handlers = _in_order(_with_defaults(event_handlers, [MetricHandler(self.val_metrics)]))
        for item in self.val_metrics:
            item.reset()
        self._tell(handlers, "epoch_begin")
        for batch in val_data:
            self._tell(handlers, "batch_begin", batch=batch)
            _, label, pred, loss = self.batch_processor.evaluate_batch(self, batch, batch_axis)
            self._tell(handlers, "batch_end", batch=batch, pred=pred, label=label, loss=loss)
        self._tell(handlers, "epoch_end")

    def _training_handlers(
        self, given: Handlers, val_data: Iterable[object] | None, limit: StoppingHandler
    ) -> list[EventHandler]:
        defaults: list[EventHandler] = [GradientUpdateHandler(), MetricHandler(self.train_metrics)]
        if val_data is not None:
            defaults.append(ValidationHandler(val_data, self.evaluate))
        if sys.stderr is not None and sys.stderr.isatty():
            defaults.append(ProgressBarHandler())
        handlers = _with_defaults(given, defaults)
        validates = any(isinstance(handler, ValidationHandler) for handler in handlers)
        log = LoggingHandler(metrics=self.train_metrics + (self.val_metrics if validates else []))
        return _in_order(_with_defaults([limit, *handlers], [log]))

    def fit(
        self,
        train_data: Iterable[object],
        val_data: Iterable[object] | None = None,
        epochs: int | None = None,
        event_handlers: Handlers = None,
        batches: int | None = None,
        batch_axis: int = 0,
        *,
        jit: bool | None = None,
    ) -> None:
        """Train for `epochs` epochs or `batches` batches, counting those before a checkpoint that is resumed.

        Handlers for updates, metrics, validation and logging are added where `event_handlers` has none of the kind.
        A long run changes to compiled steps where it can; `jit=True` starts with them, and `jit=False` never does.
        """
        if (epochs is None) == (batches is None):
            raise InvalidArgument("fit needs either epochs or batches, and not both")
        at_least(1, *((batches, "batches") if epochs is None else (epochs, "epochs")))
        for name, data in (("train_data", train_data), ("val_data", val_data)):
            if hasattr(data, "provide_data") or (name == "val_data" and hasattr(data, "__next__")):
                raise WrongSetting(f"{name} is an iterator, but must start again each epoch, as a DataLoader does")
        handlers = self._training_handlers(event_handlers, val_data, StoppingHandler(epochs, batches))
        run = Run(train_data, handlers, self.train_metrics + self.val_metrics)
        compiled = CompiledBatches(self, run, None if jit is None else as_bool(jit, "jit"))
        self.max_epoch, self.max_batch, self.batch_axis, self._run = epochs, batches, batch_axis, run
        try:
            self._train(run, compiled)
        finally:
            self._run = run.reload = None  # both refer back to this object, which could then not be freed at once

    def _train(self, run: Run, compiled: CompiledBatches) -> None:
        handlers, batch_axis = run.handlers, self.batch_axis
        self._tell(handlers, "train_begin")
        if run.reload is not None:
            run.is_stopping = any(getattr(handler, "stop_training", False) for handler in handlers)
        while not run.is_stopping:
            self._tell(handlers, "epoch_begin")
            for batch in run.batches():
                self._tell(handlers, "batch_begin", batch=batch)
                results = compiled.take(batch, batch_axis)
                _, label, pred, loss = results or self.batch_processor.fit_batch(self, batch, batch_axis)
                self._tell(
                    compiled.handlers if results else handlers,
                    "batch_end",
                    run,
                    batch=batch,
                    pred=pred,
                    label=label,
                    loss=loss,
                )
                if run.is_stopping:
                    break
            run.epoch, run.batch = run.epoch + 1, 0
            self._tell(handlers, "epoch_end", run)
        self._tell(handlers, "train_end")
