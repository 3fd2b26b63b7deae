"""`sym._internal`."""

from nbtensor.operators.api import internal as _operators
from nbtensor.operators.api.internal import *  # noqa: F403
from nbtensor.operators.api.internal import __all__ as __all__
from nbtensor.symbol.building import symbolic_versions as _symbolic_versions

globals().update(_symbolic_versions(_operators))
