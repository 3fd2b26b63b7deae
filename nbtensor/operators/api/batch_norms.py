"""The seldom used operators that keep moving statistics of a batch. They load on first use."""

from nbtensor.operators.nn.batch_norms import batch_norm_with_relu as BatchNormWithReLU
from nbtensor.operators.nn.batch_norms import sync_batch_norm as SyncBatchNorm
from nbtensor.operators.nn.sparseness import identity_attach_kl_sparse_reg as IdentityAttachKLSparseReg

__all__ = ["BatchNormWithReLU", "IdentityAttachKLSparseReg", "SyncBatchNorm"]
