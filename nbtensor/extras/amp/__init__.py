"""`contrib.amp`: loss scaling for training in float16, and converting graphs to float16."""

from nbtensor.extras.amp import amp, lists, loss_scaler
from nbtensor.extras.amp.amp import *  # noqa: F403

__all__ = ["amp", "lists", "loss_scaler"]
__all__ += amp.__all__
