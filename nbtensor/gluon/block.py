"""The three kinds of block, under the module name that MXNet programs import."""

from nbtensor.gluon.base_block import Block
from nbtensor.gluon.hybrid_block import HybridBlock
from nbtensor.gluon.symbol_block import SymbolBlock
from nbtensor.gluon.v1.formats import flattened as _flatten  # noqa: F401 (libraries import these two)
from nbtensor.gluon.v1.formats import regrouped as _regroup  # noqa: F401

__all__ = ["Block", "HybridBlock", "SymbolBlock"]
