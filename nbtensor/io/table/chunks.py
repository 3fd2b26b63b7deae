"""A text file as chunks that know their lines, and each rank's share of them."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nbtensor.core.errors import FormatError, InvalidArgument
from nbtensor.io.charsets import narrow_encoding
from nbtensor.io.table.ranks import Ranks
from nbtensor.io.text import MAX_LINE_BYTES, BadLine, TextFile, part_of
from nbtensor_ops.cpu.text.parsing import count_lines

CHUNK_BYTES = 2**22  # each chunk, and each column of one, costs some calls from Python

# Given a text that starts a record, and a position, the end of the last record before it.
RecordEnd = Callable[[bytes, int], int]


def line_end(text: bytes, stop: int) -> int:
    """The `RecordEnd` of a format with a record on each line."""
    return text.rfind(b"\n", 0, stop) + 1


class Chunk(NamedTuple):
    """Whole records, which come after `lines_before` lines of `file`."""

    text: bytes
    file: TextFile
    lines_before: int

    def place(self, line: int) -> str:
        """How a message names a line of the chunk, counted from 0."""
        earlier = TextFile(self.file.name, 0, self.file.start).chunks() if self.file.start else ()
        return f"{self.file.name}, line {sum(map(count_lines, earlier)) + self.lines_before + line + 1}"

    def span(self, start: int, stop: int | None = None) -> "Chunk":
        """The records between two positions."""
        return Chunk(self.text[start:stop], self.file, self.lines_before + count_lines(self.text[:start]))


def _whole_records(texts: Iterator[bytes], file: TextFile, record_end: RecordEnd) -> Iterator[Chunk]:
    lines, rest = 0, b""
    try:
        for text in itertools.chain(texts, [b""]):
            together = rest + text
            end = record_end(together, len(together))
            records, rest = together[:end], together[end:]
            if records:
                yield Chunk(records, file, lines)
                lines += count_lines(records)
            if rest and (not text or len(rest) > MAX_LINE_BYTES):
                raise FormatError(f"{Chunk(rest, file, lines).place(0)}: a quote is opened in this row and not closed")
    except BadLine as error:
        raise FormatError(f"{Chunk(rest, file, lines).place(count_lines(rest))}: {error}") from None


class TextInput:
    """A file whose `start` has been read, so that its format can be told even if it is a pipe."""

    def __init__(self, file: TextFile) -> None:
        self.name, self._file, texts = file.name, file, file.chunks()
        try:
            self.start = next(texts, b"")
        except BadLine as error:
            raise FormatError(f"{self.name}, line 1: {error}") from None
        self._unread = None if os.path.isfile(self.name) else itertools.chain([self.start], texts)
        self._encoding: str | None = None

    def _texts(self, file: TextFile) -> Iterator[bytes]:
        texts, self._unread = self._unread, None
        if texts is None and not os.path.isfile(self.name):
            raise InvalidArgument(f"{self.name} is a pipe, and this needs to read it twice; save it as a file")
        return texts or file.chunks(CHUNK_BYTES)

    def chunks(self, ranks: Ranks, record_end: RecordEnd = line_end, skipped_lines: int = 0) -> Iterator[Chunk]:
        """This rank's records after the first `skipped_lines`."""
        if ranks.count > 1 and not os.path.isfile(self.name):
            raise InvalidArgument(f"{self.name} is a pipe, which several ranks cannot share; save it as a file")
        # Where a line feed may be quoted, only reading from the start tells where the records are.
        is_cut = ranks.count > 1 and (record_end is line_end or b'"' not in self.start) and self._file.is_plain()
        is_cut = is_cut and os.path.getsize(self.name) > CHUNK_BYTES * ranks.count
        for file in part_of([self._file], ranks.count, ranks.index) if is_cut else [self._file]:
            for chunk in _whole_records(self._texts(file), file, record_end):
                if not file.start and chunk.lines_before < skipped_lines:
                    rest = chunk.text.split(b"\n", skipped_lines - chunk.lines_before)[-1]
                    chunk = chunk.span(len(chunk.text) - len(rest))
                if ranks.count > 1 and not is_cut:
                    cuts = (len(chunk.text) * part // ranks.count for part in (ranks.index, ranks.index + 1))
                    chunk = chunk.span(*(record_end(chunk.text, cut) for cut in cuts))
                if chunk.text:
                    yield chunk

    def in_utf8(self, chunk: Chunk) -> Chunk:
        """The chunk in the encoding that keys are made from."""
        if chunk.text.isascii():
            return chunk
        self._encoding = self._encoding or narrow_encoding(chunk.text if self.start.isascii() else self.start)
        try:
            return chunk._replace(text=chunk.text.decode(self._encoding).encode())
        except UnicodeDecodeError as error:
            place = chunk.place(chunk.text.count(b"\n", 0, error.start))
            raise FormatError(f"{place}: the text is not in {error.encoding}, as the lines before it are") from None
