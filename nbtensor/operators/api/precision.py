"""The operators of mixed precision, which are imported on first use."""

from nbtensor.operators.nn.amp_cast import amp_cast
from nbtensor.operators.nn.multicast import multicast as amp_multicast
from nbtensor.operators.steps.surveys import all_finite, multi_all_finite

__all__ = ["all_finite", "amp_cast", "amp_multicast", "multi_all_finite"]
