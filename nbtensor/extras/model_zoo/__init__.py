"""`gluon.model_zoo`: published networks, and the folder that holds their parameters."""

from nbtensor.extras.model_zoo import model_store, vision

__all__ = ["model_store", "vision"]
