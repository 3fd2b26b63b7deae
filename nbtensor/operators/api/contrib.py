"""The operators that `nd.contrib` and `sym.contrib` both export."""

from nbtensor.operators.elementwise.surrogates import gradientmultiplier, round_ste, sign_ste
from nbtensor.operators.lookup.indexing import index_copy
from nbtensor.operators.lookup.rows import getnnz
from nbtensor.operators.lookup.rows import sparse_embedding as SparseEmbedding
from nbtensor.operators.nn.layers import div_sqrt_dim
from nbtensor.operators.random.candidates import rand_zipfian
from nbtensor.operators.sequence.ctc import ctc_loss
from nbtensor.operators.sequence.ctc import ctc_loss as CTCLoss
from nbtensor.operators.shape.creation import arange_like
from nbtensor.operators.updates import group_adagrad_update
from nbtensor.operators.vision.resizing import adaptive_avg_pooling as AdaptiveAvgPooling2D
from nbtensor.operators.vision.resizing import bilinear_resize as BilinearResize2D

__all__ = [
    "AdaptiveAvgPooling2D", "BilinearResize2D", "CTCLoss", "SparseEmbedding", "arange_like", "ctc_loss",
    "div_sqrt_dim", "getnnz", "gradientmultiplier", "group_adagrad_update", "index_copy", "rand_zipfian", "round_ste",
    "sign_ste",
]  # fmt: skip
