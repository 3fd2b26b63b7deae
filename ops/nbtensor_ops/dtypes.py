"""The two 16-bit floats, or *halves*, which only store numbers. NumPy lacks bfloat16, so it is loaded on first use."""

import functools
from typing import Any

import numpy as np

FLOAT16, _FLOAT32 = np.dtype("float16"), np.dtype("float32")
# Stands for its dtype in a kernel's list of variants.
BFLOAT16 = "bfloat16"
HALVES: tuple[Any, ...] = (FLOAT16, BFLOAT16)


@functools.cache
def bfloat16() -> np.dtype[Any]:
    """The dtype that holds the upper half of a float32."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def dtype_named(dtype: Any) -> np.dtype[Any]:
    """`np.dtype`, which also knows the name of bfloat16."""
    return bfloat16() if isinstance(dtype, str) and dtype == BFLOAT16 else np.dtype(dtype)


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` is bfloat16, without loading that."""
    return dtype.type.__name__ == BFLOAT16


def is_half(dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` is float16 or bfloat16."""
    return dtype.itemsize == 2 and dtype.type.__name__ in ("float16", BFLOAT16)


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of what is looked up in a table of `dtype`, and of its gradient: its own, but float32 for bfloat16."""
    return _FLOAT32 if is_bfloat16(dtype) else dtype


def computing_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which arithmetic on `dtype` is done: its own, but float32 for a half."""
    return _FLOAT32 if is_half(dtype) else dtype
