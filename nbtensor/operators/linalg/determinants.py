"""Determinants and inverses, which all come from Gaussian elimination."""

from typing import Any, Unpack

import numpy as np

from nbtensor.core.arguments import FLOAT64, Shape
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.op import OMITTED, Common, Op, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec
from nbtensor.core.step import Step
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
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops.backend import Buffer, HostArray
from nbtensor_ops.cpu.linalg import factors

_quietly = np.errstate(all="ignore")  # too large for the dtype is infinite, as in other operators


def _product(pivots: HostArray) -> HostArray:
    """The product of each column in float64, even if it leaves that range on the way."""
    fractions, exponents = np.frexp(pivots)
    product, exponent = np.ones(pivots.shape[1]), exponents.sum(0)
    for start in range(0, len(pivots), 512):  # so many fractions cannot vanish
        product, carried = np.frexp(product * fractions[start : start + 512].prod(0, FLOAT64))
        exponent += carried
    return np.ldexp(product, exponent)


def _for_each_matrix(numbers: Tensor, a: Tensor) -> Tensor:
    return view_as(densely(numbers), (*a.shape[:-2], 1, 1))


class _Invert(Op):
    """A singular matrix is an error of the `caller`, or if there is none gives zeros."""

    name = "_invert"
    caller: str | None

    def infer_shape(self, a: Spec) -> Shape:
        return a.shape

    @kernel()
    def on_host(self, plan: Plan, a: Buffer) -> Buffer:
        pivots, inverses = factors.eliminate(host_stack(plan, a), True)
        if not pivots.all():
            is_regular = pivots.all(0)
            if self.caller:
                raise refuse_matrix(self.caller, a.shape, int(is_regular.argmin()), "is singular")
            inverses[~is_regular] = 0
        return as_outputs(plan, inverses)[0]

    def gradient(self, step: Step, grad: Tensor, a: Tensor) -> list[Tensor]:
        result = step.result()
        return [batch_dot(batch_dot(result, -densely(grad), transpose_a=True), result, transpose_b=True)]


class _Inverse(SquareToSquare):
    name = "_linalg_inverse"

    def compute(self, a: Tensor) -> Tensor:
        order_of(a)
        return apply1(_Invert(caller=self.name), a)


@builds("_linalg_inverse", "linalg_inverse")
def inverse(A: T = OMITTED, **common: Unpack[Common]) -> T:
    """The inverse of each matrix. One that is exactly singular is an error."""
    return apply1(_Inverse(), A, common)


def _adjugates_by_svd(a: HostArray) -> HostArray:
    """Slow, but needs no inverse."""
    left, values, right = np.linalg.svd(a.astype(FLOAT64))
    before, after = (np.cumprod(np.insert(v[:, :-1], 0, 1, 1), 1) for v in (values, values[:, ::-1]))
    others = before * after[:, ::-1] * np.sign(np.linalg.det(left @ right))[:, None]
    return right.mT * others[:, None] @ left.mT


class _Adjugate(Op):
    """The determinant times the inverse, which exists for singular matrices too."""

    name = "_adjugate"

    def infer_shape(self, a: Spec) -> Shape:
        return a.shape

    @kernel()
    @_quietly
    def on_host(self, plan: Plan, a: Buffer) -> Buffer:
        matrices = host_stack(plan, a)
        pivots, out = factors.eliminate(matrices, True)
        determinants = _product(pivots)
        np.multiply(out, determinants[:, None, None], out=out)
        if not (determinants.all() and np.isfinite(out).all()):
            is_lost = (determinants == 0) | ~np.isfinite(out).all((1, 2))
            is_redone = is_lost & np.isfinite(matrices).all((1, 2))
            out[is_lost] = np.nan
            out[is_redone] = _adjugates_by_svd(matrices[is_redone])
        return as_outputs(plan, out)[0]

    def gradient(self, step: Step, grad: Tensor, a: Tensor) -> list[Tensor]:
        adjugate, grad = step.result(), densely(grad)
        inverses = apply1(_Invert(caller=f"the second derivative of {_Det.name}"), a)
        trace = _for_each_matrix((grad * adjugate).sum((-2, -1)), a)
        turned = batch_dot(batch_dot(adjugate, grad, transpose_a=True), inverses, transpose_b=True)
        return [trace * transposed(inverses) - turned]


class _Determinant(Op):
    name = "_determinant"

    def infer_shape(self, a: Spec) -> Shape:
        return a.shape[:-2] or (1,)

    @kernel()
    @_quietly
    def on_host(self, plan: Plan, a: Buffer) -> Buffer:
        return as_outputs(plan, _product(factors.eliminate(host_stack(plan, a), False)[0]))[0]

    def gradient(self, step: Step, grad: Tensor, a: Tensor) -> list[Tensor]:
        return [transposed(apply1(_Adjugate(), a)) * _for_each_matrix(grad, a)]


class _Det(OnMatrices):
    name = "_linalg_det"
    output_count = 1

    def compute(self, a: Tensor) -> Tensor:
        order_of(a)
        return apply1(_Determinant(), a)


@builds("_linalg_det", "linalg_det")
def det(A: T = OMITTED, **common: Unpack[Common]) -> T:
    """The determinant of each matrix. That of a single matrix has the shape (1,)."""
    return apply1(_Det(), A, common)


class _LogDeterminant(Op):
    name = "_log_determinant"

    def output_names(self) -> tuple[str, ...]:
        return "sign", "logarithm"

    def infer_shape(self, a: Spec) -> list[Shape]:
        return [a.shape[:-2] or (1,)] * 2

    @kernel()
    @_quietly
    def on_host(self, plan: Plan, a: Buffer) -> list[Buffer]:
        pivots = factors.eliminate(host_stack(plan, a), False)[0]
        return as_outputs(plan, np.sign(pivots).prod(0), np.log(np.abs(pivots), dtype=FLOAT64).sum(0))

    def gradient(self, step: Step, grad: list[Tensor | None], a: Tensor) -> list[Tensor | None]:
        return [None if grad[1] is None else transposed(apply1(_Invert(caller=None), a)) * _for_each_matrix(grad[1], a)]


class _Slogdet(OnMatrices):
    name = "_linalg_slogdet"
    output_count = 2

    def compute(self, a: Tensor) -> Any:
        order_of(a)
        return apply1(_LogDeterminant(), a)


@builds("_linalg_slogdet", "linalg_slogdet")
def slogdet(A: T = OMITTED, **common: Unpack[Common]) -> Any:
    """The sign of each determinant, and the logarithm of its magnitude.

    A singular matrix gives 0 and minus infinity, and gets a gradient of zeros.
    """
    return apply1(_Slogdet(), A, common)
