"""Metrics of predicted numbers."""

import math
from typing import Any

import numpy as np

from nbtensor.core.errors import InvalidArgument
from nbtensor.metric.base import (
    EvalMetric,
    Names,
    PerPair,
    Summarised,
    as_list,
    check_label_shapes,
    register,
    registered,
)
from nbtensor.ndarray.conversion import as_host
from nbtensor_ops.backend import HostArray


def _errors(label: HostArray, pred: HostArray) -> HostArray:
    """The differences. A vector counts as a column, which may be broadcast, unless the other is one row of its size."""
    if {label.shape, pred.shape} == {(label.size,), (1, label.size)}:
        label, pred = label.reshape(-1), pred.reshape(-1)
    columns = [array[:, None] if array.ndim == 1 else array for array in (label, pred)]
    try:
        return np.subtract(*columns, dtype=np.float64)
    except ValueError:
        raise InvalidArgument(f"labels of shape {label.shape} do not match predictions of shape {pred.shape}") from None


@register
class MAE(PerPair):
    """The mean over batches of the mean absolute error."""

    def __init__(self, name: str = "mae", output_names: Names = None, label_names: Names = None) -> None:
        super().__init__(name, output_names, label_names)

    def _score(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        return float(np.abs(_errors(label, pred)).mean()), 1


@register
class MSE(PerPair):
    """The mean over batches of the mean squared error."""

    def __init__(self, name: str = "mse", output_names: Names = None, label_names: Names = None) -> None:
        super().__init__(name, output_names, label_names)

    def _score(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        return float(np.square(_errors(label, pred)).mean()), 1


@register
class RMSE(MSE):
    """The mean over batches of the root of each one's mean squared error."""

    def __init__(self, name: str = "rmse", output_names: Names = None, label_names: Names = None) -> None:
        super().__init__(name, output_names, label_names)

    def _score(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        return math.sqrt(super()._score(label, pred)[0]), 1


# The number of examples, the mean label and prediction, and the 2 x 2 sums of products of their deviations.
_Moments = tuple[int, HostArray, HostArray]


@registered("pearsonr")
class PearsonCorrelation(Summarised[_Moments]):
    """Pearson's correlation: the mean over batches (`macro`), or of all examples together (`micro`)."""

    def __init__(
        self, name: str = "pearsonr", output_names: Names = None, label_names: Names = None, average: str = "macro"
    ) -> None:
        super().__init__(name, output_names, label_names, average)
        self._kwargs["average"] = average

    def update(self, labels: Any, preds: Any) -> None:
        for label, pred in zip(*check_label_shapes(labels, preds, wrap=True), strict=True):
            super().update([label], [pred])  # each pair counts as a batch

    def _statistics(self, label: HostArray, pred: HostArray) -> _Moments:
        check_label_shapes(label, pred, shape=True)
        both = np.stack([label.reshape(-1), pred.reshape(-1)], dtype=np.float64)
        means = both.mean(1)
        both -= means[:, None]
        return label.size, means, both @ both.T

    def _pooled(self, first: _Moments, second: _Moments) -> _Moments:
        count, shift = first[0] + second[0], second[1] - first[1]
        between = np.outer(shift, shift) * (first[0] * second[0] / count)
        return count, first[1] + shift * (second[0] / count), first[2] + second[2] + between

    def _score(self, statistics: _Moments) -> float:
        products = statistics[2]
        spread = math.sqrt(products[0, 0] * products[1, 1])
        return float(products[0, 1] / spread) if spread else math.nan


@register
class Loss(EvalMetric):
    """The mean of the predictions, which are losses. Labels are not looked at."""

    def __init__(self, name: str = "loss", output_names: Names = None, label_names: Names = None) -> None:
        super().__init__(name, output_names, label_names, has_global_stats=True)

    def update(self, labels: Any, preds: Any) -> None:
        losses = [as_host(pred, "a loss") for pred in as_list(preds)]
        self._add([(float(loss.sum(dtype=np.float64)), loss.size) for loss in losses])
