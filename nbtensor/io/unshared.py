"""Open files that a forked child can go on reading without taking bytes from its parent."""

import io
import os
from typing import Any

from nbtensor.core.errors import MXNetError


class _OwnOffset(io.RawIOBase):
    """The system shares a file's offset with forked children, so each process keeps its own here."""

    def __init__(self, file: io.FileIO) -> None:
        self._file, self._offset, self._opener = file, 0, os.getpid()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._file.seekable()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            raise io.UnsupportedOperation("cannot seek from the end")
        self._offset = offset + (self._offset if whence == os.SEEK_CUR else 0)
        return self._offset

    def readinto(self, buffer: Any) -> int | None:
        if self._file.seekable():
            count = os.preadv(self._file.fileno(), [buffer], self._offset)
            self._offset += count
            return count
        if os.getpid() != self._opener:
            raise MXNetError(f"{self._file.name} is a pipe, so a forked child would take rows from its parent")
        return self._file.readinto(buffer)

    def close(self) -> None:
        self._file.close()
        super().close()


def open_unshared(name: str) -> io.BufferedReader:
    """`open(name, "rb")`, with a position that belongs to the process that reads."""
    file = io.FileIO(name)
    return io.BufferedReader(_OwnOffset(file) if hasattr(os, "fork") else file)
