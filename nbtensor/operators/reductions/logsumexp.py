"""The logarithm of a sum of exponentials, none of which is ever computed at its full size."""

import math
from typing import Unpack

from nbtensor.core.arguments import FLOAT64, Axes, DType, Shape, as_bool, as_ints, resolve_axes
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.op import OMITTED, Common, Op, builds, cached_op
from nbtensor.core.spec import computing_dtype
from nbtensor.operators.elementwise.binary import masked
from nbtensor.operators.elementwise.casting import stop_gradient
from nbtensor.operators.shape.reshaping import view_as


class _LogSumExp(Op):
    name = "_logsumexp"
    axis: Shape | None
    keepdims: bool

    def infer_dtype(self, x: DType) -> DType:
        return x if x.kind == "f" else FLOAT64

    def expand(self, x: Tensor) -> Tensor:
        dtype, axis, keepdims = self.infer_dtype(x._spec.dtype), self.axis, self.keepdims
        resolve_axes(axis or (), x.ndim)
        if axis == ():
            return x.astype(dtype, copy=False)
        x = x.astype(computing_dtype(dtype), copy=False)
        if not x.size:
            return x.sum(axis, keepdims).log().astype(dtype, copy=False)
        peaks = stop_gradient(x.max(axis, keepdims=True))
        # An infinite peak is the result, whatever finite number is added to it.
        terms = masked(x - peaks, peaks.abs() != math.inf).exp()
        # The peak's own 1 is left out of the sum, in which it would round away the small terms.
        ones = terms == 1
        others = (terms - ones).sum(axis, keepdims) + (ones.sum(axis, keepdims) - 1)
        return (others.log1p() + view_as(peaks, others.shape)).astype(dtype, copy=False)


@builds("_logsumexp")
def logsumexp(x: T = OMITTED, axis: Axes = None, keepdims: bool = False, **common: Unpack[Common]) -> T:
    """`log(sum(exp(x)))` over `axis`, by default all, without overflow. Integers give float64.

    An empty axis gives -inf. The gradient is the softmax of `x`, and zero wherever the result is infinite.
    """
    axes = None if axis is None else as_ints(axis, "axis")
    return apply1(cached_op(_LogSumExp, axis=axes, keepdims=as_bool(keepdims, "keepdims")), x, common)
