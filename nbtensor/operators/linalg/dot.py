"""Matrix products, dense and sparse."""

import math
from collections.abc import Callable
from typing import Unpack

from nbtensor.core.alignment import values_at
from nbtensor.core.arguments import (
    FLOAT16,
    FLOAT32,
    INT64,
    DType,
    Shape,
    as_bool,
    as_choice,
    as_float,
    as_int,
    resolve_axis,
)
from nbtensor.core.array import T, Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import shared_work
from nbtensor.core.op import ANY, OMITTED, Common, Op, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, ONLY_STORED, ROW_SPARSE, STYPES, Spec, one_dtype
from nbtensor.core.step import Step
from nbtensor.core.storage import Csr, RowSparse, Storage, as_dense, convert, read_rows, to_dense, values_of
from nbtensor.operators.elementwise.pointwise import check_dtype, densely
from nbtensor.operators.reductions.overflow import Guarded
from nbtensor.operators.shape.broadcasting import unbroadcast
from nbtensor.operators.shape.reshaping import move_axis, view_as
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer
from nbtensor_ops.dtypes import is_bfloat16, working_dtype
from nbtensor_ops.products import Product, product_of


def _rows_for(backend: Backend, matrix: Csr, table: Storage) -> tuple[Buffer, Buffer]:
    """The columns of `matrix` as positions in a dense buffer that holds those rows of `table`."""
    if type(table) is not RowSparse or table.is_full:
        return matrix.indices, values_of(table)
    rows, slots = backend.group(matrix.indices, matrix.shape[1])
    return slots, read_rows(backend, table, rows)


def _times(backend: Backend, matrix: Csr, table: Storage) -> Buffer:
    indices, dense = _rows_for(backend, matrix, table)
    return backend.csr_dot(matrix.indptr, indices, matrix.values, dense)


def _transposed_times(backend: Backend, matrix: Csr, dense: Buffer) -> RowSparse:
    columns = matrix.shape[1]
    rows, sums = backend.csr_transposed_dot(
        matrix.indptr, matrix.indices, matrix.values, columns, dense, shared_work(matrix)
    )
    return RowSparse(sums, rows, (columns, *dense.shape[1:]))


def _as_matrix(shape: Shape, joins_first: bool) -> Shape:
    """`shape` with all axes merged but the one that a product sums over."""
    return (shape[0], math.prod(shape[1:])) if joins_first else (math.prod(shape[:-1]), shape[-1])


def _flipped(backend: Backend, matrix: Buffer) -> Buffer:
    return backend.transpose(matrix, (1, 0))


class Dot(Guarded):
    """See `dot`."""

    name = "dot"
    input_names = ("lhs", "rhs")
    transpose_a: bool
    transpose_b: bool
    bfloat16_inputs = (1,)

    def infer_shape(self, a: Spec, b: Spec) -> Shape:
        if is_bfloat16(b.dtype) and (a.stype != CSR or self.transpose_a or self.transpose_b):
            raise InvalidArgument(ONLY_STORED)
        if not a.ndim or not b.ndim or a.shape[0 if self.transpose_a else -1] != b.shape[-1 if self.transpose_b else 0]:
            flags = f"transpose_a={self.transpose_a}, transpose_b={self.transpose_b}"
            raise InvalidArgument(f"the shapes {a.shape} and {b.shape} do not line up with {flags}")
        left, right = (
            a.shape[1:] if self.transpose_a else a.shape[:-1],
            b.shape[:-1] if self.transpose_b else b.shape[1:],
        )
        return left + right or (1,)

    def infer_dtype(self, *inputs: DType) -> DType:
        return check_dtype(formulas.add, one_dtype([*map(working_dtype, inputs)]))

    def product(self, a: Spec, b: Spec) -> Product:
        """The sizes of the product of the two as matrices."""
        flip_a, flip_b = self.transpose_a, self.transpose_b
        return product_of(_as_matrix(a.shape, flip_a), _as_matrix(b.shape, not flip_b), flip_a, flip_b)

    def _left(self, plan: Plan, a: Storage) -> Buffer:
        return as_dense(plan.backend, a).reshape(_as_matrix(a.shape, self.transpose_a))

    def _right(self, plan: Plan, b: Storage) -> Buffer:
        return as_dense(plan.backend, b).reshape(_as_matrix(b.shape, not self.transpose_b))

    @kernel(CSR, CSR, gives=CSR)
    def csr_times_csr(self, plan: Plan, a: Csr, b: Csr) -> Csr:
        left = a.transposed(plan.backend) if self.transpose_a else a
        return left.times(plan.backend, b.transposed(plan.backend) if self.transpose_b else b)

    @kernel(CSR, ANY, when=lambda op, a, b: not op.transpose_a)
    def csr_times_dense(self, plan: Plan, a: Csr, b: Storage) -> Buffer:
        if self.transpose_b:
            return _times(plan.backend, a, _flipped(plan.backend, self._right(plan, b))).reshape(plan.shape)
        return _times(plan.backend, a, b)

    @kernel(CSR, ANY, gives=ROW_SPARSE)
    def transposed_csr_times_dense(self, plan: Plan, a: Csr, b: Storage) -> RowSparse:
        if self.transpose_b:
            b = _flipped(plan.backend, self._right(plan, b)).reshape((a.shape[0], *plan.shape[1:]))
        return _transposed_times(plan.backend, a, as_dense(plan.backend, b))

    @kernel(ANY, CSR, gives=CSR, when=lambda op, a, b: a.ndim == 2 and not (op.transpose_a or op.transpose_b))
    def columns_of_csr(self, plan: Plan, a: Storage, b: Csr) -> Csr:
        backend = plan.backend
        columns = _transposed_times(backend, b, _flipped(backend, self._left(plan, a)))
        values = _flipped(backend, columns.values)
        indptr = backend.binary(
            formulas.multiply, backend.arange(len(values) + 1), backend.scalar(values.shape[1], INT64)
        )
        indices = backend.broadcast(columns.indices, values.shape)
        return Csr(values.reshape(values.size), indices.reshape(values.size), indptr, plan.shape)

    @kernel(DENSE, CSR, gives=CSR, when=lambda op, a, b: a.ndim == 2 and op.transpose_b and not op.transpose_a)
    def rows_of_csr(self, plan: Plan, a: Buffer, b: Csr) -> Storage:
        return convert(plan.backend, self.dense_times_csr(plan, a, b), CSR)

    @kernel(ANY, CSR)
    def dense_times_csr(self, plan: Plan, a: Storage, b: Csr) -> Buffer:
        backend, left = plan.backend, self._left(plan, a)
        left = left if self.transpose_a else _flipped(backend, left)
        product = (
            _times(backend, b, left) if self.transpose_b else to_dense(backend, _transposed_times(backend, b, left))
        )
        return _flipped(backend, product).reshape(plan.shape)

    @kernel(ROW_SPARSE, ANY, gives=ROW_SPARSE, when=lambda op, a, b: a.ndim == 2 and not op.transpose_a)
    def stored_rows_times_dense(self, plan: Plan, a: RowSparse, b: Storage) -> RowSparse:
        product = plan.backend.matmul(a.values, self._right(plan, b), False, self.transpose_b)
        return a.with_values(product.reshape((len(product), *plan.shape[1:])))

    @kernel(ANY, ANY, prepares=True)
    def gemm(self, plan: Plan, a: Spec, b: Spec) -> Callable[..., Buffer]:
        multiply = plan.backend.prepare_matmul(self.product(a, b), plan.dtype, plan.shape)
        if a.stype == b.stype == DENSE:
            return multiply
        return lambda a, b: multiply(as_dense(plan.backend, a), as_dense(plan.backend, b))

    def gradient(self, step: Step, grad: Tensor, a: Tensor, b: Tensor) -> list[Tensor | None]:
        flip_a, flip_b = self.transpose_a, self.transpose_b
        a_shape, b_shape = _as_matrix(a.shape, flip_a), _as_matrix(b.shape, not flip_b)
        grad = view_as(grad, (a_shape[flip_a], b_shape[not flip_b]))
        grads: list[Tensor | None] = [None, None]
        if step.needs[0]:
            right = view_as(b, b_shape)
            factors = (right, grad, flip_b, True) if flip_a else (grad, right, False, not flip_b)
            grads[0] = operand_gradient(a, step.wants(0), *factors)
        if step.needs[1]:
            left = view_as(a, a_shape)
            factors = (grad, left, True, flip_a) if flip_b else (left, grad, not flip_a, False)
            grads[1] = operand_gradient(b, step.wants(1), *factors)
        return grads


_DOTS = {(a, b): Dot(transpose_a=a, transpose_b=b) for a in (False, True) for b in (False, True)}


class _DenseDot(Dot):
    """A product with a CSR factor on the right, for a gradient that would only be made dense again."""

    @kernel(DENSE, CSR)
    def kept_dense(self, plan: Plan, a: Buffer, b: Csr) -> Buffer:
        return self.dense_times_csr(plan, a, b)


def operand_gradient(
    operand: Tensor, wanted: str, left: Tensor, right: Tensor, flip_left: bool, flip_right: bool
) -> Tensor:
    """The product of `left` and `right` as the gradient of `operand`, which will be kept in the `wanted` storage."""
    if wanted == CSR == operand.stype:
        left, right = (
            densely(x) if x.stype == CSR or flips else x for x, flips in ((left, flip_left), (right, not flip_right))
        )
        return apply(_SampledDot(), (operand, left.T if flip_left else left, right if flip_right else right.T))
    op = (
        _DenseDot(transpose_a=flip_left, transpose_b=flip_right) if right.stype == CSR else _DOTS[flip_left, flip_right]
    )
    product = apply2(op, left, right)
    return view_as(densely(product) if product.stype == CSR else product, operand.shape)


class _SampledDot(Op):
    """`a @ b.T`, only where a CSR matrix stores entries."""

    name = "_sampled_dot"
    free_inputs = (0,)
    bfloat16_inputs = (2,)

    def infer_dtype(self, pattern: DType, a: DType, b: DType) -> DType:
        return one_dtype([a, working_dtype(b)])

    def infer_shape(self, pattern: Spec, a: Spec, b: Spec) -> Shape:
        if (a.ndim, b.ndim) != (2, 2) or (*pattern.shape, a.shape[1]) != (a.shape[0], *b.shape):
            raise InvalidArgument(f"the shapes {pattern.shape}, {a.shape} and {b.shape} do not line up")
        return pattern.shape

    @kernel(CSR, ANY, ANY, gives=CSR)
    def on_pattern(self, plan: Plan, pattern: Csr, a: Storage, b: Storage) -> Csr:
        indices, rows = _rows_for(plan.backend, pattern, b)
        return pattern.with_values(plan.backend.sampled_dot(pattern.indptr, indices, as_dense(plan.backend, a), rows))

    def gradient(self, step: Step, grad: Tensor, pattern: Tensor, a: Tensor, b: Tensor) -> list[Tensor | None]:
        grad = restricted(grad, pattern)
        return [
            None,
            dot(grad, b) if step.needs[1] else None,
            dot(grad, a, transpose_a=True) if step.needs[2] else None,
        ]


class _Restrict(Op):
    """A broadcast array's values where a CSR matrix stores entries."""

    name = "_restrict"
    free_inputs = (1,)

    def infer_shape(self, x: Spec, pattern: Spec) -> Shape:
        return pattern.shape

    @kernel(ANY, CSR, gives=CSR)
    def on_pattern(self, plan: Plan, x: Storage, pattern: Csr) -> Csr:
        return pattern.with_values(plan.backend.broadcast(values_at(plan.backend, x, pattern), pattern.indices.shape))

    def gradient(self, step: Step, grad: Tensor, x: Tensor, pattern: Tensor) -> list[Tensor | None]:
        return [unbroadcast(apply2(self, grad, pattern), x.shape), None]


def restricted(x: Tensor, pattern: Tensor) -> Tensor:
    """The CSR matrix that has the values of `x` wherever the CSR matrix `pattern` stores an entry."""
    return apply2(_Restrict(), x, pattern)


class _StoredDot(Op):
    name = "dot"
    input_names = ("lhs", "rhs")
    expands_sparse = True
    transpose_a: bool
    transpose_b: bool
    forward_stype: str

    def expand(self, a: Tensor, b: Tensor) -> Tensor:
        product = dot(a, b, self.transpose_a, self.transpose_b)
        return product if product.stype == self.forward_stype else product.tostype(self.forward_stype)


@builds()
def dot(
    lhs: T = OMITTED,
    rhs: T = OMITTED,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: str | None = None,
    **common: Unpack[Common],
) -> T:
    """The product that joins the last axis of `lhs` (first, if transposed) to the first of `rhs` (last).

    `dot(csr, w)` is dense and gives `w` a row-sparse gradient; `dot(csr, w, transpose_a=True)` is
    row-sparse. A CSR operand gets its gradient on its own pattern. `forward_stype` picks the
    result's storage type.
    """
    flip_a, flip_b = as_bool(transpose_a, "transpose_a"), as_bool(transpose_b, "transpose_b")
    if forward_stype is None:
        return apply2(_DOTS[flip_a, flip_b], lhs, rhs, common)
    stype = as_choice(forward_stype, "forward_stype", STYPES)
    return apply2(_StoredDot(transpose_a=flip_a, transpose_b=flip_b, forward_stype=stype), lhs, rhs, common)


class BatchDot(Guarded):
    """See `batch_dot`."""

    name = "batch_dot"
    input_names = ("lhs", "rhs")
    transpose_a: bool
    transpose_b: bool

    def infer_shape(self, a: Spec, b: Spec) -> Shape:
        left, right = a.shape[-2:][:: -1 if self.transpose_a else 1], b.shape[-2:][:: -1 if self.transpose_b else 1]
        if min(a.ndim, b.ndim) < 2 or a.shape[:-2] != b.shape[:-2] or left[1] != right[0]:
            flags = f"transpose_a={self.transpose_a}, transpose_b={self.transpose_b}"
            raise InvalidArgument(f"the shapes {a.shape} and {b.shape} do not line up with {flags}")
        return (*a.shape[:-2], left[0], right[1])

    def infer_dtype(self, *inputs: DType) -> DType:
        return check_dtype(formulas.add, one_dtype(inputs))

    def product(self, a: Spec, b: Spec) -> Product:
        """The sizes of the stack of products."""
        return product_of(a.shape, b.shape, self.transpose_a, self.transpose_b)

    @kernel(prepares=True)
    def gemm(self, plan: Plan, a: Spec, b: Spec) -> Callable[..., Buffer]:
        return plan.backend.prepare_matmul(self.product(a, b), plan.dtype, plan.shape)

    def gradient(self, step: Step, grad: Tensor, a: Tensor, b: Tensor) -> list[Tensor | None]:
        flip_a, flip_b = self.transpose_a, self.transpose_b
        for_a = (b, grad, flip_b, True) if flip_a else (grad, b, False, not flip_b)
        for_b = (grad, a, True, flip_a) if flip_b else (a, grad, not flip_a, False)
        return [
            batch_dot(*factors) if needed else None for factors, needed in zip((for_a, for_b), step.needs, strict=True)
        ]


_BATCH_DOTS = {(a, b): BatchDot(transpose_a=a, transpose_b=b) for a, b in _DOTS}


@builds()
def batch_dot(
    lhs: T = OMITTED,
    rhs: T = OMITTED,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: str | None = None,
    **common: Unpack[Common],
) -> T:
    """The matrix product over the last two axes, for each position on the others."""
    as_choice(forward_stype, "forward_stype", (None, DENSE))
    op = _BATCH_DOTS[as_bool(transpose_a, "transpose_a"), as_bool(transpose_b, "transpose_b")]
    return apply2(op, lhs, rhs, common)


def are_matrices_with_csr(*operands: Spec) -> bool:
    """Whether these are matrices, each CSR or dense, which `gemm2` hands to `dot`."""
    return all(x.ndim == 2 and x.stype != ROW_SPARSE for x in operands)


def scaled(x: Tensor, factor: float, what: str) -> Tensor:
    """`x * factor` in the dtype of `x`."""
    product = x * factor
    if product.dtype != x.dtype:
        raise InvalidArgument(f"{what} is {factor}, which needs floating-point matrices, not {x._spec.dtype} ones")
    return product


class _Gemm2(Op):
    name = "_linalg_gemm2"
    input_names = ("A", "B")
    transpose_a: bool
    transpose_b: bool
    alpha: float
    axis: int

    def takes_sparse(self, a: Spec, b: Spec) -> bool:
        return are_matrices_with_csr(a, b)

    def expand(self, a: Tensor, b: Tensor) -> Tensor:
        if self.alpha != 1 and a._spec.dtype == FLOAT16:  # the product may fit only once it is scaled
            return self.expand(a.astype(FLOAT32), b.astype(FLOAT32)).astype(FLOAT16)
        axis = resolve_axis(self.axis, a.ndim)
        if a.ndim != b.ndim or axis == a.ndim - 1:
            raise InvalidArgument(f"the shapes {a.shape} and {b.shape} hold no matrices with rows on axis {self.axis}")
        a, b = (move_axis(x, axis, x.ndim - 2) for x in (a, b))
        if a.stype == b.stype == DENSE:
            product = batch_dot(a, b, self.transpose_a, self.transpose_b)
        else:
            product = dot(a, b, self.transpose_a, self.transpose_b, CSR if a.stype == b.stype else DENSE)
        return move_axis(product if self.alpha == 1 else scaled(product, self.alpha, "alpha"), a.ndim - 2, axis)


@builds("_linalg_gemm2", "linalg_gemm2")
def gemm2(
    A: T = OMITTED,
    B: T = OMITTED,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    axis: int = -2,
    **common: Unpack[Common],
) -> T:
    """`alpha` times the products of matrices whose rows lie along `axis` and whose columns along the last."""
    op = _Gemm2(
        transpose_a=as_bool(transpose_a, "transpose_a"),
        transpose_b=as_bool(transpose_b, "transpose_b"),
        alpha=as_float(alpha, "alpha"),
        axis=as_int(axis, "axis"),
    )
    return apply2(op, A, B, common)
