import numpy as np

from operator_table import Case, Fixed

EDGES = np.array([[1, 0, 2, 3], [0, 0, 0, 0], [0, 4, 0, 0], [5, 6, 0, 7]])
GRAPH, VALUES = Fixed(EDGES), (np.count_nonzero(EDGES),)


def on_edges(F, graph, values):
    return F.cast_storage(graph, "csr").with_data(values)


def placed(graph, values):
    out = np.zeros(graph.shape)
    out[graph != 0] = values
    return out


def attention(graph, values):
    weights = placed(graph, np.exp(values - values.max()))
    return weights / np.maximum(weights.sum(1, keepdims=True), 1e-300)


CASES = [
    Case("with_data", lambda F, *x: F.cast_storage(on_edges(F, *x), "default"), (GRAPH, VALUES), placed),
    Case(
        "with_data_sums",
        lambda F, *x: [F.sum(F.square(on_edges(F, *x)), axis=axis) for axis in (None, 0, 1)],
        (GRAPH, VALUES),
        lambda *x: [np.atleast_1d(np.sum(placed(*x) ** 2, axis)) for axis in (None, 0, 1)],
    ),
    Case(
        "row_softmax",
        lambda F, graph, values, x: F.dot(F.sparse.row_softmax(on_edges(F, graph, values)), x),
        (GRAPH, VALUES, (4, 3)),
        lambda graph, values, x: attention(graph, values) @ x,
    ),
]
