"""CSV files of numbers."""

import math
import os
from collections.abc import Iterator

import numpy as np

from nbtensor.core.arguments import DTypeLike, Shape, ShapeLike, as_choice, as_shape
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.files import FilePath
from nbtensor.io.csv_parser import CsvParser, Options
from nbtensor.io.headings import ColumnOrder
from nbtensor.io.rounding import Rounding
from nbtensor.io.streaming import Block, FileIter, check_hints, is_given, paired
from nbtensor.io.text import TextFile, files_at
from nbtensor_ops.backend import HostArray


def _row_shape(shape: ShapeLike, argument: str) -> Shape:
    sizes = as_shape(shape, argument)
    if not 0 < math.prod(sizes) < 2**32:
        raise InvalidArgument(f"{argument} must have from 1 to 2**32 - 1 elements, but is {shape!r}")
    return sizes


class CSVIter(FileIter):
    """Dense batches from a CSV file, which is streamed. Each line holds the numbers of one `data_shape`.

    Labels of `label_shape` come from `label_csv`, and are zeros without it. The delimiter, a header
    and the decimal mark are found from the file; `decimal` settles the mark where it is in doubt.
    A missing value is NaN. `empty_rows` says whether to `skip` a row of empty cells, or to read it as `nan`.
    The columns of several files are matched by their headers. With `round_batch`, the first rows fill
    the last batch; otherwise zeros do. `prefetch_buffer` and `ctx` are tuning hints.
    """

    def __init__(
        self,
        data_csv: FilePath,
        data_shape: ShapeLike,
        *,
        batch_size: int,
        label_csv: FilePath | None = None,
        label_shape: ShapeLike = (1,),
        round_batch: bool = True,
        dtype: DTypeLike = None,
        decimal: str | None = None,
        empty_rows: str | None = None,
        data_name: str = "data",
        label_name: str = "softmax_label",
        prefetch_buffer: int = 4,
        ctx: str = "gpu",
    ) -> None:
        check_hints(prefetch_buffer, ctx)
        rounding = Rounding(dtype, "pass dtype='int64' or dtype='float64' to keep it")
        if rounding.dtype.kind == "b":
            raise InvalidArgument("dtype must be a floating-point or integer type, not bool")
        if as_choice(empty_rows, "empty_rows", (None, "skip", "nan")) == "nan" and rounding.dtype.kind != "f":
            raise InvalidArgument(f"empty_rows='nan' needs a floating-point dtype, not {rounding.dtype}")
        self._options = Options(rounding, as_choice(decimal, "decimal", (None, ".", ",")) or "", empty_rows)
        self._shape, self._label_shape = _row_shape(data_shape, "data_shape"), _row_shape(label_shape, "label_shape")
        if self._label_shape == (1,):  # MXNet gives a vector of such labels, not a column
            self._label_shape = ()
        self._files = files_at(data_csv, "data_csv")
        self._label_files = files_at(label_csv or "", "label_csv") if is_given(label_csv) else None
        self._names = os.fsdecode(data_csv), os.fsdecode(label_csv or "")
        files = self._files + (self._label_files or [])
        super().__init__(self._names[0], files, batch_size, round_batch, [data_name], label_name)

    def _blocks(self) -> Iterator[Block]:
        options = self._options
        label_width = math.prod(self._label_shape) if self._label_files else 1
        data = _read(self._files, self._shape, "data_shape", options, label_width)
        dtype, shape = options.rounding.dtype, self._label_shape  # a stream that held `self` would be a cycle
        if self._label_files is None:
            return ((rows, np.zeros((len(rows), *shape), dtype)) for rows in data)
        labels = _read(self._label_files, shape, "label_shape", options, math.prod(self._shape))
        return paired(data, labels, *self._names)


def _read(
    files: list[TextFile], shape: Shape, argument: str, options: Options, paired_width: int
) -> Iterator[HostArray]:
    if math.prod(shape) == 1 < paired_width and options.empty_rows is None:
        # The wider file of the pair has no doubtful rows, so their number shows whether a blank line was a value.
        options = options._replace(empty_rows="skip")
    columns = ColumnOrder(math.prod(shape)) if len(files) > 1 else None
    for file in files:
        for rows in file.parsed(CsvParser(file.name, math.prod(shape), argument, options, columns)):
            yield rows.reshape(len(rows), *shape)
