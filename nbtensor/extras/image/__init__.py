"""`mx.image`: reading, changing and batching images of shape (height, width, channels)."""

from nbtensor.extras.image import detection, image
from nbtensor.extras.image.detection import *  # noqa: F403
from nbtensor.extras.image.image import *  # noqa: F403

det = detection

__all__ = ["detection", "image"]
__all__ += image.__all__
__all__ += detection.__all__
