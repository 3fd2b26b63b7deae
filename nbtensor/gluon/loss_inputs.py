"""Preparing the inputs of a loss, as arrays or as symbols: their dtypes, their shapes, and what has a weight of 0."""

import math
from types import ModuleType
from typing import Any

from nbtensor.core.arguments import FLOAT32, FLOAT64
from nbtensor.core.array import Array, Tensor, Value
from nbtensor.core.spec import DENSE
from nbtensor.gluon.tracing.graph_cache import MisleadingShape
from nbtensor.operators.nn.multicast import multicast
from nbtensor.operators.shape.broadcasting import broadcast_shape
from nbtensor.operators.shape.reshaping import view_as


def in_working_dtype(F: ModuleType, pred: Any, *others: Any) -> list[Any]:
    """The inputs in one dtype of at least 32 bits that suits `pred`, and the `others` dense. None stays None."""
    if not isinstance(pred, Array):
        given = [F.cast_storage(x, stype=DENSE) for x in others if x is not None]
        results = iter(multicast(pred, *given, F.zeros((1,), dtype=FLOAT32)))
        return [x if x is None else next(results) for x in (pred, *others)]
    own = pred._spec.dtype
    dtype = FLOAT32 if own.kind == "f" and own.itemsize <= 4 else FLOAT64
    arrays = [pred if own == dtype else F.cast(pred, dtype)]
    for x in others:
        if isinstance(x, Array):
            x = x if x._spec.dtype == dtype else F.cast(x, dtype)
            x = x if x._spec.stype == DENSE else F.cast_storage(x, DENSE)
        arrays.append(x)
    return arrays


def in_dtype_of(pred: Any, loss: Any) -> Any:
    """A loss from the working dtype in that of the prediction, if it is a floating-point one."""
    if not isinstance(pred, Array):
        return multicast(loss, pred, cast_narrow=True)[0]
    dtype = pred._spec.dtype
    return loss if dtype == loss._spec.dtype or dtype.kind != "f" else loss.astype(dtype)


def _long_axes(x: Tensor) -> list[int]:
    return [size for size in x.shape if size != 1]


def shaped_like(F: ModuleType, x: Any, y: Any) -> Any:
    """`x` in the shape of `y`, unless that would pair the wrong numbers."""
    shape = getattr(x, "shape", None)
    if shape is not None:
        if shape == y.shape:
            return x
        own, wanted = _long_axes(x), _long_axes(y)
        if own != wanted and sorted(own) == sorted(wanted):
            raise MisleadingShape(f"the shape {shape} has the axes of {y.shape} in another order; transpose it")
    return F.reshape_like(x, y)


def fitted_weight(weight: Value, loss: Value) -> Any:
    """A weight that does not stretch the loss, as a vector would stretch a column into a square."""
    if not isinstance(weight, Tensor) or not isinstance(loss, Tensor):
        return weight
    if math.prod(broadcast_shape(weight.shape, loss.shape)) == loss.size:
        return weight
    if _long_axes(weight) == _long_axes(loss):
        return view_as(weight, loss.shape)
    raise MisleadingShape(f"a weight of shape {weight.shape} does not broadcast to a loss of shape {loss.shape}")


def weight_of_each(F: ModuleType, weight: Any, part: Any, loss_shape: tuple[int, ...] | None = None) -> Any:
    """The weights in the shape of `part`, which has an element for each of a loss of its own shape or `loss_shape`."""
    blank = F.zeros_like(part if loss_shape is None else F.reshape(part, shape=loss_shape))
    return F.reshape_like(F.broadcast_add(blank, fitted_weight(weight, blank)), part)


def spared_classes(F: ModuleType, label: Any, weight: Any, count: Any) -> Any:
    """`label`, with class 0 for each of weight 0 that is neither the padding -1 nor below the float64 `count`."""
    number = F.cast(label, dtype=FLOAT64)
    is_class = (number >= -1) * F.broadcast_lesser(number, count)
    return F.where(F.broadcast_logical_or(is_class, F.cast(weight, dtype=FLOAT64)), label, F.zeros_like(label))


def size_of_axis(F: ModuleType, x: Any, axis: int) -> Any:
    """The size of an axis, as a float64 vector of one element."""
    if isinstance(x, Array):
        return F.full((1,), x.shape[axis], x.ctx, FLOAT64)
    return F.cast(F.slice_axis(F.shape_array(x), axis=0, begin=axis, end=axis + 1 or None), dtype=FLOAT64)
