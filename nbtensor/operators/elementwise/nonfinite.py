"""Finding NaN and infinities, and reductions that leave NaN out."""

import math
from typing import ClassVar, Unpack

from nbtensor.core.arguments import Axes, DType, Shape
from nbtensor.core.array import T, Tensor
from nbtensor.core.op import OMITTED, Common, Op, builds
from nbtensor.operators.lookup.indexing import where
from nbtensor.operators.reductions.overflow import total_dtype
from nbtensor.operators.reductions.reduce import apply_reduction, prod, sum
from nbtensor.operators.shape.creation import full


def isnan(data: Tensor) -> Tensor:
    """1 where an element is NaN, else 0."""
    return data != data


def isinf(data: Tensor) -> Tensor:
    """1 where an element is infinite, else 0."""
    return data.abs() == math.inf if data._spec.dtype.kind == "f" else data != data


def isfinite(data: Tensor) -> Tensor:
    """1 where an element is neither NaN nor infinite, else 0."""
    return data.abs() < math.inf if data._spec.dtype.kind == "f" else data == data


class _NanSum(Op):
    name = "nansum"
    neutral: ClassVar[int] = 0
    axis: Shape | None
    keepdims: bool
    exclude: bool

    def infer_dtype(self, x: DType) -> DType:
        return x if x.kind == "b" and self.neutral else total_dtype(x)

    def expand(self, x: Tensor) -> Tensor:
        numbers = where(isnan(x), full(x.shape, self.neutral, x.ctx, x.dtype), x)
        return (prod if self.neutral else sum)(numbers, self.axis, self.keepdims, self.exclude)


class _NanProd(_NanSum):
    name = "nanprod"
    neutral = 1


@builds()
def nansum(
    data: T = OMITTED, axis: Axes = None, keepdims: bool = False, exclude: bool = False, **common: Unpack[Common]
) -> T:
    """`sum`, with NaN taken as 0."""
    return apply_reduction(_NanSum, data, axis, keepdims, exclude, common)


@builds()
def nanprod(
    data: T = OMITTED, axis: Axes = None, keepdims: bool = False, exclude: bool = False, **common: Unpack[Common]
) -> T:
    """`prod`, with NaN taken as 1."""
    return apply_reduction(_NanProd, data, axis, keepdims, exclude, common)
