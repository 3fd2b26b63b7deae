"""Composites that usually come down to one primitive. On small arrays, expanding them would cost more than it does."""

import functools
from collections.abc import Sequence
from typing import Any

from nbtensor.core.dispatch import Keywords, apply
from nbtensor.core.errors import MXNetError
from nbtensor.core.modes import local
from nbtensor.core.op import Op
from nbtensor.core.spec import DENSE, Spec
from nbtensor_ops.kernel import FLOATS


class Shortened(Op):
    """A composite that `apply_shortened` can replace by a primitive."""

    def primitive(self, *inputs: Any) -> Op | None:
        """An operator whose first output is this one's only one, for dense specs that are all float32 or float64."""
        raise NotImplementedError


@functools.lru_cache(1024)
def _primitive(op: Shortened, *specs: Spec | None) -> Op | None:
    first = specs[0]
    if not (first and first.dtype in FLOATS and all(x and x.stype == DENSE and x.dtype == first.dtype for x in specs)):
        return None
    try:
        return op.primitive(*specs) if all(x and x.ctx is first.ctx for x in specs) else None
    except MXNetError:  # the expansion reports it, under the composite's name
        return None


def apply_shortened(op: Any, inputs: Sequence[Any], common: Keywords) -> Any:
    """`apply`, for a `Shortened` operator that came from `cached_op`."""
    if common or local.mode.builder is not None:
        return apply(op, inputs, common)
    primitive = _primitive(op, *[getattr(x, "_spec", None) for x in inputs])
    if primitive is None:
        return apply(op, inputs)
    out = apply(primitive, inputs)
    return out[0] if type(out) is list else out
