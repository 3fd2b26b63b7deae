"""Blocks that change an image, of shape (height, width, channels) until `ToTensor`. Sizes are (width, height)."""

import itertools
import random
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from nbtensor.core.arguments import DTypeLike, ShapeLike, as_dtype, as_float
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.extras import image
from nbtensor.extras.image_operators.color import Numbers, as_numbers, as_spread
from nbtensor.extras.image_operators.geometry import as_size
from nbtensor.gluon.block import Block, HybridBlock
from nbtensor.gluon.nn import HybridSequential, Sequential

__all__ = [
    "Cast", "CenterCrop", "Compose", "CropResize", "Normalize", "RandomApply", "RandomBrightness", "RandomColorJitter",
    "RandomContrast", "RandomFlipLeftRight", "RandomFlipTopBottom", "RandomHue", "RandomLighting", "RandomResizedCrop",
    "RandomRotation", "RandomSaturation", "Resize", "Rotate", "ToTensor",
]  # fmt: skip


def _width_and_height(size: ShapeLike) -> tuple[int, int]:
    lengths = as_size(size, "size")
    return lengths[0], lengths[-1]


def _as_probability(value: float, what: str) -> float:
    if not 0 <= as_float(value, what) <= 1:
        raise InvalidArgument(f"{what} must be from 0 to 1, not {value}")
    return value


class Compose(Sequential):
    """Applies blocks in turn. As in MXNet, neighbours that are HybridBlocks become one `HybridSequential`."""

    def __init__(self, transforms: Iterable[Block]) -> None:
        super().__init__()
        for is_hybrid, neighbours in itertools.groupby(transforms, lambda block: isinstance(block, HybridBlock)):
            blocks = list(neighbours)
            if is_hybrid and len(blocks) > 1:
                chain = HybridSequential()  # not hybridized, since each size of image would need its own trace
                chain.add(*blocks)
                blocks = [chain]
            self.add(*blocks)


class RandomApply(Sequential):
    """Applies a block, or a list of them, with the probability `p`."""

    def __init__(self, transforms: Callable[[Any], Any] | Sequence[Block], p: float = 0.5) -> None:
        super().__init__()
        self.transforms = transforms if callable(transforms) else Compose(transforms)
        self.p = _as_probability(p, "p")

    def forward(self, x: Any) -> Any:
        """The image, changed or not."""
        return self.transforms(x) if random.random() < self.p else x


class Cast(HybridBlock):
    """Converts to `dtype`."""

    def __init__(self, dtype: DTypeLike = "float32") -> None:
        super().__init__()
        self._dtype = as_dtype(dtype)

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """The converted image."""
        return F.cast(x, self._dtype)


class _Operator(HybridBlock):
    """Applies the function of `F.image` that is called `_function`, with the arguments `_args`."""

    _function: str

    def __init__(self, *args: Any) -> None:
        super().__init__()
        self._args = args

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """The changed image."""
        return getattr(F.image, self._function)(x, *self._args)


class _WithoutArguments(_Operator):
    def __init__(self) -> None:
        super().__init__()


class ToTensor(_WithoutArguments):
    """Gives an image or a batch the layout (channels, height, width), and divides it by 255 in float32."""

    _function = "to_tensor"


class Normalize(_Operator):
    """After `ToTensor`, subtracts `mean` and divides by `std`. Each is a number, or has one for each channel."""

    _function = "normalize"

    def __init__(self, mean: Numbers = 0.0, std: Numbers = 1.0) -> None:
        super().__init__(as_numbers(mean, "mean"), as_numbers(std, "std"))


class Resize(_Operator):
    """Resizes an image or a batch. See `nd.image.resize`."""

    _function = "resize"

    def __init__(self, size: ShapeLike, keep_ratio: bool = False, interpolation: int = 1) -> None:
        super().__init__(as_size(size, "size"), keep_ratio, interpolation)


class CropResize(HybridBlock):
    """Crops an image or a batch from column `x` and row `y` on, and then resizes it if there is a `size`."""

    def __init__(
        self, x: int, y: int, width: int, height: int, size: ShapeLike | None = None, interpolation: int | None = None
    ) -> None:
        super().__init__()
        self._region, self._size = (x, y, width, height), None if size is None else as_size(size, "size")
        self._interpolation = 1 if interpolation is None else interpolation

    def hybrid_forward(self, F: ModuleType, x: Any) -> Any:
        """The region."""
        region = F.image.crop(x, *self._region)
        return region if self._size is None else F.image.resize(region, self._size, False, self._interpolation)


class CenterCrop(Block):
    """Applies `image.center_crop`."""

    def __init__(self, size: ShapeLike, interpolation: int = 1) -> None:
        super().__init__()
        self._args = _width_and_height(size), interpolation

    def forward(self, x: Tensor) -> Tensor:
        """The middle of the image."""
        return image.center_crop(x, *self._args)[0]


class RandomResizedCrop(Block):
    """Applies `image.random_size_crop`, with `scale` as the range of the crop's share of the area."""

    def __init__(
        self,
        size: ShapeLike,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: int = 1,
    ) -> None:
        super().__init__()
        self._args = _width_and_height(size), scale, ratio, interpolation

    def forward(self, x: Tensor) -> Tensor:
        """A resized part of the image."""
        return image.random_size_crop(x, *self._args)[0]


class Rotate(Block):
    """After `ToTensor`, applies `image.imrotate`."""

    def __init__(self, rotation_degrees: Any, zoom_in: bool = False, zoom_out: bool = False) -> None:
        super().__init__()
        self._args = rotation_degrees, zoom_in, zoom_out

    def forward(self, x: Tensor) -> Tensor:
        """The turned image."""
        return image.imrotate(x, *self._args)


class RandomRotation(Block):
    """After `ToTensor`, applies `image.random_rotate` with the probability `rotate_with_proba`."""

    def __init__(
        self,
        angle_limits: Sequence[float],
        zoom_in: bool = False,
        zoom_out: bool = False,
        rotate_with_proba: float = 1.0,
    ) -> None:
        super().__init__()
        limits = as_numbers(angle_limits, "angle_limits")
        if len(limits) != 2 or limits[0] >= limits[1]:
            raise InvalidArgument(f"angle_limits must be a lower and a higher angle, not {angle_limits!r}")
        self._args = limits, zoom_in, zoom_out
        self._rotate_with_proba = _as_probability(rotate_with_proba, "rotate_with_proba")

    def forward(self, x: Tensor) -> Tensor:
        """The image, turned or not."""
        return image.random_rotate(x, *self._args) if np.random.random() < self._rotate_with_proba else x


class RandomFlipLeftRight(_WithoutArguments):
    """Mirrors half of the images."""

    _function = "random_flip_left_right"


class RandomFlipTopBottom(_WithoutArguments):
    """Turns half of the images upside down."""

    _function = "random_flip_top_bottom"


def _around_one(spread: float, what: str) -> tuple[float, float]:
    return max(1 - as_spread(spread, what), 0), 1 + spread


class RandomBrightness(_Operator):
    """Applies `nd.image.random_brightness` with a factor within `brightness` of 1."""

    _function = "random_brightness"

    def __init__(self, brightness: float) -> None:
        super().__init__(*_around_one(brightness, "brightness"))


class RandomContrast(_Operator):
    """Applies `nd.image.random_contrast` with a factor within `contrast` of 1."""

    _function = "random_contrast"

    def __init__(self, contrast: float) -> None:
        super().__init__(*_around_one(contrast, "contrast"))


class RandomSaturation(_Operator):
    """Applies `nd.image.random_saturation` with a factor within `saturation` of 1."""

    _function = "random_saturation"

    def __init__(self, saturation: float) -> None:
        super().__init__(*_around_one(saturation, "saturation"))


class RandomHue(_Operator):
    """Moves the hues round the colour wheel, by up to `hue` turns either way."""

    _function = "random_hue"

    def __init__(self, hue: float) -> None:
        super().__init__(*_around_one(hue, "hue"))


class RandomColorJitter(_Operator):
    """Applies `nd.image.random_color_jitter`."""

    _function = "random_color_jitter"

    def __init__(self, brightness: float = 0, contrast: float = 0, saturation: float = 0, hue: float = 0) -> None:
        super().__init__(brightness, contrast, saturation, hue)


class RandomLighting(_Operator):
    """Applies `nd.image.random_lighting` with the deviation `alpha`."""

    _function = "random_lighting"

    def __init__(self, alpha: float) -> None:
        super().__init__(as_spread(alpha, "alpha"))
