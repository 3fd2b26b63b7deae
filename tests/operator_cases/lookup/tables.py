import numpy as np

from nbtensor.operators.lookup.fields import field_bags, field_rows, split_fields
from nbtensor.operators.lookup.padded import padded_embedding
from operator_table import C, Case, D, Fixed, R

TABLE = (6, 3)


def joined_bags(first, second):
    return np.stack([np.pad(first, ((0, 0), (0, 4))), np.pad(second, ((0, 0), (2, 0)))], 1).reshape(-1, 6)


CASES = [
    Case(
        "padding_minus_one",
        lambda F, i, w: padded_embedding(i, w, -1),
        (Fixed([[4, -1, 4], [-1, 0, 5]]), TABLE),
        lambda i, w: w[i.astype(int)] * (i != -1)[..., None],
        sparse={(D, R): D},
    ),
    Case(
        "padding_in_range",
        lambda F, i, w: padded_embedding(i, w, 4, sparse_grad=True),
        (Fixed([4, 1, 1, 0], "int32"), TABLE),
        lambda i, w: w[i.astype(int)] * (i != 4)[..., None],
    ),
    Case(
        "field_rows",
        lambda F, i, w: F.take(w, field_rows(i, (2, 4))),
        (Fixed([[1, 3], [0, 0], [1, 1]], "int64"), TABLE),
        lambda i, w: w[i.astype(int) + np.array([0, 2])],
    ),
    Case(
        "field_bags",
        lambda F, *bags: field_bags(*bags, sizes=(2, 4)),
        ((3, 2), (3, 4)),
        joined_bags,
        sparse={(C, C): C},
    ),
    Case(
        "split_fields",
        lambda F, rows: split_fields(rows, (2, 4)),
        ((3, 6),),
        lambda rows: joined_bags(rows[:, :2], rows[:, 2:]),
        sparse={(C,): C},
    ),
]
