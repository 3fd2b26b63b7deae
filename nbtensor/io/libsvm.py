"""LibSVM files: lines of `label index:value ...`."""

import functools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nbtensor.core.arguments import INT64, DType, DTypeLike, ShapeLike, as_dtype, as_int, as_shape
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.files import FilePath
from nbtensor.core.storage import Csr
from nbtensor.io.batches import as_count
from nbtensor.io.lines import as_number, quoted, read_deferred, with_rows
from nbtensor.io.streaming import Block, FileIter, check_hints, dealt, is_given, paired
from nbtensor.io.text import BadLine, TextFile, files_at, part_of
from nbtensor_ops.cpu.text.parsing import parse_libsvm

_INDEX = re.compile(r"[0-9]{1,100}")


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
    words = line.partition("#")[0].split()
    if not words:
        return None
    label = _label(words[0])
    has_query = len(words) > 1 and re.fullmatch("qid:[^:]+", words[1]) is not None
    entries: dict[int, float] = {}
    for word in words[1 + has_query :]:
        index, value = _pair(word, columns)
        entries[index] = entries[index] + value if index in entries else value
    return label, dict(sorted(entries.items()))


def _parse(text: bytes, columns: _Columns, dtype: DType) -> tuple[Block, int]:
    (lengths, values), indices, labels = parse_libsvm(text, columns.size)
    rows = read_deferred(text, lengths, functools.partial(_read_line, columns=columns))
    values = with_rows(values, lengths, {line: entries.values() for line, (_, entries) in rows.items()}, dtype)
    indices = with_rows(indices, lengths, {line: entries.keys() for line, (_, entries) in rows.items()}, INT64)
    for line, (label, entries) in rows.items():
        labels[line], lengths[line] = label, len(entries)
    is_row = lengths >= 0
    indptr = np.concatenate([[0], lengths[is_row].cumsum()])
    data = Csr(values, indices, indptr, (len(indptr) - 1, columns.size))
    return (data, with_rows(labels[is_row], lengths, {}, dtype)), len(lengths)


def _columns(shape: ShapeLike, argument: str) -> _Columns:
    sizes = as_shape(shape, argument)
    if len(sizes) != 1 or not sizes[0]:
        raise InvalidArgument(f"{argument} must be (columns,), with at least one column, not {shape!r}")
    return _Columns(sizes[0], argument)


class LibSVMIter(FileIter):
    """CSR batches from a LibSVM file, which is streamed. Index `i` is column `i` of `data_shape=(columns,)`.

    The label is the first number of each line. With `label_libsvm`, it is instead the CSR row of
    `label_shape` that the pairs of that file give. `num_parts` and `part_index` select one
    worker's share of the rows. With `round_batch`, the first rows fill the last batch and the next
    epoch starts after them; otherwise empty rows fill it. `prefetch_buffer` and `ctx` are tuning hints.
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
        self._dtype = as_dtype(dtype)
        if self._dtype.kind != "f":
            raise InvalidArgument(f"dtype must be float16, float32 or float64, not {self._dtype}")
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
        super().__init__(source, files, batch_size, round_batch, data_name, label_name)

    def _blocks(self) -> Iterator[Block]:
        blocks = _read(self._files, self._columns, self._dtype)
        if self._label_files is not None:
            labels = _read(self._label_files, self._label_columns, self._dtype)
            blocks = paired((block[0] for block in blocks), (block[0] for block in labels), *self._names)
        return blocks if self._part[0] == 1 else dealt(blocks, *self._part)


def _read(files: list[TextFile], columns: _Columns, dtype: DType) -> Iterator[Block]:
    for file in files:
        yield from file.parsed(functools.partial(_parse, columns=columns, dtype=dtype))
