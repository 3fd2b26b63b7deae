"""The chart of `train --plot`."""

import os

import numpy as np

from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.files import atomic_write
from nbtensor.io.table.labels import BINARY, MULTICLASS, RANKING, REGRESSION
from nbtensor.models.fitting import Progress
from nbtensor.models.scoring import RECALL, Scores, roc_curve
from nbtensor.models.trained import TrainedModel, sigmoid

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ModuleNotFoundError as error:
    raise MXNetError("--plot needs Matplotlib: run `pip install matplotlib`, or install the extra `plot`") from error

_FORMATS = ("png", "svg", "pdf")
_GROUPS, _CURVE_POINTS = 10, 1000
_CALIBRATION_AXES = {
    BINARY: ("predicted probability", "share of positive rows"),
    MULTICLASS: ("probability of the predicted class", "share of right predictions"),
    REGRESSION: ("mean prediction", "mean label"),
}


def _format_of(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()


def check_path(path: str) -> None:
    """Raise now if the chart could not be written after the training."""
    if _format_of(path) not in _FORMATS:
        raise InvalidArgument(f"--plot needs a name that ends in .png, .svg or .pdf, not {path}")
    if not os.access(os.path.dirname(path) or ".", os.W_OK) or os.path.isdir(path):
        raise InvalidArgument(f"cannot write {path}, since it is not in a folder that can be written")


def _learning_curve(axes: Axes, model: TrainedModel, progress: Progress) -> None:
    curves = {"training": progress.searched, "validation": progress.validated, "final training": progress.losses}
    measure = "log loss"
    if model.task == REGRESSION:
        curves, measure = {name: [model.scale * loss**0.5 for loss in curve] for name, curve in curves.items()}, "RMSE"
    elif model.task == RANKING and progress.validated:
        curves, measure = {"validation": [1 - loss for loss in progress.validated]}, RECALL
    for name, curve in curves.items():
        if curve:
            axes.plot(range(1, len(curve) + 1), curve, marker=".", label=name)
    if progress.validated:
        axes.axvline(len(progress.losses), color="gray", linestyle=":", label="chosen")
    axes.set(title="Learning curve", xlabel="epoch", ylabel=measure)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend()


def _roc(axes: Axes, scores: Scores) -> None:
    negatives, positives = roc_curve(scores.predicted, scores.actual, scores.weights)
    points = np.linspace(0, len(negatives) - 1, _CURVE_POINTS).astype(int)
    axes.plot(negatives[points] / (negatives[-1] or 1), positives[points] / (positives[-1] or 1))
    axes.plot([0, 1], [0, 1], color="gray", linestyle=":")
    axes.set(
        title=f"ROC curve, AUC {scores.figures['auc']:.4f}", xlabel="false positive rate", ylabel="true positive rate"
    )


def _calibration(axes: Axes, task: str, scores: Scores) -> None:
    predicted = sigmoid(scores.predicted) if task == BINARY else scores.predicted
    groups = [rows for rows in np.array_split(predicted.argsort(), _GROUPS) if scores.weights[rows].any()]
    x, y = ([np.average(side[at], weights=scores.weights[at]) for at in groups] for side in (predicted, scores.actual))
    axes.plot(x, y, marker="o")
    axes.plot(x, x, color="gray", linestyle=":")
    axes.set(title="Calibration on the test rows", xlabel=_CALIBRATION_AXES[task][0], ylabel=_CALIBRATION_AXES[task][1])


def draw(model: TrainedModel, progress: Progress, scores: Scores | None, path: str) -> None:
    """Draw the learning curve, and beside it those curves of the test rows that the task has."""
    count = 1 if scores is None or model.task == RANKING else 3 if model.task == BINARY else 2
    figure = Figure(figsize=(4.5 * count, 4), layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    _learning_curve(panels[0], model, progress)
    if scores is not None and count > 1:
        _calibration(panels[-1], model.task, scores)
    if scores is not None and count > 2:
        _roc(panels[1], scores)
    for axes in panels:
        axes.grid(alpha=0.3)
    with atomic_write(path) as file:
        figure.savefig(file, format=_format_of(path), dpi=110)
