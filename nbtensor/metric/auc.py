"""The exact area under the ROC curve, kept so that reading it after every batch stays cheap."""

import itertools
import math
from typing import Any

import numpy as np

from nbtensor.metric import predictions
from nbtensor.metric.base import EvalMetric, Names, alias, host_pairs, register
from nbtensor_ops.backend import HostArray


class _Scores:
    """The scores of one class: sorted runs, each over twice as long as the next, and then those not yet sorted.

    It holds only numbers and arrays, which are what a checkpoint saves of a metric.
    """

    def __init__(self) -> None:
        self.count, self._buffer, self._bounds = 0, np.zeros(0), np.zeros(1, np.int64)

    def append(self, scores: HostArray) -> None:
        end = self.count + len(scores)
        if end > len(self._buffer):
            self._buffer = np.pad(self._buffer, (0, end + end // 4 - len(self._buffer)))
        self._buffer[self.count : end], self.count = scores, end

    def sorted_tail(self) -> HostArray:
        """The scores that are in no run yet."""
        tail = self._buffer[self._bounds[-1] : self.count]
        tail.sort()
        return tail

    def pairs_won_by(self, scores: HostArray) -> float:
        """In how many pairs of one of `scores` and one from the runs the first is higher. A tie is half."""
        runs = (self._buffer[start:end] for start, end in itertools.pairwise(self._bounds.tolist()))
        return sum(int(run.searchsorted(scores, side).sum()) for run in runs for side in ("left", "right")) / 2

    def make_run(self) -> None:
        """Turn the sorted tail into a run, together with the runs before it that are not much longer."""
        starts = self._bounds.tolist()
        if starts[-1] == self.count:
            return
        while len(starts) > 1 and starts[-1] - starts[-2] <= 2 * (self.count - starts[-1]):
            starts.pop()
        self._buffer[starts[-1] : self.count].sort(kind="stable")  # which merges sorted parts in linear time
        self._bounds = np.array([*starts, self.count])


class _Pairs:
    """The scores of both classes. Of the pairs in their runs, the positive example has won `_won`."""

    def __init__(self) -> None:
        self._positives, self._negatives, self._won = _Scores(), _Scores(), 0.0

    def add(self, truth: HostArray, scores: HostArray) -> None:
        self._positives.append(scores[truth == 1])
        self._negatives.append(scores[truth == 0])

    def share_won(self) -> float:
        positives, negatives = self._positives, self._negatives
        new_positives, new_negatives = positives.sorted_tail(), negatives.sorted_tail()
        old_pairs = (positives.count - len(new_positives)) * len(new_negatives)
        self._won += old_pairs - positives.pairs_won_by(new_negatives)
        negatives.make_run()
        self._won += negatives.pairs_won_by(new_positives)
        positives.make_run()
        pairs = positives.count * negatives.count
        return self._won / pairs if pairs else math.nan


@register
@alias("roc_auc")
class AUC(EvalMetric):
    """The area under the ROC curve: the chance that an example of class 1 outscores another, with ties as halves.

    Predictions are one probability or logit for each label, or the probabilities of both classes. The value is exact,
    so every score is kept, in 8 to 10 bytes. It is NaN until both classes have occurred.
    """

    def __init__(self, name: str = "auc", output_names: Names = None, label_names: Names = None) -> None:
        super().__init__(name, output_names, label_names, has_global_stats=True)

    def update(self, labels: Any, preds: Any) -> None:
        for truth, scores in [predictions.scores_of_class_one(*pair) for pair in host_pairs(labels, preds)]:
            self._global.add(truth, scores)
            if self._is_local_apart:
                self._local.add(truth, scores)
            self._add([(0, len(truth))])

    def reset(self) -> None:
        super().reset()
        # Until `reset_local`, one copy of the scores serves both values.
        self._global, self._local, self._is_local_apart = _Pairs(), _Pairs(), False

    def reset_local(self) -> None:
        super().reset_local()
        self._local, self._is_local_apart = _Pairs(), True

    def get(self) -> tuple[Any, Any]:
        return self.name, (self._local if self._is_local_apart else self._global).share_won()

    def get_global(self) -> tuple[Any, Any]:
        return self.name, self._global.share_won()
