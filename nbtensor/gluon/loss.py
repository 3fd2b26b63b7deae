"""Losses. Each gives one value per sample, averaged over the other axes, unless it says otherwise.

A loss is multiplied by the number `weight`, and by `sample_weight`, which must broadcast to it.
"""

import math
from types import ModuleType
from typing import Any, TypeVar, Unpack

from nbtensor.core.arguments import as_bool, as_choice, as_float, as_int
from nbtensor.core.array import Tensor, Value
from nbtensor.core.errors import InvalidArgument
from nbtensor.gluon.base_block import Naming
from nbtensor.gluon.block import HybridBlock
from nbtensor.gluon.tracing.graph_cache import MisleadingShape
from nbtensor.operators.methods import Methods
from nbtensor.operators.nn.class_loss import class_loss
from nbtensor.operators.shape.broadcasting import broadcast_shape
from nbtensor.operators.shape.reshaping import view_as

__all__ = [
    "CTCLoss", "CosineEmbeddingLoss", "HingeLoss", "HuberLoss", "KLDivLoss", "L1Loss", "L2Loss", "LogisticLoss",
    "Loss", "PoissonNLLLoss", "SDMLLoss", "SigmoidBCELoss", "SigmoidBinaryCrossEntropyLoss", "SoftmaxCELoss",
    "SoftmaxCrossEntropyLoss", "SquaredHingeLoss", "TripletLoss",
]  # fmt: skip

_TINY = 1e-12
# An array or a symbol, with its arithmetic.
_Operand = TypeVar("_Operand", bound=Methods)


# Losses in MXNet programs import these two helpers, so they keep its names and arguments.
def _apply_weighting(
    F: ModuleType, loss: _Operand, weight: float | None = None, sample_weight: Value | None = None
) -> _Operand:
    loss = loss if sample_weight is None else F.broadcast_mul(loss, _fitted_weight(sample_weight, loss))
    return loss if weight is None or weight == 1 else loss * weight


def _reshape_like(F: ModuleType, x: Any, y: Any) -> Any:
    shape = getattr(x, "shape", None)
    if shape is not None:
        if shape == y.shape:
            return x
        own, wanted = _long_axes(x), _long_axes(y)
        if own != wanted and sorted(own) == sorted(wanted):
            raise MisleadingShape(f"the shape {shape} has the axes of {y.shape} in another order; transpose it")
    return F.reshape_like(x, y)


def _long_axes(x: Tensor) -> list[int]:
    return [size for size in x.shape if size != 1]


def _fitted_weight(weight: Value, loss: Value) -> Value:
    """A weight that does not stretch the loss, as a vector would stretch a column into a square."""
    if not isinstance(weight, Tensor) or not isinstance(loss, Tensor):
        return weight
    if math.prod(broadcast_shape(weight.shape, loss.shape)) == loss.size:
        return weight
    if _long_axes(weight) == _long_axes(loss):
        return view_as(weight, loss.shape)
    raise MisleadingShape(f"a weight of shape {weight.shape} does not broadcast to a loss of shape {loss.shape}")


def _logistic(F: ModuleType, logit: _Operand, label: _Operand, pos_weight: _Operand | None = None) -> _Operand:
    """Cross-entropy from logits, in a form that is accurate for large ones and smooth at zero."""
    positive = F.Activation(-logit, act_type="softrelu") * label
    return _apply_weighting(F, positive, None, pos_weight) + F.Activation(logit, act_type="softrelu") * (1 - label)


class Loss(HybridBlock):
    """The base of losses. `batch_axis` is the axis along which samples lie."""

    def __init__(self, weight: float | None, batch_axis: int, **kwargs: Unpack[Naming]) -> None:
        super().__init__(**kwargs)
        self._weight = None if weight is None else as_float(weight, "weight")
        self._batch_axis = None if batch_axis is None else as_int(batch_axis, "batch_axis")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_axis={self._batch_axis}, w={self._weight})"

    def _per_sample(self, F: ModuleType, loss: _Operand, sample_weight: _Operand | None) -> _Operand:
        return F.mean(_apply_weighting(F, loss, self._weight, sample_weight), axis=self._batch_axis, exclude=True)


class L2Loss(Loss):
    """`(label - pred)**2 / 2`."""

    def __init__(self, weight: float | None = 1.0, batch_axis: int = 0, **kwargs: Unpack[Naming]) -> None:
        super().__init__(weight, batch_axis, **kwargs)

    def hybrid_forward(self, F: ModuleType, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        """The loss of each sample. `label` has the size of `pred`."""
        return self._per_sample(F, F.square(pred - _reshape_like(F, label, pred)) * 0.5, sample_weight)


class L1Loss(Loss):
    """`|label - pred|`."""

    def __init__(self, weight: float | None = None, batch_axis: int = 0, **kwargs: Unpack[Naming]) -> None:
        super().__init__(weight, batch_axis, **kwargs)

    def hybrid_forward(self, F: ModuleType, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        """The loss of each sample. `label` has the size of `pred`."""
        return self._per_sample(F, F.abs(pred - _reshape_like(F, label, pred)), sample_weight)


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
        error = pred - _reshape_like(F, label, pred)
        distance = F.abs(error)
        loss = F.where(distance > self._rho, distance - self._rho / 2, F.square(error) * (0.5 / self._rho))
        return self._per_sample(F, loss, sample_weight)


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
        label = _reshape_like(F, label, pred)
        if not self._from_sigmoid:
            return self._per_sample(F, _logistic(F, pred, label, pos_weight), sample_weight)
        positive = _apply_weighting(F, F.log(pred + _TINY) * label, None, pos_weight)
        return self._per_sample(F, -(positive + F.log(1 - pred + _TINY) * (1 - label)), sample_weight)


class LogisticLoss(Loss):
    """`log(1 + exp(-pred * label))`, for labels of -1 and 1 (`signed`) or of 0 and 1 (`binary`)."""

    def __init__(
        self, weight: float | None = None, batch_axis: int = 0, label_format: str = "signed", **kwargs: Unpack[Naming]
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._label_format = as_choice(label_format, "label_format", ("signed", "binary"))

    def hybrid_forward(self, F: ModuleType, pred: Any, label: Any, sample_weight: Any = None) -> Any:
        """The loss of each sample. `label` has the size of `pred`."""
        label = _reshape_like(F, label, pred)
        label = (label + 1) * 0.5 if self._label_format == "signed" else label
        return self._per_sample(F, _logistic(F, pred, label), sample_weight)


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
        """The loss of each sample. `label` holds class numbers, or without `sparse_label` distributions."""
        is_usual = self._sparse_label and not self._from_logits and self._axis in (1, -1) and self._batch_axis == 0
        if is_usual and sample_weight is None and (fused := class_loss(pred, label)) is not None:
            return _apply_weighting(F, fused, self._weight)
        pred = pred if self._from_logits else F.log_softmax(pred, axis=self._axis)
        if self._sparse_label:
            likelihood = F.pick(pred, label, axis=self._axis, keepdims=True)
        else:
            likelihood = F.sum(pred * _reshape_like(F, label, pred), axis=self._axis, keepdims=True)
        return self._per_sample(F, -likelihood, sample_weight)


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
        pred = pred if self._from_logits else F.log_softmax(pred, axis=self._axis)
        # float16 loses _TINY, so a zero is also replaced, by a number whose logarithm is 0.
        loss = label * (F.log(label + (label == 0) + _TINY) - pred)
        return F.sum(_apply_weighting(F, loss, self._weight, sample_weight), axis=self._batch_axis, exclude=True)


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
        shortfall = F.relu(self._margin - pred * _reshape_like(F, label, pred))
        return self._per_sample(F, self._penalty(F, shortfall), sample_weight)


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
        near, far = (F.square(pred - _reshape_like(F, other, pred)) for other in (positive, negative))
        loss = F.relu(F.sum(near - far, axis=self._batch_axis, exclude=True) + self._margin)
        return _apply_weighting(F, loss, self._weight, sample_weight)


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
        target = _reshape_like(F, target, pred)
        loss = F.exp(pred) - target * pred if self._from_logits else pred - target * F.log(pred + epsilon)
        if self._compute_full:
            count = F.maximum(target, 1)
            loss = loss + (count * F.log(count) - count + 0.5 * F.log(2 * math.pi * count)) * (target > 1)
        return F.mean(_apply_weighting(F, loss, self._weight, sample_weight))


class CosineEmbeddingLoss(Loss):
    """`1 - cos` for pairs labelled 1, and `max(0, cos - margin)` for those labelled -1."""

    def __init__(
        self, weight: float | None = None, batch_axis: int = 0, margin: float = 0, **kwargs: Unpack[Naming]
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._margin = as_float(margin, "margin")

    def hybrid_forward(self, F: ModuleType, input1: Any, input2: Any, label: Any, sample_weight: Any = None) -> Any:
        """A column with the loss of each pair of vectors, which lie along the last axis."""
        input1 = _reshape_like(F, input1, input2)
        lengths = F.norm(input1, axis=-1) * F.norm(input2, axis=-1)
        cosine = F.reshape(F.sum(input1 * input2, axis=-1) / F.maximum(lengths, _TINY), shape=(-1, 1))
        label = _reshape_like(F, label, cosine)
        loss = (1 - cosine) * (label == 1) + F.relu(cosine - self._margin) * (label == -1)
        return _apply_weighting(F, loss, self._weight, sample_weight)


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
        if x1.ndim != 2 or x1.shape != x2.shape or len(x1) < 2:
            raise InvalidArgument(f"SDMLLoss needs two equal matrices of 2 or more rows, not {x1.shape} and {x2.shape}")
        distances = F.sum(F.square(x1.expand_dims(1) - x2.expand_dims(0)), axis=2)
        is_pair, smoothing = F.eye(len(x1), ctx=x1.ctx, dtype=x1.dtype), self.smoothing_parameter
        truth = is_pair * (1 - smoothing) + (1 - is_pair) * (smoothing / (len(x1) - 1))
        divergence = truth * (F.log(truth + _TINY) - F.log_softmax(-distances, axis=1))
        return _apply_weighting(F, F.sum(divergence, axis=1), self._weight)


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
        loss = F.CTCLoss(
            F.swapaxes(pred, 0, 1) if self._layout == "NTC" else pred,
            F.swapaxes(label, 0, 1) if self._label_layout == "TN" else label,
            pred_lengths,
            label_lengths,
            use_data_lengths=pred_lengths is not None,
            use_label_lengths=label_lengths is not None,
            blank_label="last",
        )
        return _apply_weighting(F, loss, self._weight, sample_weight)


SigmoidBCELoss = SigmoidBinaryCrossEntropyLoss
SoftmaxCELoss = SoftmaxCrossEntropyLoss
