"""The header of a table's file. docs/file-tables.md has the layout."""

import math
import os
import stat
import struct
import zlib
from typing import NamedTuple

from nbtensor.core.arguments import DType, Shape
from nbtensor.core.errors import FormatError, InvalidArgument
from nbtensor.ndarray.file_kinds import TABLE_START, known_kind

HEADER_BYTES = 4096
_VERSION = 1
_PREFIX = struct.Struct("<8sII")  # magic, version, the checksum of the fields
_FIELDS = struct.Struct("<QQ16sQ")  # rows, width, the dtype's name, whether the values are whole


class Header(NamedTuple):
    """What a table's file holds. It is not whole while all its values are being replaced."""

    shape: Shape
    dtype: DType
    is_whole: bool = True

    @property
    def file_size(self) -> int:
        """The bytes of the header and the values."""
        return HEADER_BYTES + math.prod(self.shape) * self.dtype.itemsize

    def packed(self) -> bytes:
        """The first bytes of the file. Zeros follow them."""
        fields = _FIELDS.pack(*self.shape, self.dtype.name.encode(), self.is_whole)
        return _PREFIX.pack(TABLE_START, _VERSION, zlib.crc32(fields)) + fields


def read_header(descriptor: int, path: str, shape: Shape, dtype: DType) -> Header:
    """The header of an open file, which must be a table of this shape and dtype, and of the right size."""

    def refusal(cause: str) -> FormatError:
        return FormatError(f"cannot use {path} as a table, and have left it alone: {cause}")

    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise refusal("it is not a regular file")
    start = os.pread(descriptor, _PREFIX.size + _FIELDS.size, 0)
    if not start.startswith(TABLE_START):
        raise refusal(known_kind(start) or "it does not start as a table's file does")
    if len(start) < _PREFIX.size + _FIELDS.size:
        raise refusal("it is cut short")
    (_, version, checksum), fields = _PREFIX.unpack_from(start), start[_PREFIX.size :]
    if version != _VERSION:
        raise refusal(f"it has format version {version}, and this nbtensor reads version {_VERSION}")
    if zlib.crc32(fields) != checksum:
        raise refusal("its header is damaged")
    rows, width, name, is_whole = _FIELDS.unpack(fields)
    found = (rows, width), name.rstrip(b"\0").decode(errors="replace")
    if found != (shape, dtype.name):
        raise InvalidArgument(
            f"{path} holds a table of shape {found[0]} and dtype {found[1]}, and is left alone, since the layer has "
            f"shape {shape} and dtype {dtype.name}"
        )
    header = Header(shape, dtype, bool(is_whole))
    if status.st_size != header.file_size:
        problem = "is cut short" if status.st_size < header.file_size else "goes on past its end"
        raise refusal(f"it {problem}, with {status.st_size:,} bytes where the table takes {header.file_size:,}")
    return header
