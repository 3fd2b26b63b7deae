"""Triangles of square matrices: packing them, multiplying by them, and solving with them."""

import math
from typing import Unpack

import numpy as np

from nbtensor.core.arguments import INT64, Shape, as_bool, as_float, as_int
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.binary import masked
from nbtensor.operators.elementwise.pointwise import densely, unify
from nbtensor.operators.linalg.dot import batch_dot
from nbtensor.operators.linalg.stacks import as_outputs, host_stack, order_of, refuse_matrix, transposed
from nbtensor.operators.lookup.take import ScatterSlices, take
from nbtensor.operators.shape.creation import Source, arange
from nbtensor.operators.shape.reshaping import view_as
from nbtensor.operators.widened import Widened
from nbtensor_ops.backend import Buffer
from nbtensor_ops.cpu.linalg import factors


def triangle(x: Tensor, lower: bool = True, diagonal: bool = True) -> Tensor:
    """Square matrices of float32 or float64 with zeros outside one triangle, whatever stood there."""
    columns = arange(x.shape[-1], ctx=x.ctx, dtype=x.dtype)
    rows = view_as(columns, (len(columns), 1))
    larger, smaller = (rows, columns) if lower else (columns, rows)
    return masked(x, larger >= smaller if diagonal else larger > smaller)


def mirrored(x: Tensor) -> Tensor:
    """The symmetric matrices that have the lower triangles of `x`."""
    return triangle(x) + transposed(triangle(x, diagonal=False))


class _Positions(Source):
    """Where a triangle's elements lie in a flattened matrix: a lower one's by rows, an upper one's by columns."""

    name = "_triangle_positions"
    order: int
    lower: bool
    gap: int

    @kernel()
    def dense(self, plan: Plan) -> Buffer:
        positions = np.flatnonzero(np.tri(self.order, k=-self.gap, dtype=bool))
        if not self.lower:
            rows = positions // self.order
            positions = (positions - rows * self.order) * self.order + rows
        return plan.backend.from_host(positions, INT64)


class _Packing(Op):
    input_names = ("A",)
    offset: int
    lower: bool

    def positions(self, x: Tensor, order: int) -> Tensor:
        gap, lower = abs(self.offset), self.offset < 0 if self.offset else self.lower
        shape = (math.comb(order - gap + 1, 2),)
        return apply(_Positions(shape=shape, dtype=INT64, ctx=x.ctx, order=order, lower=lower, gap=gap), ())


class _ExtractTriangle(_Packing):
    name = "_linalg_extracttrian"

    def expand(self, x: Tensor) -> Tensor:
        order = order_of(x)
        if self.offset and abs(self.offset) >= order:
            raise InvalidArgument(f"a matrix of shape {x.shape[-2:]} has no diagonal {self.offset}")
        return take(view_as(x, (*x.shape[:-2], order * order)), self.positions(x, order), axis=-1, mode="clip")


@builds("_linalg_extracttrian", "linalg_extracttrian")
def extracttrian(A: T = OMITTED, offset: int = 0, lower: bool = True, **common: Unpack[Common]) -> T:
    """A triangle of each square matrix as a vector: the lower one row by row, or the upper one column by column.

    A positive `offset` gives the upper one from that diagonal on, a negative one the lower, and for 0 `lower` chooses.
    """
    return apply1(_ExtractTriangle(offset=as_int(offset, "offset"), lower=as_bool(lower, "lower")), A, common)


class _MakeTriangle(_Packing):
    name = "_linalg_maketrian"

    def expand(self, x: Tensor) -> Tensor:
        side = math.isqrt(2 * x.shape[-1]) if x.ndim else 0
        if x.shape[-1:] != (math.comb(side + 1, 2),):
            raise InvalidArgument(f"the last axis must fill a triangle (1, 3, 6, 10, ...), but the shape is {x.shape}")
        batch, order = x.shape[:-1], side + abs(self.offset)
        scatter = ScatterSlices(shape=(*batch, order * order), axis=len(batch), mode="clip")
        return view_as(apply2(scatter, x, self.positions(x, order)), (*batch, order, order))


@builds("_linalg_maketrian", "linalg_maketrian")
def maketrian(A: T = OMITTED, offset: int = 0, lower: bool = True, **common: Unpack[Common]) -> T:
    """The triangular matrices from which `extracttrian` would take the vectors on the last axis."""
    return apply1(_MakeTriangle(offset=as_int(offset, "offset"), lower=as_bool(lower, "lower")), A, common)


class _Substitute(Op):
    """See `solve`. If a `caller` is named, a zero on the diagonal is its error."""

    name = "_substitute"
    lower: bool
    transpose: bool
    caller: str | None

    def infer_shape(self, a: Spec, b: Spec) -> Shape:
        return b.shape

    @kernel()
    def on_host(self, plan: Plan, a: Buffer, b: Buffer) -> Buffer:
        matrices = host_stack(plan, a)
        if self.caller and not (diagonals := matrices.diagonal(0, 1, 2)).all():
            position = int(diagonals.all(1).argmin())
            raise refuse_matrix(self.caller, a.shape, position, "is singular, since it has a zero on its diagonal")
        return as_outputs(plan, factors.solve_triangular(matrices, host_stack(plan, b), self.lower, self.transpose))[0]

    def gradient(self, step: Step, grad: Tensor, a: Tensor, b: Tensor) -> list[Tensor | None]:
        for_b = solve(a, densely(grad), self.lower, not self.transpose)
        if not step.needs[0]:
            return [None, for_b]
        left, right = (step.result(), -for_b) if self.transpose else (-for_b, step.result())
        return [triangle(batch_dot(left, right, transpose_b=True), self.lower), for_b]


def solve(a: Tensor, b: Tensor, lower: bool = True, transpose: bool = False, caller: str | None = None) -> Tensor:
    """The `x` for which one triangle of `a`, or its transpose, times `x` is `b`. Both are float32 or float64."""
    return apply2(_Substitute(lower=lower, transpose=transpose, caller=caller), a, b)


class _WithTriangle(Widened):
    input_names = ("A", "B")
    transpose: bool
    rightside: bool
    lower: bool
    alpha: float

    def __post_init__(self) -> None:
        for flag in ("transpose", "rightside", "lower"):
            setattr(self, flag, as_bool(getattr(self, flag), flag))
        self.alpha = as_float(self.alpha, "alpha")
        super().__post_init__()

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        shape = inputs[1] = outputs[0] = unify(inputs[1], outputs[0])
        if shape and len(shape) > 1:
            order = shape[-1 if self.rightside else -2]
            inputs[0] = unify(inputs[0], (*shape[:-2], order, order))

    def unscaled(self, a: Tensor, b: Tensor) -> Tensor:
        raise NotImplementedError

    def compute(self, a: Tensor, b: Tensor) -> Tensor:
        order = order_of(a)
        if b.ndim != a.ndim or b.shape[:-2] != a.shape[:-2] or b.shape[-1 if self.rightside else -2] != order:
            raise InvalidArgument(f"the shapes {a.shape} and {b.shape} do not line up with rightside={self.rightside}")
        result = self.unscaled(a, b)
        return result if self.alpha == 1 else result * self.alpha


class _Trmm(_WithTriangle):
    name = "_linalg_trmm"

    def unscaled(self, a: Tensor, b: Tensor) -> Tensor:
        a = triangle(a, self.lower)
        return batch_dot(b, a, False, self.transpose) if self.rightside else batch_dot(a, b, self.transpose)


@builds("_linalg_trmm", "linalg_trmm")
def trmm(
    A: T = OMITTED,
    B: T = OMITTED,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1.0,
    **common: Unpack[Common],
) -> T:
    """`alpha * A @ B`, or with `rightside` `alpha * B @ A`, for one triangle of `A` or that triangle's transpose."""
    return apply2(_Trmm(transpose=transpose, rightside=rightside, lower=lower, alpha=alpha), A, B, common)


class _Trsm(_WithTriangle):
    name = "_linalg_trsm"

    def unscaled(self, a: Tensor, b: Tensor) -> Tensor:
        if self.rightside:
            return transposed(solve(a, transposed(b), self.lower, not self.transpose))
        return solve(a, b, self.lower, self.transpose)


@builds("_linalg_trsm", "linalg_trsm")
def trsm(
    A: T = OMITTED,
    B: T = OMITTED,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1.0,
    **common: Unpack[Common],
) -> T:
    """The `X` with `A @ X = alpha * B`, or with `rightside` `X @ A = alpha * B`. `A` is read as in `trmm`.

    A zero on the diagonal gives infinities or NaN, as a division does.
    """
    return apply2(_Trsm(transpose=transpose, rightside=rightside, lower=lower, alpha=alpha), A, B, common)
