"""Parsers for the plain lines of LibSVM and CSV text, in parallel over pieces of it.

The text ends in a line feed and has no other line ends. The kernels judge nothing: a line that
is wrong or merely unusual is deferred, for the caller to read or to refuse.
"""

import math
from typing import NamedTuple

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.text.decimals import Text, powers_of_ten, read_digits, read_number, read_varied_digits
from nbtensor_ops.kernel import FLOAT64, INT64, index_kernel, kernel
from nbtensor_ops.language import FlatOut, Ids, IdsOut, Rows, inline
from nbtensor_ops.launcher import empty, zeros
from nbtensor_ops.simd import LANES, count_bits, lane_bits, load

BLANK = -1
# A deferred line has this length, less the position where it starts.
DEFERRED = -2
# What a CSV cell may hold, in any case, in place of a number.
MISSING_WORDS = ("", "na", "?", "n/a", "null", "none", "#n/a", "<na>", "\\n")

_PIECE_BYTES = 2**16
_MAX_SHIFT = 1024  # insertion sort is quadratic, so a long line in disorder is deferred
_LINE_FEED, _SPACE, _TAB, _COLON, _HASH, _POINT, _QUOTE, _Q, _I, _D, _ONE = b'\n \t:#."qid1'
_CAPITAL_A, _CAPITAL_Z, _LOWER_CASE = b"AZ "
# A word is coded as its bytes after a leading 1.
MISSING_CODES = tuple(int.from_bytes(b"\1" + word.encode()) for word in MISSING_WORDS)
_LONGEST_WORD = max(map(len, MISSING_WORDS))


class Lines(NamedTuple):
    """The number of entries on each line (or BLANK, or DEFERRED), and all the entries in order."""

    lengths: Buffer
    values: Buffer


@index_kernel
def _count(lo: int, hi: int, text: Text, cuts: Ids, lines: IdsOut, colons: IdsOut) -> None:
    for piece in range(lo, hi):
        line_count, colon_count, stop = 0, 0, cuts[piece + 1]
        for at in range(cuts[piece], stop, LANES):
            some = load(text, at, stop - at)
            line_count += count_bits(lane_bits(some == _LINE_FEED))
            colon_count += count_bits(lane_bits(some == _COLON))
        lines[piece + 1], colons[piece + 1] = line_count, colon_count


def _survey(text: bytes) -> tuple[Buffer, Buffer, Buffer, Buffer]:
    """The text as a buffer, cuts between its lines, and how many lines and colons come before each cut."""
    if not text.endswith(b"\n"):
        raise ValueError("the text must end in a line feed, which is all that stops the kernels")
    positions = [0]
    while positions[-1] < len(text):
        positions.append(text.find(b"\n", positions[-1] + _PIECE_BYTES) + 1 or len(text))
    buffer, cuts = np.frombuffer(text, np.uint8), np.array(positions, INT64)
    lines, colons = zeros(cuts.shape, INT64), zeros(cuts.shape, INT64)
    _count(len(cuts) - 1, 1, buffer, cuts, lines, colons)
    return buffer, cuts, lines.cumsum(), colons.cumsum()


def count_lines(text: bytes) -> int:
    """The number of line feeds in a text that ends in one, found many times as fast as by `bytes.count`."""
    return int(_survey(text)[2][-1]) if text else 0


def _without_gaps(entries: Buffer, starts: Buffer, stops: Buffer) -> Buffer:
    """Move together what the pieces wrote, each into a region that it may not have filled."""
    used = 0
    for start, stop in zip(starts[:-1].tolist(), stops.tolist(), strict=True):
        if start != used:
            entries[used : used + stop - start] = entries[start:stop]
        used += stop - start
    return entries[:used]


@inline
def _is_blank(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB)


@inline
def _skip_blanks(text: Text, at: int, delimiter: int) -> int:
    while _is_blank(text[at]) and text[at] != delimiter:
        at += 1
    return at


@inline
def _next_line(text: Text, at: int) -> int:
    while text[at] != _LINE_FEED:
        at += 1
    return at + 1


@inline
def _insert(indices: IdsOut, values: FlatOut, first: int, used: int, index: int, value: float) -> int:
    """Put an entry in its place among the sorted ones from `first` to `used`. Returns their new end, or -1."""
    place = used
    while place > first and indices[place - 1] > index:
        place -= 1
    if used - place > _MAX_SHIFT:
        return -1
    if place > first and indices[place - 1] == index:
        values[place - 1] += value
        return used
    for slot in range(used, place, -1):
        indices[slot], values[slot] = indices[slot - 1], values[slot - 1]
    indices[place], values[place] = index, value
    return used + 1


@inline
def _read_pairs(
    text: Text, at: int, width: int, powers: Rows, indices: IdsOut, values: FlatOut, first: int
) -> tuple[int, int]:
    """Read from after a label to the end of its line. Returns the end of the entries, or -1, and the position."""
    used, largest = first, -1
    if text[at] == _SPACE and text[at + 1] == _Q and text[at + 2] == _I and text[at + 3] == _D:
        if text[at + 4] != _COLON:
            return -1, at
        query, at = read_digits(text, at + 5)
        if query < 0:
            return -1, at
    while _is_blank(text[at]):
        index, at = read_varied_digits(text, at + 1)
        if index < 0 and _is_blank(text[at - 1]):
            continue
        if index < 0 or index >= width or text[at] != _COLON:
            return -1, at
        if text[at + 1] == _ONE and text[at + 2] <= _SPACE:  # the value of every category
            value, after = 1.0, at + 2
        else:
            value, after = read_number(text, at + 1, _POINT, powers)
        if after < 0:
            return -1, at
        at = after
        if index > largest:
            indices[used], values[used], used, largest = index, value, used + 1, index
        else:
            used = _insert(indices, values, first, used, index, value)
            if used < 0:
                return -1, at
    return (used if text[at] == _LINE_FEED or text[at] == _HASH else -1), at


@kernel([FLOAT64])
def _libsvm(
    lo: int, hi: int, text: Text, cuts: Ids, first_lines: Ids, starts: Ids, width: int, powers: Rows,
    lengths: IdsOut, labels: FlatOut, indices: IdsOut, values: FlatOut, stops: IdsOut,
) -> None:  # fmt: skip
    for piece in range(lo, hi):
        at, used = cuts[piece], starts[piece]
        for line in range(first_lines[piece], first_lines[piece + 1]):
            lengths[line], labels[line] = DEFERRED - at, 0
            at = _skip_blanks(text, at, -1)
            label, after = read_number(text, at, _POINT, powers)
            if after >= 0:
                end, at = _read_pairs(text, after, width, powers, indices, values, used)
                if end >= 0:
                    lengths[line], labels[line], used = end - used, label, end
            elif text[at] == _LINE_FEED or text[at] == _HASH:
                lengths[line] = BLANK
            at = _next_line(text, at)
        stops[piece] = used


def parse_libsvm(text: bytes, width: int) -> tuple[Lines, Buffer, Buffer]:
    """The lines, the index of each entry, and the label of each line.

    A line's indices are sorted and below `width`, and the values of a repeated one are summed.
    """
    buffer, cuts, first_lines, starts = _survey(text)
    lengths, labels = empty((int(first_lines[-1]),), INT64), empty((int(first_lines[-1]),), FLOAT64)
    indices, values = empty((int(starts[-1]),), INT64), empty((int(starts[-1]),), FLOAT64)
    stops = empty((len(cuts) - 1,), INT64)
    outputs = lengths, labels, indices, values, stops
    _libsvm[FLOAT64](len(stops), 1, buffer, cuts, first_lines, starts, width, powers_of_ten(), *outputs)
    return Lines(lengths, _without_gaps(values, starts, stops)), _without_gaps(indices, starts, stops), labels


@inline
def _read_field(text: Text, at: int, delimiter: int, decimal_mark: int, powers: Rows) -> tuple[float, int]:
    """A number, perhaps in quotes, and the position after it or -1."""
    is_quoted = text[at] == _QUOTE
    mark = decimal_mark if is_quoted or decimal_mark != delimiter else -1
    value, at = read_number(text, at + is_quoted, mark, powers)
    if at < 0 or (is_quoted and text[at] != _QUOTE):
        return 0.0, -1
    return value, at + is_quoted


@inline
def _read_missing(text: Text, at: int, delimiter: int) -> tuple[int, int]:
    """The length of the word for a missing value at `at`, and the position after it or -1. It may be in quotes."""
    is_quoted = text[at] == _QUOTE
    at += is_quoted
    length, code = 0, 1
    while length < _LONGEST_WORD and text[at] > _SPACE and text[at] != delimiter and text[at] != _QUOTE:
        code = code * 256 + text[at] + _LOWER_CASE * ((text[at] >= _CAPITAL_A) & (text[at] <= _CAPITAL_Z))
        length, at = length + 1, at + 1
    if code not in MISSING_CODES or (is_quoted and text[at] != _QUOTE):
        return 0, -1
    return length, at + is_quoted


@kernel([FLOAT64])
def _csv(
    lo: int, hi: int, text: Text, cuts: Ids, first_lines: Ids, starts: Ids, width: int, delimiter: int,
    decimal_mark: int, may_end_empty: int, lowest: int, highest: int, powers: Rows, lengths: IdsOut, values: FlatOut,
    stops: IdsOut,
) -> None:  # fmt: skip
    padding_stop = -1 if delimiter == _SPACE else delimiter  # any run of blanks counts as one space
    for piece in range(lo, hi):
        at, used = cuts[piece], starts[piece]
        for line in range(first_lines[piece], first_lines[piece + 1]):
            lengths[line] = BLANK if text[at] == _LINE_FEED else DEFERRED - at
            count = empty_cells = 0
            while count < width:
                start = _skip_blanks(text, at, padding_stop)
                value, after = _read_field(text, start, delimiter, decimal_mark, powers)
                if after < 0:
                    length, after = _read_missing(text, start, delimiter)
                    if after < 0 or highest:
                        break
                    # An empty cell at the end must be the last one, and have a delimiter of its own.
                    is_last = may_end_empty and count and count == width - 1 and text[at - 1] == delimiter
                    if not length and not is_last and text[_skip_blanks(text, after, padding_stop)] == _LINE_FEED:
                        break
                    value, empty_cells = math.nan, empty_cells + (not length)
                elif highest and not (lowest <= value <= highest and value == math.floor(value)):
                    break
                at = _skip_blanks(text, after, delimiter)
                if text[at] != delimiter and text[at] != _LINE_FEED:
                    break
                values[used + count], count = value, count + 1
                at += text[at] == delimiter
            if count == width and empty_cells < width and text[_skip_blanks(text, at, -1)] == _LINE_FEED:
                lengths[line], used = width, used + width
            at = _next_line(text, at)
        stops[piece] = used


def parse_csv(
    text: bytes, width: int, delimiter: str, decimal_mark: str, whole: range | None, may_end_empty: bool = True
) -> Lines:
    """The lines that hold `width` numbers. With `whole`, those must be integers in that range, held exactly.

    Without it a missing value is NaN, though a line of empty cells alone is deferred, as is one whose last cell is
    empty unless it `may_end_empty`.
    """
    buffer, cuts, first_lines, _ = _survey(text)
    # A cell takes at least the byte that ends it, which bounds the room whatever `width` claims.
    room = np.minimum(np.diff(first_lines) * min(width, len(text)), np.diff(cuts))
    starts = np.concatenate([[0], room.cumsum()])
    lengths, values = empty((int(first_lines[-1]),), INT64), empty((int(starts[-1]),), FLOAT64)
    stops = empty((len(room),), INT64)
    bounds = (0, 0) if whole is None else (max(whole.start, 1 - 2**53), min(whole.stop, 2**53) - 1)
    mark = ord(decimal_mark) if decimal_mark else -1
    dialect = width, ord(delimiter), mark, int(may_end_empty and delimiter != " "), *bounds
    _csv[FLOAT64](len(stops), 1, buffer, cuts, first_lines, starts, *dialect, powers_of_ten(), lengths, values, stops)
    return Lines(lengths, _without_gaps(values, starts, stops))
