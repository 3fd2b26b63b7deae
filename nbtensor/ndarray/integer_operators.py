"""Python's `//`, `&`, `|`, `^` and `~` on arrays."""

from typing import Any

import numpy as np

from nbtensor.core.arguments import FLOAT16, FLOAT32, DType, Shape
from nbtensor.core.array import Array, Tensor
from nbtensor.core.dispatch import apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import Op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec
from nbtensor.operators.elementwise import binary, unary
from nbtensor.operators.elementwise.scalar import NUMBER_TYPES, combine
from nbtensor.operators.shape.broadcasting import broadcast_shape
from nbtensor.operators.shape.creation import full
from nbtensor_ops.backend import Buffer

_OPERANDS: tuple[Any, ...] = (Array, *NUMBER_TYPES)
_LOGICAL = {"and": binary.LOGICAL_AND, "or": binary.LOGICAL_OR, "xor": binary.LOGICAL_XOR}


def floor_divide(a: Any, b: Any) -> Any:
    """`a // b`, rounded down as in Python, of two arrays or an array and a number."""
    rest = combine(binary.MOD, a, b)
    dtype: DType = rest._spec.dtype
    if dtype.kind != "f":
        return combine(binary.DIV, a, b) - (rest != 0) * combine(binary.LOGICAL_XOR, a < 0, b < 0)
    exact = FLOAT32 if dtype == FLOAT16 else dtype
    if any(isinstance(x, Array) and x.dtype != exact for x in (a, b)):
        return floor_divide(*[x.astype(exact) if isinstance(x, Tensor) else x for x in (a, b)]).astype(dtype)
    return ((a - rest) / b).round()  # the floor of the rounded quotient could be one too large


class _Bitwise(Op):
    kind: str
    name: str

    def infer_shape(self, a: Spec, b: Spec) -> Shape:
        return broadcast_shape(a.shape, b.shape)

    @kernel()
    def on_host(self, plan: Plan, a: Buffer, b: Buffer) -> Buffer:
        result = getattr(np, f"bitwise_{self.kind}")(plan.backend.to_host(a), plan.backend.to_host(b))
        return plan.backend.from_host(np.asarray(result), plan.dtype)


def _holds_truths(x: Any) -> bool:
    return isinstance(x, bool | np.bool_) or (isinstance(x, Array) and (x._spec.is_mask or x._spec.dtype.kind in "bf"))


def bitwise(kind: str, x: Tensor, other: Any) -> Any:
    """`x & other` for the kind "and", and so on: bit by bit for integers, and as truth values for anything else."""
    if not isinstance(other, _OPERANDS):
        return NotImplemented
    if (
        x._spec.dtype.kind == "f"
        and not isinstance(other, Array | bool | np.bool_)
        and not (x._spec.is_mask and other in (0, 1))
    ):
        raise InvalidArgument(f"bitwise_{kind} with a number needs integers, not {x._spec.dtype}; cast with astype")
    if _holds_truths(x) and (_holds_truths(other) or x._spec.dtype.kind not in "iu"):
        if isinstance(other, Tensor) and other.dtype != x.dtype:  # comparisons of arrays of different dtypes
            other = (other != 0).astype(x.dtype)
        return combine(_LOGICAL[kind], x, other)
    if isinstance(other, Tensor):
        return apply2(_Bitwise(kind=kind, name=f"bitwise_{kind}"), x, other)
    if other % 1:
        raise InvalidArgument(f"bitwise_{kind} needs integers, but got the number {other}")
    return bitwise(kind, x, full((), other, x.ctx, x.dtype)) if not x._spec.is_mask else bitwise(kind, x + 0, other)


def invert(x: Tensor) -> Tensor:
    """`~x`: the other bits of integers, and the opposite truth value of anything else."""
    if _holds_truths(x):
        return unary.logical_not(x)
    return (-1 if x._spec.dtype.kind == "i" else int(np.iinfo(x.dtype).max)) - x
