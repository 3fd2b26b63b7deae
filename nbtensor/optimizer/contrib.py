"""`optimizer.contrib`: row-wise AdaGrad."""

from nbtensor.optimizer.fused import GroupAdaGrad

__all__ = ["GroupAdaGrad"]
