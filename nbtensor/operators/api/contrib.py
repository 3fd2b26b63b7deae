"""The operators that `nd.contrib` and `sym.contrib` both export."""

from nbtensor.operators.rows import getnnz
from nbtensor.operators.rows import sparse_embedding as SparseEmbedding
from nbtensor.operators.updates import group_adagrad_update

__all__ = [
    "SparseEmbedding", "getnnz", "group_adagrad_update",
]  # fmt: skip
