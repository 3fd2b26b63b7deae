"""Parsers for libffm and Vowpal Wabbit text, whose features belong to fields and are known by their keys.

The text ends in a line feed. The kernels judge nothing: what they cannot read becomes NaN, for the caller to read
again from its place or to refuse.
"""

import math
from typing import NamedTuple

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.text.decimals import Text, powers_of_ten, read_digits, read_number
from nbtensor_ops.cpu.text.keys import key_of
from nbtensor_ops.kernel import FLOAT64, INT64, index_kernel, kernel
from nbtensor_ops.language import Constant, FlatOut, Ids, IdsOut, Rows, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.random_bits import bits

_LINE_FEED, _SPACE, _COLON, _BAR, _POINT, _APOSTROPHE, _HASH = b"\n :|.'#"
_LINES_PER_TASK = 256


class FeatureLines(NamedTuple):
    """For each line, its place, its number of features, its label and its weight. Then the same for each feature."""

    line_places: Buffer
    lengths: Buffer
    labels: Buffer
    weights: Buffer
    places: Buffer
    fields: Buffer
    keys: Buffer
    values: Buffer


@inline
def _word_start(text: Text, at: int) -> int:
    while text[at] <= _SPACE and text[at] != _LINE_FEED:
        at += 1
    return at


@inline
def _ends_word(byte: int) -> bool:
    return (byte <= _SPACE) | (byte == _BAR)


@inline
def _word_end(text: Text, at: int, other_end: int) -> int:
    while not _ends_word(text[at]) and text[at] != other_end:
        at += 1
    return at


@inline
def _number_word(text: Text, at: int, powers: Rows) -> float:
    value, end = read_number(text, at, _POINT, powers)
    return value if end >= 0 and _ends_word(text[end]) else math.nan


@inline
def _read_head(text: Text, at: int, powers: Rows) -> tuple[float, float, int]:
    """The label and the weight before the first bar, and the position of that bar or of the line's end."""
    label, weight, count = math.nan, 1.0, 0
    at = _word_start(text, at)
    while text[at] != _BAR and text[at] != _LINE_FEED:
        end = _word_end(text, at, -1)
        is_tag = text[at] == _APOSTROPHE or (text[end] == _BAR and count > 0)
        if not is_tag:
            number = _number_word(text, at, powers)
            label, weight = (number, weight) if count == 0 else (label, number if count == 1 else math.nan)
            count += 1
        at = _word_start(text, end)
    return label, weight, at


@inline
def _read_namespaces(
    text: Text, at: int, used: int, powers: Rows, places: IdsOut, fields: IdsOut, keys: IdsOut, values: FlatOut
) -> int:
    field, scale = 0, 1.0
    while text[at] != _LINE_FEED:
        is_namespace = text[at] == _BAR
        end = _word_end(text, at + is_namespace, _COLON)
        value = _number_word(text, end + 1, powers) if text[end] == _COLON else 1.0
        if is_namespace:
            field, scale = key_of(text, at + 1, end, 0), value
        if not is_namespace or math.isnan(scale):
            places[used], fields[used], keys[used] = at, field, key_of(text, at, end, field)
            values[used], used = value * scale if end > at else math.nan, used + 1
        at = _word_start(text, _word_end(text, end, -1))
    return used


@inline
def _read_triples(
    text: Text, at: int, used: int, powers: Rows, places: IdsOut, fields: IdsOut, keys: IdsOut, values: FlatOut
) -> int:
    while text[at] != _LINE_FEED and text[at] != _HASH:
        field, end = read_digits(text, at)
        index, value = -1, math.nan
        if field >= 0 and text[end] == _COLON:
            index, end = read_digits(text, end + 1)
        if index >= 0 and text[end] == _COLON:
            value = _number_word(text, end + 1, powers)
        while text[end] > _SPACE:
            value, end = math.nan if text[end] == _BAR else value, end + 1
        key = np.int64(bits(int(np.int64(bits(0, np.uint64(field + 1)))), np.uint64(index)))
        places[used], fields[used], keys[used], values[used] = at, field, key, value
        at, used = _word_start(text, end), used + 1
    return used


@index_kernel
def _count_words(lo: int, hi: int, text: Text, line_places: Ids, counts: IdsOut) -> None:
    for line in range(lo, hi):
        count = 1
        for at in range(line_places[line], line_places[line + 1]):
            count += _ends_word(text[at])
        counts[line] = count


@kernel([(FLOAT64, False), (FLOAT64, True)])
def _parse(
    lo: int, hi: int, is_wabbit: Constant, text: Text, starts: Ids, powers: Rows, line_places: Ids, lengths: IdsOut,
    labels: FlatOut, weights: FlatOut, places: IdsOut, fields: IdsOut, keys: IdsOut, values: FlatOut,
) -> None:  # fmt: skip
    for line in range(lo, hi):
        at, first = _word_start(text, line_places[line]), starts[line]
        if text[at] == _LINE_FEED or text[at] == _HASH:
            lengths[line] = -1
        elif is_wabbit:
            labels[line], weights[line], at = _read_head(text, at, powers)
            lengths[line] = _read_namespaces(text, at, first, powers, places, fields, keys, values) - first
        else:
            labels[line], weights[line], end = _number_word(text, at, powers), 1.0, _word_end(text, at, _COLON)
            at = at if text[end] == _COLON else _word_start(text, end)
            lengths[line] = _read_triples(text, at, first, powers, places, fields, keys, values) - first


@kernel([FLOAT64])
def _close_gaps(
    lo: int, hi: int, starts: Ids, lengths: Ids, places: IdsOut, fields: IdsOut, keys: IdsOut, values: FlatOut
) -> int:
    used = 0
    for line in range(lo, hi):
        for at in range(starts[line], starts[line] + lengths[line]):
            places[used], fields[used], keys[used], values[used] = places[at], fields[at], keys[at], values[at]
            used += 1
    return used


def parse_named_features(text: bytes, is_wabbit: bool) -> FeatureLines:
    """The lines of Vowpal Wabbit or libffm text. A blank line or a comment has the length -1."""
    buffer = np.frombuffer(text, np.uint8)
    line_places = np.concatenate([[0], np.flatnonzero(buffer == _LINE_FEED) + 1])
    count = len(line_places) - 1
    lengths, labels, weights = empty((count,), INT64), empty((count,), FLOAT64), empty((count,), FLOAT64)
    _count_words(count, _LINES_PER_TASK, buffer, line_places, lengths)
    starts = np.concatenate([[0], lengths.cumsum()])
    entries = [empty((int(starts[-1]),), dtype) for dtype in (INT64, INT64, INT64, FLOAT64)]
    lines = line_places, lengths, labels, weights
    _parse[FLOAT64, is_wabbit](count, _LINES_PER_TASK, buffer, starts, powers_of_ten(), *lines, *entries)
    used = _close_gaps[FLOAT64](count, 0, starts, lengths, *entries)
    return FeatureLines(*lines, *(array[:used] for array in entries))
