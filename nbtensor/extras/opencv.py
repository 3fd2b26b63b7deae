"""Decoding and resizing NumPy images with OpenCV, which is imported on first use."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbtensor.core.errors import FormatError, InvalidArgument, MXNetError

# A (height, width, channels) image on the host.
Pixels = np.ndarray[Any, np.dtype[Any]]

NEAREST, LINEAR, CUBIC, AREA, LANCZOS = METHODS = (0, 1, 2, 3, 4)
BY_SIZE, AT_RANDOM = 9, 10

_RESIZED_DTYPES = tuple(map(np.dtype, ("u1", "u2", "i2", "f4", "f8")))

_first_process = os.getpid()
# During a fork, the module `cv2` and the number of threads that it had.
_stopped: list[tuple[Any, int]] = []


@functools.cache
def library() -> Any:
    """The module `cv2`."""
    try:
        import cv2
    except ImportError as error:
        raise MXNetError(f"working with images needs OpenCV: pip install 'nbtensor[images]' ({error})") from None
    if os.getpid() != _first_process:
        cv2.setNumThreads(1)  # forked workers already share the cores among themselves
    return cv2


def _stop_pool() -> None:
    """A forked child would inherit OpenCV's pool without its threads, and could wait for them for ever."""
    cv2: Any = sys.modules.get("cv2")
    if hasattr(cv2, "setNumThreads"):
        _stopped.append((cv2, cv2.getNumThreads()))
        cv2.setNumThreads(1)


def _restart_pool() -> None:
    if _stopped:
        cv2, count = _stopped.pop()
        cv2.setNumThreads(count)


os.register_at_fork(before=_stop_pool, after_in_parent=_restart_pool)


@contextlib.contextmanager
def refusing(problem: str, kind: type[MXNetError] = InvalidArgument) -> Iterator[Any]:
    """Gives `cv2`, and turns its errors into ours."""
    cv2 = library()
    try:
        yield cv2
    except cv2.error as error:
        raise kind(f"{problem}: {error.err}") from None


def with_channels(pixels: Pixels) -> Pixels:
    """OpenCV drops the last axis of a grey image. This puts it back."""
    return pixels if pixels.ndim == 3 else pixels[:, :, None]


def decode_with_flags(encoded: Any, flags: int, source: str) -> Pixels:
    """`cv2.imdecode`, which raises an error that names `source` if it fails."""
    buffer = np.frombuffer(encoded, np.uint8)
    if not buffer.size:
        raise FormatError(f"{source}: the image is empty")
    with refusing(f"{source}: the image cannot be decoded", FormatError) as cv2:
        pixels: Pixels | None = cv2.imdecode(buffer, flags)
    if pixels is None:
        raise FormatError(f"{source}: the image is truncated or damaged, or not in a format that OpenCV reads")
    return pixels


def decode(encoded: Any, channels: int, source: str, to_rgb: bool = True, upright: bool = False) -> Pixels:
    """8-bit pixels with 1, 3 or 4 channels. With `upright`, an EXIF rotation is applied, unless there are 4."""
    cv2 = library()
    if channels == 4:
        pixels = with_channels(decode_with_flags(encoded, cv2.IMREAD_UNCHANGED, source))
        if pixels.shape[2] != 4 or pixels.dtype != np.uint8:
            opaque = decode(encoded, 3, source)
            alpha = pixels[:, :, 3] >> 8 if pixels.shape[2] == 4 and pixels.dtype == np.uint16 else 255
            return np.dstack([opaque, np.full(opaque.shape[:2], alpha, np.uint8)])
        return cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA)
    flags = cv2.IMREAD_COLOR if channels == 3 else cv2.IMREAD_GRAYSCALE
    pixels = decode_with_flags(encoded, flags if upright else flags | cv2.IMREAD_IGNORE_ORIENTATION, source)
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels) if channels == 3 and to_rgb else with_channels(pixels)


def method_for(old: tuple[int, ...], new: tuple[int, ...]) -> int:
    """The interpolation that suits a change of (height, width)."""
    if new[0] > old[0] and new[1] > old[1]:
        return CUBIC
    return AREA if new[0] < old[0] and new[1] < old[1] else LINEAR


def with_short_side(height: int, width: int, length: int) -> tuple[int, int]:
    """The (height, width) of the same proportions whose smaller one is `length`."""
    return (length * height // width, length) if height > width else (length, length * width // height)


def resize(pixels: Pixels, height: int, width: int, method: int) -> Pixels:
    """An image of any dtype in another size."""
    if pixels.dtype not in _RESIZED_DTYPES:
        resized = resize(pixels.astype(np.float64), height, width, method)
        if pixels.dtype.kind in "iu":
            resized = resized.round().clip(np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
        return resized.astype(pixels.dtype)
    with refusing(f"cannot resize an image of shape {pixels.shape} to {(height, width)}") as cv2:
        return with_channels(cv2.resize(pixels, (width, height), interpolation=method))
