"""Random choices among the elements of an array."""

import math
from typing import Any, Unpack

import numpy as np

from nbtensor.core.arguments import INT32, INT64, DType, DTypeLike, Shape, ShapeLike, as_bool, as_dtype, as_shape
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, OMITTED, Common, Op, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, require_float
from nbtensor.core.storage import Storage
from nbtensor.operators.elementwise.pointwise import SameShape
from nbtensor.operators.lookup.indexing import GatherAlong
from nbtensor.operators.lookup.rows import GatherRows
from nbtensor.operators.random.distributions import generator
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops.backend import Buffer


class _Categories(Op):
    """`count` columns drawn for each row, in proportion to its values."""

    name = "_draw_categories"
    count: int

    def infer_shape(self, weights: Spec) -> Shape:
        return (weights.shape[0], self.count)

    def infer_dtype(self, *inputs: DType) -> DType:
        return INT64

    @kernel()
    def on_host(self, plan: Plan, weights: Buffer) -> Buffer:
        given = plan.backend.to_host(weights)
        bounds = given.cumsum(1, dtype="float64")
        totals = bounds[:, -1:]
        is_sound = (given >= 0).all(1) & ((totals > 0) & (totals < np.inf))[:, 0]
        if not is_sound.all():
            raise InvalidArgument(
                f"multinomial: the probabilities of distribution {is_sound.argmin()} "
                "must be finite, not negative, and not all zero"
            )
        # Row r takes the stretch from r to r + 1, so that one search serves all rows.
        rows = np.arange(len(given)).reshape(-1, 1)
        points = np.minimum(rows + generator(plan.spec.ctx).random(plan.shape), np.nextafter(rows + 1.0, 0))
        found = np.searchsorted((bounds / totals + rows).ravel(), points, "right")
        return plan.backend.from_host(found - rows * given.shape[1], INT64)


class _Multinomial(Op):
    name = "_sample_multinomial"
    shape: Shape
    get_prob: bool
    dtype: DType

    def output_names(self) -> tuple[str, ...]:
        return ("output0", "output1") if self.get_prob else ("output",)

    def infer_dtype(self, x: DType) -> list[DType]:
        return [self.dtype, require_float(x)]

    def expand(self, x: Tensor) -> list[Tensor]:
        if not x.ndim or not x.shape[-1]:
            raise InvalidArgument(f"the last axis must hold at least one probability, but the shape is {x.shape}")
        kind, classes = self.dtype.kind, x.shape[-1]
        largest = (
            2 ** (np.finfo(self.dtype).nmant + 1) if kind == "f" else 1 if kind == "b" else np.iinfo(self.dtype).max
        )
        if classes - 1 > largest:
            raise InvalidArgument(f"{self.dtype} cannot number {classes} categories")
        rows, shape = view_as(x, (math.prod(x.shape[:-1]), classes)), x.shape[:-1] + self.shape or (1,)
        chosen = apply1(_Categories(count=math.prod(self.shape)), rows)
        outputs = [chosen.astype(self.dtype)]
        if self.get_prob:
            outputs.append(apply2(GatherAlong(axis=1, mode="raise", caller=self.name), rows, chosen).log())
        return [view_as(out, shape) for out in outputs]


@builds("_sample_multinomial", "sample_multinomial")
def multinomial(
    data: T = OMITTED,
    shape: ShapeLike | None = None,
    get_prob: bool = False,
    dtype: DTypeLike = INT32,
    **common: Unpack[Common],
) -> Any:
    """Positions on the last axis, drawn in proportion to its values: `shape` of them for each distribution.

    With `get_prob`, also the logarithm of the value at each position, which passes a gradient to `data`.
    """
    op = _Multinomial(
        shape=as_shape(() if shape is None else shape),
        get_prob=as_bool(get_prob, "get_prob"),
        dtype=as_dtype(dtype, INT32),
    )
    return apply1(op, data, common)


class _Permutation(Op):
    name = "_permutation"

    def infer_shape(self, x: Spec) -> Shape:
        if not x.ndim:
            raise InvalidArgument("the data needs at least one axis")
        return x.shape[:1]

    def infer_dtype(self, *inputs: DType) -> DType:
        return INT64

    @kernel(ANY)
    def on_host(self, plan: Plan, x: Storage) -> Buffer:
        return plan.backend.from_host(generator(plan.spec.ctx).permutation(plan.shape[0]), INT64)


class _Shuffle(SameShape):
    name = "_shuffle"
    expands_sparse = True

    def expand(self, x: Tensor) -> Tensor:
        return apply2(GatherRows(mode="raise", caller=self.name), x, apply1(_Permutation(), x))


@builds("_shuffle", "shuffle")
def shuffle(data: T = OMITTED, **common: Unpack[Common]) -> T:
    """The rows in a random order. A CSR matrix stays CSR."""
    return apply1(_Shuffle(), data, common)
