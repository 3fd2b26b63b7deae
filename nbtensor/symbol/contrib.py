"""`sym.contrib`."""

from typing import TYPE_CHECKING

from nbtensor.missing import explain_missing
from nbtensor.operators.api import contrib as _operators
from nbtensor.operators.api.contrib import *  # noqa: F403
from nbtensor.symbol.building import symbolic_versions as _symbolic_versions
from nbtensor.symbol.control_flow.functions import boolean_mask, cond, foreach, while_loop

if TYPE_CHECKING:  # loaded on first use
    from nbtensor.operators.api.assorted import *  # noqa: F403
    from nbtensor.operators.api.attention import *  # noqa: F403
    from nbtensor.operators.api.batch_norms import *  # noqa: F403
    from nbtensor.operators.api.detection import *  # noqa: F403
    from nbtensor.operators.api.grids import *  # noqa: F403
    from nbtensor.operators.api.steps import *  # noqa: F403

globals().update(_symbolic_versions(_operators))

__all__ = ["boolean_mask", "cond", "foreach", "while_loop"]
__all__ += _operators.__all__

explain_missing(__name__)
