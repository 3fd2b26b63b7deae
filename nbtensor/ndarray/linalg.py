"""`nd.linalg`."""

from nbtensor.missing import explain_missing
from nbtensor.operators.api.linalg import *  # noqa: F403
from nbtensor.operators.api.linalg import __all__ as __all__

explain_missing(__name__)
