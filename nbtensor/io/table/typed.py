"""Tables whose columns have types: Parquet files, and pandas or pyarrow tables in memory."""

import contextlib
import gzip
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

from nbtensor.core.errors import FormatError, InvalidArgument
from nbtensor.io.table.arrow import pyarrow
from nbtensor.io.table.cells import Cells
from nbtensor.io.table.ranks import ALONE, Ranks

_CELLS_AT_ONCE = 2**20
_INDEX_PREFIX = "__index_level_"  # pandas stores an index that has no name as such a column


def _rows_at_once(columns: int) -> int:
    return min(2**16, _CELLS_AT_ONCE // (columns + 1) + 1)


def _cells(table: Any, name: str, first_row: int) -> Cells:
    return Cells(table, lambda row: f"{name}, row {first_row + row + 1}")


class ParquetFile:
    """A Parquet file, which may be gzipped as a whole."""

    has_header = True

    def __init__(self, name: str, is_gzipped: bool) -> None:
        from pyarrow import parquet  # text needs none of it

        self.name = name
        with self._errors_named():
            self._file = parquet.ParquetFile(self._unpacked() if is_gzipped else name, buffer_size=2**20)
        self._names = self._file.schema_arrow.names
        self.names = ["" if name.startswith(_INDEX_PREFIX) else name.strip() for name in self._names]

    def _unpacked(self) -> IO[bytes]:
        copy = tempfile.TemporaryFile()  # noqa: SIM115 (Parquet is read from its end, where gzip cannot start)
        with gzip.open(self.name) as packed:
            shutil.copyfileobj(packed, copy)
        return copy

    @contextlib.contextmanager
    def _errors_named(self) -> Iterator[None]:
        try:
            yield
        except (pyarrow.ArrowException, OSError, EOFError, zlib.error) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the contents'
                raise
            raise FormatError(f"{self.name} is not a whole Parquet file: {error}") from None

    def first_cells(self, positions: Mapping[str, int]) -> Cells | None:
        """The first rows, if there are any."""
        return next(self.cells(positions, ALONE), None)

    def cells(self, positions: Mapping[str, int], ranks: Ranks) -> Iterator[Cells]:
        """This rank's rows, with the columns at `positions` under their names."""
        names, facts, at = [self._names[position] for position in positions.values()], self._file.metadata, 0
        start, stop = (facts.num_rows * part // ranks.count for part in (ranks.index, ranks.index + 1))
        with self._errors_named():
            for group in range(facts.num_row_groups):
                end = at + facts.row_group(group).num_rows
                is_own = start < end and at < stop
                for batch in self._file.iter_batches(_rows_at_once(len(names)), [group], names) if is_own else ():
                    own = pyarrow.table(batch).select(names)[max(start - at, 0) : max(stop - at, 0)]
                    yield _cells(own.rename_columns([*positions]), self.name, max(start, at))
                    at += len(batch)
                at = end


class Frame:
    """A pandas or pyarrow table."""

    name, has_header = "the table", True

    def __init__(self, table: Any) -> None:
        self._table, self._is_arrow = table, isinstance(table, pyarrow.Table | pyarrow.RecordBatch)
        self.names = [str(name).strip() for name in (table.column_names if self._is_arrow else table.columns)]

    def _column(self, position: int) -> Any:
        if self._is_arrow:
            return self._table.column(position)
        column = self._table.iloc[:, position]
        is_mixed = column.dtype == object  # numbers and texts may share such a column
        try:
            return pyarrow.array(column.map(str, "ignore") if is_mixed else column, from_pandas=True)
        except pyarrow.ArrowException as error:
            raise InvalidArgument(f"the column {self.names[position]!r} cannot be read: {error}") from None

    def first_cells(self, positions: Mapping[str, int]) -> Cells | None:
        """The first rows, if there are any."""
        return next(self.cells(positions, ALONE), None)

    def cells(self, positions: Mapping[str, int], ranks: Ranks) -> Iterator[Cells]:
        """This rank's rows, with the columns at `positions` under their names."""
        table = pyarrow.table({name: self._column(position) for name, position in positions.items()})
        step = _rows_at_once(len(positions))
        for start in range(step * ranks.index, len(table), step * ranks.count):
            yield _cells(table[start : start + step], self.name, start)
