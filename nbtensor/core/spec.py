"""Specs: all that is known of an array before its values are."""

import math
import weakref
from collections.abc import Sequence

from nbtensor.core.arguments import FLOAT16, FLOAT32, DType, Shape
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument

DENSE, CSR, ROW_SPARSE = STYPES = ("default", "csr", "row_sparse")

_MAX_INTERNED = 8192


class Spec:
    """A shape, a dtype, a storage type and a context. Make one with `spec_of`.

    Equal specs are one object, so they hash and compare by identity, which makes plan lookups cheap.
    `is_mask` marks the zeros and ones of a comparison, which as an index choose elements rather than name positions.
    """

    __slots__ = ("__weakref__", "ctx", "dtype", "is_mask", "ndim", "shape", "size", "stype")

    def __init__(self, shape: Shape, dtype: DType, stype: str, ctx: Context, is_mask: bool) -> None:
        self.shape, self.dtype, self.stype, self.ctx, self.is_mask = shape, dtype, stype, ctx, is_mask
        self.ndim, self.size = len(shape), math.prod(shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)} {self.stype}"

    def stored_as(self, stype: str) -> "Spec":
        """This spec with another storage type."""
        return spec_of(self.shape, self.dtype, stype, self.ctx, self.is_mask)

    def unmasked(self) -> "Spec":
        """This spec for ordinary numbers."""
        return spec_of(self.shape, self.dtype, self.stype, self.ctx) if self.is_mask else self


_Key = tuple[Shape, DType, str, Context, bool]
_interned: dict[_Key, Spec] = {}
# Those that the bounded table has let go of, for as long as anything else has them.
_retired: weakref.WeakValueDictionary[_Key, Spec] = weakref.WeakValueDictionary()


def spec_of(shape: Shape, dtype: DType, stype: str, ctx: Context, is_mask: bool = False) -> Spec:
    """The interned spec with these fields."""
    key = shape, dtype, stype, ctx, is_mask
    spec = _interned.get(key)
    if spec is None:
        if stype not in STYPES:
            raise InvalidArgument(f"the storage type must be one of {', '.join(STYPES)}, not {stype!r}")
        if (stype == CSR and len(shape) != 2) or (stype == ROW_SPARSE and not shape):
            raise InvalidArgument(f"a {stype} array cannot have shape {shape}")
        if not all(0 <= size < 2**63 for size in shape):
            raise InvalidArgument(f"sizes must be from 0 to 2**63 - 1, but the shape is {shape}")
        if len(_interned) >= _MAX_INTERNED:
            _retired.update(_interned.copy())
            _interned.clear()
        spec = _interned.setdefault(key, _retired.get(key) or Spec(*key))
    return spec


def one_dtype(dtypes: Sequence[DType]) -> DType:
    """The dtype that several inputs share. Nothing is promoted."""
    first = dtypes[0]
    for dtype in dtypes:
        if dtype != first:
            names = " and ".join(dict.fromkeys(dtype.name for dtype in dtypes))
            raise InvalidArgument(f"the inputs must have one dtype, but have {names}; cast them with astype")
    return first


def require_float(dtype: DType) -> DType:
    """`dtype`, which must be a floating-point one."""
    if dtype.kind != "f":
        raise InvalidArgument(f"needs a floating-point dtype, not {dtype}")
    return dtype


def computing_dtype(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done: float16 is only a way to store numbers."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def common_shape(specs: Sequence[Spec]) -> Shape:
    """The one shape of several inputs."""
    if any(spec.shape != specs[0].shape for spec in specs):
        shapes = " and ".join(dict.fromkeys(str(spec.shape) for spec in specs))
        raise InvalidArgument(f"the inputs must have one shape, but have {shapes}")
    return specs[0].shape


def expect_shape(spec: Spec, shape: Shape, what: str) -> None:
    """Check the shape of the input called `what`."""
    if spec.shape != shape:
        raise InvalidArgument(f"{what} must have shape {shape}, not {spec.shape}")
