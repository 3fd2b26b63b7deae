"""The products of multi-head attention, which `nd.contrib` and `sym.contrib` import on first use."""

from nbtensor.operators.linalg.attention import (
    interleaved_matmul_encdec_qk,
    interleaved_matmul_encdec_valatt,
    interleaved_matmul_selfatt_qk,
    interleaved_matmul_selfatt_valatt,
)

__all__ = [
    "interleaved_matmul_encdec_qk", "interleaved_matmul_encdec_valatt", "interleaved_matmul_selfatt_qk",
    "interleaved_matmul_selfatt_valatt",
]  # fmt: skip
