"""Operators that keep an array's values, and change its dtype, storage, device or history."""

from typing import Unpack

import numpy as np

from nbtensor.core import storage
from nbtensor.core.arguments import FLOAT32, DType, DTypeLike, as_choice, as_dtype
from nbtensor.core.array import T, Tensor
from nbtensor.core.context import Context, backend_of
from nbtensor.core.dispatch import apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, OMITTED, SPARSE, Common, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, STYPES, Spec
from nbtensor.core.step import Step, takes_gradient
from nbtensor.core.storage import Storage, values_of, with_values
from nbtensor.operators.elementwise.integers import narrowed
from nbtensor.operators.elementwise.pointwise import SameShape
from nbtensor_ops.dtypes import is_bfloat16, working_dtype


class Identity(SameShape):
    """See `identity`. Operators that only change the gradient derive from it."""

    name = "_copy"
    rearranges = True
    bfloat16_inputs = (0,)

    def aliases(self, x: Spec) -> bool:
        return True

    @kernel(DENSE)
    @kernel(SPARSE, gives=SPARSE)
    def unchanged(self, plan: Plan, x: Storage) -> Storage:
        return x

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        return [grad]


@builds("_copy", "identity", "_CrossDeviceCopy")
def identity(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """A copy."""
    return apply1(Identity(), data, common)


class BlockGrad(Identity):
    """See `stop_gradient`."""

    name = "BlockGrad"

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        return [None]


@builds("BlockGrad", "stop_gradient")
def stop_gradient(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """A copy through which no gradient flows."""
    return apply1(BlockGrad(), data, common)


def _may_not_fit(op: "_Cast", x: Spec) -> bool:
    """A change between int64 and uint64 keeps the bits, as hash functions expect."""
    keeps_bits = x.dtype.kind in "iu" and x.dtype.itemsize == op.dtype.itemsize == 8
    return op.dtype.kind in "iu" and not (keeps_bits or np.can_cast(x.dtype, op.dtype))


class _Cast(SameShape):
    name = "Cast"
    bfloat16_inputs = (0,)
    dtype: DType

    def infer_dtype(self, *inputs: DType) -> DType:
        return self.dtype

    def gives_mask(self, x: Spec) -> bool:
        return x.is_mask and self.dtype.kind not in "iu"  # a cast to integers is how one asks for positions

    @kernel(DENSE, when=_may_not_fit)
    @kernel(SPARSE, gives=SPARSE, when=_may_not_fit)
    def checked_entries(self, plan: Plan, x: Storage) -> Storage:
        numbers = values_of(x)
        numbers = plan.backend.cast(numbers, FLOAT32) if is_bfloat16(numbers.dtype) else numbers
        values = plan.backend.cast_in_range(numbers, self.dtype)
        if values is None:
            values = narrowed(plan.backend, numbers, self.dtype, "cast: the array holds", "clip it first")
        return with_values(x, values)

    @kernel(DENSE)
    @kernel(SPARSE, gives=SPARSE)
    def stored_entries(self, plan: Plan, x: Storage) -> Storage:
        return with_values(x, plan.backend.cast(values_of(x), self.dtype))

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor | None]:
        return [cast(grad, working_dtype(x._spec.dtype)) if takes_gradient(step) else None]


@builds("Cast", "cast")
def cast(data: T = OMITTED, dtype: DTypeLike = OMITTED, **common: Unpack[Common]) -> T:
    """A copy in another dtype, with the same storage type.

    For an integer dtype, fractions are cut off, and a number that does not fit is an error.
    """
    if dtype is None:
        raise InvalidArgument("cast: needs a dtype")
    return apply1(_Cast(dtype=as_dtype(dtype)), data, common)


class _CastStorage(SameShape):
    name = "cast_storage"
    rearranges = True
    bfloat16_inputs = (0,)
    stype: str

    @kernel(ANY, when=lambda op, x: op.stype == DENSE)
    @kernel(ANY, gives=CSR, when=lambda op, x: op.stype == CSR)
    @kernel(ANY, gives=ROW_SPARSE)
    def converted(self, plan: Plan, x: Storage) -> Storage:
        return storage.convert(plan.backend, x, self.stype)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        # Dense code before the cast gets a dense gradient; a leaf may keep a sparse one.
        is_dense = grad.stype != DENSE and step.node.inputs[0][0].op is not None and x.stype == DENSE
        return [cast_storage(grad, DENSE) if is_dense else grad]


@builds()
def cast_storage(data: T = OMITTED, stype: str = OMITTED, **common: Unpack[Common]) -> T:
    """A copy in another storage type. A change of type drops zeros (`csr`) or rows of zeros (`row_sparse`)."""
    return apply1(_CastStorage(stype=as_choice(stype, "stype", STYPES)), data, common)


class CopyTo(SameShape):
    """A copy on another context."""

    name = "_copyto"
    rearranges = True
    bfloat16_inputs = (0,)
    ctx: Context

    @kernel(DENSE)
    @kernel(SPARSE, gives=SPARSE)
    def moved(self, plan: Plan, x: Storage) -> Storage:
        return storage.move(backend_of(plan.inputs[0].ctx), plan.backend, x)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        return [grad.as_in_context(x.ctx)]
