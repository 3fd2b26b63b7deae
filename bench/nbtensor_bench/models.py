"""The models that `train` fits. Each maps a CSR batch to a column of log odds."""

from typing import Any

import nbtensor as mx
from nbtensor import gluon, nd


class Linear(gluon.Block):
    """Logistic regression. A step touches only the weights of the features in its batch."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.weight = gluon.Parameter("weight", shape=(features, 1), init="zeros", grad_stype="row_sparse")
        self.bias = gluon.Parameter("bias", shape=(1,), init="zeros")

    def forward(self, x: Any) -> Any:
        return nd.broadcast_add(nd.sparse.dot(x, self.weight.data()), self.bias.data())


class FactorizationMachine(Linear):
    """Adds, for each pair of features, the dot product of their vectors of `rank` factors."""

    def __init__(self, features: int, rank: int) -> None:
        super().__init__(features)
        self.factors = gluon.Parameter(
            "factors", shape=(features, rank), init=mx.init.Normal(0.01), grad_stype="row_sparse", lr_mult=0.2
        )

    def forward(self, x: Any) -> Any:
        factors = self.factors.data()
        # All pairs, less those of a feature with itself, which are looked up for each entry of the batch.
        all_pairs = nd.sum(nd.square(nd.sparse.dot(x, factors)), axis=1, keepdims=True)
        own = nd.Embedding(x.indices, factors, factors.shape[0], factors.shape[1], sparse_grad=True)
        own_pairs = nd.sparse.dot(_squares_by_entry(x), nd.sum(nd.square(own), axis=1, keepdims=True))
        return super().forward(x) + 0.5 * (all_pairs - own_pairs)


def _squares_by_entry(x: Any) -> Any:
    """The squares of `x`, with a column for each stored entry."""
    values = nd.square(x.data)
    entries = nd.arange(len(values), dtype="int64")
    return nd.sparse.csr_matrix((values, entries, x.indptr), (x.shape[0], len(values)), x.context)
