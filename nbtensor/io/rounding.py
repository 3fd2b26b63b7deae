"""The warning that float32, the iterators' default dtype, changes a whole number, which may be an id."""

import warnings

import numpy as np

from nbtensor.core.arguments import FLOAT32, DType, DTypeLike, as_dtype
from nbtensor.core.errors import FormatError, user_frame
from nbtensor.ndarray.conversion import rounded_integer
from nbtensor_ops.backend import HostArray

_ALL_EXACT = 2.0**24
_BEYOND_IDS = 2.0**64


def _has_large(values: HostArray) -> bool:
    return bool(values.size) and max(np.fmax.reduce(values, None), -np.fmin.reduce(values, None)) >= _ALL_EXACT


def _rounded_whole_number(values: HostArray) -> int | None:
    if values.dtype.kind != "f":
        return rounded_integer(values, FLOAT32)
    if values.itemsize <= FLOAT32.itemsize or not _has_large(values):
        return None
    whole = values[(np.abs(values) < _BEYOND_IDS) & (values == np.trunc(values))]
    rounded = whole[whole.astype(FLOAT32) != whole]
    return int(rounded[0]) if rounded.size else None


def warn_of_rounding(values: HostArray, source: str, advice: str) -> bool:
    """Warn, at the user's line, if float32 changes a whole number of `values`. Returns whether it does."""
    number = _rounded_whole_number(values)
    if number is not None:
        problem = f"the default dtype float32 rounds the integer {number} in {source}; {advice}"
        warnings.warn(problem, stacklevel=user_frame()[2])
    return number is not None


class Rounding:
    """Takes a reader's float64 numbers to its dtype. If that is the default, the first loss gives a warning."""

    def __init__(self, dtype: DTypeLike, advice: str) -> None:
        self.dtype: DType = as_dtype(dtype)
        self._advice, self._must_warn = advice, dtype is None

    def __call__(self, values: HostArray, source: str) -> HostArray:
        try:
            with np.errstate(over="raise"):
                rounded = values.astype(self.dtype, copy=False)
        except FloatingPointError:
            number = max(values[np.isfinite(values)], key=abs)
            raise FormatError(
                f"{source} holds {number}, which is too large for {self.dtype}; pass a wider dtype"
            ) from None
        if self._must_warn and _has_large(rounded):  # the narrow copy is the quicker one to scan
            self._must_warn = not warn_of_rounding(values, source, self._advice)
        return rounded
