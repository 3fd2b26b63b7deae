"""Turning a user's ids into positions, and refusing those that name no row or may name the wrong one."""

from typing import Any

import numpy as np

from nbtensor.core.arguments import FLOAT16, FLOAT32, FLOAT64, DType
from nbtensor.core.context import Backend
from nbtensor.core.errors import InvalidArgument, OutOfRange
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer, HostArray

# From these on, a float stands for more than one whole number.
_FIRST_AMBIGUOUS = {dtype: 2 ** (np.finfo(dtype).nmant + 1) for dtype in (FLOAT16, FLOAT32, FLOAT64)}


def first_ambiguous(dtype: DType) -> Any:
    """The first whole number that ids of `dtype` cannot tell from the next: infinite for integers."""
    return _FIRST_AMBIGUOUS.get(dtype, np.inf)


def _rounded(value: float, position: int, dtype: DType, caller: str) -> InvalidArgument:
    return InvalidArgument(
        f"{caller}: the number {float(value):.0f} at position {position} may have been rounded, since {dtype} cannot "
        f"tell whole numbers from {_FIRST_AMBIGUOUS[dtype]} on apart; make the array with dtype='int64'"
    )


def refuse_rounded_on_host(ids: HostArray, limit: int, caller: str) -> None:
    """`refuse_rounded` for a NumPy array."""
    first = _FIRST_AMBIGUOUS.get(ids.dtype)
    if first is not None and limit > first and (found := np.flatnonzero(np.isfinite(ids) & (abs(ids) >= first))).size:
        raise _rounded(ids.flat[found[0]], int(found[0]), ids.dtype, caller)


def refuse_rounded(backend: Backend, ids: Buffer, limit: float, caller: str) -> None:
    """Raise if a float among `ids` is too large to be exact, where numbers below `limit` must be told apart.

    NaN and infinities are left to the check of the range.
    """
    first = _FIRST_AMBIGUOUS.get(ids.dtype)
    if first is not None and limit > first:
        bad = backend.resolve_ids(backend.unary(formulas.absolute, ids), first, "raise")[1]
        if bad is not None and np.isfinite(value := backend.to_host(ids).flat[bad]):
            raise _rounded(value, bad, ids.dtype, caller)


def _below_2_to_63(backend: Backend, ids: Buffer, limit: int, mode: str) -> Buffer:
    """uint64 ids that mean the same in `mode`, and that do not turn negative as int64."""
    formula = formulas.modulo if mode == "wrap" else formulas.minimum
    return backend.binary(formula, ids, backend.scalar(limit, ids.dtype))


def positions_of(backend: Backend, ids: Buffer, limit: int, mode: str, caller: str, known: bool = False) -> Buffer:
    """Checked int64 positions for `ids`, in one of the backend's `ID_MODES`. Every index from a user passes here.

    Ids are `known` in a gradient, where the forward pass has checked them.
    """
    numbers, kind = ids, ids.dtype.kind
    if kind == "f" and not known:
        refuse_rounded(backend, ids, np.inf if mode == "wrap" else limit, caller)
    elif kind == "u" and ids.dtype.itemsize == 8:
        numbers = _below_2_to_63(backend, ids, limit, mode)
    positions, bad = (backend.resolve_known_ids if known else backend.resolve_ids)(numbers, limit, mode)
    if bad is not None:
        value = backend.to_host(ids).flat[bad]
        problem = "is NaN" if value != value else f"is {value}, which is out of range for an axis of size {limit}"
        raise OutOfRange(f"{caller}: the index at position {bad} {problem}")
    return positions
