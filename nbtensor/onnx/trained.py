"""The ONNX file of a model that the command has trained, with its coding before the block and its outcomes after."""

import json
from collections.abc import Sequence

import numpy as np

from nbtensor.core.arguments import FLOAT32, FLOAT64, INT64
from nbtensor.core.files import FilePath
from nbtensor.core.spec import CSR, DENSE, Spec, spec_of
from nbtensor.io.table.labels import BINARY, MULTICLASS
from nbtensor.io.table.sparse_coding import _LARGEST_VALUE, SparseCoding
from nbtensor.io.table.table_coding import TableCoding
from nbtensor.models.trained import TrainedModel
from nbtensor.onnx.entries import Entries
from nbtensor.onnx.free_sizes import graph_of
from nbtensor.onnx.graph import Graph, Value
from nbtensor.onnx.ids import search
from nbtensor.onnx.translation import Interface, Operand, csr_rows
from nbtensor.onnx.writing import write

_EXAMPLE_ROWS = 2


def _category_ids(graph: Graph, coding: TableCoding, rows: int) -> list[Value]:
    if not coding.categories:
        return []
    keys = graph.input("keys", INT64, (rows, len(coding.categories)))
    found = [search(each.keys, keys.part(at, at + 1, 1)) for at, each in enumerate(coding.categories)]
    return [is_known.where(position + 1, 0) for position, is_known in found]


def _table_inputs(graph: Graph, coding: TableCoding, rows: int) -> list[Operand]:
    ids = _category_ids(graph, coding, rows)
    if not coding.columns.numeric:
        return [graph.concat(ids, 1)]
    numbers = graph.input("numbers", FLOAT64, (rows, len(coding.columns.numeric)))
    is_missing, edges = numbers.op("IsNaN"), graph.constant(coding.numbers.edges)
    buckets = (edges <= numbers.with_axis(2)).astype(INT64).reduce("Sum", [2]) + 1
    low, high, centre, scale = map(graph.constant, coding.numbers.scalings.T)
    scaled = (numbers.op("Max", low).op("Min", high) - centre) / scale
    return [graph.concat([*ids, is_missing.where(0, buckets)], 1), is_missing.where(0, scaled).astype(FLOAT32)]


def _sparse_input(graph: Graph, coding: SparseCoding, height: int) -> Entries:
    values, keys = graph.input("values", FLOAT64, [None]), graph.input("keys", INT64, [None])
    rows = csr_rows(graph, "indptr", height, keys)
    values = values.reshape(keys.length())
    values = values.checked(abs(values) < np.inf, "a value is NaN or infinite")
    ordered, columns = graph.once(coding, lambda: (np.sort(coding.keys), np.argsort(coding.keys)))
    positions, is_known = search(ordered, keys)
    x = Entries(rows, positions, values, (height, len(ordered))).keeping(is_known)
    x = Entries(x.rows, graph.constant(columns).take(x.columns), x.values, x.shape).canonical
    values = (
        x.values if coding.scales is None else x.values / graph.constant(coding.scales).take(x.columns).astype(FLOAT64)
    )
    return x.with_values(values.clip(-_LARGEST_VALUE, _LARGEST_VALUE).astype(FLOAT32))


class _ModelInterface(Interface):
    def __init__(self, model: TrainedModel) -> None:
        self._model = model

    def inputs(self, graph: Graph, specs: Sequence[Spec]) -> list[Operand]:
        coding, rows = self._model.coding, specs[0].shape[0]
        if isinstance(coding, TableCoding):
            return _table_inputs(graph, coding, rows)
        return [_sparse_input(graph, coding, rows)]

    def outputs(self, graph: Graph, values: Sequence[Value], specs: Sequence[Spec]) -> None:
        model, scores, shape = self._model, values[0].astype(FLOAT64), specs[0].shape
        if not model.classes:
            graph.output("prediction", scores.flat() * model.scale + model.centre, shape[:1])
            return
        best = (
            scores.op("ArgMax", axis=1, keepdims=0) if model.task == MULTICLASS else (scores.flat() > 0).astype(INT64)
        )
        classes = graph.once(model.labels, lambda: np.array(model.classes, object))
        graph.output("prediction", graph.constant(classes).take(best), shape[:1])
        if model.task == BINARY:
            graph.output("probability", 1 / (1 + (-scores.flat()).op("Exp")), shape[:1])
        else:
            graph.output("probabilities", scores.op("Softmax", axis=1), shape)


def export_model(model: TrainedModel, path: FilePath) -> tuple[list[str], list[str]]:
    """Write the model's file, and return the names of its inputs and of its outputs."""
    coding = model.coding
    about: dict[str, object] = {"model": model.settings.model, "task": model.task, "classes": model.classes}
    if isinstance(coding, TableCoding):
        columns = coding.columns
        about |= {"format": coding.kind, "keys": columns.categorical, "numbers": columns.numeric}
        specs = [spec_of((_EXAMPLE_ROWS, len(coding.sizes)), INT64, DENSE, model.ctx)]
        specs += [spec_of((_EXAMPLE_ROWS, len(columns.numeric)), FLOAT32, DENSE, model.ctx)] * bool(columns.numeric)
    else:
        about["format"], specs = coding.kind, [spec_of((_EXAMPLE_ROWS, sum(coding.sizes)), FLOAT32, CSR, model.ctx)]
    graph = graph_of(model.net, None, specs, _ModelInterface(model))
    write(graph, type(model.net).__name__, path, {"nbtensor": json.dumps(about)})
    return [port.name for port in graph.inputs], [port.name for port in graph.outputs]
