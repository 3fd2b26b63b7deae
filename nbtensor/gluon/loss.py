"""Losses. Each gives one value per sample, averaged over the other axes, unless it says otherwise.

A loss is multiplied by the number `weight`, and by `sample_weight`, which must broadcast to it. Whatever has a
weight of 0 adds nothing, even if it is NaN or an unknown class. Labels and weights may have any dtype. The result has
that of the prediction, and float16 is computed in float32.
"""

import math
from types import ModuleType
from typing import Any, TypeVar, Unpack

from nbtensor.core.arguments import FLOAT16, as_bool, as_choice, as_float, as_int
from nbtensor.core.array import Array
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.base_block import Naming
from nbtensor.gluon.loss_base import Loss, _apply_weighting
from nbtensor.gluon.loss_inputs import (
    fitted_weight,
    in_dtype_of,
    in_working_dtype,
    shaped_like,
    size_of_axis,
    spared_classes,
    weight_of_each,
)
from nbtensor.gluon.loss_retrieval import BPRLoss, SampledSoftmaxLoss
from nbtensor.operators.methods import Methods
from nbtensor.operators.nn.class_loss import class_loss
from nbtensor.operators.nn.weighting import spared, weighted

__all__ = [
    "BPRLoss", "CTCLoss", "CosineEmbeddingLoss", "HingeLoss", "HuberLoss", "KLDivLoss", "L1Loss", "L2Loss",
    "LogisticLoss", "Loss", "PoissonNLLLoss", "SDMLLoss", "SampledSoftmaxLoss", "SigmoidBCELoss",
    "SigmoidBinaryCrossEntropyLoss", "SoftmaxCELoss", "SoftmaxCrossEntropyLoss", "SquaredHingeLoss", "TripletLoss",
]  # fmt: skip

_TINY = 1e-12
# An array or a symbol, with its arithmetic.
_Operand = TypeVar("_Operand", bound=Methods)

# Losses in MXNet programs import this and `_apply_weighting`, so both keep MXNet's names and arguments.
_reshape_like = shaped_like


def _paired(F: ModuleType, pred: Any, label: Any, sample_weight: Any, *others: Any) -> list[Any]:
    """The inputs of a loss that pairs each element of `pred` with one of `label`, ready to compute with."""
    pred, label, sample_weight, *rest = in_working_dtype(F, pred, label, sample_weight, *others)
    label = shaped_like(F, label, pred)
    if sample_weight is not None:
        sample_weight = fitted_weight(sample_weight, pred)
        pred, label = spared(pred, sample_weight), spared(label, sample_weight)
    return [pred, label, sample_weight, *rest]


def _logistic(F: ModuleType, logit: Any, label: Any, pos_weight: Any = None) -> Any:
    """Cross-entropy from logits, in a form that is accurate for large ones and smooth at zero."""
    positive = _apply_weighting(F, weighted(F.Activation(-logit, act_type="softrelu"), label), None, pos_weight)
    return positive + weighted(F.Activation(logit, act_type="softrelu"), 1 - label)


def _guarded_log(F: ModuleType, x: Any, guard: float, pred: Any) -> Any:
    """`log(x + guard)`. If `pred` is float16, the slope at 0 is one that fits it, in place of `1 / guard`."""
    if isinstance(pred, Array) and pred._spec.dtype != FLOAT16:
        return F.log(x + guard)
    is_half = in_working_dtype(F, x, F.zeros_like(pred) + _TINY == 0)[1]
    is_steep = (x == 0) * is_half
    return F.log(x * (1 - is_steep + is_steep * (guard * 2**14)) + guard)


def _direction(F: ModuleType, x: Any) -> Any:
    """The vectors along the last axis, scaled to a length of 1 unless they are 0."""
    length = F.norm(x, axis=-1, keepdims=True)
    return F.broadcast_div(x, length + (length == 0))


class L2Loss(Loss):
    """`(label - pred)**2 / 2`."""

    def __init__(self, weight: float | None = 1.0, batch_axis: int = 0, **kwargs: Unpack[Naming]) -> None:
        super().__init__(weight, batch_axis, **kwargs)

    def hybrid_forward(self, F: ModuleType, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        """The loss of each sample. `label` has the size of `pred`."""
        x, label, sample_weight = _paired(F, pred, label, sample_weight)
        return self._per_sample(F, pred, F.square(x - label) * 0.5, sample_weight)


class L1Loss(Loss):
    """`|label - pred|`."""

    def __init__(self, weight: float | None = None, batch_axis: int = 0, **kwargs: Unpack[Naming]) -> None:
        super().__init__(weight, batch_axis, **kwargs)

    def hybrid_forward(self, F: ModuleType, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        """The loss of each sample. `label` has the size of `pred`."""
        x, label, sample_weight = _paired(F, pred, label, sample_weight)
        return self._per_sample(F, pred, F.abs(x - label), sample_weight)


class HuberLoss(Loss):
    """`d**2 / (2 * rho)` for a distance `d` up to `rho`, and `d - rho / 2` beyond."""

    def __init__(
        self, rho: float = 1, weight: float | None = None, batch_axis: int = 0, **kwargs: Unpack[Naming]
    ) -> None:
        if not as_float(rho, "rho") > 0:
            raise InvalidArgument(f"rho must be positive, not {rho}")
        super().__init__(weight, batch_axis, **kwargs)
        self._rho = rho

    def hybrid_forward(self, F: ModuleType, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        """The loss of each sample. `label` has the size of `pred`."""
        x, label, sample_weight = _paired(F, pred, label, sample_weight)
        return self._per_sample(F, pred, F.smooth_l1(x - label, scalar=self._rho**-0.5), sample_weight)


class SigmoidBinaryCrossEntropyLoss(Loss):
    """Binary cross-entropy of logits, or with `from_sigmoid` of probabilities."""

    def __init__(
        self, from_sigmoid: bool = False, weight: float | None = None, batch_axis: int = 0, **kwargs: Unpack[Naming]
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_sigmoid = as_bool(from_sigmoid, "from_sigmoid")

    def hybrid_forward(
        self, F: ModuleType, pred: Any, label: Any, sample_weight: Any = None, pos_weight: Any = None
    ) -> Any:
        """The loss of each sample, for labels from 0 to 1. `pos_weight` multiplies the term of the positive class."""
        x, label, sample_weight, pos_weight = _paired(F, pred, label, sample_weight, pos_weight)
        if not self._from_sigmoid:
            return self._per_sample(F, pred, _logistic(F, x, label, pos_weight), sample_weight)
        positive = _apply_weighting(F, _guarded_log(F, x, _TINY, pred) * label, None, pos_weight)
        negative = _guarded_log(F, 1 - x, _TINY, pred) * (1 - label)
        return self._per_sample(F, pred, -(positive + negative), sample_weight)


class LogisticLoss(Loss):
    """`log(1 + exp(-pred * label))`, for labels of -1 and 1 (`signed`) or of 0 and 1 (`binary`)."""

    def __init__(
        self, weight: float | None = None, batch_axis: int = 0, label_format: str = "signed", **kwargs: Unpack[Naming]
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._label_format = as_choice(label_format, "label_format", ("signed", "binary"))

    def hybrid_forward(self, F: ModuleType, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        """The loss of each sample. `label` has the size of `pred`."""
        x, label, sample_weight = _paired(F, pred, label, sample_weight)
        label = (label + 1) * 0.5 if self._label_format == "signed" else label
        return self._per_sample(F, pred, _logistic(F, x, label), sample_weight)


class SoftmaxCrossEntropyLoss(Loss):
    """Cross-entropy over the classes along `axis`. With `from_logits`, `pred` already holds log-probabilities."""

    def __init__(
        self,
        axis: int = -1,
        sparse_label: bool = True,
        from_logits: bool = False,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Unpack[Naming],
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._axis = as_int(axis, "axis")
        self._sparse_label = as_bool(sparse_label, "sparse_label")
        self._from_logits = as_bool(from_logits, "from_logits")

    def hybrid_forward(self, F: ModuleType, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        """The loss of each sample. `label` holds class numbers, or without `sparse_label` distributions.

        A class out of range is an error unless its weight is 0. The padding -1 counts as class 0.
        """
        if self._sparse_label:
            x, sample_weight = in_working_dtype(F, pred, sample_weight)
            is_usual = not self._from_logits and self._axis in (1, -1) and self._batch_axis == 0
            if is_usual and sample_weight is None and (fused := class_loss(x, label)) is not None:
                return in_dtype_of(pred, _apply_weighting(F, fused, self._weight))
        else:
            x, label, sample_weight = in_working_dtype(F, pred, label, sample_weight)
            label = shaped_like(F, label, x)
        if sample_weight is not None:
            sample_weight = weight_of_each(F, sample_weight, F.slice_axis(x, axis=self._axis, begin=0, end=1))
            x, label = spared(x, sample_weight), self._spared_label(F, x, label, sample_weight)
        x = x if self._from_logits else F.log_softmax(x, axis=self._axis)
        if self._sparse_label:
            likelihood = F.pick(x, label, axis=self._axis, keepdims=True)
        else:
            likelihood = F.sum(weighted(x, label), axis=self._axis, keepdims=True)
        return self._per_sample(F, pred, -likelihood, sample_weight)

    def _spared_label(self, F: ModuleType, x: Any, label: Any, weight: Any) -> Any:
        if not self._sparse_label:
            return spared(label, weight)
        return spared_classes(F, label, F.reshape_like(weight, label), size_of_axis(F, x, self._axis))


class KLDivLoss(Loss):
    """`label * (log(label) - pred)`. Without `from_logits`, `pred` first goes through `log_softmax` along `axis`."""

    def __init__(
        self,
        from_logits: bool = True,
        axis: int = -1,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Unpack[Naming],
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_logits, self._axis = as_bool(from_logits, "from_logits"), as_int(axis, "axis")

    def hybrid_forward(self, F: ModuleType, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        """The loss of each sample, summed over the other axes. `label` holds probabilities."""
        x, label, sample_weight = in_working_dtype(F, pred, label, sample_weight)
        if isinstance(x, Array):  # one distribution may serve all samples
            label = shaped_like(F, label, x) if label.size == x.size else F.broadcast_like(label, x)
        if sample_weight is not None:
            sample_weight = fitted_weight(sample_weight, x)
            label = spared(label, sample_weight)
            # In a softmax, a score of weight 0 still counts towards the others along the axis.
            each = sample_weight if self._from_logits else self._heaviest(F, sample_weight, x)
            x = spared(x, each)
        x = x if self._from_logits else F.log_softmax(x, axis=self._axis)
        loss = weighted(F.log(label + (label == 0) + _TINY) - x, label)
        loss = _apply_weighting(F, loss, self._weight, sample_weight)
        return in_dtype_of(pred, F.sum(loss, axis=self._batch_axis, exclude=True))

    def _heaviest(self, F: ModuleType, sample_weight: Any, x: Any) -> Any:
        return F.max(weight_of_each(F, F.abs(sample_weight), x), axis=self._axis, keepdims=True)


class HingeLoss(Loss):
    """`max(0, margin - pred * label)`, for labels of -1 and 1."""

    def __init__(
        self, margin: float = 1, weight: float | None = None, batch_axis: int = 0, **kwargs: Unpack[Naming]
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._margin = as_float(margin, "margin")

    def _penalty(self, F: ModuleType, shortfall: _Operand) -> _Operand:
        return shortfall

    def hybrid_forward(self, F: ModuleType, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        """The loss of each sample. `label` has the size of `pred`."""
        x, label, sample_weight = _paired(F, pred, label, sample_weight)
        return self._per_sample(F, pred, self._penalty(F, F.relu(self._margin - x * label)), sample_weight)


class SquaredHingeLoss(HingeLoss):
    """`max(0, margin - pred * label)**2`, for labels of -1 and 1."""

    def _penalty(self, F: ModuleType, shortfall: _Operand) -> _Operand:
        return F.square(shortfall)


class TripletLoss(Loss):
    """`max(0, |pred - positive|**2 - |pred - negative|**2 + margin)`, with distances over each whole sample."""

    def __init__(
        self, margin: float = 1, weight: float | None = None, batch_axis: int = 0, **kwargs: Unpack[Naming]
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._margin = as_float(margin, "margin")

    def hybrid_forward(self, F: ModuleType, pred: Any, positive: Any, negative: Any, sample_weight: Any = None) -> Any:
        """The loss of each sample."""
        x, *others, sample_weight = in_working_dtype(F, pred, positive, negative, sample_weight)
        others = [shaped_like(F, other, x) for other in others]
        if sample_weight is not None:
            samples = F.sum(x, axis=self._batch_axis, exclude=True, keepdims=True)
            each = weight_of_each(F, sample_weight, samples, (-1,))
            x, *others = (spared(given, each) for given in (x, *others))
        near, far = (F.square(x - other) for other in others)
        loss = F.relu(F.sum(near - far, axis=self._batch_axis, exclude=True) + self._margin)
        return in_dtype_of(pred, _apply_weighting(F, loss, self._weight, sample_weight))


class PoissonNLLLoss(Loss):
    """The negative log-likelihood of counts, given rates or (`from_logits`) their logarithms.

    `compute_full` adds Stirling's approximation of `log(target!)`.
    """

    def __init__(
        self,
        weight: float | None = None,
        from_logits: bool = True,
        batch_axis: int = 0,
        compute_full: bool = False,
        **kwargs: Unpack[Naming],
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_logits = as_bool(from_logits, "from_logits")
        self._compute_full = as_bool(compute_full, "compute_full")

    def hybrid_forward(
        self, F: ModuleType, pred: Any, target: Any, sample_weight: Any = None, epsilon: float = 1e-8
    ) -> Any:
        """One mean over the whole batch, as in MXNet."""
        x, target, sample_weight = _paired(F, pred, target, sample_weight)
        rate, logarithm = (F.exp(x), x) if self._from_logits else (x, _guarded_log(F, x, epsilon, pred))
        loss = rate - weighted(logarithm, target)
        if self._compute_full:
            count = F.maximum(target, 1)
            loss = loss + (count * F.log(count) - count + 0.5 * F.log(2 * math.pi * count)) * (target > 1)
        return in_dtype_of(pred, F.mean(_apply_weighting(F, loss, self._weight, sample_weight)))


class CosineEmbeddingLoss(Loss):
    """`1 - cos` for pairs labelled 1, and `max(0, cos - margin)` for those labelled -1."""

    def __init__(
        self, weight: float | None = None, batch_axis: int = 0, margin: float = 0, **kwargs: Unpack[Naming]
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._margin = as_float(margin, "margin")

    def hybrid_forward(self, F: ModuleType, input1: Any, input2: Any, label: Any, sample_weight: Any = None) -> Any:
        """A column with the loss of each pair of vectors, which lie along the last axis."""
        left, right, label, sample_weight = in_working_dtype(F, input1, input2, label, sample_weight)
        left = shaped_like(F, left, right)
        if sample_weight is not None:
            each = weight_of_each(F, sample_weight, F.slice_axis(right, axis=-1, begin=0, end=1), (-1, 1))
            left, right = spared(left, each), spared(right, each)
        cosine = F.reshape(F.sum(_direction(F, left) * _direction(F, right), axis=-1), shape=(-1, 1))
        label = shaped_like(F, label, cosine)
        loss = (1 - cosine) * (label == 1) + F.relu(cosine - self._margin) * (label == -1)
        return in_dtype_of(input1, _apply_weighting(F, loss, self._weight, sample_weight))


class SDMLLoss(Loss):
    """Smoothed deep metric learning: each row of `x1` should be nearest to the same row of `x2`."""

    def __init__(
        self,
        smoothing_parameter: float = 0.3,
        weight: float | None = 1.0,
        batch_axis: int = 0,
        **kwargs: Unpack[Naming],
    ) -> None:
        super().__init__(weight, as_choice(batch_axis, "batch_axis", (0,)), **kwargs)
        self.smoothing_parameter = as_float(smoothing_parameter, "smoothing_parameter")

    def hybrid_forward(self, F: ModuleType, x1: Any, x2: Any) -> Any:
        """For each row, the divergence of the softmax of its negated squared distances from the smoothed truth."""
        if isinstance(x1, Array) and (x1.ndim != 2 or x1.shape != x2.shape or x1.shape[0] < 2):
            raise InvalidArgument(f"SDMLLoss needs two equal matrices of 2 or more rows, not {x1.shape} and {x2.shape}")
        left, right = in_working_dtype(F, x1, x2)
        differences = F.broadcast_sub(F.expand_dims(left, axis=1), F.expand_dims(right, axis=0))
        distances = F.sum(F.square(differences), axis=2)
        row = F.cumsum(F.ones_like(F.slice_axis(distances, axis=1, begin=0, end=1)), axis=0)
        is_pair, smoothing = F.broadcast_equal(row, F.transpose(row)), self.smoothing_parameter
        others = F.broadcast_div(1 - is_pair, F.sum(1 - is_pair, axis=1, keepdims=True))
        truth = is_pair * (1 - smoothing) + others * smoothing
        divergence = weighted(F.log(truth + _TINY) - F.log_softmax(-distances, axis=1), truth)
        return in_dtype_of(x1, _apply_weighting(F, F.sum(divergence, axis=1), self._weight))


class CTCLoss(Loss):
    """Connectionist temporal classification. The last class is the blank, and labels are padded with -1."""

    def __init__(
        self, layout: str = "NTC", label_layout: str = "NT", weight: float | None = None, **kwargs: Unpack[Naming]
    ) -> None:
        self._layout = as_choice(layout, "layout", ("NTC", "TNC"))
        self._label_layout = as_choice(label_layout, "label_layout", ("NT", "TN"))
        super().__init__(weight, label_layout.index("N"), **kwargs)

    def hybrid_forward(
        self,
        F: ModuleType,
        pred: Any,
        label: Any,
        pred_lengths: Any = None,
        label_lengths: Any = None,
        sample_weight: Any = None,
    ) -> Any:
        """The negative log-likelihood of each label, given scores from before the softmax."""
        x, sample_weight = in_working_dtype(F, pred, sample_weight)
        x = F.swapaxes(x, 0, 1) if self._layout == "NTC" else x
        label = F.swapaxes(label, 0, 1) if self._label_layout == "TN" else label
        if sample_weight is not None:
            samples = F.slice(x, begin=(0, None, 0), end=(1, None, 1))
            each = weight_of_each(F, sample_weight, samples, (-1,))
            label = spared_classes(F, label, F.reshape(each, shape=(-1, 1)), size_of_axis(F, x, 2) - 1)
            x = spared(x, each)
        loss = F.CTCLoss(
            x,
            label,
            pred_lengths,
            label_lengths,
            use_data_lengths=pred_lengths is not None,
            use_label_lengths=label_lengths is not None,
            blank_label="last",
        )
        return in_dtype_of(pred, _apply_weighting(F, loss, self._weight, sample_weight))


SigmoidBCELoss = SigmoidBinaryCrossEntropyLoss
SoftmaxCELoss = SoftmaxCrossEntropyLoss
