"""The operators that `nd.linalg` and `sym.linalg` both export."""

from nbtensor.operators.linalg.dot import gemm2
from nbtensor.operators.linalg.matrices import extractdiag, gemm, makediag, sumlogdiag, syrk

__all__ = [
    "extractdiag", "gemm", "gemm2", "makediag", "sumlogdiag", "syrk",
]  # fmt: skip
