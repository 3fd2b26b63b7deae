"""Lookups in an int8 table: a matrix of `codes`, and the float32 peak of each row. docs/compact-tables.md has more."""

from typing import Unpack

import numpy as np

from nbtensor.core.arguments import FLOAT32, INT64, DType, Shape, as_choice, as_optional_int
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.op import OMITTED, Common, Op, builds, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, Spec, expect_shape, one_dtype
from nbtensor.core.step import Step
from nbtensor.core.storage import Csr
from nbtensor.operators.lookup.bags import Bagging, _OnBags
from nbtensor.operators.lookup.ids import positions_of
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer

INT8 = np.dtype("int8")


def _width(codes: Spec, peaks: Spec) -> int:
    if codes.ndim != 2:
        raise InvalidArgument(f"the codes must be a matrix, but have shape {codes.shape}")
    expect_shape(peaks, codes.shape[:1], "the peaks, one for each row,")
    return codes.shape[1]


def _decoded(plan: Plan, codes: Buffer, peaks: Buffer, positions: Buffer) -> Buffer:
    if codes.dtype != INT8:  # not in the dtype rules, which shape inference calls with float32 throughout
        raise InvalidArgument(f"the codes of a quantized table must be int8, not {codes.dtype}")
    return plan.backend.decode_rows(codes, peaks, positions)


class _Decoding(Op):
    """Its last two inputs are the codes and the peaks."""

    def gradient(self, step: Step, grad: Tensor, *inputs: Tensor) -> list[None]:
        if any(step.needs[1:]) or (step.needs[0] and inputs[0].stype == CSR):
            raise MXNetError("a quantized table only serves, and gives no gradient to itself or to the weights of ids")
        return [None] * len(inputs)


class _QuantizedEmbedding(_Decoding):
    name = "_quantized_embedding"
    input_names = ("data", "codes", "peaks")
    free_inputs = (0, 1)
    default_dtypes = {1: INT8, 2: FLOAT32}
    padding_idx: int | None
    mode: str

    def infer_shape(self, ids: Spec, codes: Spec, peaks: Spec) -> Shape:
        return (*ids.shape, _width(codes, peaks))

    def infer_dtype(self, ids: DType, codes: DType, peaks: DType) -> DType:
        return one_dtype([FLOAT32, peaks])

    def _positions(self, plan: Plan, ids: Buffer, limit: int) -> Buffer:
        backend = plan.backend
        if self.padding_idx is None:
            return positions_of(backend, ids, limit, self.mode, "Embedding")
        ids = backend.cast(ids, INT64) if ids.dtype.kind != "f" else ids
        is_id = backend.binary(formulas.not_equal, ids, backend.scalar(self.padding_idx, ids.dtype))
        # Padding is checked as id 0, and then becomes -1.
        positions = positions_of(backend, backend.binary(formulas.multiply, ids, is_id), limit, self.mode, "Embedding")
        offsets = backend.binary(formulas.subtract, backend.cast(is_id, INT64), backend.scalar(1, INT64))
        return backend.binary(formulas.add, positions, offsets)

    @kernel()
    def decode(self, plan: Plan, ids: Buffer, codes: Buffer, peaks: Buffer) -> Buffer:
        return _decoded(plan, codes, peaks, self._positions(plan, ids, len(codes)))


@builds("_quantized_embedding")
def quantized_embedding(
    data: T = OMITTED,
    codes: T = OMITTED,
    peaks: T = OMITTED,
    padding_idx: int | None = None,
    mode: str = "raise",
    **common: Unpack[Common],
) -> T:
    """The operator of `gluon.nn.QuantizedEmbedding`. With the `mode` `padded`, the id -1 reads the first row."""
    padding, mode = as_optional_int(padding_idx, "padding_idx"), as_choice(mode, "mode", ("raise", "padded"))
    return apply(_QuantizedEmbedding(padding_idx=padding, mode=mode), (data, codes, peaks), common)


def _pooled(plan: Plan, indptr: Buffer, rows: Buffer, weights: Buffer, codes: Buffer, peaks: Buffer) -> Buffer:
    """Each row in use is decoded once."""
    distinct, slots = plan.backend.group(rows, len(codes))
    return plan.backend.csr_dot(indptr, slots, weights, _decoded(plan, codes, peaks, distinct))


class _PoolQuantized(_Decoding, _OnBags):
    name = "_pool_quantized_bags"
    follows_pooling = False

    def infer_shape(self, ids: Spec, offsets: Spec, weights: Spec, codes: Spec, peaks: Spec) -> Shape:
        return offsets.size, _width(codes, peaks)

    @kernel()
    def sums(self, plan: Plan, ids: Buffer, offsets: Buffer, weights: Buffer, codes: Buffer, peaks: Buffer) -> Buffer:
        bags = self._bags(plan, ids, offsets)
        return _pooled(plan, bags.indptr, bags.rows, self._weights(plan, bags, weights), codes, peaks)


class _PoolQuantizedCsr(_Decoding):
    name = "_pool_quantized_csr"

    def infer_shape(self, batch: Spec, codes: Spec, peaks: Spec) -> Shape:
        expect_shape(batch, (batch.shape[0], codes.shape[0]), "a CSR batch")
        return batch.shape[0], _width(codes, peaks)

    def infer_dtype(self, batch: DType, codes: DType, peaks: DType) -> DType:
        return one_dtype([FLOAT32, peaks, batch])

    @kernel(CSR, DENSE, DENSE)
    def sums(self, plan: Plan, batch: Csr, codes: Buffer, peaks: Buffer) -> Buffer:
        return _pooled(plan, batch.indptr, batch.indices, batch.values, codes, peaks)


class _QuantizedEmbeddingBag(Bagging):
    name = "_quantized_embedding_bag"
    table_names = ("codes", "peaks")
    default_dtypes = {1: INT8, 2: FLOAT32}

    def complete_dtypes(self, inputs: list[DType | None]) -> None:
        if self.use_weights:
            inputs[-1] = inputs[-1] or FLOAT32

    def infer_dtype(self, ids: DType, codes: DType, peaks: DType, *optional: DType) -> DType:
        return one_dtype([FLOAT32, peaks, *optional[self.use_offsets :]])

    def _given_dtype(self, *table: Tensor) -> DType:
        return FLOAT32

    def _csr_sums(self, batch: Tensor, summed_in: DType, *table: Tensor) -> Tensor:
        return apply(_PoolQuantizedCsr(), (batch, *table))

    def _pooling(self, shape: Shape) -> _OnBags:
        return _PoolQuantized(table_shape=shape, padding=self.padding_idx)


@builds("_quantized_embedding_bag")
def quantized_embedding_bag(
    data: T = OMITTED,
    codes: T = OMITTED,
    peaks: T = OMITTED,
    *optional: T,
    mode: str = "sum",
    padding_idx: int | None = None,
    use_offsets: bool = False,
    use_weights: bool = False,
    **common: Unpack[Common],
) -> T:
    """The operator of `gluon.nn.QuantizedEmbeddingBag`. See `embedding_bag`."""
    op = _QuantizedEmbeddingBag.checked(mode, padding_idx, use_offsets, use_weights, len(optional))
    return apply(op, (data, codes, peaks, *optional), common)
