"""`nd.linalg`."""

from typing import TYPE_CHECKING

from nbtensor.missing import explain_missing
from nbtensor.operators.api.linalg import *  # noqa: F403
from nbtensor.operators.api.linalg import __all__ as __all__

if TYPE_CHECKING:  # loaded on first use
    from nbtensor.operators.api.factorizations import *  # noqa: F403

explain_missing(__name__)
