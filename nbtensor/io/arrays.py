"""Batches from arrays in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nbtensor.core import storage
from nbtensor.core.arguments import FLOAT32, INT64, as_bool, as_choice
from nbtensor.core.array import adopt
from nbtensor.core.context import backend_of
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import Scope
from nbtensor.core.spec import CSR, DENSE
from nbtensor.io.batches import DataBatch, DataDesc, DataIter, WholeBatchIter, as_count
from nbtensor.io.rounding import warn_of_rounding
from nbtensor.ndarray import NDArray, array
from nbtensor.ndarray.canonical import is_scipy
from nbtensor.ndarray.conversion import as_host
from nbtensor_ops.backend import HostArray


def _named_arrays(source: Any, default_name: str) -> list[tuple[str, NDArray]]:
    if not isinstance(source, Mapping):
        parts = [] if source is None else source if isinstance(source, list | tuple) else [source]
        if any(np.isscalar(part) for part in parts):
            raise InvalidArgument(f"{default_name} is a list of numbers, but a list must hold one array for each input")
        names = [default_name] if len(parts) == 1 else [f"_{i}_{default_name}" for i in range(len(parts))]
        source = dict(zip(names, parts, strict=True))
    return [(name, _as_array(part, name)) for name, part in sorted(source.items())]


def _as_array(source: Any, name: str) -> NDArray:
    if isinstance(source, NDArray):
        return source
    if is_scipy(source):
        return array(source)
    values = as_host(source, name)
    warn_of_rounding(values, name, "pass it as nd.array(..., dtype='int64'), or in float64, to keep it")
    return array(values, dtype=FLOAT32)


def _take(source: NDArray, rows: HostArray, axis: int) -> NDArray:
    """A copy of some examples, in the storage type of `source` and outside any recorded graph."""
    backend = backend_of(source.ctx)
    positions = backend.from_host(rows, INT64)
    if axis:
        with Scope(False, None):
            return source.take(adopt(positions, source.ctx), axis=axis)
    if source.stype == CSR:
        return adopt(source._data.take_rows(backend, positions), source.ctx)
    dense = storage.read_rows(backend, source._data, positions)
    return adopt(dense if source.stype == DENSE else storage.convert(backend, dense, source.stype), source.ctx)


class NDArrayIter(WholeBatchIter):
    """Batches of the rows of arrays. Sparse arrays give sparse batches.

    `data` and `label` are each an array, a list of them, or a dict, which is taken in the order of its names.
    NumPy arrays become float32; NDArrays and SciPy matrices keep their dtype. `shuffle` draws a new
    order for each epoch from `numpy.random`. `last_batch_handle` decides what becomes of the rows
    that do not fill a batch: `pad` adds the epoch's first rows, `discard` drops them, and
    `roll_over` puts them at the start of the next epoch. The `N` of `layout` marks the batch axis.
    """

    def __init__(
        self,
        data: Any,
        label: Any = None,
        batch_size: int = 1,
        shuffle: bool = False,
        last_batch_handle: str = "pad",
        data_name: str = "data",
        label_name: str = "softmax_label",
        layout: str = "NCHW",
    ) -> None:
        super().__init__(as_count(batch_size, "batch_size"))
        self.shuffle = as_bool(shuffle, "shuffle")
        self.last_batch_handle = as_choice(last_batch_handle, "last_batch_handle", ("pad", "discard", "roll_over"))
        self.layout, self._axis = layout, DataDesc.get_batch_axis(layout)
        if self._axis < 0:
            raise InvalidArgument(f"layout must mark the batch axis with N, but is {layout!r}")
        self.data, self.label = _named_arrays(data, data_name), _named_arrays(label, label_name)
        if not self.data:
            raise InvalidArgument("data must hold at least one array")
        counts = {part.shape[self._axis : self._axis + 1] for _, part in self.data + self.label}
        if len(counts) > 1 or () in counts:
            shapes = ", ".join(f"{name} has shape {part.shape}" for name, part in self.data + self.label)
            raise InvalidArgument(
                f"all arrays must have the same number of examples on axis {self._axis}, but {shapes}"
            )
        self.num_data = self.data[0][1].shape[self._axis]
        self._order, self._permutation = np.arange(self.num_data), np.arange(self.num_data)
        self._start_epoch(self._order[:0])

    def _describe(self, arrays: list[tuple[str, NDArray]]) -> list[DataDesc]:
        axis = self._axis
        return [
            DataDesc(name, (*part.shape[:axis], self.batch_size, *part.shape[axis + 1 :]), part.dtype, self.layout)
            for name, part in arrays
        ]

    @property
    def provide_data(self) -> list[DataDesc]:
        """The name, shape and dtype of each data array in a batch."""
        return self._describe(self.data)

    @property
    def provide_label(self) -> list[DataDesc]:
        """The name, shape and dtype of each label array in a batch."""
        return self._describe(self.label)

    def _start_epoch(self, carried: HostArray) -> None:
        if self.shuffle:  # composed in this way, a NumPy seed gives the orders that it gives in MXNet
            np.random.shuffle(self._permutation)
            self._order = self._order[self._permutation]
        self._waiting = np.concatenate([carried, self._order]) if len(carried) else self._order
        self._left_over = carried  # until a batch has given them, so that a second reset does not lose them

    def reset(self) -> None:
        self._start_epoch(self._left_over)

    def hard_reset(self) -> None:
        """Start the next epoch, and forget the rows that would have rolled over."""
        self._start_epoch(self._order[:0])

    def next(self) -> DataBatch:
        batch = DataIter.next(self)  # through the getters, which subclasses override
        if len(self.data) > 1 or len(self.label) > 1:  # sorted by name, which need not be a module's order
            batch.provide_data, batch.provide_label = self.provide_data, self.provide_label
        return batch

    def _advance(self) -> DataBatch | None:
        rows = self._waiting[: self.batch_size]
        missing = self.batch_size - len(rows)
        if not len(rows):
            return None
        if missing:
            if self.last_batch_handle == "roll_over":
                self._left_over = rows
            if self.last_batch_handle != "pad":
                return None
            rows = np.concatenate([rows, np.resize(self._order[:missing], missing)])
        data, label = ([_take(part, rows, self._axis) for _, part in arrays] for arrays in (self.data, self.label))
        self._waiting, self._left_over = self._waiting[self.batch_size :], self._order[:0]
        return DataBatch(data, label, missing)
