"""The four sparse models whose compiled steps are held to a few launches, at any size and on the current context."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

import nbtensor as mx
from nbtensor import gluon, nd


class Sizes(NamedTuple):
    rows: int
    batch: int
    entries: int
    width: int


def skewed_ids(rng, count, rows):
    return (np.exp(rng.uniform(0, np.log(rows), count)).astype("int64") - 1) * 2654435761 % rows


def skewed_matrix(rng, sizes):
    count = sizes.batch * sizes.entries
    parts = rng.uniform(0.1, 1, count), skewed_ids(rng, count, sizes.rows), np.arange(0, count + 1, sizes.entries)
    matrix = scipy.sparse.csr_matrix(parts, (sizes.batch, sizes.rows), "float32")
    matrix.sum_duplicates()
    return nd.sparse.csr_matrix(matrix)


def parameter(rng, *shape, dtype="float32", grad_stype="row_sparse"):
    param = gluon.Parameter(shape=shape, dtype=dtype, grad_stype=grad_stype)
    param.initialize(mx.init.Zero())
    param.set_data(nd.array(rng.normal(0, 0.3, shape)).astype(dtype))
    return param


def rows_of(table, ids):
    return nd.Embedding(ids, table.data(), *table.shape, sparse_grad=True)


def log_loss(logit, label):
    return nd.mean(nd.Activation(logit, act_type="softrelu") - logit * label)


def clicks(rng, sizes):
    return lambda: [skewed_matrix(rng, sizes), nd.array(rng.random((sizes.batch, 1)) < 0.3, dtype="float32")]


def matrix_factorization(rng, sizes):
    users, items = (parameter(rng, sizes.rows, sizes.width) for _ in range(2))

    def loss(user, item, rating):
        return nd.mean(nd.square(nd.sum(rows_of(users, user) * rows_of(items, item), axis=1) - rating))

    def batch():
        ids = [nd.array(skewed_ids(rng, sizes.batch, sizes.rows), dtype="int64") for _ in range(2)]
        return [*ids, nd.array(rng.random(sizes.batch))]

    return [users, items], ("adam", {"learning_rate": 0.01, "epsilon": 1e-4}), loss, batch


def logistic_regression(rng, sizes):
    w = parameter(rng, sizes.rows, 1)
    return [w], ("sgd", {"learning_rate": 0.1}), lambda x, y: log_loss(nd.dot(x, w.data()), y), clicks(rng, sizes)


def factorization_machine(rng, sizes):
    w, v = parameter(rng, sizes.rows, 1), parameter(rng, sizes.rows, sizes.width)

    def loss(x, y):
        pairs = nd.sum(nd.square(nd.dot(x, v.data())), axis=1, keepdims=True)
        return log_loss(nd.dot(x, w.data()) + 0.5 * pairs, y)

    return [w, v], ("adam", {"learning_rate": 0.01, "epsilon": 1e-4}), loss, clicks(rng, sizes)


def embedding_bags(rng, sizes):
    tables = [parameter(rng, sizes.rows, sizes.width) for _ in range(4)]
    target = nd.array(rng.normal(0, 0.1, (sizes.batch, sizes.width)))

    def loss(*fields):
        pooled = [nd.dot(x, table.data()) for x, table in zip(fields, tables, strict=True)]
        return nd.sum(nd.square(nd.add_n(*pooled) - target))

    return tables, ("adagrad", {"learning_rate": 0.003}), loss, lambda: [skewed_matrix(rng, sizes) for _ in tables]


# Each with the sizes of a real batch.
MODELS = {
    matrix_factorization: Sizes(5000, 4096, 1, 64),
    logistic_regression: Sizes(10**6, 2048, 40, 1),
    factorization_machine: Sizes(10**5, 2048, 40, 16),
    embedding_bags: Sizes(5000, 4096, 20, 64),
}


def compiled(model, sizes):
    """The parameters, the compiled step, and a function that gives a new batch."""
    params, optimizer, loss, batch = model(np.random.default_rng(0), sizes)
    return params, gluon.Trainer(params, *optimizer).compile(loss), batch
