"""How rules other than products and bags keep a CSR matrix as its entries."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from nbtensor.core.arguments import FLOAT64, INT64
from nbtensor.core.spec import CSR
from nbtensor.onnx.entries import Entries, counts_at, stored_entries, sums_at
from nbtensor.onnx.graph import Value
from nbtensor.onnx.ids import search
from nbtensor.onnx.rules import elementwise, lookup, shape
from nbtensor.onnx.rules.table import RULES, Call, rule, sparse_rule

_Operand = Value | Entries


def _gives_csr(call: Call) -> bool:
    return call.outputs[0].stype == CSR


def _on_values(call: Call, *values: Value) -> Value:
    dense_rule = RULES[call.op.name]
    result: Value = dense_rule.dense(call, *[x.widened() if dense_rule.widens else x for x in values])
    return result


@sparse_rule(*[name for name, each in RULES.items() if each.is_pointwise])
def _pointwise(call: Call, x: _Operand, *others: _Operand) -> Entries | None:
    if isinstance(x, Value) or not _gives_csr(call):
        return None
    if call.op.name not in (*elementwise.COPIES, "_mul_scalar", "_div_scalar") or not x.values.is_float:
        x = x.canonical
    return x.with_values(_on_values(call, x.values))


@sparse_rule("cast_storage")
def _cast_storage(call: Call, x: _Operand) -> _Operand | None:
    if not _gives_csr(call) or call.inputs[0].stype == CSR:
        return x if _gives_csr(call) else None
    assert isinstance(x, Value)
    flat = x.flat()
    positions = (~flat.widened().equals(0)).op("NonZero").flat()
    rows = positions / call.shape[1]
    return Entries(rows, positions - rows * call.shape[1], flat.take(positions), call.shape, True)


def _joined(parts: Sequence[Entries], call: Call) -> Entries:
    rows, columns, values = zip(*[(part.rows, part.columns, part.values) for part in parts], strict=True)
    return Entries(call.graph.concat(rows), call.graph.concat(columns), call.graph.concat(values), call.shape)


def _on_union(call: Call, a: Entries, b: Entries) -> tuple[Entries, Entries]:
    """Both matrices, each with zeros where only the other has entries."""
    blank_a, blank_b = (x.with_values(call.graph.full(x.rows.length(), 0, x.values.dtype)) for x in (a, b))
    return _joined([a, blank_b], call).canonical, _joined([blank_a, b], call).canonical


def _values_at(x: Value, sizes: Sequence[int], pattern: Entries) -> Value:
    """The elements of a broadcast array where a matrix has entries."""
    height, width = (1, 1, *sizes)[-2:]
    return x.flat().take(pattern.rows.op("Mod", height) * width + pattern.columns.op("Mod", width))


@sparse_rule(*elementwise.BINARY)
def _binary(call: Call, a: _Operand, b: _Operand) -> Entries | None:
    if not _gives_csr(call) or any(isinstance(x, Entries) and x.shape != call.shape for x in (a, b)):
        return None
    if isinstance(a, Entries) and isinstance(b, Entries) and "both" in call.op.zero_if:
        left, right = _on_union(call, a, b)
        return left.with_values(_on_values(call, left.values, right.values))
    if isinstance(a, Entries) and isinstance(b, Value) and call.inputs[1].stype != CSR:
        a = a.canonical
        return a.with_values(_on_values(call, a.values, _values_at(b, call.shapes[1], a)))
    if isinstance(b, Entries) and isinstance(a, Value) and call.inputs[0].stype != CSR:
        b = b.canonical
        return b.with_values(_on_values(call, _values_at(a, call.shapes[0], b), b.values))
    return None


@sparse_rule("sum", "mean", "_square_sum")
def _sum(call: Call, x: _Operand) -> Value | None:
    if isinstance(x, Value) or not (axes := call.op.axes(2)):
        return None
    x = x.canonical if call.op.name == "_square_sum" else x
    terms = x.values.widened()
    terms = terms * terms if call.op.name == "_square_sum" else terms
    kept = x.transposed(axes == (0,))
    sums = terms.reduce("Sum", [0]) if len(axes) == 2 else sums_at(terms, kept.rows, kept.shape[:1])
    return (sums.astype(FLOAT64) / call.op.count(x.shape) if call.op.name == "mean" else sums).reshape(call.shape)


@sparse_rule("transpose", "SwapAxis")
def _transpose(call: Call, x: _Operand) -> Entries | None:
    return x.transposed(call.op.order(2) == (1, 0)) if isinstance(x, Entries) else None


@sparse_rule(*shape.RESHAPES)
def _reshape(call: Call, x: _Operand, *others: _Operand) -> Entries | None:
    if isinstance(x, Value) or not _gives_csr(call):
        return None
    positions, width = x.positions, call.shape[1]
    return Entries(positions / width, positions.op("Mod", width), x.values, call.shape, x.is_canonical)


def _region(x: Entries, region: Sequence[range]) -> Entries:
    places, tests = [], []
    for at, span in zip((x.rows, x.columns), region, strict=True):
        places.append(place := (at - span.start) / span.step)
        tests.append((place >= 0) & (place < len(span)) & (place * span.step + span.start).equals(at))
    return Entries(places[0], places[1], x.values, tuple(map(len, region))).keeping(tests[0] & tests[1])


@sparse_rule(*shape.SLICES)
def _slice(call: Call, x: _Operand, *others: _Operand) -> Entries | None:
    return _region(x, call.op.region(*call.shapes)) if isinstance(x, Entries) and _gives_csr(call) else None


@sparse_rule(*shape.SPLITS)
def _split(call: Call, x: _Operand) -> list[Entries] | None:
    return [_region(x, at) for at in call.op.regions(x.shape)] if isinstance(x, Entries) and _gives_csr(call) else None


@sparse_rule("Concat")
def _concat(call: Call, *parts: _Operand) -> Entries | None:
    flips, start, moved = call.op.dim % 2 == 1, call.graph.constant(0, INT64), []
    for part in parts:
        if isinstance(part, Value):
            return None
        part = part.transposed(flips)
        moved.append(Entries(part.rows + start, part.columns, part.values, part.shape).transposed(flips))
        start = start + part.shape[0]
    return _joined(moved, call)


@sparse_rule("take", "_gather_rows", "_gather_columns")
def _take(call: Call, x: _Operand, ids: _Operand) -> Entries | None:
    if isinstance(x, Value) or isinstance(ids, Entries) or not _gives_csr(call):
        return None
    positions, axis = lookup.taken_positions(call, ids)
    return x.transposed(axis == 1).taken(positions, call.shape[axis]).transposed(axis == 1)


@sparse_rule("_gather_elements")
def _gather_elements(call: Call, x: _Operand, positions: Value) -> Value | None:
    if isinstance(x, Value):
        return None
    distinct, _, slots = call.graph.node(
        "Unique", [call.graph.concat([positions.flat(), x.positions])], [INT64] * 3, {}
    )
    count, terms = math.prod(call.shape), x.values.widened()
    sums = call.graph.full(distinct.length(), 0, terms.dtype).op(
        "ScatterElements", slots.part(count), terms, reduction="add"
    )
    return sums.take(slots.part(0, count)).reshape(call.shape)


@rule("_contrib_getnnz", "_sparse_with_data", "_sparse_row_softmax")
def _of_entries(call: Call, x: Value, *others: Value) -> Entries:
    """These have no meaning for a dense matrix."""
    return stored_entries(x, call.op.name)


@rule("_split_fields", "_field_bags")
def _dense_fields(call: Call, *parts: Value) -> Value:
    graph, sizes = call.graph, call.op.sizes
    is_own = graph.constant(np.repeat(np.arange(len(sizes)), sizes)).equals(graph.arange(len(sizes)).with_axis(1))
    return is_own.where(graph.concat(parts, 1).with_axis(1), 0).reshape(call.shape)


@sparse_rule("_contrib_getnnz")
def _count_entries(call: Call, x: _Operand) -> Value:
    x = stored_entries(x, "getnnz")
    return x.rows.length() if call.op.axis is None else counts_at(x.transposed(call.op.axis % 2 == 0).rows, *call.shape)


@sparse_rule("_sparse_with_data")
def _with_data(call: Call, x: _Operand, values: Value) -> Entries:
    x = stored_entries(x, "with_data")
    return x.with_values(values.reshape(x.rows.length()))


@sparse_rule("_sparse_row_softmax")
def _row_softmax(call: Call, x: _Operand) -> Entries:
    x = stored_entries(x, "row_softmax")
    values = x.values.widened()
    peaks = call.graph.full(call.shape[:1], -math.inf, values.dtype).op(
        "ScatterElements", x.rows, values, reduction="max"
    )
    terms = (values - peaks.take(x.rows)).op("Exp")
    return x.with_values(terms / sums_at(terms, x.rows, call.shape[:1]).take(x.rows))


@sparse_rule("_split_fields")
def _split_fields(call: Call, x: _Operand) -> Entries | None:
    if isinstance(x, Value):
        return None
    fields = search(np.cumsum([0, *call.op.sizes[:-1]]), x.columns)[0]
    return Entries(x.rows * len(call.op.sizes) + fields, x.columns, x.values, call.shape, x.is_canonical)


@sparse_rule("_field_bags")
def _field_bags(call: Call, *bags: _Operand) -> Entries | None:
    parts = []
    for field, (x, start) in enumerate(zip(bags, itertools.accumulate(call.op.sizes, initial=0), strict=False)):
        if isinstance(x, Value):
            return None
        parts.append(Entries(x.rows * len(bags) + field, x.columns + start, x.values, call.shape))
    return _joined(parts, call)
