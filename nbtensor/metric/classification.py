"""Metrics of predicted classes and their probabilities."""

import math

import numpy as np

from nbtensor.core.arguments import as_float, as_int, resolve_axis
from nbtensor.core.errors import InvalidArgument, OutOfRange
from nbtensor.metric.base import Names, PerPair, Summarised, register, registered
from nbtensor_ops.backend import HostArray


def _flat_labels(label: HostArray, count: int, pred: HostArray) -> HostArray:
    """The labels of `count` examples as integers."""
    if label.size != count:
        raise InvalidArgument(f"labels of shape {label.shape} do not match predictions of shape {pred.shape}")
    if label.dtype.kind == "f" and not np.isfinite(label).all():
        raise InvalidArgument("a label is NaN or infinite")
    return label.reshape(-1).astype(np.int64)


def _check_classes(classes: HostArray, count: float, lowest: int = 0) -> None:
    wrong = classes[(classes < lowest) | (classes >= count)]
    if wrong.size:
        raise OutOfRange(f"the label {wrong[0]} is out of range for {count} classes")


def _by_example(label: HostArray, pred: HostArray, axis: int = -1) -> tuple[HostArray, HostArray]:
    """The labels as a vector, and the predictions with a row for each."""
    rows = np.moveaxis(pred, resolve_axis(axis, pred.ndim), -1)
    rows = rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
    return _flat_labels(label, len(rows), pred), rows


def _classes(label: HostArray, pred: HostArray, axis: int = 1) -> tuple[HostArray, HostArray]:
    """The true and the predicted classes. Predictions in the shape of the labels already are classes."""
    guesses = pred if pred.shape == label.shape else pred.argmax(resolve_axis(axis, pred.ndim))
    with np.errstate(invalid="ignore"):
        return _flat_labels(label, guesses.size, pred), guesses.reshape(-1).astype(np.int64)


@registered("acc")
class Accuracy(PerPair):
    """The share of examples whose highest score along `axis` is the label's.

    Predictions in the shape of the labels are taken as classes, with fractions cut off.
    """

    def __init__(
        self, axis: int = 1, name: str = "accuracy", output_names: Names = None, label_names: Names = None
    ) -> None:
        self.axis = as_int(axis, "axis")
        super().__init__(name, output_names, label_names, axis=axis)

    def _score(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        truth, guesses = _classes(label, pred, self.axis)
        return int(np.count_nonzero(truth == guesses)), len(truth)


@registered("top_k_accuracy", "top_k_acc")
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
        truth, scores = _by_example(label, pred)
        count = min(self.top_k, scores.shape[1])
        best = np.argpartition(scores, -count, axis=1)[:, -count:]
        return int(np.count_nonzero(best == truth[:, None])), len(truth)


def _matthews(confusion: HostArray) -> float:
    """The correlation of true and predicted classes; NaN if either is constant."""
    counts = confusion.astype(np.float64)
    total, true, predicted = counts.sum(), counts.sum(1), counts.sum(0)
    spread = (total**2 - true @ true) * (total**2 - predicted @ predicted)
    return float((total * counts.trace() - true @ predicted) / math.sqrt(spread)) if spread else math.nan


class _Binary(Summarised[HostArray]):
    """Class 1 is the positive one, and any other is negative."""

    def _statistics(self, label: HostArray, pred: HostArray) -> HostArray:
        if pred.ndim < 2:
            raise InvalidArgument(f"{self.name} needs a score for each class, but got the shape {pred.shape}")
        truth, scores = _by_example(label, pred, 1)
        if len(np.unique(truth)) > 2:
            raise InvalidArgument(f"{self.name} is for two classes, but the labels have {len(np.unique(truth))}")
        return np.bincount(2 * (truth == 1) + (scores.argmax(1) == 1), minlength=4).reshape(2, 2)

    def _pooled(self, first: HostArray, second: HostArray) -> HostArray:
        return first + second


@register
class F1(_Binary):
    """The F1 score of class 1: the mean over batches (`macro`), or of all examples together (`micro`)."""

    def __init__(
        self, name: str = "f1", output_names: Names = None, label_names: Names = None, average: str = "macro"
    ) -> None:
        super().__init__(name, output_names, label_names, average)
        self._kwargs["average"] = average

    def _score(self, statistics: HostArray) -> float:
        (_, false_alarms), (misses, hits) = statistics.tolist()
        return 2 * hits / (2 * hits + false_alarms + misses) if hits else 0.0


@register
class MCC(_Binary):
    """The Matthews correlation of two classes, or 0 where it is undefined. `average` is as for F1."""

    def __init__(
        self, name: str = "mcc", output_names: Names = None, label_names: Names = None, average: str = "macro"
    ) -> None:
        super().__init__(name, output_names, label_names, average)
        self._kwargs["average"] = average

    def _score(self, statistics: HostArray) -> float:
        return float(np.nan_to_num(_matthews(statistics)))


@register
class PCC(Summarised[HostArray]):
    """The Matthews correlation of any number of classes, over all examples together."""

    def __init__(
        self, name: str = "pcc", output_names: Names = None, label_names: Names = None, has_global_stats: bool = True
    ) -> None:
        super().__init__(name, output_names, label_names, "micro", has_global_stats=has_global_stats)

    def _statistics(self, label: HostArray, pred: HostArray) -> HostArray:
        truth, guesses = _classes(label, pred)
        _check_classes(np.concatenate([truth, guesses]), math.inf)
        count = max(truth.max(), guesses.max()) + 1
        return np.bincount(truth * count + guesses, minlength=count * count).reshape(count, count)

    def _pooled(self, first: HostArray, second: HostArray) -> HostArray:
        count = max(len(first), len(second))
        return np.pad(first, (0, count - len(first))) + np.pad(second, (0, count - len(second)))

    def _score(self, statistics: HostArray) -> float:
        return _matthews(statistics)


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
        truth, rows = _by_example(label, pred, self.axis)
        counted = np.flatnonzero(truth != self.ignore_label)
        chances = rows[counted, truth[counted].clip(0, rows.shape[1] - 1)].astype(np.float64)  # clips as `pick` does
        return -float(np.log(np.maximum(chances, 1e-10)).sum()), len(counted)

    def _value(self, total: float, count: int) -> float:
        return math.exp(super()._value(total, count))


@registered("ce")
class CrossEntropy(PerPair):
    """The mean of `-log(p + eps)`, where `p` is the probability given to the label."""

    def __init__(
        self, eps: float = 1e-12, name: str = "cross-entropy", output_names: Names = None, label_names: Names = None
    ) -> None:
        self.eps = as_float(eps, "eps")
        super().__init__(name, output_names, label_names, eps=eps)

    def _score(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        truth, rows = _by_example(label, pred)
        _check_classes(truth, rows.shape[1], -rows.shape[1])  # as in MXNet, a label of -1 is the last class
        return -float(np.log(rows[np.arange(len(truth)), truth].astype(np.float64) + self.eps).sum()), len(truth)


@registered("nll_loss")
class NegativeLogLikelihood(CrossEntropy):
    """CrossEntropy under another name."""

    def __init__(
        self, eps: float = 1e-12, name: str = "nll-loss", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(eps, name, output_names, label_names)
