"""`sym.random`: symbols that draw new numbers in each forward pass."""

from nbtensor.operators.api import random as _operators
from nbtensor.operators.api.random import *  # noqa: F403
from nbtensor.operators.api.random import __all__ as __all__
from nbtensor.symbol.building import symbolic_versions as _symbolic_versions

globals().update(
    _symbolic_versions(_operators, named_after_operator=[name for name in __all__ if not name.endswith("_like")])
)
