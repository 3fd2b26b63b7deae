"""How kernels declare their arguments and helpers. Imports no Numba: `compiler` gives it meaning.

A buffer is C-contiguous. It has `shape`, `size` and `len`, and takes one index per axis or a
single flat index; negative indices do not wrap. An array with surplus axes folds them into the
last. float16 and bfloat16 elements are read as float32. A write rounds to the nearest float16, but
cuts a number off to bfloat16, so a kernel first applies one of the formulas in `rounding`.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Argument(NamedTuple):
    """A run-time argument: a buffer, or at rank 0 a scalar.

    No dtype means the variant's, and `working` and `computing` mean what `dtypes` makes of that.
    """

    dtype: str | None
    rank: int
    writes: bool = False


Flat = Annotated[Any, Argument(None, 1)]
FlatOut = Annotated[Any, Argument(None, 1, writes=True)]
Rows = Annotated[Any, Argument(None, 2)]
RowsOut = Annotated[Any, Argument(None, 2, writes=True)]
Cube = Annotated[Any, Argument(None, 3)]
CubeOut = Annotated[Any, Argument(None, 3, writes=True)]
Ids = Annotated[Any, Argument("int64", 1)]
IdsOut = Annotated[Any, Argument("int64", 1, writes=True)]
IdRows = Annotated[Any, Argument("int64", 2)]
IdRowsOut = Annotated[Any, Argument("int64", 2, writes=True)]
# What goes with a table of the variant's dtype: the numbers taken from it, its gradient and their factors.
WorkingFlat = Annotated[Any, Argument("working", 1)]
WorkingFlatOut = Annotated[Any, Argument("working", 1, writes=True)]
WorkingRows = Annotated[Any, Argument("working", 2)]
WorkingRowsOut = Annotated[Any, Argument("working", 2, writes=True)]
WideFlatOut = Annotated[Any, Argument("computing", 1, writes=True)]
WideRowsOut = Annotated[Any, Argument("computing", 2, writes=True)]
# A Python float that arrives in the type that the variant computes in.
Real = Annotated[Any, Argument(None, 0)]

# Fixed at compile time: these are part of a variant's key and are not passed at launch.
Formula = Annotated[Callable[..., Any], "static"]
Constant = Annotated[int, "static"]

# A scalar or a vector of scalars: formulas serve both.
Number = Any

INLINE_FUNCTIONS: list[Callable[..., Any]] = []


def inline(function: Function) -> Function:
    """Mark a plain function as callable from kernels."""
    INLINE_FUNCTIONS.append(function)
    return function
