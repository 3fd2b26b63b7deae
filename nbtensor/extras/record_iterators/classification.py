"""Iterators over images whose labels do not depend on where things are in them."""

import dataclasses
import math
import random
from typing import Any

import numpy as np

from nbtensor.core.arguments import Shape, as_choice, as_dtype
from nbtensor.core.errors import InvalidArgument
from nbtensor.extras import opencv
from nbtensor.extras.colors import COMPONENTS, LUMINANCE
from nbtensor.extras.image.functions import random_region
from nbtensor.extras.opencv import Pixels
from nbtensor.extras.record_iterators.base import MXDataIter
from nbtensor.extras.record_iterators.decoding import Example, RecordBatches, RecordOptions

_SCALES, _AREAS = "min_random_scale max_random_scale", "min_random_area max_random_area"
_CROP_SIZES, _RATIOS = "min_crop_size max_crop_size", "min_aspect_ratio max_aspect_ratio"
_JITTER, _HLS = "brightness contrast saturation pca_noise", "random_h random_l random_s"
_LIGHT = "max_random_contrast max_random_illumination"


@dataclasses.dataclass(kw_only=True)
class _Options(RecordOptions):
    rotate: int = -1
    max_rotate_angle: int = 0
    max_shear_ratio: float = 0
    min_aspect_ratio: float | None = None
    max_aspect_ratio: float = 0
    min_random_scale: float = 1
    max_random_scale: float = 1
    min_img_size: float = 0
    max_img_size: float = 1e10
    pad: int = 0
    rand_crop: bool = False
    min_crop_size: int = -1
    max_crop_size: int = -1
    random_resized_crop: bool = False
    min_random_area: float = 1
    max_random_area: float = 1
    brightness: float = 0
    contrast: float = 0
    saturation: float = 0
    pca_noise: float = 0
    random_h: int = 0
    random_s: int = 0
    random_l: int = 0
    mirror: bool = False
    rand_mirror: bool = False
    max_random_contrast: float = 0
    max_random_illumination: float = 0

    def ratios(self) -> tuple[float, float]:
        if self.min_aspect_ratio is None:
            return 1 - self.max_aspect_ratio, 1 + self.max_aspect_ratio
        return self.min_aspect_ratio, self.max_aspect_ratio

    def check(self) -> None:
        super().check()
        self.require("label_width", 1)
        self.require("rotate", -1)
        self.require(f"max_rotate_angle max_shear_ratio pad {_JITTER} {_HLS} {_LIGHT}", 0)
        self.require("min_random_scale", 0, self.max_random_scale)
        self.require("min_random_area", 0, self.max_random_area)
        self.require("min_img_size", 0, self.max_img_size)
        if self.changed(_CROP_SIZES):
            self.require("min_crop_size", 1, self.max_crop_size)
        if not 0 < self.ratios()[0] <= self.ratios()[1]:
            raise InvalidArgument(
                f"min_aspect_ratio and max_aspect_ratio give the range {self.ratios()}, not one above 0"
            )
        if self.random_resized_crop:
            self.forbid(f"{_SCALES} {_CROP_SIZES}", "together with random_resized_crop")
        else:
            self.forbid(_AREAS, "without random_resized_crop")
        if self.data_shape[0] != 3:
            self.forbid(f"pca_noise {_HLS}", "unless images have 3 channels")
        if as_dtype(self.dtype).kind != "f":
            self.forbid(_LIGHT, "with integer pixels")


class _LabelledImages(RecordBatches):
    options: _Options

    def __init__(self, options: _Options) -> None:
        warps = f"max_rotate_angle max_shear_ratio min_img_size max_img_size {_SCALES}"
        stretches = options.ratios() != (1, 1)
        self.warps = options.rotate > 0 or options.changed(warps) or (stretches and not options.random_resized_crop)
        self.crops_by_area = options.random_resized_crop and (stretches or options.changed(_AREAS))
        self.jitters, self.shifts_hls = options.changed(_JITTER), options.changed(_HLS)
        super().__init__(options)

    def label_row_shape(self) -> Shape:
        return () if self.options.label_width == 1 else (self.options.label_width,)

    def _warped(self, pixels: Pixels, rng: random.Random) -> Pixels:
        """The image stretched, rotated and sheared about its middle, on a canvas that follows only the scale."""
        o = self.options
        angle = math.radians(o.rotate if o.rotate > 0 else rng.randint(-o.max_rotate_angle, o.max_rotate_angle))
        scale = rng.uniform(o.min_random_scale, o.max_random_scale)
        ratio = 1 if o.random_resized_crop else rng.uniform(*o.ratios())
        cos, sin = math.cos(angle), math.sin(angle)
        shear = np.array([[1, rng.uniform(-o.max_shear_ratio, o.max_shear_ratio)], [0, 1]])
        matrix = shear @ np.diag([1, ratio]) @ [[cos, sin], [-sin, cos]] * (2 * scale / (1 + ratio))
        old = np.array(pixels.shape[1::-1])
        new = (old * scale).clip(max(o.min_img_size, 1), max(o.max_img_size, 1))
        width, height = map(int, new)
        matrix = np.column_stack([matrix, (new - matrix @ old) / 2])
        method, fill = self.method(pixels, height, width, rng), (o.fill_value,) * 4
        return opencv.with_channels(self.cv2.warpAffine(pixels, matrix, (width, height), None, method, 0, fill))

    def _region(self, pixels: Pixels, height: int, width: int, rng: random.Random) -> Pixels:
        rows, columns = pixels.shape[0] - height, pixels.shape[1] - width
        top, left = (
            (rng.randint(0, rows), rng.randint(0, columns)) if self.options.rand_crop else (rows // 2, columns // 2)
        )
        return pixels[top : top + height, left : left + width]

    def _cropped(self, pixels: Pixels, rng: random.Random, source: str) -> Pixels:
        o, (rows, columns, _), (_, height, width) = self.options, pixels.shape, self.options.data_shape
        areas = o.min_random_area, o.max_random_area
        if self.crops_by_area and (region := random_region(rng, columns, rows, areas, o.ratios())):
            left, top, w, h = region
            return self.resized(pixels[top : top + h, left : left + w], height, width, rng)
        if o.max_crop_size > 0:
            if min(rows, columns) < o.max_crop_size:
                raise InvalidArgument(f"{source}: its size {(rows, columns)} is below max_crop_size, {o.max_crop_size}")
            side = rng.randint(o.min_crop_size, o.max_crop_size)
            return self.resized(self._region(pixels, side, side, rng), height, width, rng)
        if rows < height:
            rows, columns = height, columns * height // rows
        if columns < width:
            rows, columns = rows * width // columns, width
        return self._region(self.resized(pixels, rows, columns, rng), height, width, rng)

    def _jittered(self, pixels: Pixels, rng: random.Random) -> Pixels:
        """All four changes are affine, so one pass makes them."""
        o, channels = self.options, pixels.shape[2]
        brightness, contrast, saturation = (1 + rng.uniform(-x, x) for x in (o.brightness, o.contrast, o.saturation))
        shares = np.array(LUMINANCE if channels > 1 else (1.0,))
        colors, matrix = len(shares), np.eye(channels, channels + 1)
        matrix[:colors, :colors] = brightness * contrast * (saturation * np.eye(colors) + (1 - saturation) * shares)
        matrix[:colors, -1] = brightness * (1 - contrast) * (shares @ self.cv2.mean(pixels)[:colors])
        if o.pca_noise:
            matrix[:, -1] += COMPONENTS @ [rng.gauss(0, o.pca_noise) for _ in range(3)]
        return opencv.with_channels(self.cv2.transform(pixels, matrix))

    def augment(self, pixels: Pixels, label: Any, rng: random.Random, source: str) -> Example:
        o = self.options
        if self.warps:
            pixels = self._warped(pixels, rng)
        if o.pad:
            pixels = self.padded(pixels, (o.pad,) * 4, o.fill_value)
        pixels = self._cropped(pixels, rng, source)
        if self.jitters:
            pixels = self._jittered(pixels, rng)
        if self.shifts_hls:
            pixels = self.shifted_hls(pixels, *[rng.uniform(-x, x) for x in (o.random_h, o.random_l, o.random_s)])
        gain = 1 + rng.uniform(-o.max_random_contrast, o.max_random_contrast)
        lift = rng.uniform(-o.max_random_illumination, o.max_random_illumination)
        is_mirrored = o.mirror or (o.rand_mirror and rng.random() < 0.5)
        return Example(pixels, label[0] if o.label_width == 1 else label, is_mirrored, gain, lift)


class ImageRecordIter(MXDataIter):
    """Batches of `batch_size` augmented images of `data_shape`, from the record file `path_imgrec`.

    Threads decode them ahead. The manual's page on images lists the keywords.
    """

    def __init__(self, **kwargs: Any) -> None:
        options = _Options.parse(self, kwargs)
        super().__init__(_LabelledImages(options), options.data_name, options.label_name)


class ImageRecordUInt8Iter(ImageRecordIter):
    """An `ImageRecordIter` whose pixels stay uint8, and are therefore not normalized."""

    def __init__(self, **kwargs: Any) -> None:
        dtype = as_dtype(kwargs.pop("dtype", None), np.dtype(np.uint8))
        super().__init__(dtype=as_choice(dtype.name, "dtype", ("uint8",)), **kwargs)
