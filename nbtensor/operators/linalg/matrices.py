"""Diagonals of matrices, and products that are written with `gemm2`."""

import functools
import math
from typing import Unpack

from nbtensor.core.arguments import FLOAT16, FLOAT32, INT64, as_bool, as_float, as_int, resolve_axes, resolve_axis
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds
from nbtensor.core.spec import CSR, Spec, computing_dtype, expect_shape
from nbtensor.operators.elementwise.binary import count_inputs
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.linalg.dot import are_matrices_with_csr, gemm2, scaled
from nbtensor.operators.lookup.csr import GatherElements, has_flat_positions
from nbtensor.operators.shape.creation import arange
from nbtensor.operators.shape.reshaping import transpose, view_as
from nbtensor.operators.shape.slicing import Region, along, place, take_region


def _diagonal_region(batch: tuple[int, ...], rows: int, columns: int, k: int) -> Region:
    """Where diagonal `k` lies, once each matrix is flattened."""
    count = min(rows + min(k, 0), columns - max(k, 0))
    if count < 0 or (count == 0 and k):
        raise InvalidArgument(f"a matrix of shape {(rows, columns)} has no diagonal {k}")
    start = k if k > 0 else -k * columns
    span = range(start, start + (count - 1) * (columns + 1) + 1, columns + 1) if count else range(0)
    return along((*batch, rows * columns), len(batch), span)


def _diagonals(x: Tensor, k: int) -> Tensor:
    if x.ndim < 2:
        raise InvalidArgument(f"needs matrices, but the shape is {x.shape}")
    batch, (rows, columns) = x.shape[:-2], x.shape[-2:]
    region = _diagonal_region(batch, rows, columns, k)
    if x.stype == CSR:
        (span,) = region
        return apply2(GatherElements(), x, arange(len(span), ctx=x.ctx, dtype=INT64) * span.step + span.start)
    return take_region(view_as(x, (*batch, rows * columns)), region)


def _diagonal_matrices(x: Tensor, k: int) -> Tensor:
    if not x.ndim:
        raise InvalidArgument("the data needs at least one axis")
    batch, size = x.shape[:-1], x.shape[-1] + abs(k)
    return view_as(place(x, _diagonal_region(batch, size, size, k), (*batch, size * size)), (*batch, size, size))


class _ReadsDiagonals(Op):
    def takes_sparse(self, x: Spec) -> bool:
        return has_flat_positions(x)


class _Diag(_ReadsDiagonals):
    name = "diag"
    k: int
    axis1: int
    axis2: int

    def expand(self, x: Tensor) -> Tensor:
        if x.ndim < 2:
            return _diagonal_matrices(x, self.k)
        pair = resolve_axes((self.axis1, self.axis2), x.ndim)
        order = (*[axis for axis in range(x.ndim) if axis not in pair], *pair)
        return _diagonals(x if order == tuple(range(x.ndim)) else transpose(x, order), self.k)


@builds()
def diag(data: T = OMITTED, k: int = 0, axis1: int = 0, axis2: int = 1, **common: Unpack[Common]) -> T:
    """The diagonal `k` places above the main one, as a new last axis; or of a vector, the matrix with that diagonal."""
    return apply1(_Diag(k=as_int(k, "k"), axis1=as_int(axis1, "axis1"), axis2=as_int(axis2, "axis2")), data, common)


class _ExtractDiag(_ReadsDiagonals):
    name = "_linalg_extractdiag"
    input_names = ("A",)
    offset: int

    def expand(self, x: Tensor) -> Tensor:
        return _diagonals(x, self.offset)


@builds("_linalg_extractdiag", "linalg_extractdiag")
def extractdiag(A: T = OMITTED, offset: int = 0, **common: Unpack[Common]) -> T:
    """The diagonal `offset` places above the main one, of each matrix on the last two axes."""
    return apply1(_ExtractDiag(offset=as_int(offset, "offset")), A, common)


class _MakeDiag(Op):
    name = "_linalg_makediag"
    input_names = ("A",)
    offset: int

    def expand(self, x: Tensor) -> Tensor:
        return _diagonal_matrices(x, self.offset)


@builds("_linalg_makediag", "linalg_makediag")
def makediag(A: T = OMITTED, offset: int = 0, **common: Unpack[Common]) -> T:
    """A square matrix for each vector on the last axis, which becomes its diagonal `offset`."""
    return apply1(_MakeDiag(offset=as_int(offset, "offset")), A, common)


class _SumLogDiag(_ReadsDiagonals):
    name = "_linalg_sumlogdiag"
    input_names = ("A",)
    float_only = True

    def expand(self, x: Tensor) -> Tensor:
        dtype = x._spec.dtype
        return _diagonals(x, 0).astype(computing_dtype(dtype), copy=False).log().sum(-1).astype(dtype, copy=False)


@builds("_linalg_sumlogdiag", "linalg_sumlogdiag")
def sumlogdiag(A: T = OMITTED, **common: Unpack[Common]) -> T:
    """The sum of the logarithms on each matrix's diagonal."""
    return apply1(_SumLogDiag(), A, common)


class _Gemm(Op):
    name = "_linalg_gemm"
    input_names = ("A", "B", "C")
    transpose_a: bool
    transpose_b: bool
    alpha: float
    beta: float
    axis: int

    def takes_sparse(self, *inputs: Spec) -> bool:
        return are_matrices_with_csr(*inputs)

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        inputs[2] = unify(inputs[2], outputs[0])
        a, b = inputs[:2]
        if a and b and len(a) == len(b) > 1:
            rows, sizes = resolve_axis(self.axis, len(a)), list(a)
            sizes[rows], sizes[-1] = a[-1 if self.transpose_a else rows], b[rows if self.transpose_b else -1]
            inputs[2] = unify(inputs[2], tuple(sizes))

    def expand(self, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        if a._spec.dtype == FLOAT16:  # the two terms may fit only once they are added
            return self.expand(*[x.astype(FLOAT32) for x in (a, b, c)]).astype(FLOAT16)
        product = gemm2(a, b, self.transpose_a, self.transpose_b, self.alpha, self.axis)
        expect_shape(c._spec, product.shape, "C")
        return product + scaled(c, self.beta, "beta")


@builds("_linalg_gemm", "linalg_gemm")
def gemm(
    A: T = OMITTED,
    B: T = OMITTED,
    C: T = OMITTED,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    beta: float = 1.0,
    axis: int = -2,
    **common: Unpack[Common],
) -> T:
    """`gemm2` of `A` and `B`, plus `beta * C`."""
    op = _Gemm(
        transpose_a=as_bool(transpose_a, "transpose_a"),
        transpose_b=as_bool(transpose_b, "transpose_b"),
        alpha=as_float(alpha, "alpha"),
        beta=as_float(beta, "beta"),
        axis=as_int(axis, "axis"),
    )
    return apply(op, (A, B, C), common)


class _Syrk(Op):
    name = "_linalg_syrk"
    input_names = ("A",)
    transpose: bool
    alpha: float

    def takes_sparse(self, x: Spec) -> bool:
        return are_matrices_with_csr(x)

    def expand(self, x: Tensor) -> Tensor:
        return gemm2(x, x, self.transpose, not self.transpose, self.alpha)


@builds("_linalg_syrk", "linalg_syrk")
def syrk(A: T = OMITTED, transpose: bool = False, alpha: float = 1.0, **common: Unpack[Common]) -> T:
    """`alpha` times each matrix times its transpose, which with `transpose` comes first."""
    return apply1(_Syrk(transpose=as_bool(transpose, "transpose"), alpha=as_float(alpha, "alpha")), A, common)


class _KhatriRao(Op):
    name = "khatri_rao"
    input_names = ()
    num_args: int

    def expand(self, *parts: Tensor) -> Tensor:
        shapes = [part.shape for part in parts]
        if any(len(shape) != 2 or shape[1:] != shapes[0][1:] for shape in shapes):
            raise InvalidArgument(f"needs matrices with equally many columns, but the shapes are {shapes}")
        if len(parts) > 2 and parts[0]._spec.dtype == FLOAT16:  # the product of the first two may not fit
            return self.expand(*[part.astype(FLOAT32) for part in parts]).astype(FLOAT16)
        product = functools.reduce(lambda left, right: left.expand_dims(-2) * right, parts)
        return view_as(product, (math.prod(shape[0] for shape in shapes), shapes[0][1]))


@builds()
def khatri_rao(*args: T, num_args: int | None = None, **common: Unpack[Common]) -> T:
    """The Kronecker product of the matrices' columns, column by column."""
    return apply(_KhatriRao(num_args=count_inputs("khatri_rao", args, num_args)), args, common)
