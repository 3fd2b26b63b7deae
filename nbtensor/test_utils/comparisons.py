"""Comparing arrays, and expecting errors."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor import ndarray as nd
from nbtensor.core.spec import DENSE
from nbtensor.core.writes import shares_memory
from nbtensor_ops.backend import HostArray

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

# The default relative and absolute tolerances for floats of each size.
_TOLERANCES = {2: (1e-2, 1e-1), 4: (1e-4, 1e-3), 8: (1e-5, 1e-20)}


def same(a: ArrayLike, b: ArrayLike) -> bool:
    """Whether two arrays have one shape and equal elements."""
    return np.array_equal(a, b)


def _tolerances(a: HostArray, b: HostArray, rtol: float | None, atol: float | None) -> dict[str, Any]:
    sizes = [x.dtype.itemsize for x in (a, b) if x.dtype.kind == "f"]
    defaults = _TOLERANCES[min(sizes)] if sizes else (0, 0)
    return {"rtol": defaults[0] if rtol is None else rtol, "atol": defaults[1] if atol is None else atol}


def almost_equal(
    a: ArrayLike, b: ArrayLike, rtol: float | None = None, atol: float | None = None, equal_nan: bool = False
) -> bool:
    """Whether `abs(a - b) <= atol + rtol * abs(b)` throughout. The defaults suit the narrower dtype."""
    a, b = np.asarray(a), np.asarray(b)
    return bool(np.allclose(a, b, equal_nan=equal_nan, **_tolerances(a, b, rtol, atol)))


def assert_almost_equal(
    a: ArrayLike,
    b: ArrayLike,
    rtol: float | None = None,
    atol: float | None = None,
    names: tuple[str, str] = ("a", "b"),
    equal_nan: bool = False,
) -> None:
    """Raise an AssertionError that shows the differences unless `almost_equal` holds."""
    a, b = np.broadcast_arrays(np.asarray(a), np.asarray(b))
    message = f"{names[0]} and {names[1]} differ"
    np.testing.assert_allclose(a, b, equal_nan=equal_nan, err_msg=message, **_tolerances(a, b, rtol, atol))


def assert_allclose(a: ArrayLike, b: ArrayLike, rtol: float = 1e-7, atol: float = 0, equal_nan: bool = True) -> None:
    """`assert_almost_equal` with NumPy's defaults."""
    assert_almost_equal(a, b, rtol, atol, equal_nan=equal_nan)


def _start(array: nd.NDArray) -> int:
    data: Any = array._data
    return int(data.ctypes.data if isinstance(data, np.ndarray) else data.address)


def same_array(array1: nd.NDArray, array2: nd.NDArray) -> bool:
    """Whether two NDArrays have one shape and the very same memory, so that a write to either shows in both."""
    if array1.shape != array2.shape or not shares_memory(array1, array2):
        return False
    return array1.stype != DENSE or _start(array1) == _start(array2)


def assert_exception(f: Callable[..., object], exception_type: type[BaseException], *args: Any, **kwargs: Any) -> None:
    """Assert that `f(*args, **kwargs)` raises an `exception_type`. Any other exception passes through."""
    try:
        f(*args, **kwargs)
    except exception_type:
        return
    raise AssertionError(f"{f!r} did not raise {exception_type}")
