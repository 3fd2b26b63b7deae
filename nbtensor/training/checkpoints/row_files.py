"""The files that hold a checkpoint's rows. Each save adds one, and none is ever changed."""

import itertools
import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from nbtensor.ndarray.file_rows import HeldFile
from nbtensor.training.checkpoints.rows import BLOCK_BYTES, Blocks, Extent, Rows
from nbtensor_ops.backend import HostArray

_START = b"NBTROWS\0"
_COUNT, _TABLE_LENGTH = struct.Struct("<I"), struct.Struct("<Q")
PLACE = np.dtype("<u2")


class Listing(NamedTuple):
    """What a checkpoint's index knows of a file."""

    name: str
    size: int
    checksum: int


class RowWriter:
    """Writes a row file to `file`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size, self._checksum = file, 0, 0
        self._table: dict[str, tuple[int, int, int, bool]] = {}
        self._write(_START)

    def _write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._size, self._checksum = self._size + len(data), zlib.crc32(data, self._checksum)

    def add(self, name: str, rows: Rows, places: Iterable[HostArray | None], is_first: bool) -> None:
        """Write a layer of an array. For each block, `places` has the rows to store, or None for all."""
        self._table[name] = self._size, *rows.extent, is_first
        for (start, stop), chosen in zip(rows.extent.spans(), places, strict=True):
            count = stop - start if chosen is None else len(chosen)
            self._write(_COUNT.pack(count))
            if chosen is not None and count < stop - start:
                self._write(chosen.astype(PLACE).tobytes())
            if count:
                self._write(rows.read(start, stop, chosen).reshape(-1).data)

    def finish(self) -> Listing:
        """End the file, and put it on disk."""
        table = json.dumps(self._table, separators=(",", ":")).encode()
        self._write(table + _TABLE_LENGTH.pack(len(table)))
        self._file.flush()
        os.fsync(self._file.fileno())
        return Listing(os.path.basename(self._file.name), self._size, self._checksum)


class RowFile:
    """An open row file, which can still be read after a later save has removed it."""

    def __init__(self, folder: str, listing: Listing) -> None:
        with open(os.path.join(folder, listing.name), "rb") as file:
            self._held, status = HeldFile(file), os.fstat(file.fileno())
        if status.st_size != listing.size:
            raise ValueError(f"{listing.name} has {status.st_size} bytes, and should have {listing.size}")
        self.listing, self.edition = listing, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)

    def read(self, offset: int, size: int) -> HostArray:
        """`size` bytes from `offset` on."""
        if not 0 <= offset <= offset + size <= self.listing.size:
            raise ValueError(f"{self.listing.name} refers to bytes beyond its end")
        return self._held.read_into(np.empty(size, np.uint8), offset)

    def verify(self) -> None:
        """Read every byte, and raise if one is not as it was written."""
        checksum, size = 0, self.listing.size
        for offset in range(0, size, BLOCK_BYTES):
            checksum = zlib.crc32(self.read(offset, min(BLOCK_BYTES, size - offset)).data, checksum)
        if checksum != self.listing.checksum:
            raise ValueError(f"{self.listing.name} does not match its checksum")

    def layers(self) -> dict[str, "Layer"]:
        """The file's layers, by the names of their arrays."""
        end = self.listing.size - _TABLE_LENGTH.size
        (length,) = _TABLE_LENGTH.unpack(self.read(end, _TABLE_LENGTH.size).data)
        table = json.loads(self.read(end - length, length).tobytes())
        return {name: Layer(self, at, Extent(rows, size), first) for name, (at, rows, size, first) in table.items()}


class Layer(NamedTuple):
    """Some rows of an array. They lie over those of earlier layers, or over zeros if this one `is_first`."""

    file: RowFile
    offset: int
    extent: Extent
    is_first: bool

    def chunks(self) -> Iterator[tuple[HostArray | slice, int, int]]:
        """For each block: the places of the stored rows, and the offset and size of their values. Then none forever."""
        offset = self.offset
        for start, stop in self.extent.spans():
            (count,) = _COUNT.unpack(self.file.read(offset, _COUNT.size).data)
            listed = count * PLACE.itemsize if count < stop - start else 0
            places = self.file.read(offset + _COUNT.size, listed).view(PLACE) if listed else slice(count)
            offset, size = offset + _COUNT.size + listed, count * self.extent.row_bytes
            yield places, offset, size
            offset += size
        yield from itertools.repeat((slice(0), offset, 0))


def stacked_blocks(layers: Sequence[Layer], extent: Extent) -> Blocks:
    """The blocks of the array that `layers` make, from the oldest to the newest. `extent` may have more rows."""
    readers = [(layer.file, layer.chunks()) for layer in layers]
    for start, stop in extent.spans():
        block, shape = None, (stop - start, extent.row_bytes)
        for file, chunks in readers:
            places, offset, size = next(chunks)
            values = file.read(offset, size).reshape(-1, extent.row_bytes)
            if values.shape == shape:
                block = values
            elif size:
                block = np.zeros(shape, np.uint8) if block is None else block
                block[places] = values
        yield start, np.zeros(shape, np.uint8) if block is None else block
