"""Looking up rows by id, and the row-sparse gradients that come of it."""

from typing import ClassVar, Unpack

from nbtensor.core.alignment import add_into
from nbtensor.core.arguments import (
    FLOAT32,
    INT64,
    DType,
    DTypeLike,
    Shape,
    as_bool,
    as_dtype,
    as_int,
    as_optional_int,
    resolve_axis,
)
from nbtensor.core.array import T, Tensor
from nbtensor.core.context import Backend
from nbtensor.core.dispatch import apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds, cached_op, kernel, on_cpu
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, Spec, expect_shape
from nbtensor.core.step import Patch, Step
from nbtensor.core.storage import Csr, RowSparse, Storage, read_rows, to_dense, values_of
from nbtensor.operators.elementwise.pointwise import densely, unify
from nbtensor.operators.lookup.ids import positions_of
from nbtensor.operators.patches import Placing, patch
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer
from nbtensor_ops.dtypes import is_bfloat16, working_dtype


def look_up(backend: Backend, table: Storage, positions: Buffer) -> Buffer:
    """`read_rows` in the table's working dtype."""
    if not is_bfloat16(values_of(table).dtype):
        return read_rows(backend, table, positions)
    if type(table) is RowSparse and not table.is_full:
        positions = backend.search(table.indices, positions, True)
    return backend.gather_wide_rows(values_of(table), positions)


class GatherRows(Op):
    """`table[ids]`. `mode` says what an id out of range means; `caller` is named in errors."""

    rearranges = True
    bfloat16_inputs = (0,)
    name = "_gather_rows"
    free_inputs = (1,)
    mode: str
    caller: str

    def infer_shape(self, table: Spec, ids: Spec) -> Shape:
        if not table.ndim:
            raise InvalidArgument("cannot index an array with no axes")
        return ids.shape + table.shape[1:]

    def infer_dtype(self, table: DType, ids: DType) -> DType:
        return working_dtype(table)

    @kernel(CSR, DENSE, gives=CSR, when=lambda op, table, ids: ids.ndim == 1)
    def csr_rows(self, plan: Plan, table: Csr, ids: Buffer) -> Csr:
        return table.take_rows(plan.backend, positions_of(plan.backend, ids, table.shape[0], self.mode, self.caller))

    @kernel(DENSE, DENSE)
    @kernel(ROW_SPARSE, DENSE)
    def gather(self, plan: Plan, table: Storage, ids: Buffer) -> Buffer:
        return look_up(plan.backend, table, positions_of(plan.backend, ids, table.shape[0], self.mode, self.caller))

    def gradient(self, step: Step, grad: Tensor, table: Tensor, ids: Tensor) -> list[Tensor | Patch | None]:
        return [table_gradient(grad, ids, table.shape, self.mode, step.wants(0) == ROW_SPARSE), None]


class RowSums(Op):
    """Zeros of `shape`, stored as `stype`, with each of some rows added where its id says."""

    free_inputs = (1,)
    shape: Shape
    stype: str

    def _sums(self, backend: Backend, rows: Buffer, ids: Buffer) -> RowSparse:
        raise NotImplementedError

    @kernel(DENSE, DENSE, gives=ROW_SPARSE, when=lambda op, rows, ids: op.stype == ROW_SPARSE)
    def sums_by_row(self, plan: Plan, rows: Buffer, ids: Buffer) -> RowSparse:
        return self._sums(plan.backend, rows, ids)

    @kernel()
    def dense(self, plan: Plan, rows: Buffer, ids: Buffer) -> Buffer:
        return to_dense(plan.backend, self._sums(plan.backend, rows, ids))


class ScatterRows(RowSums, Placing):
    """See `scatter_rows`."""

    name = "_scatter_rows"
    mode: str

    def infer_shape(self, rows: Spec, ids: Spec) -> Shape:
        expect_shape(rows, ids.shape + self.shape[1:], "the rows")
        return self.shape

    def _sums(self, backend: Backend, rows: Buffer, ids: Buffer) -> RowSparse:
        positions = positions_of(backend, ids, self.shape[0], self.mode, self.name, known=True).reshape(ids.size)
        distinct, sums = backend.sum_by_position(positions, self.shape[0], rows.reshape((ids.size, *self.shape[1:])))
        return RowSparse(sums, distinct, self.shape)

    def add_to(self, backend: Backend, target: Buffer, *inputs: Buffer) -> None:
        add_into(backend, target, self._sums(backend, *inputs))

    def gradient(self, step: Step, grad: Tensor, rows: Tensor, ids: Tensor) -> list[Tensor | None]:
        return [apply2(GatherRows(mode=self.mode, caller=self.name), grad, ids), None]


def scatter_rows(rows: Tensor, ids: Tensor, shape: Shape, mode: str, stype: str) -> Tensor:
    """Zeros of `shape` with each of `rows` added at its id."""
    return apply2(cached_op(ScatterRows, shape=shape, mode=mode, stype=stype), densely(rows), ids)


def table_gradient(grad: Tensor, ids: Tensor, shape: Shape, mode: str, is_sparse: bool) -> Tensor | Patch:
    """The gradient of a table of `shape` whose rows `ids` were looked up."""
    if is_sparse or ids.stype != DENSE:
        return scatter_rows(grad, ids, shape, mode, ROW_SPARSE if is_sparse else DENSE)
    return patch(cached_op(ScatterRows, shape=shape, mode=mode, stype=DENSE), densely(grad), ids)


class Embedding(Op):
    """See `embedding`."""

    name = "Embedding"
    input_names = ("data", "weight")
    free_inputs = (0,)
    bfloat16_inputs = (1,)
    default_dtypes = {1: FLOAT32}
    # The storage type of a weight variable that a symbol creates.
    weight_stype: ClassVar[str] = DENSE
    input_dim: int
    output_dim: int
    dtype: DType
    sparse_grad: bool

    def infer_shape(self, ids: Spec, weight: Spec) -> Shape:
        expect_shape(weight, (self.input_dim, self.output_dim), "the weight, by input_dim and output_dim,")
        return (*ids.shape, self.output_dim)

    def infer_dtype(self, ids: DType, weight: DType) -> DType:
        if self.dtype not in (FLOAT32, weight) and working_dtype(self.dtype) != weight:  # `nd.load` widens bfloat16
            raise InvalidArgument(f"dtype is {self.dtype}, but the weight has dtype {weight}")
        return working_dtype(weight)

    def complete_dtypes(self, inputs: list[DType | None]) -> None:
        if inputs[1] is None and self.dtype != FLOAT32:  # float32 is also what `dtype` is when nobody set it
            inputs[1] = self.dtype

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        if not inputs[1] or 0 in inputs[1]:
            inputs[1] = unify(inputs[1], (self.input_dim, self.output_dim))

    def _mode(self, weight: Spec) -> str:
        return "raise" if self.sparse_grad or weight.stype != DENSE else "padded"

    @kernel(DENSE, DENSE)
    @kernel(DENSE, ROW_SPARSE)
    def gather(self, plan: Plan, ids: Buffer, weight: Storage) -> Buffer:
        return look_up(
            plan.backend, weight, positions_of(plan.backend, ids, self.input_dim, self._mode(plan.inputs[1]), self.name)
        )

    def gradient(self, step: Step, grad: Tensor, ids: Tensor, weight: Tensor) -> list[Tensor | Patch | None]:
        if not step.needs[1]:
            return [None, None]
        is_sparse = self.sparse_grad or step.wants(1) == ROW_SPARSE
        return [None, table_gradient(grad, ids, weight.shape, self._mode(weight._spec), is_sparse)]


class _SparseEmbedding(Embedding):
    name = "_contrib_SparseEmbedding"
    unsaved = ("sparse_grad",)
    weight_stype = ROW_SPARSE


def _sizes(input_dim: int, output_dim: int, dtype: DTypeLike) -> dict[str, int | DType]:
    sizes = {"input_dim": as_int(input_dim, "input_dim"), "output_dim": as_int(output_dim, "output_dim")}
    return {**sizes, "dtype": as_dtype(dtype)}


@builds("Embedding")
def embedding(
    data: T = OMITTED,
    weight: T = OMITTED,
    input_dim: int = OMITTED,
    output_dim: int = OMITTED,
    dtype: DTypeLike = None,
    sparse_grad: bool = False,
    **common: Unpack[Common],
) -> T:
    """The row of `weight` for each id in `data`.

    With `sparse_grad` the weight's gradient is row-sparse. An id out of range is an error, except that the
    padding -1 reads the first row if neither the weight nor its gradient is sparse.
    """
    op = Embedding(**_sizes(input_dim, output_dim, dtype), sparse_grad=as_bool(sparse_grad, "sparse_grad"))  # type: ignore[arg-type]
    return apply2(op, data, weight, common)


@builds("_contrib_SparseEmbedding")
def sparse_embedding(
    data: T = OMITTED,
    weight: T = OMITTED,
    input_dim: int = OMITTED,
    output_dim: int = OMITTED,
    dtype: DTypeLike = None,
    sparse_grad: bool = True,
    deterministic: bool = True,
    **common: Unpack[Common],
) -> T:
    """`Embedding` whose gradient is always row-sparse and deterministic, as in MXNet whatever the flags say."""
    op = _SparseEmbedding(**_sizes(input_dim, output_dim, dtype), sparse_grad=True)  # type: ignore[arg-type]
    return apply2(op, data, weight, common)


class _Retain(Op):
    name = "_sparse_retain"
    input_names = ("data", "indices")
    free_inputs = (1,)
    bfloat16_inputs = (0,)

    def infer_shape(self, x: Spec, ids: Spec) -> Shape:
        return x.shape

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        inputs[0] = outputs[0] = unify(inputs[0], outputs[0])

    @kernel(ROW_SPARSE, DENSE, gives=ROW_SPARSE)
    @kernel(DENSE, DENSE, gives=ROW_SPARSE)
    def chosen_rows(self, plan: Plan, x: Storage, ids: Buffer) -> RowSparse:
        positions = positions_of(plan.backend, ids, x.shape[0], "raise", "retain").reshape(ids.size)
        rows, _ = plan.backend.group(positions, x.shape[0])
        return RowSparse(read_rows(plan.backend, x, rows), rows, x.shape)

    def gradient(self, step: Step, grad: Tensor, x: Tensor, ids: Tensor) -> list[Tensor | None]:
        return [retain(grad, ids), None]


@builds("_sparse_retain")
def retain(data: T = OMITTED, indices: T = OMITTED, **common: Unpack[Common]) -> T:
    """A row-sparse array that stores just the rows `indices` of `data`, even those that `data` does not store."""
    return apply2(_Retain(), data, indices, common)


class _CountEntries(Op):
    name = "_contrib_getnnz"
    axis: int | None

    def infer_shape(self, x: Spec) -> Shape:
        if x.stype != CSR:
            raise InvalidArgument(f"needs a csr array, not a {x.stype} one")
        return (1,) if self.axis is None else (x.shape[1 - resolve_axis(self.axis, 2)],)

    def infer_dtype(self, *inputs: DType) -> DType:
        return INT64

    @kernel(CSR, when=lambda op, x: op.axis in (0, -2) and on_cpu(op, x))
    def with_scipy(self, plan: Plan, x: Csr) -> Buffer:
        return plan.backend.from_host(x.as_scipy(plan.backend, "csr_matrix").getnnz(0), INT64)

    @kernel(CSR)
    def counts(self, plan: Plan, x: Csr) -> Buffer:
        backend = plan.backend
        if self.axis is None:
            return backend.full((1,), INT64, len(x.indices))
        if self.axis % 2:
            return backend.binary(formulas.subtract, x.indptr[1:], x.indptr[:-1])
        columns, counts = backend.sum_by_position(x.indices, x.shape[1], backend.full(x.indices.shape, INT64, 1))
        return to_dense(backend, RowSparse(counts, columns, plan.shape))


@builds("_contrib_getnnz")
def getnnz(data: T = OMITTED, axis: int | None = None, **common: Unpack[Common]) -> T:
    """How many entries a CSR matrix stores: in all, in each column (`axis=0`) or in each row (`axis=1`)."""
    return apply1(_CountEntries(axis=as_optional_int(axis, "axis")), data, common)
