"""`nd.linalg`."""

from nbtensor.operators.api.linalg import *  # noqa: F403
from nbtensor.operators.api.linalg import __all__ as __all__
