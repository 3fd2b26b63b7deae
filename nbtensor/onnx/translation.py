"""Turning the steps of one trace into an ONNX graph, by the table of rules."""

import functools
from collections.abc import Mapping, Sequence

from nbtensor.core.arguments import INT64
from nbtensor.core.array import Tensor
from nbtensor.core.context import backend_of
from nbtensor.core.errors import MXNetError
from nbtensor.core.op import Op
from nbtensor.core.spec import CSR, DENSE, Spec
from nbtensor.onnx.entries import Entries, rows_of, sums_at
from nbtensor.onnx.graph import Graph, Value
from nbtensor.onnx.ids import rows_by_key
from nbtensor.onnx.rules import RULES
from nbtensor.onnx.rules.table import Call
from nbtensor.onnx.tracing import Listing, Step
from nbtensor_ops.backend import HostArray

Operand = Value | Entries


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}{position}" for position in range(count)]


class Interface:
    """The inputs and outputs of a file, which by default are those of the block."""

    def __init__(self, input_names: Sequence[str] = ()) -> None:
        self._names = input_names

    def inputs(self, graph: Graph, specs: Sequence[Spec]) -> list[Operand]:
        """Declare the file's inputs, and return the block's."""
        operands: list[Operand] = []
        for name, spec in zip(self._names or _numbered("data", len(specs)), specs, strict=True):
            if spec.stype != CSR:
                operands.append(graph.input(name, spec.dtype, spec.shape))
                continue
            values = graph.input(f"{name}_data", spec.dtype, [None])
            columns = graph.input(f"{name}_indices", INT64, [None])
            rows = csr_rows(graph, f"{name}_indptr", spec.shape[0], columns)
            columns = columns.checked((columns >= 0) & (columns < spec.shape[1]), f"{name}: a column is out of range")
            operands.append(Entries(rows, columns, values.reshape(columns.length()), spec.shape))
        return operands

    def outputs(self, graph: Graph, values: Sequence[Value], specs: Sequence[Spec]) -> None:
        """Declare the file's outputs, given the block's."""
        for name, x, spec in zip(_numbered("output", len(values)), values, specs, strict=True):
            graph.output(name, x, spec.shape)


def csr_rows(graph: Graph, name: str, height: int, columns: Value) -> Value:
    """Declare the `indptr` of a CSR matrix as an input, and return the row of each entry."""
    indptr = graph.input(name, INT64, [height + 1])
    graph.shapes[indptr.part(1).name] = (height,)
    return rows_of(indptr, columns.length(), f"{name} must ascend from 0 to the number of entries")


def _buffers(array: Tensor) -> list[HostArray]:
    """On the CPU they are the array's own memory."""
    data, to_host = array._data, backend_of(array.ctx).to_host
    if array.stype == DENSE:
        return [to_host(data)]
    return [*map(to_host, (data.values, data.indices, *([data.indptr] if array.stype == CSR else [])))]


def _stored(graph: Graph, array: Tensor, label: str) -> Operand:
    values, *indices = graph.once(array, functools.partial(_buffers, array))
    x = graph.constant(values, label=label)
    if array.stype == CSR:
        columns, indptr = map(graph.constant, indices)
        return Entries(rows_of(indptr, columns.length()), columns, x, array.shape, is_canonical=True)
    if len(values.shape) == 0 or len(values) == array.shape[0]:
        return x
    whole = sums_at(x.widened(), graph.constant(indices[0]), array.shape).astype(x.dtype)
    whole.rows_at = lambda ids: rows_by_key(x, values.shape, indices[0], None, ids).astype(x.dtype)
    return whole


def _dense(x: Operand) -> Value:
    return x.dense if isinstance(x, Entries) else x


def _applied(call: Call, inputs: Sequence[Operand]) -> list[Operand]:
    rule, result = RULES[call.op.name], None
    if rule.sparse and CSR in [spec.stype for spec in (*call.inputs, *call.outputs)]:
        result = rule.sparse(call, *inputs)
    if result is None:
        result = rule.dense(call, *[_dense(x).widened() if rule.widens else _dense(x) for x in inputs])
    results = result if isinstance(result, list) else [result]  # without those that only a gradient reads
    outputs = [x.astype(spec.dtype) for x, spec in zip(results, call.outputs, strict=False)]
    table, whole = inputs[0] if len(inputs) == 1 else None, outputs[0]
    if rule.is_pointwise and isinstance(table, Value) and table.is_stored and isinstance(whole, Value):
        return [
            Value(call.graph, whole.name, whole.dtype, lambda at: _dense(_applied(call, [table.take(at)])[0]), True)
        ]
    return outputs


def _refusal(step: Step, op: Op) -> MXNetError:
    name = f"custom operator {op.attributes()['op_type']!r}" if op.name == "Custom" else f"operator {op.name}"
    return MXNetError(f"cannot write the {name} as ONNX" + (f", and {step.within} needs it" if step.within else ""))


def translate(listing: Listing, graph: Graph, interface: Interface, labels: Mapping[int, str]) -> Graph:
    """Fill an empty graph. `labels` has the names of the parameters, by the ids of their arrays."""
    steps = listing.steps
    given = iter(interface.inputs(graph, [step.specs[0] for step in steps if step.source is None]))
    results: list[list[Operand]] = []
    for step in steps:
        graph.user = step.within or step.name
        if step.source is None:
            outputs = [next(given)]
        elif not isinstance(step.source, Op):
            outputs = [_stored(graph, step.source, labels.get(id(step.source), ""))]
            if isinstance(outputs[0], Value):
                outputs[0].is_stored = True
        elif step.name in RULES:
            call = Call(graph, step.source, [steps[at].specs[index] for at, index in step.inputs], step.specs)
            outputs = _applied(call, [results[at][index] for at, index in step.inputs])
        else:
            raise _refusal(step, step.source)
        results.append(outputs)
        graph.shapes |= {x.name: spec.shape for x, spec in zip(outputs, step.specs, strict=False) if type(x) is Value}
    specs = [steps[at].specs[index] for at, index in listing.outputs]
    interface.outputs(graph, [_dense(results[at][index]) for at, index in listing.outputs], specs)
    return graph
