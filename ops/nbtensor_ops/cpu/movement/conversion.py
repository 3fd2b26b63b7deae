"""Conversions between dtypes, which find the numbers that do not fit in the same pass."""

import functools
from typing import Annotated, Any

import numpy as np

from nbtensor_ops.backend import DType, HostArray
from nbtensor_ops.cpu.movement.runs import GRAIN, copy_all
from nbtensor_ops.dtypes import BFLOAT16, FLOAT16, is_bfloat16
from nbtensor_ops.kernel import FLOAT32, FLOAT64, Kernel, kernel
from nbtensor_ops.language import Argument, Flat, FlatOut, Formula, Number, WorkingFlat, WorkingFlatOut, inline
from nbtensor_ops.rounding import nearest_bfloat16
from nbtensor_ops.routines import Stage
from nbtensor_ops.simd import LANES, convert, first_lanes, lane_bits, load, reinterpret, store

_ALL_LANES = 2**LANES - 1
_LOST_BITS = 2**29 - 1  # those of a float64 that a float32 lacks
_USUAL_PAIRS = [
    *[("float32", other) for other in ("float16", "float64", "int64", "int32", "uint8")],
    *[("float64", "float16"), ("float64", "int64"), ("int32", "int64")],
]
# Compiling takes longer than NumPy does for very many arrays below this size.
_WORTH_COMPILING = 2**16


@inline
def _directly(out: Any, numbers: Number) -> Number:
    return convert(out, numbers)


@inline
def _through_int32(out: Any, numbers: Number) -> Number:
    """Only AVX-512 converts between vectors of floats and of 64-bit integers, and most numbers need fewer bits."""
    if lane_bits((numbers > -(2**31)) & (numbers < 2**31)) == _ALL_LANES:
        return convert(out, convert(np.int32(0), numbers))
    return convert(out, numbers)


@inline
def _rounded_to_odd(out: Any, numbers: Number) -> Number:
    """float64 as a float32 whose last bit says whether any were lost, so that float16 is in effect rounded once."""
    bits = reinterpret(np.int64(0), numbers)
    sticky = (bits | ((bits & _LOST_BITS) + _LOST_BITS)) & ~_LOST_BITS
    return convert(out, reinterpret(numbers, sticky))


def _route(source: DType, target: DType) -> Formula:
    if (source, target) == (FLOAT64, FLOAT16):
        return _rounded_to_odd
    has_float = "f" in (source.kind, target.kind)
    return _through_int32 if has_float and "int64" in (source.name, target.name) else _directly


def _fitting(source: DType, target: DType) -> tuple[Any, Any] | None:
    """The least and the greatest number of `source` that fit in `target`. None if nothing needs a check."""
    if target.kind == "f" or np.can_cast(source, target):
        return None
    low, high = np.iinfo(target).min, np.iinfo(target).max
    if source.kind != "f":
        return source.type(max(low, np.iinfo(source).min)), source.type(min(high, np.iinfo(source).max))
    real = (FLOAT64 if source == FLOAT64 else FLOAT32).type
    # Fractions are cut off, so all that lies between `low - 1` and `high + 1` fits. The first may round to `low`.
    return min(real(low), np.nextafter(real(low - 1), real(0))), np.nextafter(real(high + 1), real(0))


@functools.cache
def _converter(source: DType, target: DType) -> tuple[Kernel, tuple[DType, Formula]]:
    """The kernel for two dtypes, and the key of its one variant. It returns 1 if a number does not fit."""
    bounds = _fitting(source, target)
    is_checked, (low, high) = bounds is not None, bounds or (0, 0)

    def function(lo: int, hi: int, x: Any, out: Any, route: Formula) -> int:
        fitting, whole = first_lanes(LANES), hi - (hi - lo) % LANES
        for i in range(lo, whole, LANES):
            numbers = load(x, i, LANES)
            fitting &= (numbers >= low) & (numbers <= high)
            store(out, i, LANES, route(out, numbers))
        numbers = load(x, whole, hi - whole)
        store(out, whole, hi - whole, route(out, numbers))
        return int(is_checked and lane_bits(fitting & (numbers >= low) & (numbers <= high)) != _ALL_LANES)

    function.__name__ = function.__qualname__ = f"_{source.name}_to_{target.name}"
    function.__annotations__["x"] = Annotated[Any, Argument(source.name, 1)]
    function.__annotations__["out"] = Annotated[Any, Argument(target.name, 1, writes=True)]
    key = source, _route(source, target)
    return Kernel(function, [key] if {source.name, target.name} in map(set, _USUAL_PAIRS) else []), key


_PREBUILT = {
    (np.dtype(source), np.dtype(target)): _converter(np.dtype(source), np.dtype(target))
    for pair in _USUAL_PAIRS
    for source, target in (pair, pair[::-1])
}


@kernel([BFLOAT16])
def _from_bfloat16(lo: int, hi: int, x: Flat, out: WorkingFlatOut) -> None:
    for i in range(lo, hi):
        out[i] = x[i]


@kernel([BFLOAT16])
def _to_bfloat16(lo: int, hi: int, x: WorkingFlat, out: FlatOut) -> None:
    for i in range(lo, hi, LANES):
        store(out, i, hi - i, nearest_bfloat16(load(x, i, hi - i)))


def _prebuilt(source: DType, target: DType) -> tuple[Kernel, Any] | None:
    if found := _PREBUILT.get((source, target)):
        return found
    if is_bfloat16(source) and target == FLOAT32:
        return _from_bfloat16, source
    return (_to_bfloat16, target) if is_bfloat16(target) and source == FLOAT32 else None


def _is_number(dtype: DType) -> bool:
    return dtype.kind in "fiu" and dtype.isnative and dtype.itemsize <= 8 and not is_bfloat16(dtype)


def convert_all(x: HostArray, out: HostArray) -> bool | None:
    """Write any NumPy array to a buffer of another dtype, and say whether its numbers fit. None: no kernel has run."""
    found = _prebuilt(x.dtype, out.dtype)
    if found is None and x.size >= _WORTH_COMPILING and _is_number(x.dtype) and _is_number(out.dtype):
        found = _converter(x.dtype, out.dtype)
    if found is None or not (x.flags.c_contiguous and x.flags.aligned):
        return None
    return not found[0][found[1]](x.size, GRAIN, x, out)


def can_convert(source: DType, target: DType) -> bool:
    """Whether `convert_into` takes these dtypes."""
    return source == target or _prebuilt(source, target) is not None


def convert_into(recording: Stage, out: Any, x: Any) -> None:
    """Record a copy in the dtype of `out`, which fails if a number does not fit an integer dtype."""
    if found := _prebuilt(x.dtype, out.dtype):
        recording.launch(found[0][found[1]], x.size, GRAIN, x, out, may_fail=out.dtype.kind in "iu")
    else:
        copy_all(x, out, recording)
