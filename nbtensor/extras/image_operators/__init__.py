"""The operators that `nd.image` and `sym.image` offer."""

from nbtensor.extras.image_operators.color import (
    adjust_lighting,
    normalize,
    random_brightness,
    random_color_jitter,
    random_contrast,
    random_hue,
    random_lighting,
    random_saturation,
)
from nbtensor.extras.image_operators.geometry import (
    crop,
    flip_left_right,
    flip_top_bottom,
    random_flip_left_right,
    random_flip_top_bottom,
    resize,
    to_tensor,
)

__all__ = [
    "adjust_lighting", "crop", "flip_left_right", "flip_top_bottom", "normalize", "random_brightness",
    "random_color_jitter", "random_contrast", "random_flip_left_right", "random_flip_top_bottom", "random_hue",
    "random_lighting", "random_saturation", "resize", "to_tensor",
]  # fmt: skip
