"""Casting to a dtype that other inputs decide, which is how a graph of symbols follows the dtypes that it is given."""

from typing import Any, Unpack

from nbtensor.core.arguments import FLOAT64, DType, as_bool
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.op import Common, Op, PartialShape, builds
from nbtensor.operators.elementwise.binary import count_inputs
from nbtensor.operators.elementwise.pointwise import unify


def numbered_outputs(count: int) -> tuple[str, ...]:
    """MXNet's names for the outputs of an operator that has any number."""
    return ("output",) if count == 1 else tuple(f"output{index}" for index in range(count))


class _Multicast(Op):
    name = "amp_multicast"
    input_names = ()
    expands_sparse = True
    num_outputs: int
    cast_narrow: bool

    def output_names(self) -> tuple[str, ...]:
        return numbered_outputs(self.num_outputs)

    def infer_dtype(self, *inputs: DType) -> DType | list[DType]:
        floats = sorted((dtype for dtype in inputs if dtype.kind == "f"), key=lambda dtype: dtype.itemsize)
        if not floats:
            return list(inputs)
        if self.cast_narrow:
            return floats[0]
        return floats[-1] if inputs[0].kind == "f" else FLOAT64

    def complete_dtypes(self, inputs: list[DType | None]) -> None:
        """An open input, such as a label, follows the first."""
        if not self.cast_narrow and inputs[0] is not None:
            inputs[:] = [dtype or inputs[0] for dtype in inputs]

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        inputs[:] = outputs[:] = list(map(unify, inputs, outputs))

    def expand(self, *inputs: Tensor) -> list[Tensor]:
        dtype = self.infer_dtype(*[x._spec.dtype for x in inputs])
        return list(inputs) if isinstance(dtype, list) else [x.astype(dtype, copy=False) for x in inputs]


@builds("amp_multicast")
def multicast(*data: T, num_outputs: int | None = None, cast_narrow: bool = False, **common: Unpack[Common]) -> Any:
    """Each input in the widest floating-point dtype among them, or with `cast_narrow` in the narrowest.

    Integers stay as they are only if no input has floats. The widest is float64 if the first input holds integers.
    """
    count = count_inputs("amp_multicast", data, num_outputs)
    return apply(_Multicast(num_outputs=count, cast_narrow=as_bool(cast_narrow, "cast_narrow")), data, common)
