"""Working out how a CSV file is written: its delimiter, its decimal mark, and how it spells a cell."""

import re
from collections.abc import Iterable

from nbtensor.io.lines import TO_ASCII, as_number, quoted
from nbtensor.io.text import BadLine
from nbtensor_ops.cpu.text.parsing import MISSING_WORDS

# In order of preference. A space stands for any run of blanks.
_DELIMITERS = (";", "\t", "|", ",", " ")
_COMMENT = re.compile(r"(^|(?<=\s))#(?!(?i:N/A)|[A-Z/0]+[!?]|#*\s*[,;\t])")  # not a spreadsheet's #DIV/0! or ####
JUDGED_FIELDS = 1000  # a line's first fields tell what kind it is, and a line may have millions
_GROUPS = r"[1-9][0-9]{0,2}([.,'\u2019 \xa0\u202f])[0-9]{3}(?:\1[0-9]{3}){0,200}"  # 600 digits outgrow any dtype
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
    """The fields, without quotes or padding."""
    if '"' not in line:
        return line.split() if delimiter == " " else [field.strip() for field in line.split(delimiter)]
    outside = r"\s" if delimiter == " " else re.escape(delimiter)
    found = re.findall(rf'((?:[^"{outside}]+|"[^"]*"|")*+)[{outside}]', line + delimiter)
    fields = (field.strip() for field in found if field or delimiter != " ")
    return [field[1:-1].strip() if len(field) > 1 and field[0] == field[-1] == '"' else field for field in fields]


def trimmed(fields: list[str], width: int = 0) -> list[str]:
    """`fields` without the empty ones that spreadsheets add at the end, but for those among the first `width`."""
    count = len(fields)
    while count > width and not fields[count - 1]:
        count -= 1
    return fields[:count]


def has_no_values(line: str, width: int) -> bool:
    """Whether `line` is blank but for delimiters. In a file of one column, `""` is a missing value."""
    return not re.search(r"[^\s,;|]" if width == 1 else r'[^\s,;|"]', line)


def is_empty_row(line: str, width: int) -> bool:
    """Whether a `line` that has no values has a whole row of cells, and so is more than a blank line."""
    return width > 1 and any(line.count(delimiter) >= width - 1 for delimiter in ",;|\t")


def is_missing(field: str) -> bool:
    """Whether `field` is empty, or a word for a missing value."""
    return field.lower() in MISSING_WORDS


def is_numeric(field: str) -> bool:
    """Whether `field` is a number with either decimal mark."""
    return any(as_number(plain_number(field, mark, True)) is not None for mark in ".,")


def delimiter_of(line: str, width: int, decimal_mark: str) -> str:
    """The delimiter that makes `width` cells of `line`, or else the one that best shows what is wrong with it."""
    if width == 1 and decimal_mark == ",":
        return next((delimiter for delimiter in ";\t|" if delimiter in line), ";")
    present = [delimiter for delimiter in _DELIMITERS if delimiter in line.strip(" ")] or [","]
    with_gaps = []
    for delimiter in present if len(present) > 1 else ():
        fields = trimmed(fields_of(line, delimiter), width)
        if len(fields) == width:
            others = [field for field in fields[:JUDGED_FIELDS] if not is_numeric(field)]
            if not others:
                return delimiter
            if all(map(is_missing, others)):
                with_gaps.append(delimiter)
    return (with_gaps or present)[0]


def decimal_mark_of(rows: Iterable[list[str]], delimiter: str) -> tuple[str, bool]:
    """The decimal mark that the fields of `rows` show, if any, and whether it is beyond doubt."""
    doubtful = None
    for line, fields in enumerate(rows):
        marked = (field for field in fields if "." in field or "," in field)
        for found in filter(None, map(_MARKED_NUMBER.fullmatch, marked)):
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
