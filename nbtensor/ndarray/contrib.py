"""`nd.contrib`."""

from nbtensor.operators.api.contrib import *  # noqa: F403
from nbtensor.operators.api.contrib import __all__ as __all__
