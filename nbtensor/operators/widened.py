"""Composite operators whose steps are too coarse in float16."""

from typing import Any

from nbtensor.core.arguments import DType
from nbtensor.core.array import Tensor
from nbtensor.core.op import Op
from nbtensor.core.spec import computing_dtype


class Widened(Op):
    """A composite of floats that computes in a wider dtype, and rounds its results and gradients once."""

    float_only = True

    def wide_dtype(self, dtype: DType) -> DType:
        """The dtype to compute in, for inputs of `dtype`."""
        return computing_dtype(dtype)

    def compute(self, *inputs: Any) -> Tensor | list[Tensor]:
        """The outputs, from inputs in the wide dtype."""
        raise NotImplementedError

    def expand(self, *inputs: Tensor) -> list[Tensor]:
        dtype = inputs[0]._spec.dtype
        wide = self.wide_dtype(dtype)
        result = self.compute(*[x if at in self.free_inputs else x.astype(wide, False) for at, x in enumerate(inputs)])
        return [out.astype(dtype, False) for out in (result if isinstance(result, list) else [result])]
