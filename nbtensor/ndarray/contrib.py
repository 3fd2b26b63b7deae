"""`nd.contrib`."""

from nbtensor.core.missing import explain_missing
from nbtensor.operators.api.contrib import *  # noqa: F403
from nbtensor.operators.api.contrib import __all__ as __all__

explain_missing(__name__)
