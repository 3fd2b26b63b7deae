"""`nd.contrib` and `sym.contrib`, where older MXNet programs look for them."""

from nbtensor.missing import explain_missing
from nbtensor.ndarray import contrib as ndarray
from nbtensor.symbol import contrib as symbol

nd, sym = ndarray, symbol

__all__ = ["nd", "ndarray", "sym", "symbol"]

explain_missing(__name__)
