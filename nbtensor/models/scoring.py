"""How well a model predicts rows that it has not learned from."""

import dataclasses
import math

import numpy as np

from nbtensor.io.table.examples import Examples
from nbtensor.io.table.labels import BINARY, MULTICLASS
from nbtensor.io.table.ranks import Ranks
from nbtensor.io.table.shelf import in_order
from nbtensor.models.recommending import Recommender
from nbtensor.models.trained import TrainedModel
from nbtensor_ops.backend import HostArray

SHOWN = 10
RECALL = f"recall@{SHOWN}"


@dataclasses.dataclass
class Scores:
    """The named `figures`, and a `loss` of which less is better. A figure that is undefined is NaN.

    For a plot, each row has what was `predicted`, what `actual`ly was, and its weight. With two classes those are the
    log odds and the label. With more they are the likeliest class's probability, and whether it was right.
    """

    figures: dict[str, float]
    loss: float
    predicted: HostArray = dataclasses.field(default_factory=lambda: np.zeros(0))
    actual: HostArray = dataclasses.field(default_factory=lambda: np.zeros(0))
    weights: HostArray = dataclasses.field(default_factory=lambda: np.zeros(0))


def _mean(values: HostArray, weights: HostArray) -> float:
    total = float(weights.sum(dtype=np.float64))
    return float((values * weights).sum(dtype=np.float64)) / total if total else math.nan


def roc_curve(scores: HostArray, labels: HostArray, weights: HostArray) -> tuple[HostArray, HostArray]:
    """The weight of the negative and of the positive rows above each distinct score, from none to all."""
    order = scores.argsort()[::-1]
    ordered, weights, is_positive = scores[order], weights[order], labels[order] > 0
    is_last = np.append(ordered[1:] != ordered[:-1], True)
    negatives, positives = ((weights * side).cumsum(dtype=np.float64)[is_last] for side in (~is_positive, is_positive))
    return np.append(0, negatives), np.append(0, positives)


def _auc(scores: HostArray, labels: HostArray, weights: HostArray) -> float:
    negatives, positives = roc_curve(scores, labels, weights)
    pairs = negatives[-1] * positives[-1]
    return float(np.trapezoid(positives, negatives) / pairs) if pairs else math.nan


def _outcomes(task: str, rows: Examples, scores: HostArray) -> HostArray:
    """For each row: what was predicted, what was so, its loss and its weight."""
    predicted, actual = scores[:, 0], rows.labels
    if task == BINARY:
        margins = predicted * (1 - 2 * actual)
        losses = np.maximum(margins, 0) + np.log1p(np.exp(-np.abs(margins)))
    elif task == MULTICLASS:
        shifted, labels = scores - scores.max(axis=1, keepdims=True), rows.labels.astype(np.int64)
        totals = np.exp(shifted).sum(axis=1)
        predicted, actual = 1 / totals, scores.argmax(axis=1) == labels
        losses = np.log(totals) - shifted[np.arange(len(labels)), labels]
    else:
        losses = np.square(predicted - actual)
    weights = np.ones_like(losses) if rows.weights is None else rows.weights
    return np.stack([predicted, actual, losses, weights], axis=1, dtype=np.float32)


def scores_on(model: TrainedModel, blocks: list[Examples], ranks: Ranks) -> Scores:
    """The scores on every rank's shelved `blocks`, in which each row counts by its weight."""
    parts = [_outcomes(model.task, *batch) for batch in model.scored(in_order(blocks))]
    predicted, actual, losses, weights = ranks.rows(np.concatenate([np.zeros((0, 4), np.float32), *parts])).T
    loss = _mean(losses, weights)
    if model.task == BINARY:
        accuracy = _mean((predicted > 0) == actual, weights)
        figures = {"auc": _auc(predicted, actual, weights), "logloss": loss, "accuracy": accuracy}
    elif model.task == MULTICLASS:
        figures = {"accuracy": _mean(actual, weights), "logloss": loss}
    else:
        figures = {"rmse": model.scale * math.sqrt(loss)}
        predicted, actual = (model.centre + model.scale * side.astype(np.float64) for side in (predicted, actual))
    return Scores(figures, loss, predicted, actual, weights)


def recall_on(model: TrainedModel, keys: HostArray, ranks: Ranks, most_users: int | None = None) -> Scores:
    """The mean share of each user's items among `keys` that are recommended. Unknown users and items are misses."""
    recommender = Recommender(model)
    pairs = np.unique(keys, axis=0)
    user_keys, counts = np.unique_counts(pairs[:, 0])
    users, width = recommender.users.ids(user_keys[:most_users]), len(recommender.items.keys) + 1  # keys are random
    wanted = np.sort(recommender.users.ids(pairs[:, 0]) * width + recommender.items.ids(pairs[:, 1]))
    own = np.flatnonzero(users)[ranks.index :: ranks.count]
    hits = [np.zeros(0)]
    for some, items, _ in recommender.ranked(users[own], SHOWN):
        places = some[:, None] * width + items
        is_wanted = wanted[wanted.searchsorted(places).clip(max=len(wanted) - 1)] == places
        hits.append((is_wanted & (items > 0)).sum(axis=1))
    recall = sum(ranks.values(float((np.concatenate(hits) / counts[own]).sum()))) / len(users)
    return Scores({RECALL: recall}, 1 - recall)
