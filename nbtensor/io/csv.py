"""CSV files of numbers."""

import math
import os
import re
from collections.abc import Iterator
from decimal import Decimal

import numpy as np

from nbtensor.core.arguments import DType, DTypeLike, Shape, ShapeLike, as_choice, as_dtype, as_shape
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.files import FilePath
from nbtensor.io.charsets import decoded
from nbtensor.io.dialects import decimal_mark_of, delimiter_of, fields_of, is_heading, plain_number, without_comment
from nbtensor.io.lines import as_number, quoted, read_deferred, with_rows
from nbtensor.io.streaming import Block, FileIter, check_hints, is_given, paired
from nbtensor.io.text import BadLine, TextFile, files_at
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.text.parsing import parse_csv

MAX_HEADINGS = 100

_LINE = re.compile(rb"[^\n]*\n")


class _Parser:
    """Reads the chunks of one file, and learns its dialect from the first lines that show it."""

    def __init__(self, shape: Shape, argument: str, dtype: DType, decimal_mark: str) -> None:
        self.shape, self.width, self.argument, self.dtype = shape, math.prod(shape), argument, dtype
        self.whole = range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1) if dtype.kind in "iu" else None
        self.delimiter, self.headings = "", 0
        self.decimal_mark, self.is_mark_certain = decimal_mark, bool(decimal_mark)

    def __call__(self, text: bytes) -> tuple[HostArray, int]:
        if not self.delimiter:
            text = self.without_headings(text)
        if self.delimiter and not self.decimal_mark:
            self.find_decimal_mark(text)
        lengths, values = parse_csv(text, self.width, self.delimiter or ",", self.decimal_mark, self.whole)
        values = with_rows(values, lengths, read_deferred(text, lengths, self.read_line), self.dtype)
        return values.reshape(len(values) // self.width, *self.shape), len(lengths)

    def without_headings(self, text: bytes) -> bytes:
        """`text` with the lines above the first row made blank. That row gives the delimiter."""
        count = 0
        for count, found in enumerate(_LINE.finditer(text), 1):
            line = without_comment(decoded(found[0][:-1]))
            if not line.strip().strip(",;|\t "):
                continue
            delimiter = delimiter_of(line, self.width, self.decimal_mark)
            if self.headings == MAX_HEADINGS or not is_heading(line, delimiter, self.width):
                self.delimiter = delimiter
                return b"\n" * (count - 1) + text[found.start() :]
            self.headings += 1
        return b"\n" * count

    def find_decimal_mark(self, text: bytes) -> None:
        if b"." in text or (b"," in text and (self.delimiter != "," or re.search(rb'"[-+(0-9]+,[0-9]+[-)]?"', text))):
            lines = (without_comment(decoded(found[0][:-1])) for found in _LINE.finditer(text))
            rows = (fields_of(line, self.delimiter) for line in lines)
            self.decimal_mark, self.is_mark_certain = decimal_mark_of(rows, self.delimiter)

    def read_line(self, line: str) -> list[float] | None:
        """The whole grammar, of which the kernel knows the common part."""
        fields = fields_of(without_comment(line), self.delimiter)
        if not fields:
            return None
        numbers = [self.number(field, column) for column, field in enumerate(fields, 1)]
        if len(fields) != self.width:
            advice = "; if the comma is a decimal mark, pass decimal=','" if (self.width, len(fields)) == (1, 2) else ""
            raise BadLine(f"{self.argument} needs {self.width} numbers a line, but this has {len(fields)}{advice}")
        return numbers

    def number(self, field: str, column: int) -> float:
        if not field:
            raise BadLine(f"column {column} is empty; write a number, or nan")
        mark = self.decimal_mark or "."
        plain = plain_number(field, mark, self.is_mark_certain)
        value = as_number(plain)
        if value is None:
            is_marked_wrongly = as_number(field.replace(",", "").replace(".", "")) is not None
            advice = f" with the decimal mark {mark!r}; pass decimal if that is in doubt" if is_marked_wrongly else ""
            raise BadLine(f"{quoted(field)} in column {column} is not a number{advice}")
        if self.whole is None:
            return value
        if value.is_integer():
            exact = Decimal(plain) if value else 0  # a float rounds integers beyond 2**53
            if exact == int(exact) and int(exact) in self.whole:
                return int(exact)
        raise BadLine(f"{quoted(field)} in column {column} is not a whole number that fits in {self.dtype}")


def _row_shape(shape: ShapeLike, argument: str) -> Shape:
    sizes = as_shape(shape, argument)
    if not 0 < math.prod(sizes) < 2**32:
        raise InvalidArgument(f"{argument} must have from 1 to 2**32 - 1 elements, but is {shape!r}")
    return sizes


class CSVIter(FileIter):
    """Dense batches from a CSV file, which is streamed. Each line holds the numbers of one `data_shape`.

    Labels of `label_shape` come from `label_csv`, and are zeros without it. The delimiter, a header
    and the decimal mark are found from the file; `decimal` settles the mark where it is in doubt.
    With `round_batch`, the first rows fill the last batch and the next epoch starts after them;
    otherwise zeros fill it. `prefetch_buffer` and `ctx` are tuning hints.
    """

    def __init__(
        self,
        data_csv: FilePath,
        data_shape: ShapeLike,
        *,
        batch_size: int,
        label_csv: FilePath | None = None,
        label_shape: ShapeLike = (1,),
        round_batch: bool = True,
        dtype: DTypeLike = None,
        decimal: str | None = None,
        data_name: str = "data",
        label_name: str = "softmax_label",
        prefetch_buffer: int = 4,
        ctx: str = "gpu",
    ) -> None:
        check_hints(prefetch_buffer, ctx)
        self._dtype, self._decimal = as_dtype(dtype), as_choice(decimal, "decimal", (None, ".", ",")) or ""
        if self._dtype.kind == "b":
            raise InvalidArgument("dtype must be a floating-point or integer type, not bool")
        self._shape, self._label_shape = _row_shape(data_shape, "data_shape"), _row_shape(label_shape, "label_shape")
        if self._label_shape == (1,):  # MXNet gives a vector of such labels, not a column
            self._label_shape = ()
        self._files = files_at(data_csv, "data_csv")
        self._label_files = files_at(label_csv or "", "label_csv") if is_given(label_csv) else None
        self._names = os.fsdecode(data_csv), os.fsdecode(label_csv or "")
        files = self._files + (self._label_files or [])
        super().__init__(self._names[0], files, batch_size, round_batch, data_name, label_name)

    def _blocks(self) -> Iterator[Block]:
        data = _read(self._files, self._shape, "data_shape", self._dtype, self._decimal)
        dtype, label_shape = self._dtype, self._label_shape  # a stream that held `self` would keep its files open
        if self._label_files is None:
            return ((rows, np.zeros((len(rows), *label_shape), dtype)) for rows in data)
        return paired(data, _read(self._label_files, label_shape, "label_shape", dtype, self._decimal), *self._names)


def _read(files: list[TextFile], shape: Shape, argument: str, dtype: DType, decimal_mark: str) -> Iterator[HostArray]:
    for file in files:
        yield from file.parsed(_Parser(shape, argument, dtype, decimal_mark))
