"""Working out how a CSV file is written: its delimiter, its decimal mark, and the lines above its numbers."""

import re
from collections.abc import Iterable

from nbtensor.io.lines import as_number, quoted
from nbtensor.io.text import BadLine

# In order of preference. A space stands for any run of blanks.
_DELIMITERS = (";", "\t", "|", ",", " ")
_COMMENT = re.compile(r"(^|(?<=\s))#(?!N/A|[A-Z/0]+[!?]|#*\s*[,;\t])")  # not a spreadsheet's #DIV/0! or ####
_MISSING = re.compile(r"(?i)n/?a|null|none|missing|true|false|#.*")
_WORD = re.compile(r"\W*[^\W\d]")
_MARKED_NUMBER = re.compile(r"[-+]?[0-9]*([.,])[0-9]*([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


def without_comment(line: str) -> str:
    """`line` up to any `#` that starts a comment."""
    found = _COMMENT.search(line) if "#" in line else None
    return line[: found.start()] if found else line


def fields_of(line: str, delimiter: str) -> list[str]:
    """The fields, without quotes, padding, or the empty ones that spreadsheets add at the end."""
    if '"' in line:
        outside = r"\s" if delimiter == " " else re.escape(delimiter)
        fields = re.findall(rf'((?:"[^"]*"|[^{outside}])*)[{outside}]', line + delimiter)
    else:
        fields = line.split(None if delimiter == " " else delimiter)
    fields = [field.strip() for field in fields if field or delimiter != " "]
    while fields and not fields[-1]:
        fields.pop()
    return [field[1:-1].strip() if len(field) > 1 and field[0] == field[-1] == '"' else field for field in fields]


def _is_numeric(field: str) -> bool:
    return as_number(field.replace(",", ".")) is not None


def delimiter_of(line: str, width: int, decimal_mark: str) -> str:
    """The delimiter that makes `width` numbers of `line`, or else the one that best shows what is wrong with it."""
    if width == 1 and decimal_mark == ",":
        return next((delimiter for delimiter in ";\t|" if delimiter in line), ";")
    present = [delimiter for delimiter in _DELIMITERS if delimiter in line.strip(" ")] or [","]
    for delimiter in present:
        fields = fields_of(line, delimiter)
        if len(fields) == width and all(map(_is_numeric, fields)):
            return delimiter
    return present[0]


def is_heading(line: str, delimiter: str, width: int) -> bool:
    """Whether `line` is a title or a header, and not a row with a mistake, which must never be skipped."""
    fields = [field for field in fields_of(line, delimiter) if field]
    numbers = sum(map(_is_numeric, fields))
    words = [bool(_WORD.match(field)) and not _is_numeric(field) and not _MISSING.fullmatch(field) for field in fields]
    if not numbers:
        return any(words) or all(re.fullmatch(r"[-=_*]{3,}", field) for field in fields)
    return words[0] and len(fields) < width and numbers <= 1  # such as "Exported,2024"


def decimal_mark_of(rows: Iterable[list[str]], delimiter: str) -> str:
    """The decimal mark that the fields of `rows` show, or nothing if none has one."""
    doubtful = None
    for line, fields in enumerate(rows):
        for found in filter(None, map(_MARKED_NUMBER.fullmatch, fields)):
            is_usual = found[1] == ("," if delimiter == ";" else ".")
            if is_usual or not _THOUSANDS.fullmatch(found[0]):
                return found[1]
            doubtful = doubtful or (found, line)
    if doubtful:
        found, line = doubtful
        cause = f"{quoted(found[0])} may be a decimal or a number in thousands"
        raise BadLine(f"{cause}; pass decimal={found[1]!r}, or save the file without thousands separators", line)
    return ""
