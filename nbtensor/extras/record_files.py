"""MXNet's format for files of records, and their indexes. docs/formats.md describes it."""

import os
import struct
import weakref
from collections.abc import Callable
from typing import Any

from nbtensor.core.errors import FormatError, InvalidArgument, WrongType
from nbtensor.io.charsets import decoded
from nbtensor.io.text import BadLine, TextFile

MAGIC = struct.pack("<I", 0xCED7230A)
MAX_RECORD_BYTES = 2**29 - 1

_FRAME = struct.Struct("<4sI")  # the magic number, then the kind of part in 3 bits and its length in 29
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)


def as_path(path: Any, what: str) -> str:
    """A path as a string."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise WrongType(f"{what} must be a path, not {type(path).__name__}")
    return os.fsdecode(path)


def framed(record: Any) -> bytes:
    """A record as it is stored. It is cut wherever it holds the magic number at a multiple of 4 bytes."""
    try:
        size = memoryview(record).nbytes
    except TypeError:
        raise WrongType(f"a record must be bytes, not {type(record).__name__}") from None
    if size > MAX_RECORD_BYTES:
        raise InvalidArgument(f"a record may have at most {MAX_RECORD_BYTES:,} bytes, not {size:,}")
    data, parts, start, at = bytes(record), [], 0, -1
    while (at := data.find(MAGIC, at + 1)) >= 0:
        if at % 4 == 0:
            parts += [_FRAME.pack(MAGIC, (_MIDDLE if start else _FIRST) << 29 | at - start), data[start:at]]
            start = at + 4
    last = _FRAME.pack(MAGIC, (_LAST if start else _WHOLE) << 29 | size - start)
    return b"".join([*parts, last, data[start:], bytes(-size % 4)])


class RecordFile:
    """Reads records by their offsets. It has no position, so threads and forked processes can share it."""

    def __init__(self, path: str) -> None:
        file = open(path, "rb", buffering=0)  # noqa: SIM115
        self.path, self._file, self._size = path, file, 0
        self.close = weakref.finalize(self, file.close)
        if not file.seekable():
            raise InvalidArgument(f"{path} is a pipe, but records must be read from a file")

    def size(self) -> int:
        """The file's length in bytes, which grows if it is still being written."""
        self._size = os.fstat(self._file.fileno()).st_size
        return self._size

    def place(self, offset: int, record: object) -> str:
        """How errors refer to a record. `record` is its key or its number, if one is known."""
        return f"{self.path}, {'the record' if record is None else f'record {record!r}'} at byte {offset}"

    def _parts(self, offset: int, record: object) -> tuple[list[tuple[int, int]], int]:
        """The start and length of each part of a record, and the offset of the next one."""
        parts: list[tuple[int, int]] = []
        at, kind = offset, _FIRST
        while kind in (_FIRST, _MIDDLE):
            frame = os.pread(self._file.fileno(), _FRAME.size, at)
            if len(frame) < _FRAME.size:
                raise FormatError(f"{self.place(offset, record)}: the file is truncated, at {self.size()} bytes")
            magic, word = _FRAME.unpack(frame)
            kind, length = divmod(word, 2**29)
            if magic != MAGIC or kind not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
                cause = "the file is damaged, is not a record file, or does not match its index"
                raise FormatError(f"{self.place(offset, record)}: no record starts there; {cause}")
            parts.append((at + _FRAME.size, length))
            at += _FRAME.size + length + -length % 4
            if at > self._size and at > self.size():
                cause = f"its length of {length} bytes goes past the end of the file, which is truncated or damaged"
                raise FormatError(f"{self.place(offset, record)}: {cause}")
        return parts, at

    def _is_boundary(self, offset: int) -> bool:
        """Whether a record starts there, or the file ends."""
        return offset <= self.size() and MAGIC.startswith(os.pread(self._file.fileno(), 4, offset))

    def read(self, offset: int, record: object = None) -> tuple[bytes, int]:
        """The record at an offset, and the offset of the next."""
        parts, end = self._parts(offset, record)
        last_start, length = parts[-1]
        tail = os.pread(self._file.fileno(), end + _FRAME.size - last_start, last_start)
        following = tail[end - last_start :]
        # A wrong length shows in what follows. If only the next magic number is damaged, its length still fits.
        next_end = end + _FRAME.size + (int.from_bytes(following[4:], "little") % 2**29 + 3) // 4 * 4
        if len(tail) < length or not (MAGIC.startswith(following[:4]) or self._is_boundary(next_end)):
            cause = f"its length is damaged, or else the start of the next record, at byte {end}"
            raise FormatError(f"{self.place(offset, record)}: {cause}")
        earlier = [os.pread(self._file.fileno(), size, start) for start, size in parts[:-1]]
        return MAGIC.join([*earlier, tail[:length]]), end

    def offsets(self) -> list[int]:
        """Where each record starts."""
        found: list[int] = []
        at, size = 0, self.size()
        while at < size:
            found.append(at)
            at = self._parts(at, len(found) - 1)[1]
        return found


def read_lines(path: str, add: Callable[[str], None]) -> None:
    """Call `add` with each line that is not blank. A ValueError from it gets the file's name and the line."""

    def parse_chunk(text: bytes) -> tuple[None, int]:
        lines = text.splitlines()
        for number, line in enumerate(lines):
            try:
                if (content := line.decode().rstrip("\x1a") if line.isascii() else decoded(line)).strip():
                    add(content)
            except ValueError as error:
                raise BadLine(str(error), number) from None
        return None, len(lines)

    list(TextFile(path).parsed(parse_chunk))


def read_index(path: str, key_type: Callable[[str], Any] = int) -> dict[Any, int]:
    """The offset of each key, from an index file."""
    index: dict[Any, int] = {}

    def add(line: str) -> None:
        text, _, offset = (part.strip() for part in line.rstrip().rpartition("\t"))
        if not text or not offset.isdecimal() or int(offset) >= 2**63:
            raise ValueError(f"expected a key, a tab and an offset in bytes, but found {line[:80]!r}")
        try:
            key = key_type(text)
        except ValueError:
            raise ValueError(f"the key {text[:80]!r} is not of the key_type {key_type.__name__}") from None
        if key in index:
            raise ValueError(f"the key {key!r} appears twice")
        index[key] = int(offset)

    read_lines(path, add)
    return index
