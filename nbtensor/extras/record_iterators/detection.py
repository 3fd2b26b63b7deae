"""An iterator over images with boxes."""

import dataclasses
import math
import random
from typing import Any

import numpy as np

from nbtensor.core.arguments import FLOAT32, Shape, as_choice
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.files import FilePath
from nbtensor.extras import boxes, opencv
from nbtensor.extras.boxes import Boxes, Window
from nbtensor.extras.opencv import Pixels
from nbtensor.extras.record_iterators.base import MXDataIter, Numbers
from nbtensor.extras.record_iterators.decoding import Example, RecordBatches, RecordOptions

_LIMITED = ("scales", "aspect_ratios", "overlaps", "sample_coverages", "object_coverages")
_LEAD = 4  # a row of labels starts with the image's channels, height and width, and the length of its label


@dataclasses.dataclass(kw_only=True)
class _Options(RecordOptions):
    path_imgrec: FilePath = "./data/imgrec.rec"
    aug_seq: str = "det_aug_default"
    fill_value: int = 127
    std_r: float = 0
    std_g: float = 0
    std_b: float = 0
    std_a: float = 0
    label_width: int = -1
    label_pad_width: int = 0
    label_pad_value: float = -1
    resize_mode: str = "force"
    rand_mirror_prob: float = 0
    rand_pad_prob: float = 0
    max_pad_scale: float = 1
    rand_crop_prob: float = 0
    num_crop_sampler: int = 1
    min_crop_scales: Numbers = (0,)
    max_crop_scales: Numbers = (1,)
    min_crop_aspect_ratios: Numbers = (1,)
    max_crop_aspect_ratios: Numbers = (1,)
    min_crop_overlaps: Numbers = (0,)
    max_crop_overlaps: Numbers = (1,)
    min_crop_sample_coverages: Numbers = (0,)
    max_crop_sample_coverages: Numbers = (1,)
    min_crop_object_coverages: Numbers = (0,)
    max_crop_object_coverages: Numbers = (1,)
    max_crop_trials: Shape = (25,)
    crop_emit_mode: str = "center"
    emit_overlap_thresh: float = 0.3
    max_random_hue: int = 0
    random_hue_prob: float = 0
    max_random_saturation: int = 0
    random_saturation_prob: float = 0
    max_random_illumination: int = 0
    random_illumination_prob: float = 0
    max_random_contrast: float = 0
    random_contrast_prob: float = 0

    def _for_each_sampler(self, name: str) -> list[Any]:
        values = getattr(self, name)
        if len(values) not in (1, self.num_crop_sampler):
            raise InvalidArgument(f"{name} has {len(values)} values, but num_crop_sampler is {self.num_crop_sampler}")
        return list(values) * (self.num_crop_sampler // len(values))

    def samplers(self) -> list[tuple[Any, ...]]:
        """For each way to crop, its number of trials and then its range for each name in `_LIMITED`."""
        columns = [self._for_each_sampler("max_crop_trials")]
        for name in _LIMITED:
            ends = [self._for_each_sampler(f"{end}_crop_{name}") for end in ("min", "max")]
            columns.append(list(zip(*ends, strict=True)))
            if not all(0 <= low <= high for low, high in columns[-1]):
                raise InvalidArgument(f"min_crop_{name} must be from 0 to max_crop_{name}, but they are {ends}")
        return list(zip(*columns, strict=True))

    def check(self) -> None:
        super().check()
        as_choice(self.resize_mode, "resize_mode", ("force", "shrink", "fit"))
        as_choice(self.crop_emit_mode, "crop_emit_mode", ("center", "overlap"))
        hls_chances = "random_hue_prob random_saturation_prob random_illumination_prob"
        self.require(f"rand_mirror_prob rand_pad_prob rand_crop_prob random_contrast_prob {hls_chances}", 0, 1)
        self.require("num_crop_sampler max_pad_scale", 1)
        if self.data_shape[0] != 3:
            self.forbid(hls_chances, "unless images have 3 channels")


def _meets_limits(objects: Boxes, window: Window, limits: list[tuple[float, float]]) -> bool:
    """Whether for some object, the overlap over the union, over the crop and over the object are all in range."""
    shared, own = boxes.shared_areas(objects, window), (window[2] - window[0]) * (window[3] - window[1])
    shares = shared / (boxes.areas(objects) + own - shared), shared / own, boxes.coverages(objects, window)
    fits = [(low <= share) & (share.clip(max=1) <= high) for share, (low, high) in zip(shares, limits, strict=True)]
    return not len(objects) or bool(np.all(fits, axis=0).any())


class _BoxedImages(RecordBatches):
    options: _Options

    def __init__(self, options: _Options) -> None:
        self.samplers = options.samplers()
        super().__init__(options)

    def label_row_shape(self) -> Shape:
        longest, room = max(self.unpack(record)[1].size for record in self.all_records), self.options.label_pad_width
        if 0 < room < longest:
            raise InvalidArgument(f"label_pad_width is {room}, but the longest label has {longest} numbers")
        return (_LEAD + max(longest, room),)

    def _recolored(self, pixels: Pixels, rng: random.Random) -> Pixels:
        o = self.options
        *shifts, contrast = (
            rng.uniform(-most, most) if rng.random() < chance else 0
            for most, chance in (
                (o.max_random_hue, o.random_hue_prob),
                (o.max_random_illumination, o.random_illumination_prob),
                (o.max_random_saturation, o.random_saturation_prob),
                (o.max_random_contrast, o.random_contrast_prob),
            )
        )
        if any(shifts):
            pixels = self.shifted_hls(pixels, *shifts)
        return (
            opencv.with_channels(self.cv2.convertScaleAbs(pixels, alpha=max(1 + contrast, 0))) if contrast else pixels
        )

    def _zoomed_out(self, pixels: Pixels, objects: Boxes, rng: random.Random) -> tuple[Pixels, Boxes]:
        (height, width, _), extra = pixels.shape, rng.uniform(0, self.options.max_pad_scale - 1)
        rows, columns = int(height * extra), int(width * extra)
        top, left = rng.randint(0, rows), rng.randint(0, columns)
        window = -left / width, -top / height, 1 + (columns - left) / width, 1 + (rows - top) / height
        margins = top, rows - top, left, columns - left
        return self.padded(pixels, margins, self.options.fill_value), boxes.seen_through(objects, window)

    def _staying(self, objects: Boxes, window: Window) -> Boxes:
        if self.options.crop_emit_mode == "overlap":
            return objects[boxes.coverages(objects, window) > self.options.emit_overlap_thresh]
        middles = (objects[:, 1:3] + objects[:, 3:5]) / 2
        return objects[((middles >= window[:2]) & (middles < window[2:])).all(1)]

    def _cropped(self, pixels: Pixels, objects: Boxes, rng: random.Random) -> tuple[Pixels, Boxes]:
        height, width, _ = pixels.shape
        for trials, scales, ratios, *limits in rng.sample(self.samplers, len(self.samplers)):
            for _ in range(trials):
                scale, ratio = min(rng.uniform(*scales), 1), rng.uniform(*ratios) * height / width
                stretch = min(max(math.sqrt(ratio), scale), 1 / max(scale, 1e-9))  # neither side may leave the image
                w, h = max(int(width * scale * stretch), 1), max(int(height * scale / max(stretch, 1e-9)), 1)
                left, top = rng.randint(0, width - w), rng.randint(0, height - h)
                window = left / width, top / height, (left + w) / width, (top + h) / height
                staying = self._staying(objects, window)
                if (len(staying) or not len(objects)) and _meets_limits(objects, window, limits):
                    return pixels[top : top + h, left : left + w], boxes.seen_through(staying, window)
        return pixels, objects

    def _final_size(self, rows: int, columns: int) -> tuple[int, int]:
        (_, height, width), mode = self.options.data_shape, self.options.resize_mode
        if mode == "force":
            return height, width
        if mode == "shrink" and rows <= height and columns <= width:
            return rows, columns
        if rows * width > columns * height:
            return height, max(columns * height // rows, 1)
        return max(rows * width // columns, 1), width

    def augment(self, pixels: Pixels, label: Any, rng: random.Random, source: str) -> Example:
        o, (header, objects), pixels = self.options, boxes.split_label(label, source), self._recolored(pixels, rng)
        if rng.random() < o.rand_mirror_prob:
            pixels, objects = opencv.with_channels(self.cv2.flip(pixels, 1)), boxes.mirrored(objects)
        if rng.random() < o.rand_pad_prob:
            pixels, objects = self._zoomed_out(pixels, objects, rng)
        if rng.random() < o.rand_crop_prob:
            pixels, objects = self._cropped(pixels, objects, rng)
        (channels, height, width), (rows, columns) = o.data_shape, self._final_size(*pixels.shape[:2])
        pixels = self.resized(pixels, rows, columns, rng)
        if (rows, columns) != (height, width):
            pixels = self.padded(pixels, (0, height - rows, 0, width - columns), 0)
        row, length = np.full(self.label_shape[1], o.label_pad_value, FLOAT32), header.size + objects.size
        row[: _LEAD + length] = np.concatenate([(channels, rows, columns, length), header, objects.ravel()])
        return Example(pixels, row)


class ImageDetRecordIter(MXDataIter):
    """Like `ImageRecordIter`, for labels with boxes, which follow the augmentation.

    Each row of labels has the image's channels, height and width, the length of its label, and then that label.
    `label_pad_value` fills it up. The manual's page on images lists the keywords.
    """

    def __init__(self, **kwargs: Any) -> None:
        options = _Options.parse(self, kwargs)
        super().__init__(_BoxedImages(options), options.data_name, options.label_name)
