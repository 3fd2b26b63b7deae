"""What the text formats share: the numbers they accept, and reading the lines that the kernels defer."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor.core.arguments import DType
from nbtensor.io.charsets import decoded
from nbtensor.io.text import BadLine
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.text.parsing import DEFERRED

NUMBER_PATTERN = r"(?ai:[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|inf|infinity|nan))"
_NUMBER = re.compile(NUMBER_PATTERN)
# The typographic minus, and the full-width forms that East Asian keyboards type.
TO_ASCII = {ord("\N{MINUS SIGN}"): "-", **{0xFEE0 + ord(sign): sign for sign in "0123456789.+-"}}


def as_number(word: str) -> float | None:
    """The number that `word` spells, if any. Python's `float` alone would also take `1_0` and foreign digits."""
    word = word if word.isascii() else word.translate(TO_ASCII)
    return float(word) if _NUMBER.fullmatch(word) else None


def quoted(word: str) -> str:
    """`word` for a message, cut short if it is long."""
    return repr(word if len(word) <= 40 else word[:40] + "...")


def read_deferred(text: bytes, lengths: HostArray, read_line: Callable[[str], Any]) -> dict[int, Any]:
    """What `read_line` makes of each deferred line, by position. Lines for which it returns None are left out."""
    rows = {}
    for line in np.flatnonzero(lengths <= DEFERRED).tolist():
        start = DEFERRED - int(lengths[line])
        try:
            row = read_line(decoded(text[start : text.index(b"\n", start)]))
        except BadLine as error:
            raise BadLine(str(error), line) from None
        if row is not None:
            rows[line] = row
    return rows


def with_rows(entries: HostArray, lengths: HostArray, rows: dict[int, Any], dtype: DType) -> HostArray:
    """The kernel's `entries` in `dtype`, with those of the deferred lines in their places."""
    entries = entries.astype(dtype, copy=False)
    if not rows:
        return entries
    places = np.maximum(lengths, 0).cumsum()[list(rows)].repeat([len(row) for row in rows.values()])
    return np.insert(entries, places, np.array([item for row in rows.values() for item in row], dtype))
