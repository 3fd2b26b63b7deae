"""`sym.linalg`."""

from typing import TYPE_CHECKING

from nbtensor.missing import explain_missing
from nbtensor.operators.api import linalg as _operators
from nbtensor.operators.api.linalg import *  # noqa: F403
from nbtensor.operators.api.linalg import __all__ as __all__
from nbtensor.symbol.building import symbolic_versions as _symbolic_versions

if TYPE_CHECKING:  # loaded on first use
    from nbtensor.operators.api.factorizations import *  # noqa: F403

globals().update(_symbolic_versions(_operators))

explain_missing(__name__)
