"""The Cholesky, eigenvalue and LQ factorizations."""

from typing import Any, Unpack

from nbtensor.core.arguments import Shape, as_bool
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.binary import masked
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.linalg.dot import batch_dot
from nbtensor.operators.linalg.stacks import (
    OnMatrices,
    SquareToSquare,
    as_outputs,
    host_stack,
    order_of,
    refuse_matrix,
    transposed,
)
from nbtensor.operators.linalg.triangles import mirrored, solve
from nbtensor.operators.shape.broadcasting import stretch
from nbtensor.operators.shape.creation import eye, filled_gradients
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops.backend import Buffer
from nbtensor_ops.cpu.linalg import factors


class _Cholesky(Op):
    name = "_cholesky"

    def infer_shape(self, a: Spec) -> Shape:
        return a.shape

    @kernel()
    def on_host(self, plan: Plan, a: Buffer) -> Buffer:
        lower, failed = factors.cholesky(host_stack(plan, a))
        if failed is not None:
            raise refuse_matrix(_Potrf.name, a.shape, failed, "is not positive definite")
        return as_outputs(plan, lower)[0]

    def gradient(self, step: Step, grad: Tensor, a: Tensor) -> list[Tensor]:
        lower = step.result()
        middle = mirrored(batch_dot(lower, densely(grad), transpose_a=True)) * 0.5
        return [solve(lower, transposed(solve(lower, middle, transpose=True)), transpose=True)]


class _Potrf(SquareToSquare):
    name = "_linalg_potrf"
    lower: bool

    def compute(self, a: Tensor) -> Tensor:
        order_of(a)
        return apply1(_Cholesky(), a) if self.lower else transposed(apply1(_Cholesky(), transposed(a)))


@builds("_linalg_potrf", "linalg_potrf")
def potrf(A: T = OMITTED, lower: bool = True, **common: Unpack[Common]) -> T:
    """The lower triangular `L` with `L @ L.T = A`, for each positive definite matrix; or without `lower`, `L.T`.

    Only that triangle of `A` is read. The gradient is symmetric.
    """
    return apply1(_Potrf(lower=as_bool(lower, "lower")), A, common)


class _Potri(SquareToSquare):
    name = "_linalg_potri"
    lower: bool

    def compute(self, a: Tensor) -> Tensor:
        identity = stretch(eye(order_of(a), ctx=a.ctx, dtype=a.dtype), a.shape)
        root = solve(a, identity, self.lower, not self.lower, self.name)
        return batch_dot(root, root, transpose_a=True)


@builds("_linalg_potri", "linalg_potri")
def potri(A: T = OMITTED, lower: bool = True, **common: Unpack[Common]) -> T:
    """The inverse of each matrix, given its factor `A` from `potrf`."""
    return apply1(_Potri(lower=as_bool(lower, "lower")), A, common)


class _Eigen(Op):
    name = "_symmetric_eigen"

    def output_names(self) -> tuple[str, ...]:
        return "vectors", "values"

    def infer_shape(self, a: Spec) -> list[Shape]:
        return [a.shape, a.shape[:-1]]

    @kernel()
    def on_host(self, plan: Plan, a: Buffer) -> list[Buffer]:
        vectors, values, failed = factors.symmetric_eigen(host_stack(plan, a))
        if failed is not None:
            raise refuse_matrix(_Syevd.name, a.shape, failed, "has eigenvalues that did not converge")
        return as_outputs(plan, vectors, values)

    def gradient(self, step: Step, grad: list[Tensor | None], a: Tensor) -> list[Tensor]:
        vectors, values, column = step.result(0), step.result(1), (*a.shape[:-1], 1)
        weighted = vectors * view_as(densely(filled_gradients(step, grad)[1]), column)
        if grad[0] is not None:
            turns = batch_dot(densely(grad[0]), vectors, transpose_b=True)
            gaps = view_as(values, column) - values.expand_dims(-2)
            # Among equal eigenvalues the vectors are arbitrary, and turning one towards another counts for nothing.
            weighted = weighted + batch_dot(masked(turns - transposed(turns), gaps) / (2 * gaps + (gaps == 0)), vectors)
        return [batch_dot(vectors, weighted, transpose_a=True)]


class _Syevd(OnMatrices):
    name = "_linalg_syevd"
    output_count = 2

    def compute(self, a: Tensor) -> Any:
        order_of(a)
        return apply1(_Eigen(), a)


@builds("_linalg_syevd", "linalg_syevd")
def syevd(A: T = OMITTED, **common: Unpack[Common]) -> Any:
    """The eigenvectors, as rows, and the ascending eigenvalues of each symmetric matrix.

    The largest element of each vector is positive. Only the lower triangle is read, and the gradient is symmetric.
    """
    return apply1(_Syevd(), A, common)


class _Lq(Op):
    name = "_lq"

    def output_names(self) -> tuple[str, ...]:
        return "orthonormal", "lower"

    def infer_shape(self, a: Spec) -> list[Shape]:
        return [a.shape, (*a.shape[:-1], a.shape[-2])]

    @kernel()
    def on_host(self, plan: Plan, a: Buffer) -> list[Buffer]:
        return as_outputs(plan, *factors.lq(host_stack(plan, a)))

    def gradient(self, step: Step, grad: list[Tensor | None], a: Tensor) -> list[Tensor]:
        (for_q, for_lower), q, lower = map(densely, filled_gradients(step, grad)), step.result(0), step.result(1)
        middle = mirrored(batch_dot(lower, for_lower, transpose_a=True) - batch_dot(for_q, q, transpose_b=True))
        return [solve(lower, for_q + batch_dot(middle, q), transpose=True)]


class _Gelqf(OnMatrices):
    name = "_linalg_gelqf"
    output_count = 2

    def compute(self, a: Tensor) -> Any:
        if a.ndim < 2 or a.shape[-2] > a.shape[-1]:
            raise InvalidArgument(f"A must hold matrices with no more rows than columns, but its shape is {a.shape}")
        return apply1(_Lq(), a)


@builds("_linalg_gelqf", "linalg_gelqf")
def gelqf(A: T = OMITTED, **common: Unpack[Common]) -> Any:
    """`Q` with orthonormal rows and the lower triangular `L`, for which `L @ Q = A`. The signs are LAPACK's.

    Each matrix must have no more rows than columns, and for a gradient its rows must be independent.
    """
    return apply1(_Gelqf(), A, common)
