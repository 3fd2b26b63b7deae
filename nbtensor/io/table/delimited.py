"""CSV and TSV files, which pyarrow splits into cells a chunk at a time."""

import csv as python_csv
import io
import re
from collections.abc import Collection, Iterator, Mapping

from nbtensor.core.errors import FormatError
from nbtensor.io.table.ahead import ahead
from nbtensor.io.table.arrow import csv, pyarrow
from nbtensor.io.table.cells import Cells
from nbtensor.io.table.chunks import Chunk, TextInput
from nbtensor.io.table.heading import Record, heading_of, records_of
from nbtensor.io.table.ranks import Ranks
from nbtensor.io.text import TextFile
from nbtensor_ops.cpu.text.cells import record_end

_BLANK_LINE = re.compile(rb"(?m)^[ \t\x1a]+$")


class DelimitedFile:
    """A table in text. See `heading_of` for `known` and `unnamed_width`."""

    def __init__(self, text: TextInput, known: Collection[str], unnamed_width: int) -> None:
        self.name, self._text = text.name, text
        start = text.in_utf8(Chunk(text.start, TextFile(text.name), 0)).text
        self._heading = heading = heading_of(start.decode(), self.name, known, unnamed_width)
        self.names, self.has_header = heading.names, heading.has_header
        lines = start.split(b"\n", heading.lines)
        self._header_line = b"\n%b\n" % lines[-2] if self.has_header and len(self.names) > 1 else None
        self._start = Chunk(
            lines[-1][: self._record_end(lines[-1], len(lines[-1]))], TextFile(self.name), heading.lines
        )

    def _record_end(self, text: bytes, stop: int) -> int:
        return record_end(text, self._heading.delimiter, stop)

    def _rows(self, chunk: Chunk) -> list[Record]:
        """The chunk's rows by Python's slower reader, which knows their lines."""
        rows, width = [], len(self.names)
        for record in records_of(chunk.text.decode(), self._heading.delimiter):
            if len(record.cells) == width:
                rows.append(record)
            elif any(cell.strip(" \t\x1a") for cell in record.cells):
                count, others = len(record.cells), "the header has" if self.has_header else "the others have"
                cause = f"the row has {count} cell{'s' * (count != 1)}, but {others} {width}"
                raise FormatError(f"{chunk.place(record.line)}: {cause}")
        return rows

    def _split(self, text: bytes) -> "pyarrow.Table":
        names = [str(position) for position in range(len(self.names))]
        return csv.read_csv(
            pyarrow.BufferReader(text or b"\n"),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
            csv.ParseOptions(delimiter=self._heading.delimiter, newlines_in_values=True),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.large_string()), check_utf8=False),
        )

    def _cells(self, chunk: Chunk, positions: Mapping[str, int]) -> Cells:
        if len(self.names) == 1:  # elsewhere such a line has too few cells
            chunk = chunk._replace(text=_BLANK_LINE.sub(b"", chunk.text))
        header = self._header_line
        if header and (header in chunk.text or chunk.text.startswith(header[1:])):  # as when files were joined
            chunk = chunk._replace(text=re.sub(rb"(?m)^%b$" % re.escape(header[1:-1]), b"", chunk.text))
        try:
            table = self._split(chunk.text)
        except pyarrow.ArrowInvalid:  # a row of another width, which may be blank
            even = io.StringIO()
            writer = python_csv.writer(even, delimiter=self._heading.delimiter)
            writer.writerows(row.cells for row in self._rows(chunk))
            table = self._split(even.getvalue().encode())
        chosen = table.select([*positions.values()]).rename_columns([*positions])
        return Cells(chosen, lambda row: chunk.place(self._rows(chunk)[row].line), self._heading.decimal_mark)

    def first_cells(self, positions: Mapping[str, int]) -> Cells:
        """The first rows. Reading them uses up nothing of a pipe."""
        return self._cells(self._start, positions)

    def cells(self, positions: Mapping[str, int], ranks: Ranks) -> Iterator[Cells]:
        """This rank's rows, with the columns at `positions` under their names."""
        for chunk in ahead(self._text.chunks(ranks, self._record_end, self._heading.lines)):
            yield self._cells(self._text.in_utf8(chunk), positions)
