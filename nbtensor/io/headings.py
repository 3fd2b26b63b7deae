"""The lines above a CSV file's rows: telling them from rows, and matching the columns of several files by name."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from nbtensor.core.errors import FormatError
from nbtensor.io.dialects import JUDGED_FIELDS, fields_of, is_missing, is_numeric, trimmed
from nbtensor.io.lines import quoted

_WORD = re.compile(r"\W*[^\W\d]")
_LETTER = re.compile(r"[^\W\d_]")
_OTHER_VALUE = re.compile(r"(?i)missing|true|false|#.*")
_LOOKALIKES = str.maketrans("lIOo", "1100")
_NUMBERED_NAME = re.compile(r"(\D+)([0-9]{1,9})")


def _is_mistyped_number(field: str) -> bool:
    """Whether `field` has a letter that looks like a digit, or is a decimal with any one letter for a digit."""
    is_decimal = re.search(r"[.,][0-9]|[0-9][.,]", field) is not None
    return is_numeric(field.translate(_LOOKALIKES)) or (is_decimal and is_numeric(_LETTER.sub("1", field, count=1)))


def _is_series(fields: list[str]) -> bool:
    """Whether `fields` are names that count up, such as I1, I2 and I3."""
    first = _NUMBERED_NAME.fullmatch(fields[0]) if len(fields) > 1 else None
    if not first or not _WORD.match(first[1]):
        return False
    return all(field == f"{first[1]}{number}" for number, field in enumerate(fields, int(first[2])))


def _is_word(field: str) -> bool:
    is_value = is_missing(field) or _OTHER_VALUE.fullmatch(field) or is_numeric(field)
    return bool(_WORD.match(field)) and not is_value and not _is_mistyped_number(field)


def is_heading(line: str, delimiter: str, width: int) -> bool:
    """Whether `line` is a title or a header, and not a row with a mistake, which must never be skipped."""
    cells = trimmed(fields_of(line, delimiter))
    fields = [field for field in cells[:JUDGED_FIELDS] if field]
    if not fields:
        return False
    numbers, words = sum(map(is_numeric, fields)), list(map(_is_word, fields))
    if not numbers:
        return any(words) or _is_series(fields) or all(re.fullmatch(r"[-=_*]{3,}", field) for field in fields)
    is_sentence = delimiter == " " and sum(words) > numbers  # such as "Sales report 2024"
    return words[0] and (is_sentence or (len(cells) < width and numbers == 1))  # or "Exported,2024"


def is_pandas_header(fields: list[str]) -> bool:
    """Whether `fields` are what pandas writes above an index and unnamed columns."""
    return len(fields) > 2 and not fields[0] and all(field == str(i) for i, field in enumerate(fields[1:]))


class Header(NamedTuple):
    """The names of a file's columns. They are not certain if they stand in a comment, or are too few or too many."""

    names: list[str]
    is_certain: bool


def header_among(headings: Sequence[str], comment: str, delimiter: str, width: int) -> Header | None:
    """The names in the `headings` above the rows, or else in the last `comment` there."""

    def names_in(line: str) -> list[str]:
        return [name.casefold() for name in trimmed(fields_of(line, delimiter))]

    lines = [names for names in map(names_in, reversed(headings)) if len(names) > 1]
    whole = [names for names in lines if len(names) == width]
    if whole:  # a line of units below the names often repeats itself
        return Header(next((names for names in whole if len(set(names)) == width), whole[0]), True)
    names = lines[0] if lines else names_in(comment)
    return Header(names, False) if len(names) > 1 else None


class ColumnOrder:
    """Puts the columns of several files in the order of the first header."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.first: tuple[str, Header] | None = None
        self.reordered = self.unnamed = ""  # a file of each kind, if there has been one

    def of(self, file: str, header: Header | None) -> list[int] | None:
        """The positions in `file` of the first header's columns, or None if they are in place."""
        order = self._matched(file, header, *self.first) if header and self.first else None
        if order:
            self.reordered = file
        elif header is None:
            self.unnamed = file
        elif self.first is None or header.is_certain > self.first[1].is_certain:
            self.first = file, header
        if self.reordered and self.unnamed:
            raise FormatError(
                f"{self.unnamed} has no header, and the order of its columns is in doubt, "
                f"because the header of {self.reordered} has another order than the first one"
            )
        return order

    def _matched(self, file: str, header: Header, first_file: str, first: Header) -> list[int] | None:
        if header.names == first.names:
            return None
        if lacking := collections.Counter(first.names) - collections.Counter(header.names):
            if header.is_certain and first.is_certain:
                raise FormatError(
                    f"the header of {file} lacks the column {quoted(next(iter(lacking)))} of {first_file}"
                )
            return None
        if len(header.names) != len(first.names):
            return None
        positions = {name: position for position, name in enumerate(header.names)}
        if not len(positions) == len(header.names) == self.width:
            raise FormatError(
                f"the header of {file} has another order than that of {first_file}, "
                "and the columns cannot be matched, because they do not each have a name of their own"
            )
        return [positions[name] for name in first.names]
