"""LibSVM files: lines of `label index:value ...`."""

import functools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nbtensor.core.arguments import FLOAT64, INT64, DTypeLike, ShapeLike, as_int, as_shape
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.files import FilePath
from nbtensor.core.storage import Csr
from nbtensor.io.batches import as_count
from nbtensor.io.lines import NUMBER_PATTERN, as_number, quoted, read_deferred, with_rows
from nbtensor.io.rounding import Rounding
from nbtensor.io.streaming import Block, FileIter, check_hints, dealt, is_given, paired
from nbtensor.io.text import BadLine, TextFile, files_at, part_of
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.text.parsing import parse_libsvm

_INDEX = re.compile(r"[0-9]{1,100}")
_WORD = re.compile(r"\S+")
_ODD_WORD = re.compile(rf"\s(?![0-9]+:{NUMBER_PATTERN}(?!\S)|qid:)(\S+)")
_LONG_LINE = 2**16
ANY_INDEX = 2**63 - 1


class _Columns(NamedTuple):
    """How many columns a file may use, and the argument that says so."""

    size: int
    argument: str


def _label(word: str) -> float:
    label = as_number(word)
    if label is not None:
        return label
    if ":" in word:
        raise BadLine(f"the line must start with a label, but starts with the pair {quoted(word)}")
    if "," in word and all(as_number(part) is not None for part in word.split(",")):
        raise BadLine(f"{quoted(word)} is several labels, a decimal comma or CSV, but a line takes one label")
    raise BadLine(f"the label {quoted(word)} is not a number")


def _pair(word: str, columns: _Columns) -> tuple[int, float]:
    index, colon, number = word.partition(":")
    if not colon:
        raise BadLine(f"expected index:value, but found {quoted(word)}")
    if not _INDEX.fullmatch(index):
        raise BadLine(f"the index in {quoted(word)} is not a whole number from 0 up")
    if int(index) >= ANY_INDEX:
        raise BadLine(f"the index in {quoted(word)} is out of range, which ends at 2**63 - 2")
    if int(index) >= columns.size:
        advice = "; a file that counts from 1 needs one more column" if int(index) == columns.size else ""
        raise BadLine(f"index {int(index)} is out of range for {columns.argument}=({columns.size},){advice}")
    value = as_number(number)
    if value is None:
        advice = "; write decimals with a point" if "," in number else ""
        raise BadLine(f"the value in {quoted(word)} is {'not a number' if number else 'missing'}{advice}")
    return int(index), value


def _read_line(line: str, columns: _Columns) -> tuple[float, dict[int, float]] | None:
    """The whole grammar, of which the kernel knows the common part."""
    line = line.partition("#")[0].strip()
    if not line:
        return None
    words = (found[0] for found in _WORD.finditer(line))  # one at a time, for a list would dwarf the line
    label = _label(next(words))
    if len(line) > _LONG_LINE:  # a search finds a mistake far sooner than reading every pair before it
        for found in _ODD_WORD.finditer(line):
            _pair(found[1], columns)
    entries: dict[int, float] = {}
    for position, word in enumerate(words):
        if not position and re.fullmatch("qid:[^:]+", word):
            continue
        index, value = _pair(word, columns)
        entries[index] = entries[index] + value if index in entries else value
    return label, dict(sorted(entries.items()))


def read_lines(text: bytes, size: int, argument: str) -> tuple[HostArray, HostArray, HostArray, HostArray]:
    """Each line's label and number of entries, which is negative if it is no row; then all indices and values.

    Indices must be below `size`, which messages call `argument`.
    """
    columns = _Columns(size, argument)
    (lengths, values), indices, labels = parse_libsvm(text, size)
    rows = read_deferred(text, lengths, functools.partial(_read_line, columns=columns))
    values = with_rows(values, lengths, {line: entries.values() for line, (_, entries) in rows.items()}, FLOAT64)
    indices = with_rows(indices, lengths, {line: entries.keys() for line, (_, entries) in rows.items()}, INT64)
    for line, (label, entries) in rows.items():
        labels[line], lengths[line] = label, len(entries)
    return labels, lengths, indices, values


def _parse(text: bytes, name: str, columns: _Columns, rounding: Rounding) -> tuple[Block, int]:
    labels, lengths, indices, values = read_lines(text, *columns)
    is_row = lengths >= 0
    indptr = np.concatenate([[0], lengths[is_row].cumsum()])
    data = Csr(rounding(values, name), indices, indptr, (len(indptr) - 1, columns.size))
    return (data, rounding(labels[is_row], name)), len(lengths)


def _columns(shape: ShapeLike, argument: str) -> _Columns:
    sizes = as_shape(shape, argument)
    if len(sizes) != 1 or not sizes[0]:
        raise InvalidArgument(f"{argument} must be (columns,), with at least one column, not {shape!r}")
    return _Columns(sizes[0], argument)


class LibSVMIter(FileIter):
    """CSR batches from a LibSVM file, which is streamed. Index `i` is column `i` of `data_shape=(columns,)`.

    The label is the first number of each line. With `label_libsvm`, it is instead the CSR row of
    `label_shape` that the pairs of that file give. `num_parts` and `part_index` select one
    worker's share of the rows. With `round_batch`, the first rows fill the last batch; otherwise empty
    rows do. `prefetch_buffer` and `ctx` are tuning hints.
    """

    def __init__(
        self,
        data_libsvm: FilePath,
        data_shape: ShapeLike,
        *,
        batch_size: int,
        label_libsvm: FilePath | None = None,
        label_shape: ShapeLike = (1,),
        num_parts: int = 1,
        part_index: int = 0,
        round_batch: bool = True,
        dtype: DTypeLike = None,
        data_name: str = "data",
        label_name: str = "softmax_label",
        prefetch_buffer: int = 4,
        ctx: str = "gpu",
    ) -> None:
        check_hints(prefetch_buffer, ctx)
        self._rounding = Rounding(dtype, "pass dtype='float64' to keep it")
        if self._rounding.dtype.kind != "f":
            raise InvalidArgument(f"dtype must be float16, float32 or float64, not {self._rounding.dtype}")
        self._columns, self._label_columns = _columns(data_shape, "data_shape"), _columns(label_shape, "label_shape")
        if is_given(label_libsvm) != (self._label_columns.size > 1):
            raise InvalidArgument("label_libsvm and a label_shape of several columns must be given together")
        self._part = parts, index = as_count(num_parts, "num_parts"), as_int(part_index, "part_index")
        if not 0 <= index < parts:
            raise InvalidArgument(f"part_index must be from 0 to {parts - 1}, not {index}")
        self._files = files_at(data_libsvm, "data_libsvm")
        self._label_files = files_at(label_libsvm or "", "label_libsvm") if is_given(label_libsvm) else None
        self._names = os.fsdecode(data_libsvm), os.fsdecode(label_libsvm or "")
        source = self._names[0] if parts == 1 else f"part {index} of {parts} of {self._names[0]}"
        if parts > 1 and self._label_files is None and all(file.is_plain() for file in self._files):
            self._files, self._part = part_of(self._files, parts, index), (1, 0)
        files = self._files + (self._label_files or [])
        super().__init__(source, files, batch_size, round_batch, [data_name], label_name)

    def _blocks(self) -> Iterator[Block]:
        blocks = _read(self._files, self._columns, self._rounding)
        if self._label_files is not None:
            labels = _read(self._label_files, self._label_columns, self._rounding)
            blocks = paired((block[0] for block in blocks), (block[0] for block in labels), *self._names)
        return blocks if self._part[0] == 1 else dealt(blocks, *self._part)


def _read(files: list[TextFile], columns: _Columns, rounding: Rounding) -> Iterator[Block]:
    for file in files:
        yield from file.parsed(functools.partial(_parse, name=file.name, columns=columns, rounding=rounding))
