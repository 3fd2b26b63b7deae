"""Metrics of ranked lists of items, against a sparse matrix of how relevant each item is to each row."""

from typing import Any

import numpy as np

from nbtensor.core.arguments import as_int
from nbtensor.core.errors import InvalidArgument, OutOfRange
from nbtensor.core.spec import DENSE
from nbtensor.metric.base import EvalMetric, Names, alias, check_label_shapes, register
from nbtensor.ndarray.canonical import is_scipy
from nbtensor.ndarray.conversion import as_host
from nbtensor_ops.backend import HostArray


def _relevance(label: Any) -> Any:
    """A new SciPy CSR array of float64 that stores exactly the relevant items."""
    from scipy import sparse  # slow to import

    if not is_scipy(label):
        is_sparse = getattr(label, "stype", DENSE) != DENSE and label.ndim == 2
        label = label.asscipy() if is_sparse else as_host(label, "a label").astype(np.float64)
    if label.ndim != 2:
        raise InvalidArgument(f"the labels must be a matrix of relevance, (rows, items), not of shape {label.shape}")
    matrix = sparse.csr_array(label, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if (wrong := matrix.data[~((matrix.data > 0) & (matrix.data < np.inf))]).size:
        raise InvalidArgument(f"a relevance must be finite and not negative, but one is {wrong[0]:g}")
    return matrix


def _first_places(pred: Any, k: int, shape: tuple[int, int]) -> HostArray:
    """The first `k` items of each ranking, as integers."""
    ranked, (rows, items) = as_host(pred, "a prediction"), shape
    if ranked.ndim != 2 or len(ranked) != rows:
        raise InvalidArgument(f"labels of shape {shape} need {rows} rows of ranked items, not the shape {ranked.shape}")
    if ranked.shape[1] < min(k, items):
        raise InvalidArgument(f"k is {k}, but the predictions rank only {ranked.shape[1]} items; pad them with -1")
    ranked = ranked[:, :k]
    if ranked.dtype.kind == "f" and (wrong := ranked[ranked != np.trunc(ranked)]).size:
        raise InvalidArgument(f"the prediction {wrong[0]:g} is no item; pass the indices from topk_dot, not scores")
    if (wrong := ranked[(ranked < -1) | (ranked >= items)]).size:
        raise OutOfRange(f"the ranked item {wrong[0]} is out of range for {items} items")
    ranked = ranked.astype(np.int64)
    in_order = np.sort(ranked)
    if (twice := in_order[:, 1:][(np.diff(in_order) == 0) & (in_order[:, 1:] >= 0)]).size:
        raise InvalidArgument(f"the item {twice[0]} is twice in one ranking")
    return ranked


class _AtK(EvalMetric):
    """The mean of a score for the first `k` places, over the rows that have a relevant item."""

    def __init__(self, k: int, name: str, output_names: Names, label_names: Names) -> None:
        self.k = as_int(k, "k")
        if self.k < 1:
            raise InvalidArgument(f"k must be at least 1, but is {k}")
        name = f"{str(name).removesuffix(f'@{self.k}')}@{self.k}"
        super().__init__(name, output_names, label_names, has_global_stats=True, k=self.k)

    def _scores(self, gains: HostArray, relevance: Any) -> HostArray:
        """Each row's score, from the relevance of the item in each of its places. No row is empty."""
        raise NotImplementedError

    def _term(self, label: Any, pred: Any) -> tuple[float, int]:
        relevance = _relevance(label)
        ranked, counted = _first_places(pred, self.k, relevance.shape), np.flatnonzero(np.diff(relevance.indptr))
        ranked, relevance = ranked[counted], relevance[counted]
        gains, (rows, places) = np.zeros(ranked.shape), np.nonzero(ranked >= 0)
        if len(rows):  # SciPy gives no vector for no positions
            gains[rows, places] = relevance[rows, ranked[rows, places]]
        return float(self._scores(gains, relevance).sum()), len(counted)

    def update(self, labels: Any, preds: Any) -> None:
        """Add a batch: a matrix of relevance, `(rows, items)`, and each row's items from best to worst.

        The matrix may be CSR, SciPy's or dense. The item -1 is an empty place, as from `nd.topk_dot`.
        """
        labels, preds = check_label_shapes([labels] if is_scipy(labels) else labels, preds, wrap=True)
        self._add([self._term(label, pred) for label, pred in zip(labels, preds, strict=True)])


@register
@alias("recall_at_k")
class RecallAtK(_AtK):
    """The share of a row's relevant items that are in its first `k` places. The name ends in `@k`."""

    def __init__(
        self, k: int = 10, name: str = "recall", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(k, name, output_names, label_names)

    def _scores(self, gains: HostArray, relevance: Any) -> HostArray:
        return np.count_nonzero(gains, axis=1) / np.diff(relevance.indptr)


def _discounts(places: HostArray) -> HostArray:
    return 1 / np.log2(places + 2)


@register
class NDCG(_AtK):
    """The sum of `relevance / log2(1 + place)` over the first `k` places, as a share of the best ranking's.

    Places count from 1, and the name ends in `@k`.
    """

    def __init__(self, k: int = 10, name: str = "ndcg", output_names: Names = None, label_names: Names = None) -> None:
        super().__init__(k, name, output_names, label_names)

    def _scores(self, gains: HostArray, relevance: Any) -> HostArray:
        rows = np.repeat(np.arange(len(gains)), np.diff(relevance.indptr))
        places = np.arange(len(rows)) - relevance.indptr[rows]
        best_first = relevance.data[np.lexsort((-relevance.data, rows))]
        ideal = np.bincount(rows, best_first * _discounts(places) * (places < self.k))
        return (gains * _discounts(np.arange(gains.shape[1]))).sum(1) / ideal
