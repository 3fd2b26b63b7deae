"""The IDX files in which MNIST and data sets like it are published."""

import gzip
import math
import struct
import zlib

import numpy as np

from nbtensor.core.errors import FormatError
from nbtensor.extras.opencv import Pixels


def _read_bytes_array(path: str, rank: int, items: str) -> Pixels:
    with open(path, "rb") as file:
        data = file.read()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise FormatError(f"{path} is truncated or corrupt, and cannot be decompressed: {error}") from None
    start = 4 + 4 * rank
    if len(data) < start or not data.startswith(bytes([0, 0, 8, rank])):
        raise FormatError(f"{path} does not start like an MNIST file of {items}s")
    shape = struct.unpack_from(f">{rank}I", data, 4)
    found, wanted = len(data) - start, math.prod(shape)
    if found < wanted:
        raise FormatError(f"{path} is truncated: it ends in {items} {found // math.prod(shape[1:])} of {shape[0]}")
    if found > wanted:
        raise FormatError(f"{path} is damaged: {found - wanted} bytes follow its {shape[0]} {items}s")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def read_mnist(images_path: str, labels_path: str) -> tuple[Pixels, Pixels]:
    """Images of shape (count, height, width) and their labels, from two files that may be compressed with gzip."""
    images, labels = _read_bytes_array(images_path, 3, "image"), _read_bytes_array(labels_path, 1, "label")
    if len(images) != len(labels):
        raise FormatError(f"{images_path} has {len(images)} images, but {labels_path} has {len(labels)} labels")
    return images, labels
