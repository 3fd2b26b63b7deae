import numpy as np

from nbtensor.operators.lookup.bags import embedding_bag
from operator_table import Case, D, Fixed, R

TABLE = (6, 3)
GRID, PADDED = Fixed([[4, 1, 4], [0, 5, 1]], "int32"), Fixed([[4, -1, 4], [-1, -1, -1], [0, 5, 1]])
IDS, OFFSETS = Fixed([3, 3, 0, 5, 2], "int64"), Fixed([0, 3, 3], "int32")


def ragged_mean(ids, table, offsets, weights):
    bags = np.split(table[ids] * weights[:, None], offsets[1:])
    return np.stack([bag.sum(0) / max(len(bag), 1) for bag in bags])


def padded_sum(ids, table, weights):
    return (table[ids.astype(int)] * (weights * (ids >= 0))[..., None]).sum(1)


CASES = [
    Case("bag_rows", lambda F, i, w: embedding_bag(i, w), (GRID, TABLE), lambda i, w: w[i].sum(1), sparse={(D, R): D}),
    Case(
        "bag_offsets_mean",
        lambda F, *inputs: embedding_bag(*inputs, mode="mean", use_offsets=True, use_weights=True, sparse_grad=False),
        (IDS, TABLE, OFFSETS, (5,)),
        ragged_mean,
    ),
    Case(
        "bag_padding",
        lambda F, *inputs: embedding_bag(*inputs, padding_idx=-1, use_weights=True),
        (PADDED, TABLE, (3, 3)),
        padded_sum,
        sparse={(D, R, D): D},
    ),
]
