"""The operators that `nd.linalg` and `sym.linalg` both export."""

from nbtensor.operators.dot import gemm2
from nbtensor.operators.matrices import extractdiag, gemm, makediag, sumlogdiag, syrk

__all__ = [
    "extractdiag", "gemm", "gemm2", "makediag", "sumlogdiag", "syrk",
]  # fmt: skip
