"""The cells of a table's column as keys or numbers. Cell `i` is `text[offsets[i]:offsets[i + 1]]`, in UTF-8."""

import math

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.text.decimals import Text, powers_of_ten, read_number
from nbtensor_ops.cpu.text.keys import key_of
from nbtensor_ops.cpu.text.parsing import MISSING_CODES
from nbtensor_ops.kernel import FLOAT64, INT64, index_kernel, kernel
from nbtensor_ops.language import FlatOut, Ids, IdsOut, Rows, inline
from nbtensor_ops.launcher import empty, zeros
from nbtensor_ops.random_bits import bits
from nbtensor_ops.simd import stack

MISSING = 0  # the key of an empty cell, and of `?`

_LINE_FEED, _SPACE, _QUOTE, _QUESTION, _CAPITAL_A, _CAPITAL_Z, _LOWER_CASE = b'\n "?AZ '
_WIDE_SPACE_START, _WIDE_SPACE_END = "\N{NO-BREAK SPACE}".encode()
# A short word is coded as its bytes after a leading 1, which is also what `key_of` mixes.
_TRUE, _FALSE = int.from_bytes(b"\1true"), int.from_bytes(b"\1false")
_LONGEST_WORD, _NUMBER_ROOM = 5, 64
_CELLS_PER_TASK = 2048


@inline
def _trimmed(text: Text, start: int, stop: int) -> tuple[int, int]:
    while start < stop:
        if text[start] <= _SPACE:
            start += 1
        elif text[stop - 1] <= _SPACE:
            stop -= 1
        elif stop - start > 1 and text[start] == _WIDE_SPACE_START and text[start + 1] == _WIDE_SPACE_END:
            start += 2
        elif stop - start > 1 and text[stop - 2] == _WIDE_SPACE_START and text[stop - 1] == _WIDE_SPACE_END:
            stop -= 2
        else:
            break
    return start, stop


@inline
def _lower_case_code(text: Text, start: int, stop: int) -> int:
    if stop - start > _LONGEST_WORD:
        return 0
    code = 1
    for at in range(start, stop):
        code = code * 256 + text[at] + _LOWER_CASE * ((text[at] >= _CAPITAL_A) & (text[at] <= _CAPITAL_Z))
    return code


@index_kernel
def _keys(lo: int, hi: int, text: Text, offsets: Ids, keys: IdsOut) -> None:
    for cell in range(lo, hi):
        start, stop = _trimmed(text, offsets[cell], offsets[cell + 1])
        code = _lower_case_code(text, start, stop)
        if code == 1 or code == 256 + _QUESTION:
            keys[cell] = MISSING
        elif code in (_TRUE, _FALSE):  # spreadsheets, pandas and Arrow each have their own capitals
            keys[cell] = np.int64(bits(0, np.uint64(code)))
        else:
            keys[cell] = key_of(text, start, stop, 0)


def cell_keys(text: Buffer, offsets: Buffer) -> Buffer:
    """The key of each cell without the blanks around it."""
    keys = empty((len(offsets) - 1,), INT64)
    _keys(len(keys), _CELLS_PER_TASK, text, offsets, keys)
    return keys


@kernel([FLOAT64])
def _numbers(
    lo: int, hi: int, text: Text, offsets: Ids, decimal_mark: int, powers: Rows, values: FlatOut, is_unread: IdsOut
) -> int:
    alone, any_unread = stack(text, _NUMBER_ROOM), 0  # in place, a number would run on into the next cell
    for cell in range(lo, hi):
        start, stop = _trimmed(text, offsets[cell], offsets[cell + 1])
        length = min(stop - start, _NUMBER_ROOM - 1)
        for at in range(length):
            alone[at] = text[start + at]
        alone[length] = _LINE_FEED
        values[cell], end = read_number(alone, 0, decimal_mark, powers)
        if end != stop - start:
            values[cell] = math.nan
            if _lower_case_code(text, start, stop) not in MISSING_CODES:
                is_unread[cell] = any_unread = 1
    return any_unread


def cell_numbers(text: Buffer, offsets: Buffer, decimal_mark: str) -> tuple[Buffer, Buffer]:
    """The number in each cell or NaN, and the positions of the cells that are neither missing nor a plain number."""
    values, is_unread = empty((len(offsets) - 1,), FLOAT64), zeros((len(offsets) - 1,), INT64)
    arguments = text, offsets, ord(decimal_mark), powers_of_ten(), values, is_unread
    any_unread = _numbers[FLOAT64](len(values), _CELLS_PER_TASK, *arguments)
    return values, np.flatnonzero(is_unread if any_unread else is_unread[:0])


@index_kernel
def _record_end(lo: int, hi: int, text: Text, delimiter: int) -> int:
    end, is_quoted, may_open = 0, False, True
    for at in range(lo, hi):
        byte = text[at]
        if byte == _QUOTE and (is_quoted or may_open):
            is_quoted, may_open = not is_quoted, True  # a doubled quote closes the cell and opens it again
        elif not is_quoted:
            may_open = (byte == delimiter) | (byte == _LINE_FEED)
            end = at + 1 if byte == _LINE_FEED else end
    return end


def record_end(text: bytes, delimiter: str, stop: int) -> int:
    """The position after the last line feed before `stop` that is outside quotes, or 0. The text starts a record."""
    if text.find(b'"', 0, stop) < 0:
        return text.rfind(b"\n", 0, stop) + 1
    return _record_end(stop, 0, np.frombuffer(text, np.uint8), ord(delimiter))
