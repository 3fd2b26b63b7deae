"""What an Estimator computes for one batch."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor import autograd
from nbtensor.core.array import Tensor
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.nn import HybridSequential, Sequential
from nbtensor.gluon.utils import split_and_load

# The data, labels, predictions and losses, each as a list by context.
Results = tuple[list[Any], list[Any], list[Any], list[Any]]

_FORMS = "(data, label) or (data, label, weight), where data is an array or a tuple of them"


def _arguments_of(function: Any) -> list[inspect.Parameter]:
    """The parameters that a call of a block or a function fills."""
    if isinstance(function, Sequential | HybridSequential) and len(function):
        return _arguments_of(function[0])
    is_hybrid = hasattr(function, "hybrid_forward") and function.forward.__qualname__ == "HybridBlock.forward"
    method = function.hybrid_forward if is_hybrid else getattr(function, "forward", function)
    arguments = list(inspect.signature(method).parameters.values())
    if not is_hybrid:
        return arguments
    # It is also given the operators, and its own parameters.
    own = {*function._reg_params, *(["bias"] if "weight" in function._reg_params else [])}
    return [item for item in arguments[1:] if item.name not in own]


def _count_inputs(net: Any, arrays: int) -> int:
    """How many of a flat batch's `arrays` go to the net, which are followed by the label and perhaps a weight."""
    arguments = _arguments_of(net)
    positional = [item for item in arguments if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
    least = max(sum(item.default is item.empty for item in positional), 1)
    most = math.inf if any(item.kind is item.VAR_POSITIONAL for item in arguments) else len(positional)
    counts = [count for count in (arrays - 1, arrays - 2) if least <= count <= most]
    if len(counts) != 1:
        raise InvalidArgument(
            f"a batch has {arrays} arrays, and the net's forward does not tell which are its inputs; "
            f"make each batch {_FORMS}, or pass a batch_processor"
        )
    return counts[0]


def weighted_loss(loss: Any, pred: Any, label: Tensor, weight: Tensor | None) -> Any:
    """The losses, each multiplied by its example's weight if there is one."""
    if weight is None:
        return loss(pred, label)
    if weight.ndim > 1 and "sample_weight" in [item.name for item in _arguments_of(loss)]:
        return loss(pred, label, sample_weight=weight.astype(pred.dtype, copy=False))
    losses = loss(pred, label)
    if losses.ndim == 0 or weight.shape not in (losses.shape, losses.shape[:1], (len(losses), 1)):
        raise InvalidArgument(f"the batch's weights of shape {weight.shape} do not fit losses of shape {losses.shape}")
    shape = weight.shape if weight.shape == losses.shape else (len(weight), *[1] * (losses.ndim - 1))
    return losses * weight.astype(losses.dtype, copy=False).reshape(shape)


class BatchProcessor:
    """Runs batches of the form `(data, label)` or `(data, label, weight)`. Subclass it for other forms.

    Several inputs are a tuple in place of `data`. They may also stand side by side, if the net's forward has a fixed
    number of arguments.
    """

    def _get_data_and_label(
        self, batch: object, ctx: Sequence[Context], batch_axis: int = 0
    ) -> tuple[list[Any], list[Tensor]]:
        """The batch's first two items, by context. MXNet's subclasses call and override this."""
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise InvalidArgument(f"a batch must be {_FORMS}; for another form, pass a batch_processor")
        label = split_and_load(batch[1], ctx, batch_axis, even_split=False)
        if not _is_several(batch[0]):
            return split_and_load(batch[0], ctx, batch_axis, even_split=False), label
        inputs = [split_and_load(part, ctx, batch_axis, even_split=False) for part in batch[0]]
        return list(zip(*inputs, strict=True)), label

    def _parts(self, net: Any, batch: Any, ctx: Sequence[Context], batch_axis: int) -> tuple[list[Any], ...]:
        """The data, labels and weights, each by context."""
        weights: list[Any] = [None] * len(ctx)
        is_ours = type(self)._get_data_and_label is BatchProcessor._get_data_and_label
        if is_ours and isinstance(batch, list | tuple) and len(batch) > 2:
            count = 1 if _is_several(batch[0]) else _count_inputs(net, len(batch))
            if len(batch) > count + 2:
                raise InvalidArgument(f"a batch must be {_FORMS}, but has {len(batch)} items")
            for weight in batch[count + 1 :]:
                weights = split_and_load(weight, ctx, batch_axis if np.ndim(weight) > 1 else 0, even_split=False)
            batch = batch[0] if count == 1 else batch[:count], batch[count]
        return *self._get_data_and_label(batch, ctx, batch_axis), weights

    def _compute(self, net: Any, loss: Any, data: list[Any], label: list[Any], weights: list[Any]) -> Results:
        pred = [net(*part) if isinstance(part, tuple) else net(part) for part in data]
        return data, label, pred, [weighted_loss(loss, *parts) for parts in zip(pred, label, weights, strict=False)]

    def evaluate_batch(self, estimator: Any, val_batch: Any, batch_axis: int = 0) -> Results:
        """Apply `val_net` and `val_loss`."""
        parts = self._parts(estimator.val_net, val_batch, estimator.context, batch_axis)
        return self._compute(estimator.val_net, estimator.val_loss, *parts)

    def fit_batch(self, estimator: Any, train_batch: Any, batch_axis: int = 0) -> Results:
        """Apply `net` and `loss`, and compute the gradients."""
        parts = self._parts(estimator.net, train_batch, estimator.context, batch_axis)
        with autograd.record():
            results = self._compute(estimator.net, estimator.loss, *parts)
        autograd.backward(results[3])
        return results


def _is_several(data: object) -> bool:
    """Whether `data` is a group of arrays, and not a nested list of numbers."""
    return isinstance(data, list | tuple) and bool(data) and all(getattr(part, "shape", ()) for part in data)
