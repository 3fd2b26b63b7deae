"""Pooling bags of table rows, without ever holding the rows of all ids at once.

The pooled sum is linear in the ids' weights and in the table. Its gradients are the other two
operators here, and theirs are again these three.

A mean of float16 rows is summed in float32, since its sum may not fit. So the table's dtype may be
narrower than that of the weights, and then only the rows in use are cast. Kernels read bfloat16 as it is.
"""

from typing import Any, ClassVar, NamedTuple, Self, Unpack

import numpy as np

from nbtensor.core.arguments import INT64, DType, Shape, as_bool, as_choice, as_optional_int
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import ANY, OMITTED, Common, Op, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, Spec, computing_dtype, expect_shape, one_dtype, require_float
from nbtensor.core.step import Step
from nbtensor.core.storage import Csr, RowSparse, Storage, as_dense, read_rows, to_dense, values_of
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.linalg.dot import Dot, dot
from nbtensor.operators.lookup.ids import positions_of
from nbtensor.operators.lookup.rows import getnnz
from nbtensor.operators.shape.creation import arange, full
from nbtensor.operators.shape.reshaping import view_as
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer
from nbtensor_ops.dtypes import working_dtype

_CALLER = "EmbeddingBag"


class _Bags(NamedTuple):
    """Checked bags in the layout of a CSR matrix, but unsorted and with repeats."""

    indptr: Buffer
    rows: Buffer
    kept: Buffer | None  # the positions of the ids that are not padding, if there can be any padding


def _rows_in_dtype(plan: Plan, rows: Buffer, table: Storage) -> tuple[Buffer, Buffer]:
    """A dense buffer that suits the result's dtype and holds these `rows` of the table, after their places in it."""
    backend = plan.backend
    if working_dtype(values_of(table).dtype) == plan.dtype:
        return rows, as_dense(backend, table)
    distinct, slots = backend.group(rows, table.shape[0])
    return slots, backend.cast(read_rows(backend, table, distinct), plan.dtype)


class _OnBags(Op):
    """Takes a vector of ids and the offset of each bag in it, and then inputs of its own."""

    free_inputs = (0, 1, 3)
    bfloat16_inputs = (3,)
    # Whether `_Pool` has checked the same bags before.
    follows_pooling: ClassVar[bool] = True
    table_shape: Shape
    padding: int | None

    def _like(self, kind: type["_OnBags"], **fields: object) -> Op:
        return kind(table_shape=self.table_shape, padding=self.padding, **fields)

    def _indptr(self, plan: Plan, offsets: Buffer, count: int) -> Buffer:
        backend = plan.backend
        starts = positions_of(plan.backend, offsets, count + 1, "raise", f"{_CALLER}'s offsets", self.follows_pooling)
        ends = backend.concatenate([starts, backend.full((1,), INT64, count)], 0)
        steps = backend.binary(formulas.subtract, ends[1:], ends[:-1])
        # With the first offset negated, none of these may be negative.
        gaps = backend.concatenate([backend.binary(formulas.subtract, backend.scalar(0, INT64), ends[:1]), steps], 0)
        resolve = backend.resolve_known_ids if self.follows_pooling else backend.resolve_ids
        if resolve(gaps, count + 1, "raise")[1] is not None:
            given = backend.to_host(starts)
            raise InvalidArgument(f"{_CALLER}: the offsets must start at 0 and never decrease, but are {given}")
        return ends

    def _bags(self, plan: Plan, ids: Buffer, offsets: Buffer) -> _Bags:
        backend, indptr = plan.backend, self._indptr(plan, offsets, len(ids))
        check = (self.table_shape[0], "raise", _CALLER, self.follows_pooling)
        if self.padding is None:
            return _Bags(indptr, positions_of(plan.backend, ids, *check), None)
        ids = backend.cast(ids, INT64) if ids.dtype.kind != "f" else ids
        is_id = backend.binary(formulas.not_equal, ids, backend.scalar(self.padding, ids.dtype))
        # Padding is checked as id 0, so that an error gives the position that the caller knows.
        rows = positions_of(plan.backend, backend.binary(formulas.multiply, ids, is_id), *check)
        kept = backend.nonzero_rows(is_id)
        return _Bags(backend.search(kept, indptr, False), backend.gather_rows(rows, kept), kept)

    def _weights(self, plan: Plan, bags: _Bags, weights: Buffer) -> Buffer:
        return weights if bags.kept is None else plan.backend.gather_rows(weights, bags.kept)

    def _pool(self, ids: Tensor, offsets: Tensor, weights: Tensor, table: Tensor) -> Tensor:
        return apply(self._like(_Pool, sparse_grad=False), (ids, offsets, densely(weights), table))

    def _spread(
        self, ids: Tensor, offsets: Tensor, weights: Tensor, pooled: Tensor, table: Tensor, stype: str
    ) -> Tensor:
        sums: Tensor = apply(self._like(_Spread, stype=stype), (ids, offsets, densely(weights), densely(pooled)))
        return sums.astype(working_dtype(table._spec.dtype), copy=False)

    def _score(self, ids: Tensor, offsets: Tensor, pooled: Tensor, table: Tensor) -> Tensor:
        return apply(self._like(_Score), (ids, offsets, densely(pooled), table))


class _Pool(_OnBags):
    """For each bag, the weighted sum of its rows."""

    name = "_pool_bags"
    follows_pooling = False
    float_only = True
    sparse_grad: bool

    def infer_shape(self, ids: Spec, offsets: Spec, weights: Spec, table: Spec) -> Shape:
        return (offsets.size, self.table_shape[1])

    @kernel(DENSE, DENSE, DENSE, ANY)
    def sums(self, plan: Plan, ids: Buffer, offsets: Buffer, weights: Buffer, table: Storage) -> Buffer:
        bags = self._bags(plan, ids, offsets)
        rows, dense = _rows_in_dtype(plan, bags.rows, table)
        return plan.backend.csr_dot(bags.indptr, rows, self._weights(plan, bags, weights), dense)

    def gradient(
        self, step: Step, grad: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor, table: Tensor
    ) -> list[Tensor | None]:
        stype = ROW_SPARSE if self.sparse_grad or step.wants(3) == ROW_SPARSE else DENSE
        return [
            None,
            None,
            self._score(ids, offsets, grad, table) if step.needs[2] else None,
            self._spread(ids, offsets, weights, grad, table, stype) if step.needs[3] else None,
        ]


class _Spread(_OnBags):
    """A table of zeros, to which each id adds its weight times its bag's vector."""

    name = "_spread_bags"
    stype: str

    def infer_shape(self, ids: Spec, offsets: Spec, weights: Spec, pooled: Spec) -> Shape:
        return self.table_shape

    @kernel(gives=ROW_SPARSE, when=lambda op, *_: op.stype == ROW_SPARSE)
    def sums_by_row(self, plan: Plan, ids: Buffer, offsets: Buffer, weights: Buffer, pooled: Buffer) -> RowSparse:
        bags = self._bags(plan, ids, offsets)
        rows, sums = plan.backend.csr_transposed_dot(
            bags.indptr, bags.rows, self._weights(plan, bags, weights), self.table_shape[0], pooled, {}, True
        )
        return RowSparse(sums, rows, self.table_shape)

    @kernel()
    def dense(self, plan: Plan, *inputs: Buffer) -> Buffer:
        return to_dense(plan.backend, self.sums_by_row(plan, *inputs))

    def gradient(
        self, step: Step, grad: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor, pooled: Tensor
    ) -> list[Tensor | None]:
        return [
            None,
            None,
            self._score(ids, offsets, pooled, grad) if step.needs[2] else None,
            self._pool(ids, offsets, weights, grad) if step.needs[3] else None,
        ]


class _Score(_OnBags):
    """For each id, the product of its row and its bag's vector."""

    name = "_score_bags"

    def infer_shape(self, ids: Spec, offsets: Spec, pooled: Spec, table: Spec) -> Shape:
        return ids.shape

    @kernel(DENSE, DENSE, DENSE, ANY)
    def products(self, plan: Plan, ids: Buffer, offsets: Buffer, pooled: Buffer, table: Storage) -> Buffer:
        bags, backend = self._bags(plan, ids, offsets), plan.backend
        rows, dense = _rows_in_dtype(plan, bags.rows, table)
        scores = backend.sampled_dot(bags.indptr, rows, pooled, dense)
        return scores if bags.kept is None else to_dense(backend, RowSparse(scores, bags.kept, plan.shape))

    def gradient(
        self, step: Step, grad: Tensor, ids: Tensor, offsets: Tensor, pooled: Tensor, table: Tensor
    ) -> list[Tensor | None]:
        stype = ROW_SPARSE if step.wants(3) == ROW_SPARSE else DENSE
        return [
            None,
            None,
            self._pool(ids, offsets, grad, table) if step.needs[2] else None,
            self._spread(ids, offsets, grad, pooled, table, stype) if step.needs[3] else None,
        ]


class _Sizes(_OnBags):
    """How many ids each bag has."""

    name = "_bag_sizes"

    def infer_shape(self, ids: Spec, offsets: Spec) -> Shape:
        return offsets.shape

    def infer_dtype(self, *inputs: DType) -> DType:
        return INT64

    @kernel()
    def counts(self, plan: Plan, ids: Buffer, offsets: Buffer) -> Buffer:
        indptr = self._bags(plan, ids, offsets).indptr
        return plan.backend.binary(formulas.subtract, indptr[1:], indptr[:-1])


class _PoolCsr(Dot):
    """The product of a CSR batch and a table of a narrower dtype."""

    def infer_dtype(self, *inputs: DType) -> DType:
        return inputs[0]

    @kernel(CSR, ANY)
    def sums(self, plan: Plan, batch: Csr, table: Storage) -> Buffer:
        rows, dense = _rows_in_dtype(plan, batch.indices, table)
        return plan.backend.csr_dot(batch.indptr, rows, batch.values, dense)

    def gradient(self, step: Step, grad: Tensor, a: Tensor, b: Tensor) -> list[Tensor | None]:
        for_a, for_b = super().gradient(step, grad, a, b.astype(a.dtype) if step.needs[0] else b)
        return [for_a, None if for_b is None else for_b.astype(b.dtype)]


def _means(sums: Tensor, sizes: Tensor, dtype: DType) -> Tensor:
    """Each row over its size, in `dtype`. An empty bag has a sum of zero, whatever it is divided by."""
    reciprocals = (1 / sizes.astype("float64").clip(1, np.inf)).astype(sums.dtype)
    return (sums * view_as(reciprocals, (len(sizes), 1))).astype(dtype, copy=False)


class Bagging(Op):
    """Takes ids in any form of `EmbeddingBag`, the arrays of a table, and the offsets and weights that it uses."""

    expands_sparse = True
    table_names: ClassVar[tuple[str, ...]]
    mode: str
    padding_idx: int | None
    use_offsets: bool
    use_weights: bool

    @classmethod
    def checked(
        cls, mode: str, padding_idx: int | None, use_offsets: bool, use_weights: bool, optional: int, **fields: Any
    ) -> Self:
        """The operator for a user's arguments, and so many `optional` inputs."""
        op = cls(
            mode=as_choice(mode, "mode", ("sum", "mean")),
            padding_idx=as_optional_int(padding_idx, "padding_idx"),
            use_offsets=as_bool(use_offsets, "use_offsets"),
            use_weights=as_bool(use_weights, "use_weights"),
            **fields,
        )
        if optional != op.use_offsets + op.use_weights:
            raise InvalidArgument(f"{_CALLER}: needs the inputs {', '.join(op.input_names)}")
        return op

    @property
    def input_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("data", *self.table_names, *["offsets"] * self.use_offsets, *["weights"] * self.use_weights)

    @property
    def free_inputs(self) -> tuple[int, ...]:  # type: ignore[override]
        return (0, 1 + len(self.table_names)) if self.use_offsets else (0,)

    def _given_dtype(self, *table: Tensor) -> DType:
        raise NotImplementedError

    def _csr_sums(self, batch: Tensor, summed_in: DType, *table: Tensor) -> Tensor:
        raise NotImplementedError

    def _pooling(self, shape: Shape) -> _OnBags:
        raise NotImplementedError

    def expand(self, ids: Tensor, *others: Tensor) -> Tensor:
        table, optional = others[: len(self.table_names)], others[len(self.table_names) :]
        if table[0].ndim != 2:
            raise InvalidArgument(f"the table must be a matrix, but has shape {table[0].shape}")
        dtype = self._given_dtype(*table)
        summed_in = dtype if self.mode == "sum" else computing_dtype(require_float(dtype))
        if ids.stype == CSR:
            if optional or self.padding_idx is not None:
                raise InvalidArgument("a CSR batch holds its own offsets and weights, and has no padding")
            sums = self._csr_sums(ids, summed_in, *table)
            return sums if self.mode == "sum" else _means(sums, getnnz(ids, 1), dtype)
        if ids.ndim != (1 if self.use_offsets else 2) or (self.use_offsets and optional[0].ndim != 1):
            raise InvalidArgument(
                "the ids must be a matrix with a bag in each row, or a vector with a vector of offsets, "
                f"but have shape {ids.shape}, {'with' if self.use_offsets else 'without'} offsets"
            )
        if self.use_weights:
            expect_shape(optional[-1]._spec, ids.shape, "the weights, like the ids,")
        flat = (ids.size,)
        weights = view_as(densely(optional[-1]), flat) if self.use_weights else full(flat, 1, ids.ctx, summed_in)
        offsets = optional[0] if self.use_offsets else arange(len(ids), ctx=ids.ctx, dtype=INT64) * ids.shape[1]
        bags = view_as(densely(ids), flat), offsets
        pool = self._pooling(table[0].shape)
        sums = apply(pool, (*bags, weights.astype(summed_in, copy=False), *table))
        return sums if self.mode == "sum" else _means(sums, apply(pool._like(_Sizes), bags), dtype)


class _EmbeddingBag(Bagging):
    name = "_embedding_bag"
    table_names = ("weight",)
    sparse_grad: bool

    def infer_dtype(self, ids: DType, table: DType, *optional: DType) -> DType:
        return one_dtype([working_dtype(table), *optional[self.use_offsets :]])

    def _given_dtype(self, *table: Tensor) -> DType:
        return working_dtype(table[0]._spec.dtype)

    def _csr_sums(self, batch: Tensor, summed_in: DType, *table: Tensor) -> Tensor:
        dtype = self._given_dtype(*table)
        if summed_in == dtype or batch._spec.dtype != dtype:  # `dot` refuses two dtypes
            return densely(dot(batch, table[0]))
        return apply(_PoolCsr(transpose_a=False, transpose_b=False), (batch.astype(summed_in), *table))

    def _pooling(self, shape: Shape) -> _OnBags:
        return _Pool(table_shape=shape, padding=self.padding_idx, sparse_grad=self.sparse_grad)


@builds("_embedding_bag")
def embedding_bag(
    data: T = OMITTED,
    weight: T = OMITTED,
    *optional: T,
    mode: str = "sum",
    padding_idx: int | None = None,
    sparse_grad: bool = True,
    use_offsets: bool = False,
    use_weights: bool = False,
    **common: Unpack[Common],
) -> T:
    """The operator of `gluon.nn.EmbeddingBag`. `optional` holds the offsets, then the weights, as the flags say."""
    sparse_grad = as_bool(sparse_grad, "sparse_grad")
    op = _EmbeddingBag.checked(mode, padding_idx, use_offsets, use_weights, len(optional), sparse_grad=sparse_grad)
    return apply(op, (data, weight, *optional), common)
