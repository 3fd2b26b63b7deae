"""Symbols for constant arrays. Unlike those of `nd`, they get their device when they are bound."""

from typing import Any

from nbtensor.core.arguments import DTypeLike, ShapeLike
from nbtensor.operators.shape import creation
from nbtensor.symbol.attributes import partial_shape
from nbtensor.symbol.building import SymbolMaker
from nbtensor.symbol.symbol import Symbol


def _make(function: Any, hint: str, *args: Any, **kwargs: Any) -> Symbol:
    return SymbolMaker(hint).call(function, args, kwargs)


def zeros(shape: ShapeLike, dtype: DTypeLike = None, **kwargs: Any) -> Symbol:
    """Zeros, by default float32. A size of 0 is inferred from the operators that use them."""
    return _make(creation.zeros, "_zeros", partial_shape(shape, "shape") or (), dtype=dtype, **kwargs)


def ones(shape: ShapeLike, dtype: DTypeLike = None, **kwargs: Any) -> Symbol:
    """Ones. See `zeros`."""
    return _make(creation.ones, "_ones", partial_shape(shape, "shape") or (), dtype=dtype, **kwargs)


def full(shape: ShapeLike, val: float, dtype: DTypeLike = None, **kwargs: Any) -> Symbol:
    """An array that holds `val` throughout. See `zeros`."""
    return _make(creation.full, "_full", partial_shape(shape, "shape") or (), val, dtype=dtype, **kwargs)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    repeat: int = 1,
    infer_range: bool = False,
    name: str | None = None,
    dtype: DTypeLike = None,
    **kwargs: Any,
) -> Symbol:
    """The numbers from `start` (or 0) up to but not including `stop`, each `repeat` times."""
    return _make(creation.arange, "_arange", start, stop, step, repeat, infer_range, name=name, dtype=dtype, **kwargs)


def eye(N: int, M: int = 0, k: int = 0, dtype: DTypeLike = None, **kwargs: Any) -> Symbol:
    """An `N` by `M` (by default `N`) matrix with ones on the diagonal `k` places above the main one."""
    return _make(creation.eye, "_eye", N, M, k, dtype=dtype, **kwargs)


def linspace(
    start: float,
    stop: float,
    num: int,
    endpoint: bool = True,
    name: str | None = None,
    dtype: DTypeLike = None,
    **kwargs: Any,
) -> Symbol:
    """`num` evenly spaced numbers from `start` to `stop`, which counts only with `endpoint`."""
    return _make(creation.linspace, "_linspace", start, stop, num, endpoint, name=name, dtype=dtype, **kwargs)
