"""An iterator over MNIST's files."""

import dataclasses
from typing import Any

import numpy as np

from nbtensor.core.arguments import FLOAT32, as_dtype
from nbtensor.core.context import cpu
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.files import FilePath
from nbtensor.core.spec import require_float
from nbtensor.extras.image.iterators import part_of
from nbtensor.extras.mnist_files import read_mnist
from nbtensor.extras.record_files import as_path
from nbtensor.extras.record_iterators.base import Batches, MXDataIter, Options
from nbtensor.io.batches import DataBatch
from nbtensor.ndarray.conversion import from_numpy


@dataclasses.dataclass(kw_only=True)
class _Options(Options):
    image: FilePath = "./train-images-idx3-ubyte"
    label: FilePath = "./train-labels-idx1-ubyte"
    batch_size: int = 128
    shuffle: bool = True
    flat: bool = False
    silent: bool = False  # nothing is printed anyway


class _Digits(Batches):
    def __init__(self, options: _Options) -> None:
        self.images, self.labels = read_mnist(as_path(options.image, "image"), as_path(options.label, "label"))
        self.order = part_of(np.arange(len(self.labels)), options.num_parts, options.part_index)
        if options.batch_size > len(self.order):
            raise InvalidArgument(f"batch_size is {options.batch_size}, but there are only {len(self.order)} images")
        if options.shuffle:
            np.random.default_rng(options.seed % 2**64).shuffle(self.order)
        _, height, width = self.images.shape
        shape = (height * width,) if options.flat else (1, height, width)
        super().__init__((options.batch_size, *shape), (options.batch_size,), require_float(as_dtype(options.dtype)))
        self.position = 0

    def restart(self) -> None:
        self.position = 0

    def next(self) -> DataBatch | None:
        if self.position + self.data_shape[0] > len(self.order):
            return None
        start, self.position = self.position, self.position + self.data_shape[0]
        rows = self.order[start : self.position]
        data = from_numpy(self.images[rows].reshape(self.data_shape), cpu(), self.dtype) / 256
        return DataBatch([data], [from_numpy(self.labels[rows], cpu(), FLOAT32)], 0, rows.astype(np.uint64))


class MNISTIter(MXDataIter):
    """Batches from the MNIST files `image` and `label`, with the pixels divided by 256.

    An image has the shape (1, height, width), or one axis with `flat`. `shuffle` is on by default, and gives one order
    for all epochs, which follows `seed`. As in MXNet, an epoch has only whole batches.
    """

    def __init__(self, **kwargs: Any) -> None:
        options = _Options.parse(self, kwargs)
        super().__init__(_Digits(options), options.data_name, options.label_name)
