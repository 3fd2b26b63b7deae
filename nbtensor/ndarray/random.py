"""`nd.random`: arrays of random numbers. `nbtensor.random.seed` makes them repeatable."""

from nbtensor.operators.api.random import *  # noqa: F403
from nbtensor.operators.api.random import __all__ as __all__
