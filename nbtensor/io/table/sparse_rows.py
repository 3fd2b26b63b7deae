"""Sparse rows from LibSVM, libffm and Vowpal Wabbit text, and from matrices. Their ids are the features' keys."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nbtensor.core.errors import FormatError
from nbtensor.io.libsvm import ANY_INDEX, read_lines
from nbtensor.io.lines import as_number, quoted
from nbtensor.io.table.ahead import ahead
from nbtensor.io.table.chunks import Chunk, TextInput
from nbtensor.io.table.examples import Examples, starts_from
from nbtensor.io.table.ranks import Ranks
from nbtensor.io.text import BadLine
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.text.named_features import FeatureLines, parse_named_features

LIBSVM, LIBFFM, WABBIT = "libsvm", "libffm", "vw"

_STARTS_WITH_PAIR = re.compile(rb"(?m)^(?=[ \t]*\d+:)")
_WORD = re.compile(r"\|?[^\s|]*")
_TRIPLE = re.compile(r"\d{1,18}:\d{1,18}:(.*)")
_MATRIX_ENTRIES = 2**18


class SparsePiece(NamedTuple):
    """Rows whose missing labels are NaN. `fields` has each entry's field, and `label_text` spells a row's label."""

    examples: Examples
    fields: HostArray | None
    place: Callable[[int], str]
    label_text: Callable[[int], str]


def _unless_ones(values: HostArray) -> HostArray | None:
    return None if (values[:16] == 1).all() and (values == 1).all() else values


def _piece(chunk: Chunk, lengths: HostArray, entries: Examples, fields: HostArray | None) -> SparsePiece:
    """`entries` has a label and a weight for each line."""
    lines, texts = np.flatnonzero(lengths >= 0), list[bytes]()

    def label_text(row: int) -> str:
        texts[:] = texts or chunk.text.split(b"\n")
        return re.split(r"[\s|#]", texts[lines[row]].decode(errors="replace").strip("\ufeff \t"))[0]

    weights = None if entries.weights is None else _unless_ones(entries.weights[lines])
    values, starts = _unless_ones(entries.values), starts_from(lengths[lines])
    if values is not None and not np.isfinite(values).all():
        row = starts.searchsorted(np.isfinite(values).argmin(), "right") - 1
        raise FormatError(f"{chunk.place(lines[row])}: a feature's value is NaN or infinite")
    examples = Examples(entries.ids, values, starts, entries.labels[lines], weights)
    return SparsePiece(examples, fields, lambda row: chunk.place(lines[row]), label_text)


def _libsvm(chunk: Chunk, needs_labels: bool) -> SparsePiece:
    has_labels = needs_labels or not _STARTS_WITH_PAIR.search(chunk.text, 0, 2**12)
    text = chunk.text if has_labels else _STARTS_WITH_PAIR.sub(b"nan ", chunk.text)
    try:
        labels, lengths, indices, values = read_lines(text, ANY_INDEX, "")
    except BadLine as error:
        raise FormatError(f"{chunk.place(error.line)}: {error}") from None
    return _piece(chunk, lengths, Examples(indices, values, labels=labels), None)


def _feature_value(line: str, at: int, is_wabbit: bool) -> float:
    """The value of the feature at a position, which the kernel could not read."""
    if not is_wabbit:
        word = line[at:].split()[0]
        if not (found := _TRIPLE.fullmatch(word)):
            raise BadLine(f"expected field:index:value, but found {quoted(word)}")
        number, scale = found[1], "1"
    else:
        word, namespace = _WORD.findall(line, at)[0], _WORD.findall(line, line.rfind("|", 0, at + 1))[0]
        if word.startswith(":"):
            raise BadLine(f"the feature {quoted(word)} has no name")
        number, scale = (part.partition(":")[2] if ":" in part else "1" for part in (word, namespace))
        if word == namespace:
            raise BadLine(f"the scale in {quoted(word)} is not a plain number")
    if (value := as_number(number)) is None:
        raise BadLine(f"the value in {quoted(word)} is {'not a number' if number else 'missing'}")
    return value * float(scale)


def _head(line: str, is_wabbit: bool) -> tuple[float, float]:
    """The label and the weight of a line on which the kernel could not read both."""
    head = line.partition("|")[0] if is_wabbit else line.split()[0] + " "
    words = [word for word in head.split() if not word.startswith("'") and (is_wabbit or ":" not in word)]
    if is_wabbit and words and head.endswith(words[-1]) and (len(words) > 1 or as_number(words[0]) is None):
        words.pop()  # a tag touches the bar
    if len(words) > 2:
        raise BadLine(f"expected a label, a weight and a tag before the first |, but found {quoted(head.strip())}")
    numbers = [math.nan, 1.0]
    for position, word in enumerate(words):
        if (number := as_number(word)) is None:
            raise BadLine(f"the {('label', 'weight')[position]} {quoted(word)} is not a number")
        numbers[position] = number
    return numbers[0], numbers[1]


def _mend(chunk: Chunk, parsed: FeatureLines, is_wabbit: bool, needs_labels: bool) -> None:
    """Read in Python what the kernel left as NaN, or raise for the first line that is wrong."""
    places, is_row = parsed.line_places, parsed.lengths >= 0
    entries = np.flatnonzero(np.isnan(parsed.values))
    entry_lines = places.searchsorted(parsed.places[entries], "right") - 1
    is_unread = is_row & (np.isnan(parsed.weights) | np.isnan(parsed.labels) & needs_labels)
    has_no_bar = is_wabbit & (parsed.lengths == 0)
    for line in np.union1d(entry_lines, np.flatnonzero(is_unread | has_no_bar)).tolist():
        text = chunk.text[places[line] : places[line + 1]]
        try:
            if is_wabbit and b"|" not in text:
                raise BadLine("the line has no | before its features")
            if is_unread[line]:
                parsed.labels[line], parsed.weights[line] = _head(text.decode(), is_wabbit)
            for entry in entries[slice(*entry_lines.searchsorted([line, line + 1]))]:
                at = len(text[: parsed.places[entry] - places[line]].decode())
                parsed.values[entry] = _feature_value(text.decode(), at, is_wabbit)
        except BadLine as error:
            raise FormatError(f"{chunk.place(line)}: {error}") from None


class SparseFile:
    """A text file of one of the sparse kinds."""

    def __init__(self, text: TextInput, kind: str) -> None:
        self.name, self._text, self._kind = text.name, text, kind

    def pieces(self, ranks: Ranks, needs_labels: bool) -> Iterator[SparsePiece]:
        """This rank's rows."""
        for chunk in ahead(self._text.chunks(ranks)):
            if self._kind == LIBSVM:
                yield _libsvm(chunk, needs_labels)
                continue
            chunk = self._text.in_utf8(chunk)
            parsed = parse_named_features(chunk.text, self._kind == WABBIT)
            _mend(chunk, parsed, self._kind == WABBIT, needs_labels)
            entries = Examples(parsed.keys, parsed.values, labels=parsed.labels, weights=parsed.weights)
            yield _piece(chunk, parsed.lengths, entries, parsed.fields)


class Matrix:
    """A SciPy CSR matrix with finite values, which reads like a LibSVM file whose indices are its columns."""

    def __init__(self, matrix: Any, labels: Any = None, weights: Any = None, name: str = "the matrix") -> None:
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        self.name, self._rows = name, Examples(matrix.indices, matrix.data, matrix.indptr, labels, weights)

    def _piece(self, start: int, stop: int) -> SparsePiece:
        rows = self._rows.span(start, stop)
        labels = np.full(len(rows), math.nan) if rows.labels is None else np.array(rows.labels, np.float64)
        weights = None if rows.weights is None else np.array(rows.weights, np.float64)
        values = _unless_ones(rows.values.astype(np.float64))
        examples = Examples(rows.ids.astype(np.int64), values, rows.starts.astype(np.int64), labels, weights)
        return SparsePiece(
            examples, None, lambda row: f"{self.name}, row {start + row + 1}", lambda row: f"{labels[row]:g}"
        )

    def pieces(self, ranks: Ranks, needs_labels: bool) -> Iterator[SparsePiece]:
        """This rank's rows."""
        count = len(self._rows)
        step = _MATRIX_ENTRIES * count // (len(self._rows.ids) + count + 1) + 1
        start, stop = (count * part // ranks.count for part in (ranks.index, ranks.index + 1))
        return (self._piece(at, min(at + step, stop)) for at in range(start, stop, step))
