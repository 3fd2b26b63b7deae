"""SymbolBlock: a saved or hand-built symbol as a block."""

from __future__ import annotations

from nbtensor.gluon.hybrid_block import HybridBlock


class SymbolBlock(HybridBlock):
    """Computes the symbols `outputs` from the variables `inputs`. Their other variables are its parameters."""
