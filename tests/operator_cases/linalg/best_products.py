import numpy as np

from operator_table import C, Case, D, Fixed, R

# The last query has fewer items left than are asked for.
SEEN = Fixed([[0, 1, 0, 0, 1], [0, 0, 0, 0, 0], [1, 1, 0, 1, 1]])
FLOOR = -50


def best(queries, items, seen=0):
    scores = np.where(seen, -np.inf, queries @ items.T)
    order = np.argsort(-scores, kind="stable")[:, :2]
    scores = np.take_along_axis(scores, order, 1)
    return [np.maximum(scores, FLOOR), np.where(scores > -np.inf, order, -1)]


def call(F, queries, items, *seen):
    scores, indices = F.topk_dot(queries, items, 2, *seen)
    return [F.maximum(scores, FLOOR), indices]  # finite differences need finite numbers


def without_indices(function):
    return lambda *arguments: function(*arguments)[0]


SHAPES = (3, 4), (5, 4)
CASES = [
    Case("topk_dot", without_indices(call), SHAPES, without_indices(best), sparse={(D, R): D, (C, D): D}),
    Case("topk_dot_exclude", without_indices(call), (*SHAPES, SEEN), without_indices(best), sparse={(D, D, C): D}),
    Case("topk_dot_indices", call, (*SHAPES, SEEN), best, gradient=False),
]
