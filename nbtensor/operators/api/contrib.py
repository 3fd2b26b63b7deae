"""The operators that `nd.contrib` and `sym.contrib` both export."""

from nbtensor.operators.ctc import ctc_loss
from nbtensor.operators.ctc import ctc_loss as CTCLoss
from nbtensor.operators.resizing import adaptive_avg_pooling as AdaptiveAvgPooling2D
from nbtensor.operators.resizing import bilinear_resize as BilinearResize2D
from nbtensor.operators.rows import getnnz
from nbtensor.operators.rows import sparse_embedding as SparseEmbedding
from nbtensor.operators.updates import group_adagrad_update

__all__ = [
    "AdaptiveAvgPooling2D", "BilinearResize2D", "SparseEmbedding", "getnnz", "group_adagrad_update",
    "CTCLoss", "ctc_loss",
]  # fmt: skip
