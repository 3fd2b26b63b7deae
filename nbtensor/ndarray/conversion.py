"""Bringing numbers from Python, NumPy and pandas into arrays."""

import warnings
from typing import Any

import numpy as np

from nbtensor.core.arguments import FLOAT16, FLOAT32, DType, as_dtype, fit_number
from nbtensor.core.array import Array, Tensor, adopt
from nbtensor.core.context import Context, backend_of
from nbtensor.core.errors import InvalidArgument, WrongType, user_frame, warn_of_rounded_integer
from nbtensor.core.modes import local
from nbtensor_ops.backend import HostArray
from nbtensor_ops.dtypes import is_bfloat16


def is_pandas(source: Any) -> bool:
    """Whether `source` is a pandas frame, column, index or array. It does not import pandas."""
    return type(source).__module__.startswith("pandas") or hasattr(source, "iloc")


def _from_pandas(source: Any, what: str) -> HostArray:
    """The numbers of a frame or column, with NaN for a missing one. NumPy would make objects of nullable types."""
    if getattr(source, "ndim", 0) == 2 and source.shape[1]:
        return np.stack([as_host(column, f"the column {name!r} of {what}") for name, column in source.items()], axis=1)
    if getattr(source, "ndim", 0) == 1 and source.dtype.kind in "fiub" and source.isna().any():
        return source.to_numpy(np.float64, na_value=np.nan)
    return np.asarray(source)


def as_host(source: Any, what: str = "the source") -> HostArray:
    """`source` as a NumPy array of real numbers, copied only if need be. A missing or masked number is NaN."""
    if type(source) is not np.ndarray and not isinstance(source, Array) and is_pandas(source):
        source = _from_pandas(source, what)
    elif type(source) is not np.ndarray and isinstance(source, np.ndarray) and np.ma.is_masked(source):
        source = np.where(np.ma.getmask(source), np.nan, as_host(np.ma.getdata(source), what))
    try:
        values = np.asarray(source)
        if values.dtype.kind == "O" and not any(item is None or isinstance(item, str | bytes) for item in values.flat):
            values = values.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgument(f"{what} is not a rectangular array of numbers: {error}") from None
    if values.dtype.kind not in "fiub" and not is_bfloat16(values.dtype):
        raise WrongType(f"{what} must hold real numbers, but is a {type(source).__name__} of {values.dtype}")
    return values


def holds_recorded(source: Any) -> bool:
    """Whether nested lists hold an array whose history would be lost if they were read as numbers."""
    if isinstance(source, list | tuple):
        return not {*map(type, source)} <= {int, float} and any(map(holds_recorded, source))
    return isinstance(source, Array) and source._entry is not None


def numbers_for(source: Any, dtype: DType | None, what: str = "the source") -> HostArray:
    """`as_host` for numbers that will get `dtype`. Lists may hold them as text, and large integers stay exact."""
    if not isinstance(source, list | tuple):
        return as_host(source, what)
    if local.mode.recording and holds_recorded(source):
        raise InvalidArgument(f"{what} is a list with recorded arrays in it, which would get no gradient; use nd.stack")
    wants_integers = dtype is not None and dtype.kind in "iu"
    try:
        values = as_host(source, what)
    except WrongType as refusal:
        try:
            values = np.array(source, str).astype(np.float64)
        except ValueError:
            raise refusal from None
    if wants_integers and values.dtype.kind == "f" and values.size and 2**53 <= np.abs(values).max() <= 2**64:
        # NumPy has chosen float64 for want of one integer type for them all.
        whole = [int(x) for x in np.array(source, object).flat]
        return np.array([fit_number(number, dtype or FLOAT32) for number in whole], dtype).reshape(values.shape)
    return values


def from_numpy(values: HostArray, ctx: Context, dtype: DType | None = None) -> Tensor:
    """A dense copy of `values`. Pickles call this, so its name and arguments are a stored format."""
    dtype = dtype or as_dtype(values.dtype.newbyteorder("="))
    check_integers_fit(values, dtype)
    if dtype == FLOAT16 != values.dtype:
        _warn_of_overflow(values)
    return adopt(backend_of(ctx).from_host(values, dtype), ctx)


def _warn_of_overflow(values: HostArray) -> None:
    with np.errstate(over="ignore"):
        lost = values[np.isinf(values.astype(FLOAT16)) & np.isfinite(values)]
    if lost.size:
        warnings.warn(f"the number {lost[0]} becomes infinite in float16", stacklevel=user_frame()[2])


def check_integers_fit(values: HostArray, dtype: DType) -> None:
    """Refuse numbers that an integer dtype would wrap around."""
    if dtype.kind in "iu" and values.size and not np.can_cast(values.dtype, dtype):
        for extreme in (values.min().item(), values.max().item()):
            if not np.iinfo(dtype).min - 1 < extreme < np.iinfo(dtype).max + 1:
                raise InvalidArgument(f"the number {extreme} does not fit in {dtype}")


def rounded_integer(values: HostArray, dtype: DType) -> int | None:
    """The first of some integers that a floating-point `dtype` would change, if there is one."""
    if values.dtype.kind not in "iu" or dtype.kind != "f" or not values.size:
        return None
    if max(-int(values.min()), int(values.max())) <= 2 ** (np.finfo(dtype).nmant + 1):
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        rounded = values[values.astype(dtype).astype(values.dtype) != values]
    return int(rounded[0]) if rounded.size else None


def default_dtype(values: HostArray) -> DType:
    """float32, with a warning if it would round an integer in `values`."""
    if (rounded := rounded_integer(values, FLOAT32)) is not None:
        warn_of_rounded_integer(rounded, str(values.dtype))
    return FLOAT32


def like(model: Array, source: Any) -> Tensor:
    """An array, a SciPy matrix or other numbers, in the dtype and on the context of `model`."""
    if not isinstance(source, Tensor):
        return from_numpy(numbers_for(source, model._spec.dtype, "the value"), model.ctx, model._spec.dtype)
    return source.astype(model.dtype, copy=False).as_in_context(model.ctx)
