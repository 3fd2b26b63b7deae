"""The models that `train` fits. Each maps a CSR batch to a column of log odds."""

from typing import Any

import nbtensor as mx
from nbtensor import gluon, nd


class Linear(gluon.Block):
    """Logistic regression. A step touches only the weights of the features in its batch.

    With `is_sharded` its tables are row_sparse, which a distributed Trainer splits over the ranks.
    """

    # Set while the model runs in a compiled step, which finds by itself the rows that a formula needs.
    is_compiled = False

    def __init__(self, features: int, is_sharded: bool = False) -> None:
        super().__init__()
        self._stypes: dict[str, Any] = {"stype": "row_sparse" if is_sharded else "default", "grad_stype": "row_sparse"}
        self.weight = gluon.Parameter("weight", shape=(features, 1), init="zeros", **self._stypes)
        self.bias = gluon.Parameter("bias", shape=(1,), init="zeros")

    def forward(self, x: Any) -> Any:
        return nd.broadcast_add(nd.sparse.dot(x, _rows_for(x, self.weight)), self.bias.data())


class FactorizationMachine(Linear):
    """Adds, for each pair of features, the dot product of their vectors of `rank` factors."""

    def __init__(self, features: int, rank: int, is_sharded: bool = False) -> None:
        super().__init__(features, is_sharded)
        self.factors = gluon.Parameter(
            "factors", shape=(features, rank), init=mx.init.Normal(0.01), lr_mult=0.2, **self._stypes
        )

    def forward(self, x: Any) -> Any:
        factors = _rows_for(x, self.factors)
        # All pairs, less those of a feature with itself.
        all_pairs = nd.sum(nd.square(nd.sparse.dot(x, factors)), axis=1, keepdims=True)
        if self.is_compiled:
            own_pairs = nd.sum(nd.sparse.dot(nd.square(x), nd.square(factors)), axis=1, keepdims=True)
        else:  # squaring the table would cost all its rows, so the factors are looked up for each entry of the batch
            own = nd.Embedding(x.indices, factors, factors.shape[0], factors.shape[1], sparse_grad=True)
            own_pairs = nd.sparse.dot(_squares_by_entry(x), nd.sum(nd.square(own), axis=1, keepdims=True))
        return super().forward(x) + 0.5 * (all_pairs - own_pairs)


def _rows_for(x: Any, table: gluon.Parameter) -> Any:
    """The table, with at least the rows of the features in `x`."""
    return table.row_sparse_data(x.indices) if table.stype == "row_sparse" else table.data()


def _squares_by_entry(x: Any) -> Any:
    """The squares of `x`, with a column for each stored entry."""
    values = nd.square(x.data)
    entries = nd.arange(len(values), dtype="int64")
    return nd.sparse.csr_matrix((values, entries, x.indptr), (x.shape[0], len(values)), x.context)
