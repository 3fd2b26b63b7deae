"""`nd.random`, and the seed behind it."""

from nbtensor.core.random_keys import seed
from nbtensor.ndarray import random as _draws
from nbtensor.ndarray.random import *  # noqa: F403

__all__ = ["seed"]
__all__ += _draws.__all__
