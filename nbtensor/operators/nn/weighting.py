"""Weights under which 0 means "leave this out", even where the number is NaN or infinite.

Arrays get one kernel. Graphs that may be saved get the same result from operators that MXNet has.
"""

from typing import Any

from nbtensor.core.array import Array, T
from nbtensor.core.dispatch import apply2
from nbtensor.core.modes import local
from nbtensor.operators.elementwise.binary import LOGICAL_OR, MUL, Binary
from nbtensor.operators.lookup.indexing import where
from nbtensor.operators.shape.creation import zeros_like
from nbtensor_ops import fused_formulas

_WEIGHTED = Binary(
    name="_weighted",
    formula=fused_formulas.weighted,
    slopes=(lambda s, g, x, weight: weighted(g, weight), lambda s, g, x, weight: weighted(x, g)),
    zero_if=("both", "left", "right"),
    broadcasts=True,
)
# What reaches a replaced number has been multiplied by its weight of 0, so the gradient needs no mask.
_SPARED = Binary(
    name="_spared",
    formula=fused_formulas.spared,
    slopes=(lambda s, g, x, weight: g, None),
    zero_if=("left",),
    broadcasts=True,
)


def _may_be_saved(x: object) -> bool:
    return not isinstance(x, Array) or getattr(local.mode.builder, "keeps_composites", False)


def _where_it_counts(x: Any, weight: T, values: T) -> T:
    is_finite = x - x == 0
    return where(apply2(LOGICAL_OR, is_finite, weight), values, zeros_like(values))


def weighted(x: T, weight: T) -> T:
    """`x * weight` with broadcasting, and 0 wherever the weight is."""
    return _where_it_counts(x, weight, apply2(MUL, x, weight)) if _may_be_saved(x) else apply2(_WEIGHTED, x, weight)


def spared(x: T, weight: T) -> T:
    """An input of a weighted loss, with 0 for each NaN or infinity of weight 0, which would spoil the gradient.

    Finite numbers stay, since the gradient for a weight of 0 depends on them.
    """
    return _where_it_counts(x, weight, x) if _may_be_saved(x) else apply2(_SPARED, x, weight)
