"""Which operators a converted graph computes in which dtype."""

from nbtensor.extras.amp.lists import symbol_bf16, symbol_fp16

__all__ = ["symbol_bf16", "symbol_fp16"]
