"""`sym.image`."""

from nbtensor.extras import image_operators as _operators
from nbtensor.extras.image_operators import *  # noqa: F403
from nbtensor.extras.image_operators import __all__ as __all__
from nbtensor.symbol.building import symbolic_versions as _symbolic_versions

globals().update(_symbolic_versions(_operators))
