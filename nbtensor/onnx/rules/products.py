"""Rules for products of matrices. One with a CSR matrix costs only its entries."""

import math
import sys

from nbtensor.core.arguments import FLOAT64, INT64, Shape
from nbtensor.core.spec import CSR
from nbtensor.onnx.entries import Entries, stored_entries
from nbtensor.onnx.graph import Value
from nbtensor.onnx.rules.reductions import order_of
from nbtensor.onnx.rules.table import Call, rule, sparse_rule

_Operand = Value | Entries


def _matrix(x: Value, shape: Shape, keeps_first: bool) -> Value:
    """`x` with all its axes merged but the first, or else the last."""
    if len(shape) == 2:
        return x
    return x.reshape((shape[0], math.prod(shape[1:])) if keeps_first else (math.prod(shape[:-1]), shape[-1]))


def _flipped(x: Value, flips: bool, rank: int = 2) -> Value:
    return x.transpose(*range(rank - 2), rank - 1, rank - 2) if flips else x


@rule("dot")
def _dot(call: Call, a: Value, b: Value) -> Value:
    op, (left, right) = call.op, call.shapes
    a, b = _matrix(a, left, op.transpose_a), _matrix(b, right, not op.transpose_b)
    return (_flipped(a, op.transpose_a) @ _flipped(b, op.transpose_b)).reshape(call.shape)


def _entries_times(a: Entries, b: Value, shape: Shape, flips: bool) -> Value:
    b = _matrix(b, shape, not flips)
    rows = _flipped(b.take(a.columns, int(flips)), flips)
    return a.times(rows, math.prod(shape[:-1] if flips else shape[1:]))


@sparse_rule("dot")
def _sparse_dot(call: Call, a: _Operand, b: _Operand) -> _Operand | None:
    op, (left, right) = call.op, call.shapes
    if isinstance(a, Entries):
        a = a.transposed(op.transpose_a)
        if isinstance(b, Value):
            return _entries_times(a, b, right, op.transpose_b).reshape(call.shape)
        met = b.transposed(op.transpose_b).taken(a.columns, 0)
        values = a.values.widened().take(met.rows) * met.values.widened()
        product = Entries(a.rows.take(met.rows), met.columns, values, call.shape)
        return product if call.outputs[0].stype == CSR else product.dense
    if isinstance(b, Entries):
        product_flipped = _entries_times(b.transposed(not op.transpose_b), a, left, not op.transpose_a)
        return _flipped(product_flipped, True).reshape(call.shape)
    return None


@rule("batch_dot")
def _batch_dot(call: Call, a: Value, b: Value) -> Value:
    rank = len(call.shape)
    return _flipped(a, call.op.transpose_a, rank) @ _flipped(b, call.op.transpose_b, rank)


@rule("FullyConnected")
def _fully_connected(call: Call, x: Value, weight: Value, *bias: Value) -> Value:
    rows = _matrix(x, call.shapes[0], call.op.flatten)
    bias = tuple(each if spec.ndim == 1 else each.flat() for each, spec in zip(bias, call.inputs[2:], strict=True))
    out = rows.op("Gemm", weight, *bias, transB=1) if x.is_float else sum(bias, rows @ _flipped(weight, True))
    return out if len(call.shape) == 2 else out.reshape(call.shape)


@sparse_rule("FullyConnected")
def _sparse_fully_connected(call: Call, x: _Operand, weight: _Operand, *bias: _Operand) -> Value | None:
    if isinstance(x, Value):
        return None
    weight, *terms = (each.dense if isinstance(each, Entries) else each for each in (weight, *bias))
    return sum([term.widened().flat() for term in terms], _entries_times(x, weight, call.shapes[1], True))


@rule("_topk_dot")
def _best_products(call: Call, queries: Value, items: Value, exclude: Value | None = None) -> list[Value]:
    graph, (height, k), count = call.graph, call.shape, call.shapes[1][0]
    scores = queries @ _flipped(items, True)
    is_skipped = graph.full((height, count), 0, INT64) if exclude is None else (~exclude.equals(0)).astype(INT64)
    # Spare columns fill the places that are left over. A true -inf must come before them, and before skipped items.
    scores, is_skipped = scores.op("Pad", [0, 0, 0, k]), is_skipped.op("Pad", [0, 0, 0, k], 1) > 0
    order = order_of(is_skipped.where(-math.inf, scores.astype(FLOAT64).op("Max", -sys.float_info.max)), k, 1, False)
    is_left_over = is_skipped.op("GatherElements", order, axis=1)
    return [is_left_over.where(-math.inf, scores.op("GatherElements", order, axis=1)), is_left_over.where(-1, order)]


@sparse_rule("_topk_dot")
def _best_products_but_entries(call: Call, *inputs: _Operand) -> list[Value] | None:
    queries, items = (x.dense.widened() if isinstance(x, Entries) else x.widened() for x in inputs[:2])
    if len(inputs) < 3 or call.inputs[2].stype != CSR:
        return None
    exclude = stored_entries(inputs[2], call.op.name)
    return _best_products(call, queries, items, exclude.with_values(exclude.columns + 1).dense)
