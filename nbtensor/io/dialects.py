"""Working out how a CSV file is written: its delimiter, its decimal mark, and the lines above its numbers."""

import re
from collections.abc import Iterable

from nbtensor.io.lines import TO_ASCII, as_number, quoted
from nbtensor.io.text import BadLine

# In order of preference. A space stands for any run of blanks.
_DELIMITERS = (";", "\t", "|", ",", " ")
_COMMENT = re.compile(r"(^|(?<=\s))#(?!N/A|[A-Z/0]+[!?]|#*\s*[,;\t])")  # not a spreadsheet's #DIV/0! or ####
_MISSING = re.compile(r"(?i)n/?a|null|none|missing|true|false|#.*")
_WORD = re.compile(r"\W*[^\W\d]")
_GROUPS = r"[1-9][0-9]{0,2}([.,'\u2019 \xa0\u202f])[0-9]{3}(?:\1[0-9]{3})*"
_GROUPED = re.compile(rf"[-+]?{_GROUPS}(?![0-9])")
_MARKED_NUMBER = re.compile(
    rf"[-+(]?(?:{_GROUPS}(?!\1)|[0-9]+|(?=.[0-9]))(?P<mark>[.,])[0-9]*(?:[eE][-+]?[0-9]+)?[-)]?"
)
_THOUSANDS = re.compile(r"[-+(]?[1-9][0-9]{0,2}[.,][0-9]{3}[-)]?")
_ACCOUNTING = re.compile(r"\(([0-9][^()]*)\)|([0-9][^-]*)-")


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
    return any(as_number(plain_number(field, mark, True)) is not None for mark in ".,")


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
    is_sentence = delimiter == " " and sum(words) > numbers  # such as "Sales report 2024"
    return words[0] and (is_sentence or (len(fields) < width and numbers == 1))  # or "Exported,2024"


def decimal_mark_of(rows: Iterable[list[str]], delimiter: str) -> tuple[str, bool]:
    """The decimal mark that the fields of `rows` show, if any, and whether it is beyond doubt."""
    doubtful = None
    for line, fields in enumerate(rows):
        for found in filter(None, map(_MARKED_NUMBER.fullmatch, fields)):
            mark = found["mark"]
            if not _THOUSANDS.fullmatch(found[0]) or (mark, delimiter) == (".", ","):
                return mark, True
            if mark == ("," if delimiter == ";" else "."):
                return mark, False
            doubtful = doubtful or (found, line)
    if doubtful:
        found, line = doubtful
        cause = f"{quoted(found[0])} may be a decimal or a number in thousands"
        raise BadLine(f"{cause}; say which with decimal='.' or decimal=','", line)
    return "", False


def plain_number(field: str, decimal_mark: str, is_mark_certain: bool) -> str:
    """`field` as Python writes numbers, if it is one that a spreadsheet formatted. Otherwise no number."""
    field = field if field.isascii() else field.translate(TO_ASCII)
    if negative := _ACCOUNTING.fullmatch(field):
        field = "-" + (negative[1] or negative[2])
    other_mark = "." if decimal_mark == "," else ","
    grouped = _GROUPED.match(field)
    if grouped and grouped[1] != decimal_mark and (grouped[1] != other_mark or is_mark_certain):
        field = grouped[0].replace(grouped[1], "") + field[grouped.end() :]
    return "" if other_mark in field else field.replace(decimal_mark, ".")
