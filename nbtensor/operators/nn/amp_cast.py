"""The cast that mixed precision puts into a graph."""

from typing import Unpack

from nbtensor.core.arguments import DType, DTypeLike, as_dtype, is_float
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, builds
from nbtensor.operators.elementwise.pointwise import SameShape


class AmpCast(SameShape):
    """See `amp_cast`."""

    name = "amp_cast"
    expands_sparse = True
    dtype: DType

    def infer_dtype(self, *inputs: DType) -> DType:
        return self.dtype if is_float(inputs[0]) else inputs[0]

    def expand(self, x: Tensor) -> Tensor:
        return x.astype(self.infer_dtype(x._spec.dtype), copy=False)


@builds("amp_cast")
def amp_cast(data: T = OMITTED, dtype: DTypeLike = OMITTED, **common: Unpack[Common]) -> T:
    """`cast` for floats. Integers, which may be ids, keep their dtype."""
    if dtype is None:
        raise InvalidArgument("amp_cast: needs a dtype")
    return apply1(AmpCast(dtype=as_dtype(dtype)), data, common)
