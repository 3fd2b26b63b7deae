"""The base of losses, and how they apply their weights."""

from types import ModuleType
from typing import Any, Unpack

from nbtensor.core.arguments import as_float, as_int
from nbtensor.core.array import Array, Value
from nbtensor.gluon.base_block import Naming
from nbtensor.gluon.block import HybridBlock
from nbtensor.gluon.loss_inputs import fitted_weight, in_dtype_of
from nbtensor.operators.nn.weighting import weighted


def _apply_weighting(F: ModuleType, loss: Any, weight: float | None = None, sample_weight: Value | None = None) -> Any:
    if sample_weight is not None:
        factors = fitted_weight(sample_weight, loss)
        is_castable = isinstance(factors, Array) and loss._spec.dtype.kind == "f"
        loss = weighted(loss, factors.astype(loss.dtype, copy=False) if is_castable else factors)
    return loss if weight is None or weight == 1 else loss * weight


class Loss(HybridBlock):
    """The base of losses. `batch_axis` is the axis along which samples lie."""

    def __init__(self, weight: float | None, batch_axis: int, **kwargs: Unpack[Naming]) -> None:
        super().__init__(**kwargs)
        self._weight = None if weight is None else as_float(weight, "weight")
        self._batch_axis = None if batch_axis is None else as_int(batch_axis, "batch_axis")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_axis={self._batch_axis}, w={self._weight})"

    def _per_sample(self, F: ModuleType, pred: Any, loss: Any, sample_weight: Any) -> Any:
        loss = _apply_weighting(F, loss, self._weight, sample_weight)
        return in_dtype_of(pred, F.mean(loss, axis=self._batch_axis, exclude=True))
