"""Specs: all that is known of an array before its values are."""

import math
from collections.abc import Sequence

from nbtensor.core.arguments import FLOAT16, FLOAT32, DType, Shape
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument

DENSE, CSR, ROW_SPARSE = STYPES = ("default", "csr", "row_sparse")

_MAX_INTERNED = 8192


class Spec:
    """A shape, a dtype, a storage type and a context. Make one with `spec_of`.

    Specs hash by identity, which makes plan lookups cheap. The table that interns them is
    bounded, so equal specs are nearly always, but not surely, the same object.
    """

    __slots__ = ("ctx", "dtype", "ndim", "shape", "size", "stype")

    def __init__(self, shape: Shape, dtype: DType, stype: str, ctx: Context) -> None:
        self.shape, self.dtype, self.stype, self.ctx = shape, dtype, stype, ctx
        self.ndim, self.size = len(shape), math.prod(shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)} {self.stype}"

    def stored_as(self, stype: str) -> "Spec":
        """This spec with another storage type."""
        return spec_of(self.shape, self.dtype, stype, self.ctx)


_interned: dict[tuple[Shape, DType, str, Context], Spec] = {}


def spec_of(shape: Shape, dtype: DType, stype: str, ctx: Context) -> Spec:
    """The interned spec with these fields."""
    key = shape, dtype, stype, ctx
    spec = _interned.get(key)
    if spec is None:
        if stype not in STYPES:
            raise InvalidArgument(f"the storage type must be one of {', '.join(STYPES)}, not {stype!r}")
        if (stype == CSR and len(shape) != 2) or (stype == ROW_SPARSE and not shape):
            raise InvalidArgument(f"a {stype} array cannot have shape {shape}")
        if not all(0 <= size < 2**63 for size in shape):
            raise InvalidArgument(f"sizes must be from 0 to 2**63 - 1, but the shape is {shape}")
        if len(_interned) >= _MAX_INTERNED:
            _interned.clear()
        spec = _interned[key] = Spec(*key)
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
