"""Reading, resizing, cropping and rotating images. Sizes are (width, height), and no function changes its input."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.core.arguments import as_bool, as_choice, as_int
from nbtensor.core.array import Tensor
from nbtensor.core.context import cpu
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.files import FilePath
from nbtensor.extras import opencv
from nbtensor.extras.image_operators import crop, resize
from nbtensor.extras.image_operators.color import as_numbers
from nbtensor.extras.image_operators.geometry import check_image
from nbtensor.extras.record_files import as_path
from nbtensor.ndarray.conversion import from_numpy
from nbtensor.operators.elementwise.casting import identity

Size = Sequence[int]
# Left, top, width and height.
Region = tuple[int, int, int, int]

_CROP_ATTEMPTS = 10


def _size_of(src: Any) -> tuple[int, int]:
    if not isinstance(src, Tensor):
        raise WrongType(f"an image must be an NDArray, not {type(src).__name__}")
    check_image(src.shape)
    if not src.size:
        raise InvalidArgument(f"the image of shape {src.shape} is empty")
    return src.shape[1], src.shape[0]


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    return result if out is None else identity(result, out=out)


def channels_of(flag: int) -> int:
    """The number of channels that a `flag` asks for."""
    return 3 if as_choice(flag, "flag", (0, 1)) else 1


def decode_from(source: str, encoded: Any, flag: int = 1, to_rgb: bool = True) -> Tensor:
    """`imdecode`, with errors that name `source`."""
    return from_numpy(opencv.decode(encoded, channels_of(flag), source, as_bool(to_rgb, "to_rgb")), cpu())


def imread(filename: FilePath, flag: int = 1, to_rgb: bool = True, out: Tensor | None = None) -> Tensor:
    """The image in a file. See `imdecode`."""
    path = as_path(filename, "filename")
    with open(path, "rb") as file:
        return _into(out, decode_from(path, file.read(), flag, to_rgb))


def imdecode(buf: Any, flag: int = 1, to_rgb: bool = True, out: Tensor | None = None) -> Tensor:
    """A uint8 image of shape (height, width, channels), from the bytes of its file.

    `flag` is 1 for three channels, which are RGB unless `to_rgb` is off, and 0 for one grey channel.
    As in MXNet, an EXIF rotation is not applied.
    """
    buf = buf.asnumpy() if isinstance(buf, Tensor) else buf
    if not isinstance(buf, bytes | bytearray | memoryview | np.ndarray) or getattr(buf, "itemsize", 1) != 1:
        raise WrongType(f"imdecode needs bytes or an array of uint8, not {getattr(buf, 'dtype', type(buf).__name__)}")
    return _into(out, decode_from("imdecode", bytes(buf), flag, to_rgb))


def _get_interp_method(interp: int, sizes: Sequence[int] = ()) -> int:
    """OpenCV's method for `interp`. 9 chooses by `sizes`, the old and the new (height, width); 10 chooses at random."""
    as_choice(interp, "interp", (*opencv.METHODS, opencv.BY_SIZE, opencv.AT_RANDOM))
    if interp == opencv.BY_SIZE:
        return opencv.method_for(tuple(sizes[:2]), tuple(sizes[2:])) if sizes else opencv.CUBIC
    return random.randint(opencv.NEAREST, opencv.LANCZOS) if interp == opencv.AT_RANDOM else interp


def imresize(src: Tensor, w: int, h: int, interp: int = 1, out: Tensor | None = None) -> Tensor:
    """An image of width `w` and height `h`.

    `interp` is 0 for the nearest pixel, 1 for bilinear, 2 for bicubic, 3 for averaging areas and 4 for Lanczos.
    9 enlarges with 2 and shrinks with 3, and 10 is any of the five.
    """
    width, height = _size_of(src)
    return _into(out, resize(src, (w, h), interp=_get_interp_method(interp, (height, width, h, w))))


def resize_short(src: Tensor, size: int, interp: int = 2) -> Tensor:
    """An image of the same proportions whose short side is `size`."""
    width, height = _size_of(src)
    height, width = opencv.with_short_side(height, width, as_int(size, "size"))
    return imresize(src, width, height, interp)


def scale_down(src_size: Size, size: Size) -> tuple[int, int]:
    """`size`, made smaller in proportion if it does not fit into `src_size`."""
    width: float
    height: float
    (most_width, most_height), (width, height) = src_size, size
    if height > most_height:
        width, height = width * most_height / height, most_height
    if width > most_width:
        width, height = most_width, height * most_width / width
    return int(width), int(height)


def copyMakeBorder(
    src: Tensor,
    top: int,
    bot: int,
    left: int,
    right: int,
    type: int = 0,
    value: float = 0,
    values: Sequence[float] = (),
    out: Tensor | None = None,
) -> Tensor:
    """An image with margins. `type` 0 fills them with `values`, which has a number for each channel, or with `value`.

    Type 1 repeats the edge, 2 mirrors the image, 3 wraps it around, and 4 mirrors it about its outermost pixels.
    """
    _size_of(src)
    margins = [as_int(margin, "a margin") for margin in (top, bot, left, right)]
    if min(margins) < 0:
        raise InvalidArgument(f"the margins must not be negative, but are {margins}")
    mode: Any = ("constant", "edge", "symmetric", "wrap", "reflect")[as_choice(type, "type", range(5))]
    pixels, (height, width, channels) = src.asnumpy(), src.shape
    if mode != "constant":
        return _into(out, from_numpy(np.pad(pixels, (margins[:2], margins[2:], (0, 0)), mode), src.ctx))
    color = np.array(as_numbers(values if np.size(values) else value, "values"))
    if len(color) > 1:
        color = np.append(color, np.zeros(channels))[:channels]
    if pixels.dtype.kind in "iu":
        color = color.round().clip(np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
    top, bot, left, right = margins
    padded = np.empty((top + height + bot, left + width + right, channels), pixels.dtype)
    padded[:] = np.full(padded.shape[1:], color, pixels.dtype)  # whole rows are copied faster than pixels
    padded[top : top + height, left : left + width] = pixels
    return _into(out, from_numpy(padded, src.ctx))


def fixed_crop(src: Tensor, x0: int, y0: int, w: int, h: int, size: Size | None = None, interp: int = 2) -> Tensor:
    """The region that starts at column `x0` and row `y0` and ends at the image's edges at the latest, in `size`."""
    width, height = _size_of(src)
    if x0 < width and y0 < height:
        w, h = min(w, width - x0), min(h, height - y0)
    region = crop(src, x0, y0, w, h)
    return region if size is None or tuple(size) == (w, h) else imresize(region, size[0], size[1], interp)


def _fitted(src: Tensor, size: Size) -> tuple[int, int, int, int]:
    """The width and height of a crop for `size`, and how many columns and rows it leaves."""
    width, height = _size_of(src)
    if np.shape(size) != (2,) or min(size) < 1:
        raise InvalidArgument(f"size must be a positive (width, height), not {size!r}")
    w, h = (max(length, 1) for length in scale_down((width, height), size))
    return w, h, width - w, height - h


def random_crop(src: Tensor, size: Size, interp: int = 2) -> tuple[Tensor, Region]:
    """A crop of `size` from a random place, and its (left, top, width, height). Too small an image is enlarged."""
    w, h, spare_columns, spare_rows = _fitted(src, size)
    region = random.randint(0, spare_columns), random.randint(0, spare_rows), w, h
    return fixed_crop(src, *region, size, interp), region


def center_crop(src: Tensor, size: Size, interp: int = 2) -> tuple[Tensor, Region]:
    """`random_crop`, but from the middle."""
    w, h, spare_columns, spare_rows = _fitted(src, size)
    region = spare_columns // 2, spare_rows // 2, w, h
    return fixed_crop(src, *region, size, interp), region


def random_region(rng: Any, width: int, height: int, area: Sequence[float], ratio: Sequence[float]) -> Region | None:
    """A region whose share of the area and whose width over height are in these ranges, if a few tries find one."""
    for _ in range(_CROP_ATTEMPTS):
        pixels = rng.uniform(*area) * (width * height)
        proportion = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        w, h = round(math.sqrt(pixels * proportion)), round(math.sqrt(pixels / proportion))
        if 0 < w <= width and 0 < h <= height:
            return rng.randint(0, width - w), rng.randint(0, height - h), w, h
    return None


def random_size_crop(
    src: Tensor,
    size: Size,
    area: float | Sequence[float],
    ratio: Sequence[float],
    interp: int = 2,
    *,
    min_area: float | None = None,
) -> tuple[Tensor, Region]:
    """A random region resized to `size`, and its (left, top, width, height).

    `area` is the range of its share of the image, or the least share; `min_area` is an older name that overrides it.
    `ratio` is the range of its width over its height. If ten tries find no such region, the result is `center_crop`'s.
    """
    _fitted(src, size)
    shares, ratios = as_numbers(area if min_area is None else min_area, "area"), as_numbers(ratio, "ratio")
    if len(shares) > 2 or min(shares) < 0 or len(ratios) != 2 or min(ratios) <= 0:
        raise InvalidArgument(f"area and ratio must be ranges of positive numbers, not {area!r} and {ratio!r}")
    region = random_region(random, *_size_of(src), (*shares, 1.0)[:2], ratios)
    return center_crop(src, size, interp) if region is None else (fixed_crop(src, *region, size, interp), region)


def as_floats(src: Tensor) -> Tensor:
    """An image as it is, or in float32 if its pixels are integers."""
    if not isinstance(src, Tensor):
        raise WrongType(f"an image must be an NDArray, not {type(src).__name__}")
    return src if np.dtype(src.dtype).kind == "f" else src.astype(np.float32)


def like(image: Tensor, values: Any) -> Tensor:
    """Numbers as an array with the dtype and context of `image`."""
    if isinstance(values, Tensor):
        return values.as_in_context(image.ctx).astype(image.dtype, copy=False)
    return from_numpy(np.array(values, image.dtype, ndmin=1), image.ctx)


def color_normalize(src: Any, mean: Any, std: Any = None) -> Any:
    """`(src - mean) / std` in floats, where `mean` and `std` broadcast against the image. Either may be None."""
    is_numpy = isinstance(src, np.ndarray)
    out = as_floats(from_numpy(src, cpu()) if is_numpy else src)
    out = out.copy() if mean is None else out - like(out, mean)
    out = out if std is None else out / like(out, std)
    return out.asnumpy() if is_numpy else out


def _rotated_positions(height: int, width: int, degrees: opencv.Pixels, zoom: int) -> tuple[Any, Any]:
    """For each angle, the row and the column that each pixel comes from. `zoom` is 1 for out and -1 for in."""
    angles = np.radians(degrees, dtype=np.float64)[:, None, None]
    cos, sin = np.cos(angles), np.sin(angles)
    stretch = (abs(cos) + abs(sin) * max(width / height, height / width)) ** zoom
    middle_row, middle_column = (height - 1) / 2, (width - 1) / 2
    y, x = (np.arange(height)[:, None] - middle_row) * stretch, (np.arange(width) - middle_column) * stretch
    return middle_row + x * sin + y * cos, middle_column + x * cos - y * sin


def _neighbours(position: Any, length: int) -> list[tuple[Any, Any]]:
    """The index and the weight of the pixel on each side of a position. Those outside weigh nothing."""
    below = np.floor(position)
    sides = (below, 1 - (position - below)), (below + 1, position - below)
    return [(at.clip(0, length - 1).astype(np.int64), share * (at >= 0) * (at < length)) for at, share in sides]


def imrotate(src: Tensor, rotation_degrees: Any, zoom_in: bool = False, zoom_out: bool = False) -> Tensor:
    """Floats of shape (channels, height, width), turned anticlockwise. A batch takes one angle, or one for each image.

    Zeros fill the corners. `zoom_in` enlarges the image until they are gone, and `zoom_out` shrinks it until it fits.
    """
    if zoom_in and zoom_out:
        raise InvalidArgument("zoom_in and zoom_out cannot be combined")
    if as_floats(src) is not src:
        raise WrongType(f"only floats can be rotated, not {np.dtype(src.dtype)}; to_tensor gives them")
    if src.ndim not in (3, 4) or not src.size:
        raise InvalidArgument(f"rotating needs the shape (channels, height, width) or a batch, not {src.shape}")
    batch = src if src.ndim == 4 else src.expand_dims(0)
    count, channels, height, width = batch.shape
    degrees = np.array(as_numbers(rotation_degrees, "rotation_degrees"))
    if len(degrees) not in (1, count):
        raise WrongType(f"got {len(degrees)} angles for the shape {src.shape}; give one, or one for each image")
    rows, columns = _rotated_positions(height, width, degrees, bool(zoom_out) - bool(zoom_in))
    pixels, first_rows = batch.transpose((0, 2, 3, 1)).reshape(-1, channels), np.arange(count)[:, None, None] * height
    beside = _neighbours(columns, width)
    first, *others = (
        pixels.take(from_numpy((first_rows + row) * width + column, src.ctx)) * like(src, (down * across)[..., None])
        for row, down in _neighbours(rows, height)
        for column, across in beside
    )
    return sum(others, first).transpose((0, 3, 1, 2)).reshape(src.shape)


def random_rotate(src: Tensor, angle_limits: Sequence[float], zoom_in: bool = False, zoom_out: bool = False) -> Tensor:
    """`imrotate` by an angle that NumPy's generator draws from a range, for each image."""
    low, high = angle_limits
    return imrotate(src, np.random.uniform(low, high, len(src) if src.ndim == 4 else 1), zoom_in, zoom_out)
