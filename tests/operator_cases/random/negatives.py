import numpy as np

from operator_table import C, Case, D, Fixed

SEEN, ROWS = Fixed([[1, 0, 0, 1, 0], [0, 0, 0, 0, 0], [1, 1, 0, 1, 0]]), Fixed([2, 0, 2], "int64")
# Rows 0 and 2 have seen nearly all of the weight.
WEIGHTS = Fixed([1000, 1, 1, 1000, 0])


def covers_the_unseen(out, seen, rows, weights=1):
    allowed = (seen[rows.astype(int)] == 0) & (np.asarray(weights) > 0)
    return out.dtype == "int64" and [set(row) for row in out] == [set(np.flatnonzero(row)) for row in allowed]


def call(F, seen, rows, *weights):
    return F.sample_negatives(seen, rows, 40, *weights)


CASES = [
    Case("sample_negatives", call, (SEEN, ROWS), covers_the_unseen, sparse={(C, D): D}, random=True),
    Case("weighted_negatives", call, (SEEN, ROWS, WEIGHTS), covers_the_unseen, sparse={(C, D, D): D}, random=True),
]
