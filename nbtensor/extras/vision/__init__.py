"""`gluon.data.vision`: data sets of images, and blocks that transform them."""

from nbtensor.extras.vision import datasets, transforms
from nbtensor.extras.vision.datasets import *  # noqa: F403

__all__ = ["datasets", "transforms"]
__all__ += datasets.__all__
