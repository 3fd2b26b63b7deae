"""`nd.image`."""

from nbtensor.extras.image_operators import *  # noqa: F403
from nbtensor.extras.image_operators import __all__ as __all__
