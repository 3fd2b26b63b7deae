import numpy as np

from operator_table import C, Case, D, Fixed

GRAPH = Fixed([[0, 7, 0], [3, 0, 9]], "int64")


def filled(x, values, columns):
    out = x.copy()
    out[np.arange(len(x)), columns] = values
    return out


CASES = [
    Case(
        "unravel_index",
        lambda F, x: F.unravel_index(x, shape=(-1, 3, 2)),
        (Fixed([[0, 17], [5, 8]], "int32"),),
        lambda x: np.stack(np.unravel_index(x, (3, 3, 2))),
    ),
    Case(
        "ravel_multi_index",
        lambda F, x: F.ravel_multi_index(x, shape=(3, 4)),
        (Fixed([[2, 0, 1], [3, 1, 0]], "int64"),),
        lambda x: np.ravel_multi_index(x, (3, 4)),
    ),
    Case(
        "index_array",
        lambda F, x: F.contrib.index_array(x, axes=(-1, 0)),
        (Fixed(np.ones((2, 1, 3))),),
        lambda x: np.moveaxis(np.indices(x.shape)[[2, 0]], 0, -1),
    ),
    Case(
        "fill_element_0index", lambda F, *x: F.fill_element_0index(*x), ((2, 3), (2,), Fixed([2, 0], "int32")), filled
    ),
    Case(
        "edge_id",
        lambda F, *x: F.contrib.edge_id(*x),
        (GRAPH, Fixed([0, 1, 1, 0], "int64"), Fixed([1, 1, 2, 2], "int32")),
        lambda graph, u, v: np.where(graph[u, v], graph[u, v], -1),
        sparse={(C, D, D): D},
    ),
]
