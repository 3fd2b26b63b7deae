"""Metrics of predicted numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nbtensor.core.errors import InvalidArgument
from nbtensor.metric.base import EvalMetric, Names, Summarised, alias, as_list, host_pairs, register, weighted
from nbtensor.ndarray.conversion import as_host
from nbtensor_ops.backend import HostArray


def _mismatch(label: HostArray, pred: HostArray) -> InvalidArgument:
    return InvalidArgument(f"labels of shape {label.shape} do not match predictions of shape {pred.shape}")


def _errors(label: HostArray, pred: HostArray) -> HostArray:
    """The differences. Axes of size 1 aside, the shapes agree, or else one is broadcast, a vector as a column."""
    if label.squeeze().shape == pred.squeeze().shape:
        return np.subtract(label, pred.reshape(label.shape), dtype=np.float64)
    columns = [array[:, None] if array.ndim == 1 else array for array in (label, pred)]
    try:
        shape = np.broadcast_shapes(*(column.shape for column in columns))
    except ValueError:
        raise _mismatch(label, pred) from None
    if math.prod(shape) != max(label.size, pred.size):  # every label would meet every prediction
        raise _mismatch(label, pred)
    return np.subtract(*columns, dtype=np.float64)


class _MeanError(EvalMetric):
    _size: np.ufunc

    def __init__(self, name: str, output_names: Names, label_names: Names) -> None:
        super().__init__(name, output_names, label_names, has_global_stats=True)

    def update(self, labels: Any, preds: Any) -> None:
        errors = (_errors(*pair) for pair in host_pairs(labels, preds))
        self._add([weighted([(float(self._size(error).mean()), error.shape) for error in errors])])


@register
class MAE(_MeanError):
    """The mean absolute error."""

    _size = np.abs

    def __init__(self, name: str = "mae", output_names: Names = None, label_names: Names = None) -> None:
        super().__init__(name, output_names, label_names)


@register
class MSE(_MeanError):
    """The mean squared error."""

    _size = np.square

    def __init__(self, name: str = "mse", output_names: Names = None, label_names: Names = None) -> None:
        super().__init__(name, output_names, label_names)


@register
class RMSE(MSE):
    """The root of the mean squared error."""

    def __init__(self, name: str = "rmse", output_names: Names = None, label_names: Names = None) -> None:
        super().__init__(name, output_names, label_names)

    def _add(self, terms: Sequence[tuple[Any, int]]) -> None:
        # The value stays `sum_metric / num_inst`, on which subclasses and saved totals rely.
        for squares, count in terms:
            self.sum_metric = _pooled_root(self.sum_metric, self.num_inst, squares, count)
            self.global_sum_metric = _pooled_root(self.global_sum_metric, self.global_num_inst, squares, count)
            self.num_inst += count
            self.global_num_inst += count


def _pooled_root(total: float, count: int, squares: float, added: int) -> float:
    """The RMSE times the number of errors, from that `total` of `count` errors and the `squares` of `added` more."""
    return math.hypot(total / math.sqrt(count or 1), math.sqrt(squares)) * math.sqrt(count + added)


@dataclass
class _Moments:
    """The means of the labels `x` and the predictions `y`, and the sums of products of their deviations."""

    count: int = 0
    x: float = 0.0
    y: float = 0.0
    xx: float = 0.0
    xy: float = 0.0
    yy: float = 0.0

    def pooled(self, other: Self) -> Self:
        count, dx, dy = self.count + other.count, other.x - self.x, other.y - self.y
        share, between = other.count / count, self.count * other.count / count
        return type(self)(
            count,
            self.x + dx * share,
            self.y + dy * share,
            self.xx + other.xx + between * dx * dx,
            self.xy + other.xy + between * dx * dy,
            self.yy + other.yy + between * dy * dy,
        )


@register
@alias("pearsonr")
class PearsonCorrelation(Summarised[_Moments]):
    """Pearson's correlation: of all examples together (`micro`), or the mean over batches (`macro`)."""

    _of_nothing = _Moments

    def __init__(
        self, name: str = "pearsonr", output_names: Names = None, label_names: Names = None, average: str = "micro"
    ) -> None:
        super().__init__(name, output_names, label_names, average)
        self._kwargs["average"] = average

    def _macro_terms(self, parts: list[_Moments]) -> list[_Moments]:
        return parts

    def _statistics(self, label: HostArray, pred: HostArray) -> _Moments:
        if label.squeeze().shape != pred.squeeze().shape:
            raise _mismatch(label, pred)
        both = np.stack([label.reshape(-1), pred.reshape(-1)], dtype=np.float64)
        means = both.mean(1)
        both -= means[:, None]
        (x, y), ((xx, xy), (_, yy)) = means.tolist(), (both @ both.T).tolist()
        return _Moments(label.size, x, y, xx, xy, yy)

    def _score(self, statistics: _Moments) -> float:
        spread = math.sqrt(statistics.xx) * math.sqrt(statistics.yy)
        return statistics.xy / spread if spread else math.nan


@register
class Loss(EvalMetric):
    """The mean of the predictions, which are losses. Labels are not looked at."""

    def __init__(self, name: str = "loss", output_names: Names = None, label_names: Names = None) -> None:
        super().__init__(name, output_names, label_names, has_global_stats=True)

    def update(self, labels: Any, preds: Any) -> None:
        losses = [as_host(pred, "a loss") for pred in as_list(preds)]
        self._add([(float(loss.sum(dtype=np.float64)), loss.size) for loss in losses])
