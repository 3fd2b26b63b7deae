"""Text files as people save them, as chunks of whole lines, in a narrow encoding, that end in line feeds."""

import codecs
import importlib
import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from nbtensor.core.errors import FormatError, WrongType
from nbtensor.core.files import FilePath
from nbtensor.io.charsets import SEARCHED_BYTES, WIDE, file_encoding
from nbtensor.io.unshared import open_unshared

CHUNK_BYTES = 2**20  # small enough to stay in cache, and for the allocator to reuse its pages
MAX_LINE_BYTES = 2**24  # Python may have to read a line, at some seconds and some hundred MB for this much

_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"BZh[1-9](1AY&SY|\x17rE8P)": "bz2", rb"\xfd7zXZ\0": "lzma"}
_UNREADABLE = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or export it as text",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet; export it as text",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard; unpack it, or use gzip, bzip2 or xz",
    rb"\x12\x01\0{6}": "a file of arrays; read it with nd.load",
    rb"PAR1\x15": "a Parquet file; export it as text",
    rb"(?s).{257}ustar[\0 ]": "a tar archive; unpack it",
}
_SIGNATURE_BYTES = 512

Parsed = TypeVar("Parsed")


class BadLine(Exception):
    """Why a line cannot be read. `line` counts from the start of its chunk."""

    def __init__(self, cause: str, line: int = 0) -> None:
        super().__init__(cause)
        self.line = line


def _recognise(signatures: dict[bytes, str], start: bytes) -> str | None:
    return next((kind for pattern, kind in signatures.items() if re.match(pattern, start)), None)


def _narrowed(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    first = next(blocks, b"")
    if kind := _recognise(_UNREADABLE, first):
        raise FormatError(f"{name} is not text: it looks like {kind}")
    encoding = file_encoding(first)
    blocks = itertools.chain([first], blocks)
    if encoding in WIDE:  # what cannot be decoded is left for the parser, which knows the line
        blocks = (text.encode() for text in codecs.iterdecode(blocks, encoding, "replace"))
    yield next(blocks, b"").removeprefix(codecs.BOM_UTF8)
    yield from blocks


def _whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    unfinished: list[Any] = []
    ended_in_return = False
    for block in blocks:
        if ended_in_return:
            block = block.removeprefix(b"\n")
        ended_in_return = block.endswith(b"\r")
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        cut = block.rfind(b"\n") + 1
        if sum(map(len, unfinished)) + (block.index(b"\n") if cut else len(block)) > MAX_LINE_BYTES:
            raise BadLine(f"the line is longer than the limit of {MAX_LINE_BYTES:,} bytes")
        if cut:
            is_whole = cut == len(block) and not any(unfinished)
            yield block if is_whole else b"".join([*unfinished, memoryview(block)[:cut]])
            unfinished.clear()
        unfinished.append(block[cut:])
    if any(unfinished):
        yield b"".join([*unfinished, b"\n"])


def _to_line_end(file: Any, size: int) -> int:
    """A count near `size` after which a line ends, if one does, since such a block needs no copy."""
    if not file.seekable():
        return size
    file.seek(size, os.SEEK_CUR)
    found = file.peek().find(b"\n", 0, size // 2)
    file.seek(-size, os.SEEK_CUR)
    return size + found + 1


class TextFile(NamedTuple):
    """A file, or the bytes from `start` to `stop` of a plain one."""

    name: str
    start: int = 0
    stop: int | None = None

    def is_plain(self) -> bool:
        """Whether the file can be cut at any line: it is on disk, not compressed, and not UTF-16 or UTF-32."""
        if not os.path.isfile(self.name):
            return False
        with open(self.name, "rb") as file:
            start = file.read(SEARCHED_BYTES)
        return not _recognise(_COMPRESSIONS | _UNREADABLE, start) and file_encoding(start) not in WIDE

    def _blocks(self, size: int) -> Iterator[bytes]:
        with open_unshared(self.name) as file:
            if self.stop is not None:
                file.seek(self.start)
                for at in range(self.start, self.stop, size):
                    yield file.read(min(size, self.stop - at))
            elif compression := _recognise(_COMPRESSIONS, file.peek(_SIGNATURE_BYTES)):
                yield from self._unpacked(file, importlib.import_module(compression), size)
            else:
                yield from iter(lambda: file.read(_to_line_end(file, size)), b"")

    def _unpacked(self, file: Any, library: Any, size: int) -> Iterator[bytes]:
        try:
            with library.open(file) as unpacked:
                yield from iter(lambda: unpacked.read(size), b"")
        except (EOFError, OSError, zlib.error, getattr(library, "LZMAError", EOFError)) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the contents'
                raise
            raise FormatError(f"{self.name} is truncated or corrupt, and cannot be decompressed: {error}") from None

    def chunks(self, size: int | None = None) -> Iterator[bytes]:
        """The text, about `size` bytes at a time."""
        blocks = self._blocks(size or CHUNK_BYTES)
        return _whole_lines(blocks if self.start else _narrowed(blocks, self.name))

    def parsed(self, parse: Callable[[bytes], tuple[Parsed, int]]) -> Iterator[Parsed]:
        """What `parse` makes of each chunk. It also returns the number of lines, and raises BadLine."""
        lines_read = 0
        try:
            for text in self.chunks():
                result, lines = parse(text)
                lines_read += lines
                yield result
        except BadLine as error:
            skipped = (
                sum(text.count(b"\n") for text in TextFile(self.name, 0, self.start).chunks()) if self.start else 0
            )
            raise FormatError(f"{self.name}, line {skipped + lines_read + error.line + 1}: {error}") from None


def files_at(path: FilePath, what: str) -> list[TextFile]:
    """The files that `path` names: itself, the visible ones of a folder, or several joined by semicolons."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise WrongType(f"{what} must be a path, not a {type(path).__name__}")
    name = os.fsdecode(path)
    if ";" in name and not os.path.exists(name):
        return [file for part in name.split(";") if part for file in files_at(part, what)]
    os.stat(name)  # a missing file is reported now, not when the reading reaches it
    if not os.path.isdir(name):
        return [TextFile(name)]
    with os.scandir(name) as entries:
        return sorted(TextFile(entry.path) for entry in entries if entry.is_file() and not entry.name.startswith("."))


def _line_start_after(name: str, offset: int) -> int:
    with open(name, "rb") as file:
        file.seek(offset)
        while block := file.read(2**16):
            if found := re.search(rb"[\r\n]", block):
                file.seek(offset + found.start())
                return offset + found.end() + (file.read(2) == b"\r\n")
            offset += len(block)
    return offset


def part_of(files: list[TextFile], parts: int, index: int) -> list[TextFile]:
    """One of `parts` runs of whole lines that cover plain files, cut where MXNet cuts them."""
    sizes = [os.path.getsize(file.name) for file in files]
    share, before, pieces = -(-sum(sizes) // parts), 0, []
    for file, size in zip(files, sizes, strict=True):
        cuts = (min(share * position - before, size) for position in (index, index + 1))
        start, stop = (_line_start_after(file.name, cut) if cut > 0 else 0 for cut in cuts)
        if start < stop:
            pieces.append(TextFile(file.name, start, stop))
        before += size
    return pieces
