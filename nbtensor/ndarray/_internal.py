"""`nd._internal`."""

from nbtensor.operators.api.internal import *  # noqa: F403
from nbtensor.operators.api.internal import __all__ as __all__
