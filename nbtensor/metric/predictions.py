"""What labels and predictions say about classes, whichever form they come in.

Predictions are a score for each class, or one number for each label. Such numbers are classes if they are whole, and
otherwise the probabilities of class 1. Beside a probability, the labels 0 and -1 both mean the other class.
"""

import math

import numpy as np

from nbtensor.core.arguments import resolve_axis
from nbtensor.core.errors import InvalidArgument, OutOfRange
from nbtensor_ops.backend import HostArray

_ROUNDING_SLACK = 1e-2  # how far past 1 a probability, or a sum of them, may be in float16


class NotClasses(InvalidArgument):
    """Labels or predictions are numbers of another kind, such as those of a regression."""


def _mismatch(label: HostArray, pred: HostArray) -> InvalidArgument:
    return InvalidArgument(f"labels of shape {label.shape} do not match predictions of shape {pred.shape}")


def _fractions(numbers: HostArray) -> HostArray:
    return numbers[numbers != np.trunc(numbers)] if numbers.dtype.kind == "f" else numbers[:0]


def _flat_labels(label: HostArray, count: int, pred: HostArray) -> HostArray:
    """The labels of `count` examples as integers."""
    if label.size != count:
        raise _mismatch(label, pred)
    label = label.reshape(-1)
    if label.dtype.kind == "f" and not np.isfinite(label).all():
        raise InvalidArgument("a label is NaN or infinite")
    if (fractions := _fractions(label)).size:
        raise NotClasses(f"the label {fractions[0]:g} is a fraction, not a class")
    return label.astype(np.int64)


def check_classes(classes: HostArray, count: float) -> None:
    """Refuse a label that is not one of `count` classes."""
    wrong = classes[(classes < 0) | (classes >= count)]
    if wrong.size:
        raise OutOfRange(f"the label {wrong[0]} is out of range for {count} classes, which count from 0")


def _check_probabilities(chances: HostArray) -> None:
    wrong = chances[(chances < 0) | (chances > 1 + _ROUNDING_SLACK)]
    if wrong.size:
        raise NotClasses(f"the prediction {wrong[0]:g} is not a probability; apply sigmoid or softmax to scores first")


def has_nan(pred: HostArray) -> bool:
    """Whether a score is NaN, which NumPy would rank highest."""
    return math.isnan(pred.max(initial=0))


def _as_two_classes(truth: HostArray) -> HostArray:
    wrong = truth[(truth < -1) | (truth > 1)]
    if wrong.size:
        raise NotClasses(f"one column of probabilities is for the classes 0 (or -1) and 1, but a label is {wrong[0]}")
    return np.maximum(truth, 0)


def _rows(label: HostArray, pred: HostArray, axis: int) -> tuple[HostArray, HostArray]:
    rows = np.moveaxis(pred, resolve_axis(axis, pred.ndim), -1)
    rows = rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
    return _flat_labels(label, len(rows), pred), rows


def _is_one_column(label: HostArray, pred: HostArray, axis: int) -> bool:
    if pred.size != label.size:
        return False
    return pred.ndim < 2 or pred.shape[-1] == 1 or pred.shape[resolve_axis(axis, pred.ndim)] == 1


def _are_one_hot(label: HostArray, pred: HostArray, axis: int) -> bool:
    """Whether the labels mark one class of each example, and the predictions share a probability among them."""
    if label.shape != pred.shape or _is_one_column(label, pred, axis) or not _fractions(pred).size:
        return False
    marks_one = ((label == 0) | (label == 1)).all() and (label.sum(axis) == 1).all()
    return bool(marks_one and (np.abs(pred.sum(axis, dtype=np.float64) - 1) < _ROUNDING_SLACK).all())


def classes(label: HostArray, pred: HostArray, axis: int = 1) -> tuple[HostArray, HostArray]:
    """The true and the predicted classes, as vectors of integers."""
    if _are_one_hot(label, pred, axis):
        label = label.argmax(axis)
    if pred.shape != label.shape and not _is_one_column(label, pred, axis):
        guesses = pred.argmax(resolve_axis(axis, pred.ndim)).reshape(-1)
        truth = _flat_labels(label, guesses.size, pred)
        if has_nan(pred):
            raise NotClasses("a score is NaN, so no class is the highest; training may have diverged")
        return truth, guesses
    truth, guesses = _flat_labels(label, pred.size, pred), pred.reshape(-1)
    if guesses.dtype.kind == "f" and not np.isfinite(guesses).all():
        raise NotClasses("a prediction is NaN or infinite, and so neither a class nor a probability")
    if not _fractions(guesses).size:
        return truth, guesses.astype(np.int64)
    _check_probabilities(guesses)
    return _as_two_classes(truth), (guesses > 0.5).astype(np.int64)


def scores(label: HostArray, pred: HostArray) -> tuple[HostArray, HostArray]:
    """The labels as a vector, and for each a row with the score of every class."""
    if not _is_one_column(label, pred, -1):
        return _rows(label, pred, -1)
    chances = pred.reshape(-1).astype(np.float64)
    _check_probabilities(chances)
    return _as_two_classes(_flat_labels(label, pred.size, pred)), np.column_stack([1 - chances, chances])


def scores_of_class_one(label: HostArray, pred: HostArray) -> tuple[HostArray, HostArray]:
    """Labels of 0 and 1 as a vector, and for each a number that rises with the chance of a 1, such as a logit."""
    if has_nan(pred):
        raise NotClasses("a score is NaN, and so has no rank; training may have diverged")
    if _is_one_column(label, pred, -1):
        return _as_two_classes(_flat_labels(label, pred.size, pred)), pred.reshape(-1)
    truth, rows = _rows(label, pred, -1)
    if rows.shape[1] != 2:
        raise InvalidArgument(f"the metric is for two classes, but the predictions have the shape {pred.shape}")
    _check_probabilities(rows)
    if (np.abs(rows.sum(1, dtype=np.float64) - 1) > _ROUNDING_SLACK).any():
        raise NotClasses("two columns of predictions must add up to 1; apply softmax to scores first")
    return _as_two_classes(truth), rows[:, 1]


def chances_of_labels(label: HostArray, pred: HostArray, axis: int = -1, ignored: int | None = None) -> HostArray:
    """The probability given to each label that is not `ignored`, in float64."""
    if _is_one_column(label, pred, axis):
        truth = _flat_labels(label, pred.size, pred)
        counted = truth != ignored
        chances = pred.reshape(-1)[counted].astype(np.float64)
        _check_probabilities(chances)
        return np.where(_as_two_classes(truth[counted]), chances, np.maximum(1 - chances, 0))
    truth, rows = _rows(label, pred, axis)
    counted = np.arange(len(truth)) if ignored is None else np.flatnonzero(truth != ignored)
    check_classes(truth[counted], rows.shape[1])
    chances = rows[counted, truth[counted]].astype(np.float64)
    _check_probabilities(chances)
    return chances
