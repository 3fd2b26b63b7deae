"""The three kinds of block, under the module name that MXNet programs import."""

from nbtensor.gluon.base_block import Block
from nbtensor.gluon.hybrid_block import HybridBlock
from nbtensor.gluon.symbol_block import SymbolBlock

__all__ = ["Block", "HybridBlock", "SymbolBlock"]
