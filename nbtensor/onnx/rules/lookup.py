"""Rules for the operators that take ids. A table keeps its dtype, and only the rows that are read are widened."""

import itertools
import math
from typing import Any

import numpy as np

from nbtensor.core.arguments import FLOAT32, FLOAT64, INT64
from nbtensor.core.context import backend_of
from nbtensor.core.spec import CSR
from nbtensor.onnx.entries import Entries, counts_at, rows_of, stored_entries, sums_at
from nbtensor.onnx.graph import Value
from nbtensor.onnx.ids import positions_of, rows_by_key, whole_numbers
from nbtensor.onnx.rules.table import Call, rule, sparse_rule
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.lookup.quantized import LARGEST_CODE

_BAGS = ("_embedding_bag", "_quantized_embedding_bag")


def taken_positions(call: Call, ids: Value) -> tuple[Value, int]:
    """The positions that an operator like `take` reads, and their axis."""
    axis = getattr(call.op, "axis", int(call.op.name == "_gather_columns")) % call.inputs[0].ndim
    caller = getattr(call.op, "caller", call.op.name)
    return positions_of(ids, call.shapes[0][axis], call.op.mode or "padded", caller), axis


@rule("take", "_gather_rows", "_gather_columns", widens=False)
def _take(call: Call, x: Value, ids: Value) -> Value:
    return x.take(*taken_positions(call, ids))


@rule("_gather_elements", widens=False)
def _gather_elements(call: Call, x: Value, positions: Value) -> Value:
    return x.flat().take(positions)


@rule("Embedding", "_contrib_SparseEmbedding", widens=False)
def _embedding(call: Call, ids: Value, table: Value) -> Value:
    return table.take(positions_of(ids, call.op.input_dim, call.op._mode(call.inputs[1]), "Embedding"))


def _rows(positions: Value, table: Value, peaks: Value | None = None) -> Value:
    rows = table.take(positions)
    if peaks is None:
        return rows.widened()
    return rows.astype(FLOAT32) * (1 / LARGEST_CODE) * peaks.take(positions).with_axis(-1)


def _padded_rows(call: Call, ids: Value, mode: str, *table: Value) -> tuple[Value, Value | None]:
    """The rows with zeros for the padding, and which ids are that."""
    size, padding = call.shapes[1][0], call.op.padding_idx
    if padding is None:
        return _rows(positions_of(ids, size, mode, "Embedding"), *table), None
    is_padding = ids.widened().equals(padding) if ids.is_float else ids.astype(INT64).equals(padding)
    positions = positions_of(is_padding.where(0, ids.widened()).astype(ids.dtype), size, mode, "Embedding")
    return is_padding.with_axis(-1).where(0, _rows(positions, *table)), is_padding


@rule("_padded_embedding", "_quantized_embedding", widens=False)
def _padded_embedding(call: Call, ids: Value, *table: Value) -> Value:
    return _padded_rows(call, ids, getattr(call.op, "mode", "raise"), *table)[0]


def _means(sums: Value, counts: Value) -> Value:
    return sums / counts.astype(sums.dtype).op("Max", 1).with_axis(1)


@rule(*_BAGS, widens=False)
def _bags(call: Call, ids: Value, *others: Value) -> Value:
    op, graph = call.op, call.graph
    table, optional = others[: len(op.table_names)], others[len(op.table_names) :]
    rows, is_padding = _padded_rows(call, ids, "raise", *table)
    if op.use_weights:
        weights = optional[-1].widened()
        rows = rows * (weights if is_padding is None else is_padding.where(0, weights)).with_axis(-1)
    ones = graph.full(call.shapes[0], 1, INT64) if is_padding is None else (~is_padding).astype(INT64)
    if op.use_offsets:
        indptr = graph.concat([whole_numbers(optional[0], None, "EmbeddingBag"), ids.length()])
        bags = rows_of(indptr, ids.length(), "EmbeddingBag: the offsets must start at 0 and never decrease")
        sums, counts = sums_at(rows, bags, call.shape), sums_at(ones, bags, call.shape[:1])
    else:
        sums, counts = rows.reduce("Sum", [1]), ones.reduce("Sum", [1])
    return sums if op.mode == "sum" else _means(sums, counts)


@sparse_rule(*_BAGS)
def _csr_bags(call: Call, batch: Value | Entries, *table: Value) -> Value | None:
    if call.inputs[0].stype != CSR:
        return None
    if isinstance(batch, Value) or call.op.mode == "mean":
        batch = stored_entries(batch, "EmbeddingBag")
    sums = batch.times(_rows(batch.columns, *table), call.shape[1])
    return sums if call.op.mode == "sum" else _means(sums, counts_at(batch.rows, call.shape[0]))


@rule("_field_rows", widens=False)
def _field_rows(call: Call, ids: Value) -> Value:
    starts = [0, *itertools.accumulate(call.op.sizes[:-1])]
    return positions_of(ids, call.op.sizes, "raise", "EmbeddingCollection") + starts


def _sorted_map(weight: Any) -> tuple[HostArray, HostArray, HostArray]:
    """The ids of a hashed table in order, their slots, and the rows."""
    ids, (ctx, array) = weight._map.held.ids, next(iter(weight._arrays.items()))
    slots = np.argsort(ids)
    return ids[slots], slots, backend_of(ctx).to_host(array._data)[: len(ids)]


@rule("HashEmbedding", widens=False)
def _hashed_lookup(call: Call, ids: Value, stand_in: Value) -> Value:
    weight, keys = call.op.table(), whole_numbers(ids, None, "HashEmbedding")
    if ids.is_float:
        keys = keys.checked(keys.astype(FLOAT64).equals(ids.astype(FLOAT64)), "HashEmbedding: an id has a fraction")
    ordered, slots, rows = call.graph.once(weight, lambda: _sorted_map(weight))
    return rows_by_key(call.graph.constant(rows), rows.shape, ordered, slots, keys)


@rule("pick", "batch_take", "_gather_along", widens=False)
def _choose(call: Call, x: Value, ids: Value) -> Value:
    axis, shape, mode, caller = call.op.lookup(*call.inputs)
    positions = positions_of(ids, call.shapes[0][axis], mode, caller).reshape(shape)
    return x.op("GatherElements", positions, axis=axis).reshape(call.shape)


@rule("one_hot", widens=False)
def _one_hot(call: Call, ids: Value) -> Value:
    op, graph = call.op, call.graph
    is_on = positions_of(ids, op.depth, "optional", op.name).with_axis(-1).equals(graph.arange(op.depth))
    return is_on.where(*[graph.constant(number, call.dtype).widened() for number in (op.on_value, op.off_value)])


@rule("_flat_positions", widens=False)
def _flat_positions(call: Call, coordinates: Value) -> Value:
    total = call.graph.constant(0, INT64)
    for axis, size in enumerate(call.op.shape):
        total = total * size + positions_of(coordinates.part(axis, axis + 1), size, "python", call.op.caller)
    return total.reshape(call.shape)


@rule("_replace_rows", widens=False)
def _replace_rows(call: Call, table: Value, ids: Value, rows: Value) -> Value:
    """ONNX does not say which of several rows for one id wins, but it can find the last."""
    graph, height, count = call.graph, call.shape[0], math.prod(call.shapes[1])
    positions = positions_of(ids, height, "python", call.op.caller).flat()
    sources = graph.arange(height).op("ScatterElements", positions, graph.arange(count) + height, reduction="max")
    return graph.concat([table, rows.reshape((count, *call.shape[1:]))]).take(sources)


@rule("_sparse_retain", widens=False)
def _retain(call: Call, x: Value, ids: Value) -> Value:
    is_kept = counts_at(positions_of(ids, call.shape[0], "raise", "retain").flat(), call.shape[0]) > 0
    kept = is_kept.with_axis(*range(1, len(call.shape))).where(x.widened(), 0).astype(call.dtype)
    inner = range(1 - len(call.shape), 0)
    kept.rows_at = lambda at: is_kept.take(at).with_axis(*inner).where(x.take(at).widened(), 0).astype(call.dtype)
    return kept


@rule("_checked_lengths", widens=False)
def _checked_lengths(call: Call, lengths: Value) -> Value:
    op = call.op
    whole = positions_of(lengths, op.steps + 1, "clip" if op.shortest is None else "raise", op.caller)
    return whole.checked(whole >= op.shortest, f"{op.caller}: a sequence is too short") if op.shortest else whole
