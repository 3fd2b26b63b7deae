"""An Estimator's batches through `Trainer.compile`, where nothing in the run could tell the difference."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from nbtensor.gluon.contrib.estimator.batch_processor import BatchProcessor, Results, weighted_loss
from nbtensor.gluon.contrib.estimator.handlers import GradientUpdateHandler
from nbtensor.gluon.hybrid_block import HybridBlock
from nbtensor.gluon.trainer import Trainer
from nbtensor.training.switching import GRADIENT_NAMES, Switch

if TYPE_CHECKING:
    from nbtensor.gluon.contrib.estimator.estimator import Estimator
    from nbtensor.gluon.contrib.estimator.run import Run

_EVENTS = ("epoch_begin", "batch_begin", "batch_end", "epoch_end", "train_end")
_MAX_SHAPES = 1024


class _OtherSize(BaseException):
    """The losses are not as many as was assumed. It passes through the tracer, which takes an Exception for a fault."""


def _loss_and_prediction(net: Any, loss: Any, size: int, label: Any, weight: Any, *data: Any) -> tuple[Any, Any]:
    pred = net(*data)
    losses = weighted_loss(loss, pred, label, weight)
    if losses.shape[0] != size:
        raise _OtherSize(losses.shape[0])
    return losses, pred


def _is_overridden(instance: object, base: type, *methods: str) -> bool:
    return any(getattr(getattr(instance, name), "__func__", None) is not getattr(base, name) for name in methods)


class CompiledBatches:
    """Does the work of the batch processor and of the `GradientUpdateHandler` in one step."""

    def __init__(self, estimator: Estimator, run: Run, jit: bool | None) -> None:
        self._estimator, self._run, self._is_forced = estimator, run, bool(jit)
        self._switch = Switch(jit, functools.partial(_obstacle, estimator, run, self._is_forced))
        # The handlers that are told of the end of a compiled batch.
        self.handlers = [handler for handler in run.handlers if type(handler) is not GradientUpdateHandler]
        self._parts = self._present_parts()
        self._step: Any = None
        self._sizes: dict[tuple[int, ...], int] = {}  # the number of losses, by the labels' shape

    def _present_parts(self) -> tuple[Any, ...]:
        estimator = self._estimator
        return estimator.net, estimator.loss, estimator.trainer, estimator.batch_processor, *estimator.context

    def take(self, batch: Any, batch_axis: int) -> Results | None:
        """The results of a whole step on `batch`, or None if the plain loop is to take it."""
        run = self._run
        # An epoch's last batch often has a shape of its own, and leaves the gradients for the program to read.
        if (run.batch == run.length and not self._is_forced) or self._parts != self._present_parts():
            return None
        net, loss, trainer, processor, ctx = self._parts[:5]
        shape = getattr(batch[-1], "shape", ()) if isinstance(batch, list | tuple) and batch else ()
        examples = shape[min(batch_axis, len(shape) - 1)] if shape else 0
        if not self._switch.is_on(trainer._optimizer.num_update, examples, ctx):
            return None
        if self._step is None:
            self._step = trainer.compile(functools.partial(_loss_and_prediction, net, loss))
        [data], [label], [weight] = processor._parts(net, batch, [ctx], batch_axis)
        inputs = data if isinstance(data, tuple) else (data,)
        size = self._sizes.get(label.shape) or label.shape[0]
        try:
            losses, pred = self._step(size, label, weight, *inputs, batch_size=size or 1)
        except _OtherSize as found:
            if len(self._sizes) > _MAX_SHAPES:
                self._sizes.clear()
            size = self._sizes[label.shape] = found.args[0]
            losses, pred = self._step(size, label, weight, *inputs, batch_size=size)
        if isinstance(net, HybridBlock):  # a checkpoint exports the graph of the latest call
            net._last_call.signature = None, [array._spec for array in inputs]
        return [data], [label], [pred], [losses]


def _obstacle(estimator: Estimator, run: Run, is_forced: bool) -> str | None:
    from nbtensor.gluon.tracing.model_reach import ModelReach  # short runs do without it

    told = [handler for handler in run.handlers if hasattr(handler, "batch_end")]
    if [at for at, handler in enumerate(told) if isinstance(handler, GradientUpdateHandler)] != [0]:
        return "a handler runs between the backward pass and the update"
    if type(told[0]) is not GradientUpdateHandler or _is_overridden(estimator.trainer, Trainer, "step", "_update"):
        return "a subclass makes the updates"
    if _is_overridden(estimator.batch_processor, BatchProcessor, "fit_batch", "_compute"):
        return "the batch processor has a fit_batch of its own"
    if len(estimator.context) > 1 or estimator.trainer._store is not None:
        return "there are several contexts or ranks"
    model = [(estimator.net, "net"), (estimator.loss, "loss")]
    methods = [getattr(handler, event, None) for handler in run.handlers for event in _EVENTS]
    observers = [(item, "") for item in (*methods, *run.metrics, estimator, estimator.batch_processor)]
    if ModelReach([*observers, *model], wants_code_only=True).mentions(GRADIENT_NAMES):
        return "a handler or a metric may read gradients"
    if not is_forced and ModelReach(model).has_side_effects:
        return "the net or the loss keeps a tally or a log"
    return None
