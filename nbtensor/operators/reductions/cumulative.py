"""Running totals."""

from typing import Unpack

from nbtensor.core.arguments import INT64, DType, DTypeLike, as_dtype, as_optional_int, resolve_axis
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds
from nbtensor.core.spec import computing_dtype
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.shape.reshaping import view_as
from nbtensor.operators.shape.slicing import along, place, take_region


def _running_totals(x: Tensor, axis: int) -> Tensor:
    """Each round doubles the number of terms in every total, so rounding errors grow with the logarithm of the size."""
    size, reach = x.shape[axis], 1
    while reach < size:
        earlier = take_region(x, along(x.shape, axis, range(size - reach)))
        x = x + place(earlier, along(x.shape, axis, range(reach, size)), x.shape)
        reach *= 2
    return x


class _Cumsum(Op):
    name = "_np_cumsum"
    input_names = ("a",)
    axis: int | None
    dtype: DType | None

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        if self.axis is not None:
            inputs[0] = unify(inputs[0], outputs[0])

    def infer_dtype(self, x: DType) -> DType:
        dtype = self.dtype or x
        return INT64 if dtype.kind == "b" else dtype

    def expand(self, x: Tensor) -> Tensor:
        dtype = self.infer_dtype(x._spec.dtype)
        x = view_as(x, (x.size,)) if self.axis is None else x
        terms = x.astype(computing_dtype(dtype), copy=False)
        return _running_totals(terms, resolve_axis(self.axis or 0, x.ndim)).astype(dtype, copy=False)


@builds("_np_cumsum", "cumsum")
def cumsum(a: T = OMITTED, axis: int | None = None, dtype: DTypeLike = None, **common: Unpack[Common]) -> T:
    """The running totals along `axis`, by default of the flattened array. Bools are counted in int64."""
    op = _Cumsum(axis=as_optional_int(axis, "axis"), dtype=None if dtype is None else as_dtype(dtype))
    return apply1(op, a, common)
