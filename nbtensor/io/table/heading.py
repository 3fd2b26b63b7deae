"""What the first lines of a delimited file say: its separator, its decimal mark and the names of its columns."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Collection
from typing import NamedTuple

from nbtensor.io.lines import as_number
from nbtensor.io.text import MAX_LINE_BYTES

DELIMITERS = ",\t;|"
_SAMPLED_RECORDS = 200
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")


class Record(NamedTuple):
    """The cells on the lines from `line` to `end_line`, which are counted from 0."""

    line: int
    end_line: int
    cells: list[str]


class Heading(NamedTuple):
    """The rows start after `lines` lines. Without a header, the `names` are the columns' numbers from 1."""

    delimiter: str
    decimal_mark: str
    names: list[str]
    has_header: bool
    lines: int


def records_of(text: str, delimiter: str, limit: int | None = None) -> list[Record]:
    """The first records of a text, without its empty lines."""
    reader, records, line = csv.reader(io.StringIO(text, "\n"), delimiter=delimiter), list[Record](), 0
    usual_limit = csv.field_size_limit(2 * MAX_LINE_BYTES)
    try:
        for cells in reader:
            records += [Record(line, reader.line_num, cells)] * bool(cells)
            if len(records) == limit:
                break
            line = reader.line_num
    finally:
        csv.field_size_limit(usual_limit)
    return records


def numbered_names(count: int) -> list[str]:
    """The names of columns that have no header."""
    return [str(number + 1) for number in range(count)]


def _is_number(cell: str) -> bool:
    return as_number(cell) is not None or bool(_DECIMAL_COMMA.fullmatch(cell))


def _sample(text: str, delimiter: str) -> list[Record]:
    records = records_of(text, delimiter, _SAMPLED_RECORDS)
    trimmed = (record._replace(cells=[cell.strip() for cell in record.cells]) for record in records)
    return [record for record in trimmed if any(record.cells)]


def _usual_width(records: list[Record]) -> tuple[int, int]:
    """The commonest number of cells, and how many records have it."""
    counts = collections.Counter(len(record.cells) for record in records)
    return max(counts.items(), key=lambda item: item[::-1], default=(0, 0))


def _naming(records: list[Record], known: Collection[str]) -> Record | None:
    wanted = {name.casefold() for name in known}
    if all(map(_is_number, wanted)):
        return None
    return next((record for record in records if wanted <= {cell.casefold() for cell in record.cells}), None)


def _fit(records: list[Record], known: Collection[str]) -> tuple[bool, int, float]:
    """How well a delimiter explains the lines. The greatest is best."""
    (width, count), header = _usual_width(records), _naming(records, known)
    count = count * (width > 1) if header is None else sum(len(r.cells) == len(header.cells) for r in records)
    cells = [cell for record in records[-3:] for cell in record.cells]
    return header is not None, count, sum(map(_is_number, cells)) / (len(cells) or 1)


def _is_title(record: Record, width: int) -> bool:
    first, *others = record.cells
    if len(record.cells) == width:  # a spreadsheet pads a title with empty cells
        return width > 1 and not any(others) and not _is_number(first)
    is_short = 2 * len(record.cells) <= width or not any(others)
    return first.startswith("#") or (is_short and not (others and _is_number(first)))


def _decimal_mark(rows: list[Record], delimiter: str) -> str:
    cells = [cell for row in rows for cell in row.cells]
    commas = [cell for cell in cells if _DECIMAL_COMMA.fullmatch(cell)]
    is_certain = not all(map(_MAY_BE_THOUSANDS.fullmatch, commas)) or (delimiter == ";" and commas)
    points = [cell for cell in cells if "." in cell and as_number(cell) is not None]
    if delimiter == ";" and points and all(map(_MAY_BE_THOUSANDS.fullmatch, points)):
        # Beside whole numbers, such as 950, these are likely to be thousands. With this mark they are refused.
        columns = itertools.zip_longest(*(row.cells for row in rows), fillvalue="")
        if any({*column} & {*points} and any(map(str.isdecimal, column)) for column in columns):
            return ","
    return "," if delimiter != "," and is_certain and not points else "."


def heading_of(text: str, file_name: str, known: Collection[str], unnamed_width: int = 0) -> Heading:
    """The heading of a file that starts with `text`.

    A row that has all the `known` names is the header. `unnamed_width` is the number of columns in an earlier file
    without a header. This file may lack that one's label, so its first cell need not be a number.
    """
    delimiters = sorted(DELIMITERS, key=lambda delimiter: delimiter != "\t" or ".tsv" not in file_name.lower())
    samples = {delimiter: _sample(text, delimiter) for delimiter in delimiters}
    delimiter = max(delimiters, key=lambda delimiter: _fit(samples[delimiter], known))
    records = samples[delimiter]
    if not records:
        return Heading(delimiter, ".", [], False, 0)
    width, header = _usual_width(records)[0], _naming(records, known)
    may_be_row = (r for r in records if not _is_title(r, width) or (unnamed_width and len(r.cells) == width))
    first = header or next(may_be_row, records[0])
    if header is None and not _is_number(first.cells[0]):
        header = first if not unnamed_width or (width == unnamed_width and first.cells[0] not in ("", "?")) else None
    if header is not None:
        mark = _decimal_mark(records[records.index(header) + 1 :], delimiter)
        return Heading(delimiter, mark, header.cells, True, header.end_line)
    # With no header below it, a short line that starts with a number is a bad row, and no title.
    lines = next(r.line for r in records if r is first or _is_number(r.cells[0]))
    return Heading(delimiter, _decimal_mark(records, delimiter), numbered_names(width), False, lines)
