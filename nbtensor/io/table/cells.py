"""Some rows of a table as Arrow columns, and their cells as keys, numbers, dates or texts."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor.core.errors import FormatError
from nbtensor.io.lines import as_number, quoted
from nbtensor.io.table.arrow import compute, pyarrow
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.text.cells import MISSING, cell_keys, cell_numbers

_BLANKS = "".join(map(chr, range(33))) + "\N{NO-BREAK SPACE}"
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_ZONE = re.compile(r":\d\d(\.\d+)?(Z|[-+][\d:]+)$")


def _is_number_type(kind: Any) -> bool:
    types = pyarrow.types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind))


def _positions(rows: Any) -> Any:
    """`pyarrow.array` would import pandas, which takes as long as reading 50 MB."""
    rows = np.ascontiguousarray(rows, np.int64)
    return pyarrow.Array.from_buffers(pyarrow.int64(), len(rows), [None, pyarrow.py_buffer(rows)])


def _as_text(column: Any) -> Any:
    """A typed column as a CSV file would have it, so that a category is the same in both."""
    text = pyarrow.large_string()
    if pyarrow.types.is_floating(column.type):  # pandas makes floats of whole numbers when one is missing
        column = column if column.type.bit_width > 16 else column.cast("float32")
        is_whole = compute.and_(
            compute.equal(column, compute.floor(column)), compute.less(compute.abs(column), 2.0**63)
        )
        whole = compute.if_else(is_whole, column, None).cast("int64").cast(text)
        column = compute.coalesce(whole, compute.if_else(compute.is_nan(column), None, column.cast(text)))
    elif pyarrow.types.is_timestamp(column.type):
        column = compute.replace_substring_regex(column.cast(text), r"( 00:00:00)?(\.0+)?$", "")
    return column.cast(text).fill_null("")


class Cells:
    """Rows of a table. `place` names the file and the line of a row, which is counted from 0."""

    def __init__(self, table: Any, place: Callable[[int], str], decimal_mark: str = ".") -> None:
        self._table, self.place, self._decimal_mark = table, place, decimal_mark
        self.names: list[str] = table.column_names
        self._texts: dict[str, Any] = {}

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def error(self, name: str, row: int, cause: str) -> FormatError:
        """The error for one cell."""
        return FormatError(f"{self.place(int(row))}, column {name!r}: {cause}")

    def _column(self, name: str) -> Any:
        column = self._table[name]
        return column.cast(column.type.value_type) if pyarrow.types.is_dictionary(column.type) else column

    def _text(self, name: str) -> Any:
        if name not in self._texts:
            column = self._column(name)
            try:
                text = column if column.type == pyarrow.large_string() and not column.null_count else _as_text(column)
            except pyarrow.ArrowException:
                raise self.error(name, 0, f"cells of the type {column.type} are neither numbers nor text") from None
            self._texts[name] = text.chunk(0) if text.num_chunks == 1 else text.combine_chunks()
        return self._texts[name]

    def _buffers(self, name: str) -> tuple[HostArray, HostArray]:
        text = self._text(name)
        _, offsets, data = text.buffers()
        return np.frombuffer(data or b"", np.uint8), np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)

    def keys(self, name: str) -> HostArray:
        """A key for each cell's text, or `MISSING`."""
        return cell_keys(*self._buffers(name))

    def texts(self, name: str, rows: Any) -> list[str]:
        """The texts of some cells, without the blanks around them."""
        return list(compute.utf8_trim(self._text(name).take(_positions(rows)), _BLANKS).to_pylist())

    def numbers_and_others(self, name: str) -> tuple[HostArray, HostArray]:
        """Each cell's number or NaN, and the rows from the first one on whose cells are text."""
        if _is_number_type((column := self._column(name)).type):
            return column.cast("float64", safe=False).to_numpy(), np.zeros(0, np.int64)
        numbers, unread = cell_numbers(*self._buffers(name), self._decimal_mark)
        for rows in np.split(unread, [1, 64]):  # the kernel leaves out the rarest spellings
            for row, text in zip(rows, self.texts(name, rows) if len(rows) else (), strict=True):
                is_plain = self._decimal_mark == "." or "." not in text
                if not is_plain or (number := as_number(text.replace(self._decimal_mark, "."))) is None:
                    return numbers, unread[unread >= row]
                numbers[row] = number
        return numbers, unread[:0]

    def numbers(self, name: str) -> HostArray:
        """The number in each cell, or NaN where it is missing."""
        numbers, others = self.numbers_and_others(name)
        if len(others):
            raise self.error(name, others[0], f"{quoted(self.texts(name, others[:1])[0])} is not a number")
        return numbers

    def times(self, name: str) -> HostArray:
        """Numbers in the order of the cells, which are numbers or ISO 8601 dates, or NaN where they are missing."""
        column = self._column(name)
        if pyarrow.types.is_timestamp(column.type):
            return column.cast("int64").cast("float64", safe=False).to_numpy() * _SECONDS[column.type.unit]
        numbers, others = self.numbers_and_others(name)
        if not len(others):
            return numbers
        texts = compute.if_else(self.keys(name) == MISSING, None, compute.utf8_trim(self._text(name), _BLANKS))
        kind = pyarrow.timestamp("ns", "UTC" if _ZONE.search(self.texts(name, others[:1])[0]) else None)
        return self._dates(name, texts, kind, 0).cast("int64").cast("float64", safe=False).to_numpy(False) * 1e-9

    def _dates(self, name: str, texts: Any, kind: Any, first_row: int) -> Any:
        try:
            return texts.cast(kind)
        except pyarrow.ArrowInvalid:
            if len(texts) == 1:
                cause = f"{quoted(texts[0].as_py())} is not a date like 2024-01-31 or 2024-01-31 23:59:59"
                raise self.error(name, first_row, cause) from None
        half = len(texts) // 2  # Arrow does not say which cell it refused
        self._dates(name, texts[:half], kind, first_row)
        return self._dates(name, texts[half:], kind, first_row + half)

    def without_blank_rows(self, seldom_missing: str) -> "Cells":
        """Leaves out the rows of empty cells that spreadsheets save. They are found by one column."""
        column = self._column(seldom_missing)
        if _is_number_type(column.type) or not len(blank := np.flatnonzero(self.keys(seldom_missing) == MISSING)):
            return self
        for name in self.names:
            blank = blank[[not text for text in self.texts(name, blank)]]
        kept = np.delete(np.arange(len(self)), blank)
        return Cells(self._table.take(_positions(kept)), lambda row: self.place(int(kept[row])), self._decimal_mark)
