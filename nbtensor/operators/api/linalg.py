"""The operators that `nd.linalg` and `sym.linalg` both export."""

from nbtensor.operators.dot import gemm2

__all__ = [
    "gemm2",
]  # fmt: skip
