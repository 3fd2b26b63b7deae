"""`mx.recordio`: files of records, and records that hold a label and an image."""

import contextlib
import numbers
import os
import stat
import struct
from collections.abc import Callable, Sequence
from io import BufferedWriter
from typing import Any, NamedTuple, Self

import numpy as np

from nbtensor.core.arguments import as_choice, as_int
from nbtensor.core.array import Tensor
from nbtensor.core.errors import FormatError, InvalidArgument, MXNetError, WrongType
from nbtensor.core.files import FilePath
from nbtensor.extras import opencv
from nbtensor.extras.record_files import RecordFile, as_path, framed, read_index

__all__ = ["IRHeader", "MXIndexedRecordIO", "MXRecordIO", "pack", "pack_img", "unpack", "unpack_img"]

_HEADER = struct.Struct("<IfQQ")


def _open_emptied(paths: Sequence[str]) -> list[BufferedWriter]:
    """Files to write. None of them is emptied unless all can be opened."""
    with contextlib.ExitStack() as opened:
        files = [opened.enter_context(open(path, "ab")) for path in paths]
        for file in files:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                file.truncate(0)
        opened.pop_all()
    return files


class MXRecordIO:
    """Reads the records of the file `uri` in order if `flag` is "r", or writes a new file if it is "w".

    A reader can be pickled, and used in forked processes. Each copy goes on from the same record, by itself.
    """

    is_open = False

    def __init__(self, uri: FilePath, flag: str) -> None:
        self.uri, self.flag = as_path(uri, "uri"), as_choice(flag, "flag", ("r", "w"))
        self.writable = flag == "w"
        self.open()

    def _paths(self) -> list[str]:
        return [self.uri]

    def open(self) -> None:
        """Start at the beginning of the file. A writer empties it."""
        self.close()
        if self.writable:
            self._outputs = _open_emptied(self._paths())
        else:
            self._file = RecordFile(self.uri)
        self._offset, self.pid, self.is_open = 0, os.getpid(), True
        self._number: int | None = 0

    def close(self) -> None:
        """Close the file."""
        if self.is_open:
            self.is_open = False
            for file in self._outputs if self.writable else [self._file]:
                file.close()

    def reset(self) -> None:
        """Go back to the first record. A writer empties its file."""
        if self.is_open and self.writable:
            self._check(writes=True)
        self.open()

    def _check(self, writes: bool) -> None:
        if not self.is_open:
            raise MXNetError(f"{self.uri} is closed")
        if writes != self.writable:
            raise MXNetError(f"{self.uri} is open for {'writing' if self.writable else 'reading'} only")
        if writes and self.pid != os.getpid():
            raise MXNetError(f"only the process that opened {self.uri} can write to it")

    def write(self, buf: bytes) -> None:
        """Append a record."""
        self._check(writes=True)
        data = framed(buf)
        self._outputs[0].write(data)
        self._outputs[0].flush()  # or a forked child would write it again
        self._offset += len(data)

    def read(self) -> bytes | None:
        """The next record, or None at the end of the file."""
        self._check(writes=False)
        if self._offset == self._file.size():
            return None
        data, self._offset = self._file.read(self._offset, self._number)
        self._number = None if self._number is None else self._number + 1
        return data

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        if self.is_open and self.writable:
            raise MXNetError(f"the writer of {self.uri} cannot be pickled or copied until it is closed")
        return {name: value for name, value in vars(self).items() if name not in ("_file", "_outputs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["is_open"]:
            self._file = RecordFile(state["uri"])
        vars(self).update(state)


class MXIndexedRecordIO(MXRecordIO):
    """A record file with the index file `idx_path`, which finds records by their keys.

    `keys` lists them in order, and `idx` maps each to its offset. Several threads may call `read_idx` at once.
    """

    def __init__(self, idx_path: FilePath, uri: FilePath, flag: str, key_type: Callable[[Any], Any] = int) -> None:
        self.idx_path, self.key_type = as_path(idx_path, "idx_path"), key_type
        super().__init__(uri, flag)

    def _paths(self) -> list[str]:
        return [self.uri, self.idx_path]

    def open(self) -> None:
        """Start at the beginning of both files. A writer empties them."""
        index = {} if self.writable else read_index(self.idx_path, self.key_type)
        if not index and not self.writable and os.path.getsize(self.uri):
            raise FormatError(f"{self.idx_path} is empty, although {self.uri} is not")
        super().open()
        self.idx, self.keys = index, list(index)

    def _offset_of(self, key: Any) -> int:
        self._check(writes=False)
        if key not in self.idx:
            raise KeyError(f"{self.idx_path} has no key {key!r}")
        return self.idx[key]

    def _place(self, key: Any) -> str:
        return self._file.place(self.idx[key], key)

    def seek(self, idx: Any) -> None:
        """Make the record with this key the next one that `read` gives."""
        offset = self._offset_of(idx)
        if offset >= self._file.size():
            raise FormatError(f"{self._place(idx)}: the file is truncated, at {self._file.size()} bytes")
        self._offset, self._number = offset, None

    def tell(self) -> int:
        """The offset of the next record to be written or read."""
        return self._offset

    def read_idx(self, idx: Any) -> bytes:
        """The record with this key. `read` goes on after it."""
        data, self._offset = self._file.read(self._offset_of(idx), idx)
        self._number = None
        return data

    def write_idx(self, idx: Any, buf: bytes) -> None:
        """Append a record under a new key."""
        key, offset = self.key_type(idx), self._offset
        if key in self.idx:
            raise InvalidArgument(f"{self.idx_path} already has the key {key!r}")
        text = str(key)
        if not text or text != text.strip() or not text.isprintable():
            raise InvalidArgument(
                f"an index cannot hold the key {key!r}: it must be printable, with no space around it"
            )
        self.write(buf)
        self._outputs[1].write(f"{text}\t{offset}\n".encode())
        self._outputs[1].flush()
        self.idx[key] = offset
        self.keys.append(key)


class IRHeader(NamedTuple):
    """What stands before a record's image: a number or an array as its label, and two ids.

    `pack` sets `flag` to the length of the array, or to 0 for a number.
    """

    flag: int
    label: Any
    id: int
    id2: int


def pack(header: Sequence[Any], s: bytes) -> bytes:
    """A record that holds an `IRHeader` and the bytes `s`."""
    _, label, *ids = IRHeader(*header)
    if not isinstance(s, bytes | bytearray | memoryview):
        raise WrongType(f"pack needs bytes, not {type(s).__name__}")
    if not all(0 <= as_int(number, "an id") < 2**64 for number in ids):
        raise InvalidArgument(f"the ids must be from 0 to 2**64 - 1, not {ids}")
    if isinstance(label, numbers.Real):
        return _HEADER.pack(0, label, *map(int, ids)) + s
    labels = np.asarray(label.asnumpy() if isinstance(label, Tensor) else label, "<f4")
    if label is None or not labels.size:
        raise InvalidArgument(f"the label must be a number or an array of at least one, not {label!r}")
    return _HEADER.pack(labels.size, 0, *map(int, ids)) + labels.tobytes() + s


def unpack_from(record: bytes, source: str) -> tuple[IRHeader, bytes]:
    """`unpack`, with errors that name `source`."""
    if len(record) < _HEADER.size:
        raise FormatError(f"{source}: {len(record)} bytes are too few for a header, which takes {_HEADER.size}")
    count, label, first_id, second_id = _HEADER.unpack_from(record)
    end = _HEADER.size + 4 * count
    if end > len(record):
        raise FormatError(f"{source}: the header announces {count} labels, but there are only {len(record)} bytes")
    if count:
        label = np.frombuffer(record, "<f4", count, _HEADER.size).copy()
    return IRHeader(count, label, first_id, second_id), record[end:]


def unpack(s: bytes) -> tuple[IRHeader, bytes]:
    """The header and the bytes that `pack` was given."""
    return unpack_from(s, "the record")


def unpack_img(s: bytes, iscolor: int = -1) -> tuple[IRHeader, opencv.Pixels]:
    """The header and the NumPy image, in BGR order. `iscolor` is 1 for colour, 0 for grey, and -1 for as it is."""
    header, encoded = unpack(s)
    return header, opencv.decode_with_flags(encoded, as_int(iscolor, "iscolor"), f"the record with id {header.id}")


def pack_img(header: Sequence[Any], img: Any, quality: int = 95, img_fmt: str = ".jpg") -> bytes:
    """A record that holds an `IRHeader` and a BGR or grey image.

    `quality` goes up to 100 for `.jpg` and `.webp`. For `.png` it is the effort of compression, of which 9 is the most.
    """
    pixels = np.asarray(img.asnumpy() if isinstance(img, Tensor) else img)
    if not 0 <= as_int(quality, "quality") <= 100:
        raise InvalidArgument(f"quality must be from 0 to 100, not {quality}")
    with opencv.refusing(
        f"cannot encode an image of shape {pixels.shape} and dtype {pixels.dtype} as {img_fmt}"
    ) as cv2:
        jpeg = [cv2.IMWRITE_JPEG_QUALITY, int(quality)]
        png, webp = [cv2.IMWRITE_PNG_COMPRESSION, min(int(quality), 9)], [cv2.IMWRITE_WEBP_QUALITY, int(quality)]
        options = {".jpg": jpeg, ".jpeg": jpeg, ".png": png, ".webp": webp}.get(img_fmt.lower(), [])
        is_done, encoded = cv2.imencode(img_fmt, pixels, options)
    if not is_done:
        raise InvalidArgument(f"OpenCV cannot encode an image of shape {pixels.shape} as {img_fmt}")
    return pack(header, encoded.tobytes())
