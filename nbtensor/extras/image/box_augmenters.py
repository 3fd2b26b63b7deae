"""Steps that change an image together with its boxes. `extras/boxes.py` describes those."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.extras import boxes
from nbtensor.extras.boxes import Boxes
from nbtensor.extras.image.augmenters import Augmenter, Described, ForceResizeAug, ResizeAug, color_augmenters
from nbtensor.extras.image.functions import copyMakeBorder, fixed_crop
from nbtensor.extras.image_operators import flip_left_right
from nbtensor.extras.image_operators.color import as_numbers

Range = float | Sequence[float]


class DetAugmenter(Described):
    """The base of steps that take an image and its label, and return both.

    The label is a NumPy array with a row for each object: its class, then left, top, right and bottom from 0 to 1.
    """

    def __call__(self, src: Tensor, label: Boxes) -> tuple[Tensor, Boxes]:
        raise NotImplementedError(f"{type(self).__name__} must define __call__")


class DetBorrowAug(DetAugmenter):
    """Applies an `Augmenter` that moves no box."""

    def __init__(self, augmenter: Augmenter) -> None:
        if not isinstance(augmenter, Augmenter):
            raise WrongType(f"DetBorrowAug needs an Augmenter, not {type(augmenter).__name__}")
        super().__init__()
        self.augmenter = augmenter

    def dumps(self) -> Any:
        """The class's name, and what its augmenter dumps."""
        return [type(self).__name__.lower(), self.augmenter.dumps()]

    def __call__(self, src: Tensor, label: Boxes) -> tuple[Tensor, Boxes]:
        return self.augmenter(src), label


class DetRandomSelectAug(DetAugmenter):
    """Applies one of `aug_list`, or none with the probability `skip_prob`."""

    def __init__(self, aug_list: Sequence[DetAugmenter] | DetAugmenter, skip_prob: float = 0) -> None:
        super().__init__()
        self.aug_list: list[Any] = list(aug_list) if isinstance(aug_list, list | tuple) else [aug_list]
        if not all(isinstance(step, DetAugmenter) for step in self.aug_list):
            raise InvalidArgument("DetRandomSelectAug chooses among DetAugmenters; wrap others in DetBorrowAug")
        self.skip_prob = skip_prob if self.aug_list else 1

    def dumps(self) -> Any:
        """The class's name, and a list of what its augmenters dump."""
        return [type(self).__name__.lower(), [step.dumps() for step in self.aug_list]]

    def __call__(self, src: Tensor, label: Boxes) -> tuple[Tensor, Boxes]:
        if random.random() < self.skip_prob:
            return src, label
        order = self.aug_list.copy()
        random.shuffle(order)  # takes the numbers from the generator that MXNet takes
        return order[0](src, label)


class DetHorizontalFlipAug(DetAugmenter):
    """Mirrors the image and its boxes with the probability `p`."""

    def __init__(self, p: float) -> None:
        super().__init__(p=p)
        self.p = p

    def __call__(self, src: Tensor, label: Boxes) -> tuple[Tensor, Boxes]:
        return (flip_left_right(src), boxes.mirrored(label)) if random.random() < self.p else (src, label)


def _as_range(value: Range, what: str) -> tuple[float, float]:
    ends = as_numbers(value, what)
    if len(ends) > 2 or not 0 <= ends[0] <= ends[-1] or not ends[-1]:
        raise InvalidArgument(f"{what} must be a positive number, or a range (low, high) of them, not {value!r}")
    return ends[0], ends[-1]


def _heights(area_range: tuple[float, float], pixels: int, ratio: float) -> list[int]:
    """The heights at which a rectangle of this `ratio` has the least and the most of its range of areas."""
    return [round(math.sqrt(share * pixels / ratio)) for share in area_range]


class DetRandomCropAug(DetAugmenter):
    """Crops at random, so that more than `min_object_covered` is left of every box that the crop touches.

    The ranges bound the crop's width over height, and its share of the image. Boxes of which no more than
    `min_eject_coverage` is left are dropped, but one must stay. After `max_attempts` tries the image is left as it is.
    """

    def __init__(
        self,
        min_object_covered: float = 0.1,
        aspect_ratio_range: Range = (0.75, 1.33),
        area_range: Range = (0.05, 1.0),
        min_eject_coverage: float = 0.3,
        max_attempts: int = 50,
    ) -> None:
        self.min_object_covered = min_object_covered
        self.aspect_ratio_range = _as_range(aspect_ratio_range, "aspect_ratio_range")
        self.area_range = _as_range(area_range, "area_range")
        self.min_eject_coverage, self.max_attempts = min_eject_coverage, max_attempts
        super().__init__(**vars(self))

    def __call__(self, src: Tensor, label: Boxes) -> tuple[Tensor, Boxes]:
        height, width, _ = src.shape
        least, most = (share * height * width for share in self.area_range)
        is_visible = boxes.areas(label) * height * width > 2
        for _ in range(self.max_attempts):
            ratio = random.uniform(*self.aspect_ratio_range)
            low, high = _heights(self.area_range, height * width, ratio)
            if round(high * ratio) > width:
                high = math.ceil((width + 0.5) / ratio) - 1
            high = min(high, height)
            h = random.randint(low, high) if low < high else high
            h += (h * round(h * ratio) < least) - (h * round(h * ratio) > most)  # rounding may have left the range
            w = round(h * ratio)
            if not (least <= w * h <= most and 0 < w <= width and 0 < h <= height):
                continue
            y, x = random.randint(0, height - h), random.randint(0, width - w)
            window = x / width, y / height, (x + w) / width, (y + h) / height
            covered = boxes.coverages(label, window)
            touched, stays = covered[is_visible & (covered > 0)], covered > self.min_eject_coverage
            if touched.size and touched.min() > self.min_object_covered and stays.any():
                return fixed_crop(src, x, y, w, h), boxes.seen_through(label[stays], window)
        return src, label


class DetRandomPadAug(DetAugmenter):
    """Puts the image somewhere on a larger one of the colour `pad_val`.

    The ranges bound that one's width over height, and its area as a multiple of the image's.
    After `max_attempts` tries the image is left as it is.
    """

    def __init__(
        self,
        aspect_ratio_range: Range = (0.75, 1.33),
        area_range: Range = (1.0, 3.0),
        max_attempts: int = 50,
        pad_val: Any = (128, 128, 128),
    ) -> None:
        self.aspect_ratio_range = _as_range(aspect_ratio_range, "aspect_ratio_range")
        self.area_range = _as_range(area_range, "area_range")
        self.max_attempts, self.pad_val = max_attempts, pad_val
        super().__init__(**vars(self))

    def __call__(self, src: Tensor, label: Boxes) -> tuple[Tensor, Boxes]:
        height, width, _ = src.shape
        for _ in range(self.max_attempts if self.area_range[1] > 1 else 0):
            ratio = random.uniform(*self.aspect_ratio_range)
            low, high = _heights(self.area_range, height * width, ratio)
            if round(low * ratio) < width:
                low = int((width + 0.5) / ratio)
            low = max(low, height)
            h = random.randint(low, high) if low < high else high
            w = round(h * ratio)
            if min(h - height, w - width) >= 2:
                y, x = random.randint(0, h - height), random.randint(0, w - width)
                padded = copyMakeBorder(src, y, h - y - height, x, w - x - width, values=self.pad_val)
                return padded, boxes.seen_through(label, (-x / width, -y / height, (w - x) / width, (h - y) / height))
        return src, label


def CreateMultiRandCropAugmenter(
    min_object_covered: Any = 0.1,
    aspect_ratio_range: Any = (0.75, 1.33),
    area_range: Any = (0.05, 1.0),
    min_eject_coverage: Any = 0.3,
    max_attempts: Any = 50,
    skip_prob: float = 0,
) -> DetRandomSelectAug:
    """A choice among `DetRandomCropAug`s. An argument that is a list has a value for each of them."""
    given = min_object_covered, aspect_ratio_range, area_range, min_eject_coverage, max_attempts
    columns = [value if isinstance(value, list) else [value] for value in given]
    count = max(map(len, columns))
    if not {len(column) for column in columns} <= {1, count}:
        raise InvalidArgument(f"the lists must have one length, not {[len(column) for column in columns]}")
    rows = zip(*[column * (count // len(column)) for column in columns], strict=True)
    return DetRandomSelectAug([DetRandomCropAug(*row) for row in rows], skip_prob)


def CreateDetAugmenter(
    data_shape: Sequence[int],
    resize: int = 0,
    rand_crop: float = 0,
    rand_pad: float = 0,
    rand_gray: float = 0,
    rand_mirror: bool = False,
    mean: Any = None,
    std: Any = None,
    brightness: float = 0,
    contrast: float = 0,
    saturation: float = 0,
    pca_noise: float = 0,
    hue: float = 0,
    inter_method: int = 2,
    min_object_covered: Any = 0.1,
    aspect_ratio_range: Any = (0.75, 1.33),
    area_range: Any = (0.05, 3.0),
    min_eject_coverage: Any = 0.3,
    max_attempts: Any = 50,
    pad_val: Any = (127, 127, 127),
) -> list[DetAugmenter]:
    """The usual steps for detection. `rand_crop` and `rand_pad` are the probabilities of cropping and of padding.

    See `CreateAugmenter`, `CreateMultiRandCropAugmenter` and `DetRandomPadAug` for the other arguments.
    """
    steps: list[DetAugmenter] = [DetBorrowAug(ResizeAug(resize, inter_method))] if resize > 0 else []
    if rand_crop > 0:
        limits = min_object_covered, aspect_ratio_range, area_range, min_eject_coverage, max_attempts
        steps.append(CreateMultiRandCropAugmenter(*limits, skip_prob=1 - rand_crop))
    if rand_mirror:
        steps.append(DetHorizontalFlipAug(0.5))
    if rand_pad > 0:
        ratios = np.min(aspect_ratio_range), np.max(aspect_ratio_range)
        padding = DetRandomPadAug(ratios, (1.0, np.max(area_range).clip(1)), np.max(max_attempts), pad_val)
        steps.append(DetRandomSelectAug([padding], 1 - rand_pad))
    resizing = ForceResizeAug((data_shape[2], data_shape[1]), inter_method)
    coloring = color_augmenters(mean, std, (brightness, contrast, saturation), hue, pca_noise, rand_gray)
    return steps + [DetBorrowAug(step) for step in (resizing, *coloring)]
