"""Reading the text of one CSV file as rows of numbers."""

import collections
import math
import re
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from nbtensor.core.arguments import FLOAT64
from nbtensor.io import dialects
from nbtensor.io.charsets import decoded
from nbtensor.io.dialects import fields_of, trimmed, without_comment
from nbtensor.io.headings import ColumnOrder, header_among, is_heading, is_pandas_header
from nbtensor.io.lines import TO_ASCII, as_number, quoted, read_deferred, with_rows
from nbtensor.io.rounding import Rounding
from nbtensor.io.text import BadLine
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.text.parsing import BLANK, parse_csv

MAX_HEADINGS = 100
_HEADINGS_KEPT = 4  # the names are among the last ones, above any units or rules

_LINE = re.compile(rb"[^\n]*\n")


class Options(NamedTuple):
    """What the user said of all the files."""

    rounding: Rounding
    decimal_mark: str
    empty_rows: str | None


class CsvParser:
    """Reads the chunks of one file, and learns its dialect from the first lines that show it."""

    def __init__(self, name: str, width: int, argument: str, options: Options, columns: ColumnOrder | None) -> None:
        self.name, self.width, self.argument, self.options, self.columns = name, width, argument, options, columns
        self.dtype = dtype = options.rounding.dtype
        self.whole = range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1) if dtype.kind in "iu" else None
        self.decimal_mark, self.is_mark_certain = options.decimal_mark, bool(options.decimal_mark)
        self.delimiter, self.may_end_empty = "", True
        self.order: list[int] | None = None
        self.headings: collections.deque[str] = collections.deque(maxlen=_HEADINGS_KEPT)
        self.comment = ""
        self.heading_count = self.lines_read = self.first_row = 0
        self.blank_is_nan = width == 1 and options.empty_rows == "nan"  # one empty cell is written as a blank line
        # The rows of empty cells since the last heading or row: how many, and the line of the first.
        self.empty_count = self.first_empty = 0

    def __call__(self, text: bytes) -> tuple[HostArray, int]:
        if not self.delimiter:
            text = self.without_headings(text)
        if self.delimiter and not self.decimal_mark:
            self.find_decimal_mark(text)
        dialect = self.delimiter or ",", self.decimal_mark, self.whole, self.may_end_empty
        lengths, values = parse_csv(text, self.width, *dialect)
        rows = read_deferred(text, lengths, self.read_line)
        if self.options.empty_rows is None:
            self.check_empty_rows(rows, lengths)
        elif self.blank_is_nan:
            rows = dict(sorted((rows | {line: [math.nan] for line in self.empty_cells(lengths)}).items()))
        values = with_rows(values, lengths, rows, self.dtype if self.whole else FLOAT64)
        if self.options.empty_rows == "nan" and self.delimiter and self.empty_count:  # those above the first row
            values, self.empty_count = np.concatenate([np.full(self.empty_count * self.width, np.nan), values]), 0
        table = (values if self.whole else self.options.rounding(values, self.name)).reshape(-1, self.width)
        self.lines_read += len(lengths)
        return (table.take(self.order, 1) if self.order else table), len(lengths)

    def without_headings(self, text: bytes) -> bytes:
        """`text` with the lines above the first row made blank. That row gives the dialect."""
        count = 0
        for count, found in enumerate(_LINE.finditer(text), 1):
            written = decoded(found[0][:-1])
            line = without_comment(written)
            if dialects.has_no_values(line, self.width):
                self.comment = written[len(line) :].lstrip("# ") or self.comment
                if dialects.is_empty_row(line, self.width) or (self.blank_is_nan and not written):
                    self.note_empty_row(count - 1)
                continue
            delimiter = dialects.delimiter_of(line, self.width, self.decimal_mark)
            if self.heading_count == MAX_HEADINGS or not is_heading(line, delimiter, self.width):
                self.start_rows(fields_of(line, delimiter), delimiter, count - 1)
                return b"\n" * (count - 1) + text[found.start() :]
            self.headings.append(line)
            self.heading_count, self.empty_count = self.heading_count + 1, 0
        return b"\n" * count

    def start_rows(self, fields: list[str], delimiter: str, line: int) -> None:
        """Learn from the first row, and from the headings above it."""
        if not self.headings and is_pandas_header(fields):
            cause = "this may be a row, or the header that pandas writes"
            raise BadLine(f"{cause}; write nan in its first cell, or delete the line", line)
        self.delimiter, self.first_row = delimiter, self.lines_read + line
        # Where every line ends in a delimiter, a short row must not pass for one whose last value is missing.
        above = fields_of(self.headings[-1], delimiter) if self.headings else []
        ends_like_header = not fields[-1] and len(above) == self.width == len(trimmed(above)) + 1
        self.may_end_empty = len(fields) <= self.width and not ends_like_header
        if self.columns:
            self.order = self.columns.of(self.name, header_among(self.headings, self.comment, delimiter, self.width))

    def note_empty_row(self, line: int) -> None:
        if not self.empty_count:
            self.first_empty = self.lines_read + line
        self.empty_count += 1

    def empty_cells(self, lengths: HostArray) -> list[int]:
        """In a file of one column, the blank lines below the first row."""
        if self.width > 1 or not self.delimiter:
            return []
        return [line for line in np.flatnonzero(lengths == BLANK).tolist() if self.lines_read + line > self.first_row]

    def check_empty_rows(self, rows: dict[int, list[float]], lengths: HostArray) -> None:
        """Refuse a row of empty cells above other rows: a spreadsheet means a spacer by it, and pandas NaN."""
        for line in self.empty_cells(lengths) or (line for line, row in rows.items() if not row):
            self.note_empty_row(line)
        if self.empty_count:
            filled = [*np.flatnonzero(lengths > 0)[-1:], *(line for line, row in rows.items() if row)]
            if filled and max(filled) > (line := self.first_empty - self.lines_read):
                cause = "every cell is empty" if self.width > 1 else "a blank line may be a missing value"
                raise BadLine(f"{cause}; pass empty_rows='skip' or empty_rows='nan'", line)

    def find_decimal_mark(self, text: bytes) -> None:
        if b"." in text or (b"," in text and (self.delimiter != "," or re.search(rb'"[-+(0-9]+,[0-9]+[-)]?"', text))):
            lines = (without_comment(decoded(found[0][:-1])) for found in _LINE.finditer(text))
            rows = (fields_of(line, self.delimiter) for line in lines)
            self.decimal_mark, self.is_mark_certain = dialects.decimal_mark_of(rows, self.delimiter)

    def read_line(self, line: str) -> list[float] | None:
        """The whole grammar, of which the kernel knows the common part. An empty row gives NaN or no numbers."""
        line = without_comment(line)
        if dialects.has_no_values(line, self.width):
            if not dialects.is_empty_row(line, self.width):
                return None
            return [math.nan] * self.width if self.options.empty_rows == "nan" else []
        cells = fields_of(line, self.delimiter)
        if not self.may_end_empty and len(cells) <= self.width and not cells[-1]:
            cells.pop()
        fields = trimmed(cells, self.width)
        is_whole = len(fields) == self.width
        judged = fields if is_whole else fields[: dialects.JUDGED_FIELDS]
        numbers = [self.number(field, column) for column, field in enumerate(judged, 1)]
        if not is_whole:
            advice = "; if the comma is a decimal mark, pass decimal=','" if (self.width, len(fields)) == (1, 2) else ""
            raise BadLine(f"{self.argument} needs {self.width} numbers a line, but this has {len(fields)}{advice}")
        return numbers

    def number(self, field: str, column: int) -> float:
        mark, plain = self.decimal_mark or ".", field
        value = as_number(plain) if mark == "." or "." not in plain else None
        if value is None:
            plain = dialects.plain_number(field, mark, self.is_mark_certain)
            value = as_number(plain)
        if value is None and dialects.is_missing(field):
            if self.whole is None:
                return math.nan
            what = f"holds the missing value {quoted(field)}" if field else "is empty"
            raise BadLine(f"column {column} {what}, but the integer dtype {self.dtype} has no NaN for a missing value")
        if value is None:
            is_marked_wrongly = as_number(field.replace(",", "").replace(".", "")) is not None
            advice = f" with the decimal mark {mark!r}; pass decimal if that is in doubt" if is_marked_wrongly else ""
            raise BadLine(f"{quoted(field)} in column {column} is not a number{advice}")
        if self.whole is None:
            return value
        if value.is_integer():
            exact = Decimal(plain.translate(TO_ASCII)) if value else 0  # a float rounds integers beyond 2**53
            if exact == int(exact) and int(exact) in self.whole:
                return int(exact)
        raise BadLine(f"{quoted(field)} in column {column} is not a whole number that fits in {self.dtype}")
