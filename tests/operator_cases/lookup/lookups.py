import numpy as np

from operator_table import C, Case, D, Fixed, R

TABLE, CUBE = (6, 3), (2, 3, 4)
IDS = Fixed([[4, 1, 4], [0, 5, 1]], "int32")
WILD = Fixed([7, -1, 2, 2], "int64")
PADDED = Fixed([2, -1, 0, 2], "int64")
PAIRS = Fixed([[1, 0, 1], [2, 2, 0]], "int64")
FLAGS = Fixed([[0, 2, 0], [1, 0, -1]])


def scattered(values, pairs):
    out = np.zeros(CUBE)
    out[tuple(pairs)] = values
    return out


CASES = [
    Case(
        "Embedding",
        lambda F, i, w: F.Embedding(i, w, input_dim=6, output_dim=3),
        (PADDED, TABLE),
        lambda i, w: w[i.clip(0, 5)],
    ),
    Case(
        "Embedding_sparse_grad",
        lambda F, i, w: F.Embedding(i, w, input_dim=6, output_dim=3, sparse_grad=True),
        (IDS, TABLE),
        lambda i, w: w[i],
        sparse={(D, R): D},
    ),
    Case(
        "SparseEmbedding",
        lambda F, i, w: F.contrib.SparseEmbedding(i, w, input_dim=6, output_dim=3),
        (Fixed([2, 0, 2]), TABLE),
        lambda i, w: w[i.astype(int)],
        sparse={(D, R): D},
    ),
    Case(
        "take",
        lambda F, x, i: F.take(x, i),
        (TABLE, PADDED),
        lambda x, i: x.take(i, 0, mode="clip"),
        sparse={(C, D): C, (R, D): D},
    ),
    Case("take_clip", lambda F, x, i: F.take(x, i, mode="clip"), (TABLE, WILD), lambda x, i: x[i.clip(0, 5)]),
    Case(
        "take_wrap_axis",
        lambda F, x, i: F.take(x, i, axis=1, mode="wrap"),
        (CUBE, IDS),
        lambda x, i: x.take(i, 1, mode="wrap"),
    ),
    Case(
        "retain",
        lambda F, x, i: F.sparse.retain(x, i),
        (TABLE, Fixed([4, 1, 4], "int64")),
        lambda x, i: x * np.isin(np.arange(6), i)[:, None],
        sparse={(R, D): R},
    ),
    *(
        Case(
            f"getnnz_{axis}",
            lambda F, x, axis=axis: F.contrib.getnnz(F.cast_storage(x, C), axis=axis),
            (FLAGS,),
            lambda x, axis=axis: np.atleast_1d(np.count_nonzero(x, axis)),
        )
        for axis in (None, 0, 1)
    ),
    Case("pick", lambda F, x, i: F.pick(x, i), ((4, 3), PADDED), lambda x, i: x[np.arange(4), i.clip(0, 2)]),
    Case(
        "pick_clip", lambda F, x, i: F.pick(x, i, mode="clip"), ((4, 3), WILD), lambda x, i: x[range(4), i.clip(0, 2)]
    ),
    Case(
        "pick_axis",
        lambda F, x, i: F.pick(x, i, axis=1, keepdims=True, mode="wrap"),
        ((2, 4, 3), IDS),
        lambda x, i: np.take_along_axis(x, i[:, None] % 4, 1),
    ),
    Case("one_hot", lambda F, i: F.one_hot(i, 3), (PADDED,), lambda i: i[:, None] == np.arange(3)),
    Case(
        "one_hot_values",
        lambda F, i: F.one_hot(i, 6, 3, -1, "int32"),
        (IDS,),
        lambda i: np.where(i[..., None] == np.arange(6), 3, -1),
    ),
    Case("where", lambda F, *x: F.where(*x), (FLAGS, (2, 3), (2, 3)), np.where, sparse={(C, D, D): D}),
    Case(
        "where_rows",
        lambda F, *x: F.where(*x),
        (Fixed([0, 3], "int32"), CUBE, CUBE),
        lambda c, a, b: np.where(c[:, None, None], a, b),
    ),
    Case("gather_nd", lambda F, x, i: F.gather_nd(x, i), (CUBE, PAIRS), lambda x, i: x[tuple(i)]),
    Case("scatter_nd", lambda F, x, i: F.scatter_nd(x, i, CUBE), ((3, 4), PAIRS), scattered),
]

CASES += [
    Case(
        "batch_take", lambda F, x, i: F.batch_take(x, i), ((4, 3), PADDED), lambda x, i: x[np.arange(4), i.clip(0, 2)]
    ),
    Case(
        "index_copy",
        lambda F, *x: F.contrib.index_copy(*x),
        ((4, 3), Fixed([2, 0, 2], "int32"), (3, 3)),
        lambda old, i, new: np.stack([new[1], old[1], new[2], old[3]]),
    ),
]
