"""Losses that teach a model to score the right item above others. They follow the rules of `gluon.loss`."""

import math
from types import ModuleType
from typing import Any, Unpack

from nbtensor.core.arguments import as_choice, as_float
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.base_block import Naming
from nbtensor.gluon.loss_base import Loss
from nbtensor.gluon.loss_inputs import in_working_dtype
from nbtensor.gluon.tracing.graph_cache import MisleadingShape
from nbtensor.operators.nn.popularity import log_popularity
from nbtensor.operators.nn.weighting import spared


def _check_one_each(x: Any, name: str, rows: Any, what: str) -> None:
    if isinstance(x, Tensor) and x.shape not in (rows.shape[:1], (len(rows), 1)):
        raise MisleadingShape(f"{name} needs one number for each of {len(rows)} {what}, but has the shape {x.shape}")


def _as_column(F: ModuleType, x: Any) -> Any:
    return F.reshape(x, shape=(-1, 1))


def _as_row(F: ModuleType, x: Any) -> Any:
    return F.reshape(x, shape=(1, -1))


def _in_rows(F: ModuleType, x: Any) -> Any:
    return F.flatten(F.expand_dims(x, axis=-1))


class BPRLoss(Loss):
    """Bayesian personalised ranking: `-log(sigmoid(positive - negative))`, averaged over a sample's negatives."""

    def __init__(self, weight: float | None = None, batch_axis: int = 0, **kwargs: Unpack[Naming]) -> None:
        super().__init__(weight, as_choice(batch_axis, "batch_axis", (0,)), **kwargs)

    def hybrid_forward(self, F: ModuleType, positive: Any, negative: Any, sample_weight: Any = None) -> Any:
        """The loss of each sample, from the scores of its item and of one or several others.

        `positive` and `sample_weight` have a number for each sample, or the shape of `negative`.
        """
        for name, x in (("positive", positive), ("sample_weight", sample_weight)):
            if isinstance(x, Tensor) and x.shape != negative.shape:
                _check_one_each(x, f"{name}, unless it has the shape {negative.shape},", negative, "samples")
        own, others, sample_weight = in_working_dtype(F, positive, negative, sample_weight)
        shortfall = F.broadcast_sub(_in_rows(F, others), _in_rows(F, own))
        if sample_weight is not None:
            sample_weight = _in_rows(F, sample_weight)
            shortfall = spared(shortfall, sample_weight)
        return self._per_sample(F, positive, F.Activation(shortfall, act_type="softrelu"), sample_weight)


class SampledSoftmaxLoss(Loss):
    """Cross-entropy with in-batch negatives: each query should score its own item above the batch's other items.

    A score is the dot product of a query and an item, divided by `temperature`.
    """

    def __init__(
        self, temperature: float = 1.0, weight: float | None = None, batch_axis: int = 0, **kwargs: Unpack[Naming]
    ) -> None:
        super().__init__(weight, as_choice(batch_axis, "batch_axis", (0,)), **kwargs)
        self._temperature = as_float(temperature, "temperature")
        if not 0 < self._temperature < math.inf:
            raise InvalidArgument(f"temperature must be positive and finite, not {temperature}")

    def hybrid_forward(
        self,
        F: ModuleType,
        queries: Any,
        items: Any,
        item_ids: Any = None,
        popularity: Any = None,
        sample_weight: Any = None,
    ) -> Any:
        """The loss of each row of `queries`, whose item is that row of `items`. Further items are only negatives.

        With `item_ids`, another copy of a query's own item is no negative for it. `popularity` is each item's chance
        of being in a batch, or any multiple such as its count; its logarithm is subtracted from the item's scores.
        The item of a sample of weight 0 is no negative for any other.
        """
        if isinstance(queries, Tensor):
            _check_batch(queries, items, item_ids, popularity, sample_weight)
        x, items, popularity, sample_weight = in_working_dtype(F, queries, items, popularity, sample_weight)
        ones = F.ones_like(F.slice_axis(items, axis=1, begin=0, end=1))
        places = F.cumsum(ones, axis=0) - 1
        own_places = F.slice_like(places, x, axes=(0,))

        is_hidden = None
        if item_ids is not None:
            own_ids = F.slice_like(_as_column(F, item_ids), x, axes=(0,))
            is_hidden = F.cast(F.broadcast_equal(own_ids, _as_row(F, item_ids)), dtype="float32")
        if sample_weight is not None:
            sample_weight = _as_column(F, sample_weight)
            item_weight = F.slice_like(F.concat(sample_weight, ones, dim=0), ones, axes=(0,))
            x, items = spared(x, sample_weight), spared(items, item_weight)
            is_padding = F.cast(_as_row(F, item_weight == 0), dtype="float32")
            is_hidden = is_padding if is_hidden is None else F.broadcast_maximum(is_hidden, is_padding)
            if popularity is not None:
                popularity = _as_column(F, popularity)
                popularity = F.where((item_weight != 0) + (popularity > 0) * (popularity < math.inf), popularity, ones)

        scores = F.dot(x if self._temperature == 1 else x / self._temperature, items, transpose_b=True)
        if popularity is not None:
            scores = F.broadcast_sub(scores, log_popularity(_as_row(F, popularity)))
        if is_hidden is not None:
            is_other = F.cast(F.broadcast_not_equal(own_places, _as_row(F, places)), dtype="float32")
            scores = F.where(F.broadcast_mul(is_other, is_hidden), F.zeros_like(scores) - math.inf, scores)
        likelihood = F.pick(F.log_softmax(scores, axis=1), own_places, axis=1, keepdims=True)
        return self._per_sample(F, queries, -likelihood, sample_weight)


def _check_batch(queries: Tensor, items: Tensor, item_ids: Any, popularity: Any, sample_weight: Any) -> None:
    if not (queries.ndim == items.ndim == 2 and queries.shape[1] == items.shape[1] and len(queries) <= len(items)):
        raise MisleadingShape(
            "SampledSoftmaxLoss needs two matrices of one width, with an item for each query, "
            f"but the queries have the shape {queries.shape} and the items {items.shape}"
        )
    _check_one_each(item_ids, "item_ids", items, "items")
    _check_one_each(popularity, "popularity", items, "items")
    _check_one_each(sample_weight, "sample_weight", queries, "queries")
