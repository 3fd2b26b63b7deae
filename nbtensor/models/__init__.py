"""Ready models as Gluon blocks, and `load` for the folders that `nbtensor train` saves."""

from nbtensor.models.blocks import DCN, DLRM, FFM, FM, CosineFactorization, DeepFM, Linear, MatrixFactorization
from nbtensor.models.folder import load
from nbtensor.models.trained import TrainedModel

__all__ = [
    "DCN", "DLRM", "FFM", "FM", "CosineFactorization", "DeepFM", "Linear", "MatrixFactorization", "TrainedModel",
    "load",
]  # fmt: skip
