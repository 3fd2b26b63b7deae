"""`contrib.io`: a Gluon DataLoader as an iterator for Module."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nbtensor import ndarray as nd
from nbtensor.core.arguments import DTypeLike, as_dtype
from nbtensor.core.array import Array, Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.io.batches import DataBatch, DataDesc, WholeBatchIter

__all__ = ["DataLoaderIter"]


def _checked_pair(batch: Any) -> tuple[Tensor, Tensor]:
    if not (isinstance(batch, list | tuple) and len(batch) == 2 and all(isinstance(x, Array) for x in batch)):
        raise InvalidArgument("each batch of the loader must be a pair of NDArrays: the data and the labels")
    if not batch[0].ndim or batch[0].shape[:1] != batch[1].shape[:1] or not len(batch[0]):
        raise InvalidArgument(f"a batch has data of shape {batch[0].shape}, but labels of shape {batch[1].shape}")
    return batch[0], batch[1]


class DataLoaderIter(WholeBatchIter):
    """The pairs of data and labels that `loader` yields, cast to `dtype`.

    The first batch gives the batch size. A shorter one is filled by repeating its examples, and `pad` counts those.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        data_name: str = "data",
        label_name: str = "softmax_label",
        dtype: DTypeLike = "float32",
    ) -> None:
        self._loader, self.dtype = loader, as_dtype(dtype)
        batches = iter(loader)
        if (first := next(batches, None)) is None:
            raise InvalidArgument("the loader yields no batch")
        data, label = _checked_pair(first)
        super().__init__(len(data))
        self.provide_data = [DataDesc(data_name, data.shape, self.dtype)]
        self.provide_label = [DataDesc(label_name, label.shape, self.dtype)]
        self._batches: Iterator[Any] = itertools.chain([first], batches)

    def reset(self) -> None:
        self._batches, self.current_batch = iter(self._loader), None

    def _advance(self) -> DataBatch | None:
        if (batch := next(self._batches, None)) is None:
            return None
        data, label = (array.astype(self.dtype) for array in _checked_pair(batch))
        count = len(data)
        if count > self.batch_size:
            raise InvalidArgument(
                f"a batch has {count} examples, which is more than the {self.batch_size} of the first"
            )
        if count < self.batch_size:
            rows = nd.array(np.arange(self.batch_size) % count, data.ctx, "int64")
            data, label = data.take(rows), label.take(rows.as_in_context(label.ctx))
        return DataBatch([data], [label], self.batch_size - count)
