"""`sym.sparse`."""

from nbtensor.missing import explain_missing
from nbtensor.operators.api import sparse as _operators
from nbtensor.operators.api.sparse import *  # noqa: F403
from nbtensor.operators.api.sparse import __all__ as __all__
from nbtensor.symbol.building import symbolic_versions as _symbolic_versions

globals().update(_symbolic_versions(_operators))

explain_missing(__name__)
