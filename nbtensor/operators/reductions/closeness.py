"""Comparing whole arrays within a tolerance."""

import math
from typing import Unpack

import numpy as np

from nbtensor.core.arguments import FLOAT64, DType, as_bool, as_float
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply2
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds
from nbtensor.core.spec import common_shape, computing_dtype, one_dtype
from nbtensor.operators.elementwise.casting import stop_gradient
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.shape.creation import ones

_FLAG = np.dtype("uint8")


class _AllClose(Op):
    name = "_contrib_allclose"
    input_names = ("a", "b")
    rtol: float
    atol: float
    equal_nan: bool

    def infer_dtype(self, *inputs: DType) -> DType:
        one_dtype(inputs)
        return _FLAG

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        inputs[:] = [unify(*inputs)] * 2

    def expand(self, *inputs: Tensor) -> Tensor:
        spec = inputs[0]._spec
        if 0 in common_shape([x._spec for x in inputs]):
            return ones(1, spec.ctx, _FLAG)
        wide = computing_dtype(spec.dtype) if spec.dtype.kind == "f" else FLOAT64
        a, b = (x.astype(wide, False) for x in inputs)
        gap = (a - b).abs()
        is_close = (gap <= b.abs() * self.rtol + self.atol) * (gap < math.inf) + (a == b)
        if self.equal_nan:
            is_close = is_close + (a != a) * (b != b)
        return (stop_gradient(is_close.min()) > 0).astype(_FLAG)


@builds("_contrib_allclose")
def allclose(
    a: T = OMITTED,
    b: T = OMITTED,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = True,
    **common: Unpack[Common],
) -> T:
    """One uint8 that says whether `abs(a - b) <= atol + rtol * abs(b)` everywhere. Equal infinities are close."""
    op = _AllClose(rtol=as_float(rtol, "rtol"), atol=as_float(atol, "atol"), equal_nan=as_bool(equal_nan, "equal_nan"))
    return apply2(op, a, b, common)
