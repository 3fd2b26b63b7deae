"""Steps that change an image for training. They draw from Python's `random`, except for `LightingAug`."""

import json
import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.core.arguments import DTypeLike, as_dtype
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.extras import colors
from nbtensor.extras.image import functions
from nbtensor.extras.image.functions import Size, as_floats, like
from nbtensor.extras.image_operators import flip_left_right
from nbtensor.operators.linalg.dot import dot

_TO_YIQ = np.array([colors.LUMINANCE, [0.596, -0.274, -0.321], [0.211, -0.523, 0.311]])
_FROM_YIQ = np.array([[1.0, 0.956, 0.621], [1.0, -0.272, -0.647], [1.0, -1.107, 1.705]])
_GREY_SHARES = (0.21, 0.72, 0.07)  # ITU-R BT.709, rounded


def _plain(value: Any) -> Any:
    value = value.asnumpy() if isinstance(value, Tensor) else value
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


class Described:
    """Keeps the keywords that it is given, for `dumps`."""

    def __init__(self, **kwargs: Any) -> None:
        self._kwargs = {name: _plain(value) for name, value in kwargs.items()}

    def dumps(self) -> Any:
        """The class's name in lower case and its arguments, as JSON."""
        return json.dumps([type(self).__name__.lower(), self._kwargs])


class Augmenter(Described):
    """The base of steps that take an image of shape (height, width, channels) and return another."""

    def __call__(self, src: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define __call__")


class _WithSettings(Augmenter):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        vars(self).update(settings)


class SequentialAug(Augmenter):
    """Applies the augmenters `ts` in turn."""

    def __init__(self, ts: Sequence[Augmenter]) -> None:
        super().__init__()
        self.ts = list(ts)

    def dumps(self) -> Any:
        """The class's name, and a list of what its augmenters dump."""
        return [type(self).__name__.lower(), [step.dumps() for step in self.ts]]

    def _order(self) -> list[Augmenter]:
        return self.ts

    def __call__(self, src: Tensor) -> Tensor:
        for step in self._order():
            src = step(src)
        return src


class RandomOrderAug(SequentialAug):
    """Applies the augmenters `ts` in a new order each time."""

    def _order(self) -> list[Augmenter]:
        order = self.ts.copy()  # so that the same seed gives the same order again
        random.shuffle(order)
        return order


class _Sized(_WithSettings):
    size: Any
    interp: int

    def __init__(self, size: int | Size, interp: int = 2) -> None:
        super().__init__(size=size, interp=interp)


class ResizeAug(_Sized):
    """Applies `resize_short`."""

    def __call__(self, src: Tensor) -> Tensor:
        return functions.resize_short(src, self.size, self.interp)


class ForceResizeAug(_Sized):
    """Resizes to (width, height), whatever the proportions were."""

    def __call__(self, src: Tensor) -> Tensor:
        return functions.imresize(src, self.size[0], self.size[1], self.interp)


class RandomCropAug(_Sized):
    """Applies `random_crop`."""

    def __call__(self, src: Tensor) -> Tensor:
        return functions.random_crop(src, self.size, self.interp)[0]


class CenterCropAug(_Sized):
    """Applies `center_crop`."""

    def __call__(self, src: Tensor) -> Tensor:
        return functions.center_crop(src, self.size, self.interp)[0]


class RandomSizedCropAug(Augmenter):
    """Applies `random_size_crop`."""

    def __init__(
        self, size: Size, area: Any, ratio: Sequence[float], interp: int = 2, *, min_area: float | None = None
    ) -> None:
        self.size, self.area, self.ratio, self.interp = size, area if min_area is None else min_area, ratio, interp
        super().__init__(size=size, area=self.area, ratio=ratio, interp=interp)

    def __call__(self, src: Tensor) -> Tensor:
        return functions.random_size_crop(src, self.size, self.area, self.ratio, self.interp)[0]


def _colored(src: Tensor) -> Tensor:
    src = as_floats(src)
    if src.ndim != 3 or src.shape[2] not in (1, 3):
        raise InvalidArgument(f"changing colours needs the shape (height, width, 1 or 3), not {src.shape}")
    return src


def _grey(src: Tensor, shares: Sequence[float] = colors.LUMINANCE) -> Tensor:
    return src if src.shape[2] == 1 else (src * like(src, shares)).sum(2, keepdims=True)


def _factor(spread: float) -> float:
    return 1 + random.uniform(-spread, spread)


class BrightnessJitterAug(_WithSettings):
    """Multiplies by a factor within `brightness` of 1."""

    brightness: float

    def __init__(self, brightness: float) -> None:
        super().__init__(brightness=brightness)

    def __call__(self, src: Tensor) -> Tensor:
        return as_floats(src) * _factor(self.brightness)


class ContrastJitterAug(_WithSettings):
    """Scales the distances from the image's mean grey by a factor within `contrast` of 1."""

    contrast: float

    def __init__(self, contrast: float) -> None:
        super().__init__(contrast=contrast)

    def __call__(self, src: Tensor) -> Tensor:
        src, factor = _colored(src), _factor(self.contrast)
        return src * factor + _grey(src).mean() * (1 - factor)


class SaturationJitterAug(_WithSettings):
    """Scales each pixel's distance from its own grey by a factor within `saturation` of 1."""

    saturation: float

    def __init__(self, saturation: float) -> None:
        super().__init__(saturation=saturation)

    def __call__(self, src: Tensor) -> Tensor:
        src, factor = _colored(src), _factor(self.saturation)
        return src * factor + _grey(src) * (1 - factor)


class HueJitterAug(_WithSettings):
    """Turns the colours in YIQ space, by up to `hue` half turns either way."""

    hue: float

    def __init__(self, hue: float) -> None:
        super().__init__(hue=hue)

    def __call__(self, src: Tensor) -> Tensor:
        src, angle = _colored(src), random.uniform(-self.hue, self.hue) * math.pi
        turn = [[1, 0, 0], [0, math.cos(angle), -math.sin(angle)], [0, math.sin(angle), math.cos(angle)]]
        return src if src.shape[2] == 1 else dot(src, like(src, (_FROM_YIQ @ turn @ _TO_YIQ).T))


class ColorJitterAug(RandomOrderAug):
    """Jitters brightness, contrast and saturation, in a random order."""

    def __init__(self, brightness: float, contrast: float, saturation: float) -> None:
        spreads = {BrightnessJitterAug: brightness, ContrastJitterAug: contrast, SaturationJitterAug: saturation}
        super().__init__([kind(spread) for kind, spread in spreads.items() if spread > 0])


class LightingAug(_WithSettings):
    """Adds the columns of `eigvec`, times `eigval`, in amounts that NumPy draws with the deviation `alphastd`."""

    alphastd: float
    eigval: Any
    eigvec: Any

    def __init__(self, alphastd: float, eigval: Any, eigvec: Any) -> None:
        super().__init__(alphastd=alphastd, eigval=np.array(_plain(eigval)), eigvec=np.array(_plain(eigvec)))

    def __call__(self, src: Tensor) -> Tensor:
        src, shift = _colored(src), self.eigvec @ (self.eigval * np.random.normal(0, self.alphastd, 3))
        return src + like(src, shift if src.shape[2] == 3 else shift @ colors.LUMINANCE)


class ColorNormalizeAug(_WithSettings):
    """Applies `color_normalize`."""

    mean: Any
    std: Any

    def __init__(self, mean: Any, std: Any) -> None:
        super().__init__(mean=mean, std=std)

    def __call__(self, src: Tensor) -> Tensor:
        return functions.color_normalize(src, self.mean, self.std)


class _Sometimes(_WithSettings):
    p: float

    def __init__(self, p: float) -> None:
        super().__init__(p=p)


class RandomGrayAug(_Sometimes):
    """With the probability `p`, gives all three channels the pixel's grey."""

    def __call__(self, src: Tensor) -> Tensor:
        src = _colored(src)
        return _grey(src, _GREY_SHARES).broadcast_to(src.shape) if random.random() < self.p else src


class HorizontalFlipAug(_Sometimes):
    """Mirrors the image with the probability `p`."""

    def __call__(self, src: Tensor) -> Tensor:
        return flip_left_right(src) if random.random() < self.p else src


class CastAug(Augmenter):
    """Converts to the dtype `typ`."""

    def __init__(self, typ: DTypeLike = "float32") -> None:
        super().__init__(type=as_dtype(typ).name)
        self.typ = typ

    def __call__(self, src: Tensor) -> Tensor:
        return src.astype(self.typ)


def color_augmenters(
    mean: Any, std: Any, jitter: Sequence[float], hue: float, pca_noise: float, rand_gray: float
) -> list[Augmenter]:
    """The steps that follow an image's last change of size. `jitter` holds the arguments of `ColorJitterAug`."""
    steps: list[Augmenter] = [CastAug()]
    if any(jitter):
        steps.append(ColorJitterAug(*jitter))
    if hue:
        steps.append(HueJitterAug(hue))
    if pca_noise > 0:
        steps.append(LightingAug(pca_noise, colors.EIGENVALUES, colors.EIGENVECTORS))
    if rand_gray > 0:
        steps.append(RandomGrayAug(rand_gray))
    mean, std = (
        usual if given is True else None if given is False else given
        for given, usual in ((mean, colors.MEAN), (std, colors.DEVIATION))
    )
    return steps if mean is None and std is None else [*steps, ColorNormalizeAug(mean, std)]


def CreateAugmenter(
    data_shape: Sequence[int],
    resize: int = 0,
    rand_crop: bool = False,
    rand_resize: bool = False,
    rand_mirror: bool = False,
    mean: Any = None,
    std: Any = None,
    brightness: float = 0,
    contrast: float = 0,
    saturation: float = 0,
    hue: float = 0,
    pca_noise: float = 0,
    rand_gray: float = 0,
    inter_method: int = 2,
) -> list[Augmenter]:
    """The usual steps towards float32 images with the height and width of `data_shape`, which has channels first.

    `resize` sets the short side before the crop. `rand_resize` gives a random crop a random area and proportions too.
    True as `mean` or `std` stands for ImageNet's.
    """
    if rand_resize and not rand_crop:
        raise InvalidArgument("rand_resize needs rand_crop")
    size = data_shape[2], data_shape[1]
    steps: list[Augmenter] = [ResizeAug(resize, inter_method)] if resize > 0 else []
    if rand_resize:
        steps.append(RandomSizedCropAug(size, 0.08, (3 / 4, 4 / 3), inter_method))
    else:
        steps.append((RandomCropAug if rand_crop else CenterCropAug)(size, inter_method))
    if rand_mirror:
        steps.append(HorizontalFlipAug(0.5))
    return steps + color_augmenters(mean, std, (brightness, contrast, saturation), hue, pca_noise, rand_gray)
