"""What an Estimator computes for one batch."""

from collections.abc import Sequence
from typing import Any

from nbtensor import autograd
from nbtensor.core.array import Tensor
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.utils import split_and_load

# The data, labels, predictions and losses, each as a list by context.
Results = tuple[list[Any], list[Any], list[Any], list[Any]]


class BatchProcessor:
    """Runs batches of the form `(data, label)`. Subclass it for several inputs or outputs."""

    def _get_data_and_label(
        self, batch: object, ctx: Sequence[Context], batch_axis: int = 0
    ) -> tuple[list[Tensor], list[Tensor]]:
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise InvalidArgument("a batch must be (data, label); for another form, pass a batch_processor")
        data, label = (split_and_load(part, ctx, batch_axis, even_split=False) for part in batch[:2])
        return data, label

    def evaluate_batch(self, estimator: Any, val_batch: Any, batch_axis: int = 0) -> Results:
        """Apply `val_net` and `val_loss`."""
        data, label = self._get_data_and_label(val_batch, estimator.context, batch_axis)
        pred = [estimator.val_net(part) for part in data]
        return data, label, pred, list(map(estimator.val_loss, pred, label))

    def fit_batch(self, estimator: Any, train_batch: Any, batch_axis: int = 0) -> Results:
        """Apply `net` and `loss`, and compute the gradients."""
        data, label = self._get_data_and_label(train_batch, estimator.context, batch_axis)
        with autograd.record():
            pred = [estimator.net(part) for part in data]
            loss = list(map(estimator.loss, pred, label))
        autograd.backward(loss)
        return data, label, pred, loss
