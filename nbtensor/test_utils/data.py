"""The data sets of MXNet's examples, which are kept in the current folder, and an iterator for timing."""

import gzip
import math
import os
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor import io
from nbtensor.core.errors import FormatError, InvalidArgument
from nbtensor.test_utils import fetching
from nbtensor_ops.backend import HostArray

_MNIST_PARTS = {"train": "train", "test": "t10k"}


def _mnist_file(part: str, rank: int) -> str:
    return f"{part}-{'labels' if rank == 1 else 'images'}-idx{rank}-ubyte"


def _mnist_array(part: str, rank: int) -> HostArray:
    path = fetching.download(f"{fetching.DATA_SERVER}data/mnist/{_mnist_file(part, rank)}.gz")
    try:
        with gzip.open(path) as file:
            kind, *shape = struct.unpack(f">{1 + rank}I", file.read(4 + 4 * rank))
            content = file.read()
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error) as error:
        raise FormatError(f"{path} is not a sound gzip file of MNIST's: {error}") from None
    if kind != 0x800 + rank or len(content) != math.prod(shape):
        raise FormatError(f"{path} does not hold the {rank}-dimensional array of bytes that MNIST has there")
    return np.frombuffer(content, np.uint8).reshape(shape)


def get_mnist() -> dict[str, HostArray]:
    """MNIST's "train_data", "train_label", "test_data" and "test_label". Images are (1, 28, 28), from 0 to 1."""
    arrays: dict[str, HostArray] = {}
    for name, part in _MNIST_PARTS.items():
        labels, images = _mnist_array(part, 1), _mnist_array(part, 3)
        if len(labels) != len(images):
            raise FormatError(f"MNIST's {part} files have {len(labels)} labels for {len(images)} images")
        arrays |= {f"{name}_data": images[:, None] / np.float32(255), f"{name}_label": labels.astype(np.int8)}
    return arrays


def _unpack_unless_present(archive: str, files: Sequence[str]) -> None:
    if not all(os.path.exists(os.path.join("data", name)) for name in files):
        fetching.get_zip_data("data", f"{fetching.DATA_SERVER}mxnet/data/{archive}", archive)


def get_mnist_ubyte() -> None:
    """Put MNIST's four unpacked files in the folder `data`."""
    _unpack_unless_present("mnist.zip", [_mnist_file(part, rank) for part in _MNIST_PARTS.values() for rank in (1, 3)])


def get_cifar10() -> None:
    """Put CIFAR-10's record files and lists in the folder `data/cifar`."""
    _unpack_unless_present(
        "cifar10.zip", [f"cifar/{part}.{kind}" for part in ("train", "test") for kind in ("rec", "lst")]
    )


def get_mnist_iterator(
    batch_size: int, input_shape: Sequence[int], num_parts: int = 1, part_index: int = 0
) -> tuple[io.DataIter, io.DataIter]:
    """An `io.MNISTIter` for training and one for validation. `input_shape` is (784,) or (1, 28, 28)."""
    if tuple(input_shape) not in ((784,), (1, 28, 28)):
        raise InvalidArgument(f"input_shape must be (784,) or (1, 28, 28), not {input_shape}")
    get_mnist_ubyte()
    train, validation = (
        io.MNISTIter(
            image=os.path.join("data", _mnist_file(part, 3)),
            label=os.path.join("data", _mnist_file(part, 1)),
            batch_size=batch_size,
            flat=len(input_shape) == 1,
            num_parts=num_parts,
            part_index=part_index,
        )
        for part in _MNIST_PARTS.values()
    )
    return train, validation


class DummyIter(io.DataIter):
    """The next batch of `real_iter`, again and again without end, for timing a model without its reading."""

    def __init__(self, real_iter: Any) -> None:
        super().__init__(real_iter.batch_size)
        self.real_iter = real_iter
        self.provide_data, self.provide_label = real_iter.provide_data, real_iter.provide_label
        self.the_batch: io.DataBatch = next(real_iter)

    def next(self) -> io.DataBatch:
        """The one batch."""
        return self.the_batch
