"""Checks that turn what users pass into the canonical, hashable attributes of operators."""

import contextlib
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor_ops.dtypes import bfloat16, dtype_named, is_bfloat16

Shape = tuple[int, ...]
DType = np.dtype[Any]
ShapeLike = int | Sequence[int]
Axes = int | Sequence[int] | None
DTypeLike = str | type | DType | None

FLOAT16, FLOAT32, FLOAT64, INT32, INT64, BOOL = map(np.dtype, ("f2", "f4", "f8", "i4", "i8", "?"))
_INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
# bfloat16 joins them when it is first named.
DTYPES: dict[DType, DType] = {dtype: dtype for dtype in (FLOAT16, FLOAT32, FLOAT64, BOOL, *_INTEGERS)}
MAX_RANK = 32


def as_dtype(dtype: DTypeLike, default: DType = FLOAT32) -> DType:
    """The supported NumPy dtype that `dtype` names."""
    try:
        return default if dtype is None else DTYPES[np.dtype(dtype)]
    except (KeyError, TypeError):
        with contextlib.suppress(TypeError):
            if is_bfloat16(dtype_named(dtype)):
                return DTYPES.setdefault(bfloat16(), bfloat16())
        raise WrongType(
            f"unsupported dtype {dtype!r}: use float16, float32, float64, bfloat16, an integer type or bool"
        ) from None


def is_float(dtype: DType) -> bool:
    """Whether `dtype` is a floating-point one. NumPy's `kind` does not say so of bfloat16."""
    return dtype.kind == "f" or is_bfloat16(dtype)


def as_int(value: Any, what: str) -> int:
    """A whole number."""
    try:
        return operator.index(value)
    except TypeError:
        if isinstance(value, float | np.floating) and float(value).is_integer():
            return int(value)
        raise WrongType(f"{what} must be an integer, not {value!r}") from None


def as_optional_int(value: Any, what: str) -> int | None:
    """A whole number or None."""
    return None if value is None else as_int(value, what)


def as_float(value: Any, what: str) -> float:
    """A real number."""
    if type(value) is not float and not isinstance(value, numbers.Real | np.bool_):
        raise WrongType(f"{what} must be a number, not {value!r}")
    return float(value)


def as_number(value: Any, what: str) -> float:
    """A real number that stays an exact `int` if it is one."""
    return int(value) if isinstance(value, numbers.Integral) else as_float(value, what)


def as_bool(value: Any, what: str) -> bool:
    """A flag. MXNet programs also pass 0, 1 and their spellings as text."""
    if type(value) is bool:
        return value
    if isinstance(value, str):
        value = {"true": True, "false": False, "1": True, "0": False}.get(value.lower(), value)
    if not isinstance(value, int | np.integer | np.bool_):
        raise WrongType(f"{what} must be True or False, not {value!r}")
    return bool(value)


def as_items(values: Any) -> Sequence[Any]:
    """A sequence as it is, and anything else as a sequence of one."""
    return list(values) if isinstance(values, tuple | list | range) or getattr(values, "shape", None) else [values]


def as_ints(values: Any, what: str) -> tuple[int, ...]:
    """A tuple of whole numbers, from one, several or None."""
    return () if values is None else tuple([as_int(value, what) for value in as_items(values)])


def as_shape(shape: Any, what: str = "shape") -> Shape:
    """A tuple of sizes."""
    sizes = as_ints(shape, what)
    if shape is None or len(sizes) > MAX_RANK or any(not 0 <= size < 2**63 for size in sizes):
        raise InvalidArgument(f"{what} must be at most {MAX_RANK} sizes from 0 to 2**63 - 1, not {shape!r}")
    return sizes


def as_choice(value: Any, what: str, choices: Sequence[Any]) -> Any:
    """One of `choices`."""
    if value not in choices:
        raise InvalidArgument(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def resolve_axis(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise InvalidArgument(f"axis {axis} is out of range for a shape with {rank} axes")
    return axis % rank


def resolve_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given."""
    resolved = tuple([resolve_axis(axis, rank) for axis in axes])
    if len(set(resolved)) < len(resolved):
        raise InvalidArgument(f"axes {tuple(axes)} name an axis twice")
    return resolved


def fit_number(value: float, dtype: DType) -> float:
    """A number as an array of `dtype` can hold it. Integer types cut off fractions, as in MXNet."""
    if dtype.kind not in "iu":
        return value
    if not np.iinfo(dtype).min - 1 < value < np.iinfo(dtype).max + 1:
        raise InvalidArgument(f"the number {value} does not fit in {dtype}")
    return int(value)
