"""Specs: all that is known of an array before its values are."""

import math
import weakref
from collections.abc import Sequence

from nbtensor.core.arguments import DType, Shape
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument
from nbtensor_ops.dtypes import computing_dtype as computing_dtype
from nbtensor_ops.dtypes import is_bfloat16, working_dtype

DENSE, CSR, ROW_SPARSE = STYPES = ("default", "csr", "row_sparse")

ONLY_STORED = "bfloat16 only stores tables, for lookups and CSR products; cast the array with astype('float32')"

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

    def for_gradient(self) -> "Spec":
        """The spec of this array's gradient, which is float32 for bfloat16."""
        dtype = working_dtype(self.dtype)
        return self if dtype is self.dtype else spec_of(self.shape, dtype, self.stype, self.ctx)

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
        if stype == CSR and is_bfloat16(dtype):
            raise InvalidArgument("a csr array cannot have the dtype bfloat16, which only stores tables")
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
    """`dtype`, which must be a floating-point one to compute in."""
    if is_bfloat16(dtype):
        raise InvalidArgument(ONLY_STORED)
    if dtype.kind != "f":
        raise InvalidArgument(f"needs a floating-point dtype, not {dtype}")
    return dtype


def check_bfloat16(allowed: Sequence[int] | None, inputs: Sequence[Spec], outputs: Sequence[DType] = ()) -> None:
    """Refuse bfloat16 except at the `allowed` positions among the inputs, and unless that is None, in the outputs."""
    others = [spec.dtype for at, spec in enumerate(inputs) if at not in (allowed or ())]
    if any(map(is_bfloat16, [*others, *(outputs if allowed is None else ())])):
        raise InvalidArgument(ONLY_STORED)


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
