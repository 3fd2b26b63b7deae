"""Metrics of predicted classes and their probabilities."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from nbtensor.core.arguments import as_float, as_int
from nbtensor.core.errors import InvalidArgument, user_frame
from nbtensor.metric import predictions
from nbtensor.metric.base import Names, PerPair, Summarised, alias, register
from nbtensor_ops.backend import HostArray


@register
@alias("acc")
class Accuracy(PerPair):
    """The share of examples whose highest score along `axis` is the label's.

    One prediction for each label is a class if it is whole, and otherwise the probability of class 1.
    The accuracy of other numbers is NaN, not an error, since `Module.fit` also uses this metric for a regression.
    """

    def __init__(
        self, axis: int = 1, name: str = "accuracy", output_names: Names = None, label_names: Names = None
    ) -> None:
        self.axis = as_int(axis, "axis")
        super().__init__(name, output_names, label_names, axis=axis)

    def _score(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        try:
            truth, guesses = predictions.classes(label, pred, self.axis)
        except predictions.NotClasses as error:
            if not math.isnan(self.global_sum_metric):
                advice = "A regression needs another metric, such as 'mse'"
                warnings.warn(f"{self.name} is NaN: {error}. {advice}", stacklevel=user_frame()[2])
            return math.nan, label.size
        return int(np.count_nonzero(truth == guesses)), len(truth)


@register
@alias("top_k_accuracy", "top_k_acc")
class TopKAccuracy(PerPair):
    """The share of examples whose label has one of the `top_k` highest scores. The name ends in `top_k`."""

    def __init__(
        self, top_k: int = 1, name: str = "top_k_accuracy", output_names: Names = None, label_names: Names = None
    ) -> None:
        self.top_k = as_int(top_k, "top_k")
        if self.top_k < 1:
            raise InvalidArgument(f"top_k must be at least 1, but is {top_k}")
        super().__init__(f"{name.removesuffix(f'_{top_k}')}_{top_k}", output_names, label_names, top_k=top_k)

    def _score(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        truth, scores = predictions.scores(label, pred)
        if predictions.has_nan(scores):
            return math.nan, len(truth)
        count = min(self.top_k, scores.shape[1])
        best = np.argpartition(scores, -count, axis=1)[:, -count:]
        return int(np.count_nonzero(best == truth[:, None])), len(truth)


@dataclass
class _Confusion:
    """How class 1 fared, and the lowest and the highest label that there have been."""

    rejections: int = 0
    false_alarms: int = 0
    misses: int = 0
    hits: int = 0
    lowest: int = 1
    highest: int = 0

    def pooled(self, other: Self) -> Self:
        labels = {label for own in (self, other) if own.lowest <= own.highest for label in (own.lowest, own.highest)}
        _check_two_classes(sorted(labels))
        return type(self)(
            self.rejections + other.rejections,
            self.false_alarms + other.false_alarms,
            self.misses + other.misses,
            self.hits + other.hits,
            min(labels),
            max(labels),
        )


def _check_two_classes(labels: list[int]) -> None:
    if len(labels) > 2:
        raise InvalidArgument(f"F1 and MCC are for two classes, but the labels include {labels[:3]}")


class _Binary(Summarised[_Confusion]):
    """Class 1 is the positive one, and any other is negative."""

    _of_nothing = _Confusion

    def _statistics(self, label: HostArray, pred: HostArray) -> _Confusion:
        truth, guesses = predictions.classes(label, pred)
        labels = np.unique(truth).tolist()
        _check_two_classes(labels)
        rejections, false_alarms, misses, hits = np.bincount(2 * (truth == 1) + (guesses == 1), minlength=4).tolist()
        return _Confusion(rejections, false_alarms, misses, hits, labels[0], labels[-1])


@register
class F1(_Binary):
    """The F1 score of class 1: of all examples together (`micro`), or the mean over batches (`macro`)."""

    def __init__(
        self, name: str = "f1", output_names: Names = None, label_names: Names = None, average: str = "micro"
    ) -> None:
        super().__init__(name, output_names, label_names, average)
        self._kwargs["average"] = average

    def _score(self, statistics: _Confusion) -> float:
        hits = statistics.hits
        return 2 * hits / (2 * hits + statistics.false_alarms + statistics.misses) if hits else 0.0


@register
class MCC(_Binary):
    """The Matthews correlation of two classes, or 0 where it is undefined. `average` is as for F1."""

    def __init__(
        self, name: str = "mcc", output_names: Names = None, label_names: Names = None, average: str = "micro"
    ) -> None:
        super().__init__(name, output_names, label_names, average)
        self._kwargs["average"] = average

    def _score(self, statistics: _Confusion) -> float:
        hits, misses = statistics.hits, statistics.misses
        rejections, alarms = statistics.rejections, statistics.false_alarms
        spread = (hits + alarms) * (hits + misses) * (rejections + alarms) * (rejections + misses)
        return (hits * rejections - alarms * misses) / math.sqrt(spread) if spread else 0.0


@dataclass
class _ClassCounts:
    """A row each for how often every class was the label, the guess, and both."""

    counts: HostArray = field(default_factory=lambda: np.zeros((3, 0)))

    def pooled(self, other: Self) -> Self:
        narrow, wide = sorted([self.counts, other.counts], key=np.size)
        counts = wide.copy()
        counts[:, : narrow.shape[1]] += narrow
        return type(self)(counts)


@register
class PCC(Summarised[_ClassCounts]):
    """The Matthews correlation of any number of classes, over all examples. It is NaN if either side is constant."""

    _of_nothing = _ClassCounts

    def __init__(
        self, name: str = "pcc", output_names: Names = None, label_names: Names = None, has_global_stats: bool = True
    ) -> None:
        super().__init__(name, output_names, label_names, "micro", has_global_stats=has_global_stats)

    def _statistics(self, label: HostArray, pred: HostArray) -> _ClassCounts:
        truth, guesses = predictions.classes(label, pred)
        predictions.check_classes(np.concatenate([truth, guesses]), math.inf)
        size = max(truth.max(), guesses.max()) + 1
        rows = truth, guesses, truth[truth == guesses]
        return _ClassCounts(np.stack([np.bincount(row, minlength=size) for row in rows], dtype=np.float64))

    def _score(self, statistics: _ClassCounts) -> float:
        true, predicted, right = statistics.counts
        total = true.sum()
        spread = (true @ (total - true)) * (predicted @ (total - predicted))
        return float((total * right.sum() - true @ predicted) / math.sqrt(spread)) if spread else math.nan


@register
class Perplexity(PerPair):
    """`exp` of the mean negative log probability of the labels, leaving out those equal to `ignore_label`."""

    def __init__(
        self,
        ignore_label: int | None,
        axis: int = -1,
        name: str = "perplexity",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        self.ignore_label, self.axis = ignore_label, as_int(axis, "axis")
        super().__init__(name, output_names, label_names, ignore_label=ignore_label, axis=axis)

    def _score(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        chances = predictions.chances_of_labels(label, pred, self.axis, self.ignore_label)
        return -float(np.log(np.maximum(chances, 1e-10)).sum()), len(chances)

    def _value(self, total: float, count: int) -> float:
        return math.exp(super()._value(total, count))


@register
@alias("ce")
class CrossEntropy(PerPair):
    """The mean of `-log(p + eps)`, where `p` is the probability given to the label."""

    def __init__(
        self, eps: float = 1e-12, name: str = "cross-entropy", output_names: Names = None, label_names: Names = None
    ) -> None:
        self.eps = as_float(eps, "eps")
        super().__init__(name, output_names, label_names, eps=eps)

    def _score(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        chances = predictions.chances_of_labels(label, pred)
        return -float(np.log(chances + self.eps).sum()), len(chances)


@register
@alias("nll_loss")
class NegativeLogLikelihood(CrossEntropy):
    """CrossEntropy under another name."""

    def __init__(
        self, eps: float = 1e-12, name: str = "nll-loss", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(eps, name, output_names, label_names)


@register
@alias("log_loss")
class LogLoss(PerPair):
    """The mean of `-log(p)`, where `p` is the probability given to the label.

    As in scikit-learn, `p` is kept from 0 and 1 by the machine epsilon of the predictions' dtype.
    """

    def __init__(self, name: str = "logloss", output_names: Names = None, label_names: Names = None) -> None:
        super().__init__(name, output_names, label_names)

    def _score(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        chances = predictions.chances_of_labels(label, pred)
        margin = float(np.finfo(pred.dtype if pred.dtype.kind == "f" else np.float64).eps)
        return -float(np.log(chances.clip(margin, 1 - margin)).sum()), len(chances)
