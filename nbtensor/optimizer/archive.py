"""The file format of optimizer state: a tree of plain values and arrays, streamed, without pickle."""

import collections
import contextlib
import functools
import io
import json
import math
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from nbtensor.core import storage
from nbtensor.core.arguments import INT64, DType, Shape, as_dtype, as_shape
from nbtensor.core.array import Array, Tensor, adopt
from nbtensor.core.context import backend_of, cpu
from nbtensor.core.errors import FormatError, MXNetError, WrongType
from nbtensor.core.files import FilePath, atomic_write, checksum_of, checksum_of_companion, finish_killed_save
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, spec_of
from nbtensor.ndarray.canonical import from_compressed
from nbtensor.ndarray.file_kinds import STATES_START, known_kind
from nbtensor.ndarray.file_rows import BLOCK_BYTES, FileRows, HeldFile, copy_used_pages, is_worth_leaving, sparse_rows
from nbtensor.ndarray.streamed import full_source_of, row_number_blocks, row_spans, streamed
from nbtensor_ops import cpu as host
from nbtensor_ops.backend import Buffer, HostArray

_VERSION = 1
_PREFIX = struct.Struct("<8sIIQ")  # magic, version, the header's checksum and its length
_CHECKSUM = struct.Struct("<I")
_PARAMS_CHECKSUM = "params_crc32"
_BAD_ROWS = "the rows of one of its arrays are out of order or out of range"


def is_storable(value: object) -> bool:
    """Whether `write_tree` takes `value`."""
    try:
        _encode(value, [])
    except (WrongType, RecursionError):
        return False
    return True


def _host_blocks(array: Array, buffer: Buffer) -> Iterator[HostArray]:
    flat = buffer.reshape(buffer.size)
    return (backend_of(array.ctx).to_host(flat[start:stop]) for start, stop in row_spans(flat.shape))


def _encode(value: object, buffers: list[Iterator[HostArray]]) -> Any:
    """`value` as JSON. The blocks of each part of an array are appended to `buffers`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_encode(item, buffers) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_encode(item, buffers) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_encode(key, buffers), _encode(item, buffers)] for key, item in value.items()]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        return {"numpy": _encode(adopt(np.array(value, order="C", copy=None), cpu()), buffers)}
    if not isinstance(value, Array):
        raise WrongType(f"cannot save optimizer state that holds a {type(value).__name__}")
    source, stored = full_source_of(value), None
    if source is not None:
        if value.stype == ROW_SPARSE:
            stored = value.shape[0]
            buffers.append(row_number_blocks(stored))
        buffers.append(source.block(start, stop) for start, stop in row_spans(value.shape))
    else:
        data = value._data
        parts = [data] if value.stype == DENSE else [data.indices, data.values]
        buffers += [_host_blocks(value, part) for part in ([data.indptr] if value.stype == CSR else []) + parts]
        stored = None if value.stype == DENSE else len(data.indices)
    return {"array": [value.stype, value._spec.dtype.name, list(value.shape), stored]}


def write_tree(stream: BinaryIO, tree: object) -> None:
    """Write numbers, strings and arrays, nested in lists, tuples and dicts."""
    buffers: list[Iterator[HostArray]] = []
    header = json.dumps(_encode(tree, buffers)).encode()
    stream.write(_PREFIX.pack(STATES_START, _VERSION, zlib.crc32(header), len(header)) + header)
    for blocks in buffers:
        checksum = 0
        for values in blocks:
            block = values.reshape(-1).view(np.uint8).data
            checksum = zlib.crc32(block, checksum)
            stream.write(block)
        stream.write(_CHECKSUM.pack(checksum))


def to_bytes(tree: object) -> bytes:
    """What `write_tree` writes."""
    stream = io.BytesIO()
    write_tree(stream, tree)
    return stream.getvalue()


def write_file(path: FilePath, tree: object) -> None:
    """`write_tree` to a file, which is replaced only once the new one is complete."""
    if isinstance(tree, dict) and (checksum := checksum_of_companion(".params")) is not None:
        tree = tree | {_PARAMS_CHECKSUM: checksum}
    with atomic_write(path) as file:
        write_tree(file, tree)


class Reader:
    """Reads what `write_tree` wrote from a seekable stream. `name` is what errors call it."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream, self._name = stream, name
        self._left = stream.seek(0, os.SEEK_END)
        stream.seek(0)

    def read(self) -> Any:
        """The whole tree, checked, with its arrays on the CPU. Large ones are still in the file: see `assemble_all`."""
        with self._naming_damage():
            tree = self._decode(self._header())
            if self._left:
                raise ValueError(f"it has {self._left} bytes after its end")
        return tree

    def params_checksum(self) -> int | None:
        """The checksum of the `.params` file that was saved together with this one, if there was one."""
        with self._naming_damage():
            return dict(self._header()["dict"]).get(_PARAMS_CHECKSUM)

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, MXNetError) as error:
            raise FormatError(f"cannot load {self._name}: {error}") from None

    def _header(self) -> Any:
        prefix = self._stream.read(_PREFIX.size)
        self._left -= len(prefix)
        if prefix.startswith((b"\x80", b"(d")):
            raise ValueError("it is a pickle, like MXNet's .states files, and loading a pickle can run any code")
        if not prefix.startswith(STATES_START):
            raise ValueError(known_kind(prefix) or "it does not start as a file of optimizer state does")
        if len(prefix) < _PREFIX.size:
            raise ValueError("it is cut short")
        _, version, checksum, length = _PREFIX.unpack(prefix)
        if version != _VERSION:
            raise ValueError(f"it has format version {version}, and this nbtensor reads version {_VERSION}")
        header = self._stream.read(self._reserve(length))
        if zlib.crc32(header) != checksum:
            raise ValueError("its header is damaged")
        return json.loads(header)

    def _reserve(self, size: int) -> int:
        if size > self._left:
            raise ValueError("it is cut short")
        self._left -= size
        return size

    def _decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "array":
            return self._array(*content)
        if kind == "numpy":
            return self._decode(content)._data
        return {"tuple": tuple, "dict": dict}[kind](self._decode(content))

    def _blocks(self, size: int) -> Iterator[tuple[int, HostArray]]:
        """The next buffer's bytes, in blocks after their offsets. Its checksum is checked at the end."""
        self._reserve(size + _CHECKSUM.size)
        return self._checked_blocks(size)

    def _checked_blocks(self, size: int) -> Iterator[tuple[int, HostArray]]:
        checksum = 0
        for start in range(0, size, BLOCK_BYTES):
            block = self._stream.read(min(BLOCK_BYTES, size - start))
            checksum = zlib.crc32(block, checksum)
            yield start, np.frombuffer(block, np.uint8)
        if self._stream.read(_CHECKSUM.size) != _CHECKSUM.pack(checksum):
            raise ValueError("one of its arrays is damaged")

    def _buffer(self, shape: Shape, dtype: DType) -> Any:
        blocks = self._blocks(math.prod(shape) * dtype.itemsize)
        buffer = host.zeros(shape, dtype)
        target = buffer.reshape(buffer.size).view(np.uint8)
        for start, block in blocks:
            copy_used_pages(target[start : start + len(block)], block)
        return buffer

    @functools.cached_property
    def _held(self) -> HeldFile:
        return HeldFile(self._stream)

    def _skipped(self, shape: Shape, dtype: DType) -> FileRows:
        """A buffer that has been checked, and is read again when it is needed."""
        rows = FileRows(self._held, self._stream.tell(), shape, dtype)
        collections.deque(self._blocks(math.prod(shape) * dtype.itemsize), maxlen=0)
        return rows

    def _array(self, stype: str, dtype_name: str, sizes: list[int], stored: int) -> Tensor:
        shape, dtype = as_shape(sizes), as_dtype(dtype_name)
        if stype == DENSE:
            if is_worth_leaving(self._stream, shape, dtype, True, True):
                return streamed(spec_of(shape, dtype, stype, cpu()), self._skipped(shape, dtype))
            return adopt(self._buffer(shape, dtype), cpu())
        if not shape or stype not in (CSR, ROW_SPARSE):
            raise ValueError(f"it holds a {stype} array of shape {shape}")
        entries = as_shape(stored)
        if len(entries) != 1:
            raise ValueError(f"one of its arrays has {stored} entries")
        if stype == CSR:
            indptr, indices = self._buffer((shape[0] + 1,), INT64), self._buffer(entries, INT64)
            return from_compressed(self._buffer(entries, dtype), indices, indptr, shape, cpu(), dtype)
        values_shape = entries + shape[1:]
        if is_worth_leaving(self._stream, values_shape, dtype, True, entries == shape[:1]):
            source = sparse_rows(self._skipped(entries, INT64), self._skipped(values_shape, dtype), shape[0])
            if source is None:
                raise ValueError(_BAD_ROWS)
            return streamed(spec_of(shape, dtype, stype, cpu()), source)
        rows, values = self._buffer(entries, INT64), self._buffer(values_shape, dtype)
        if len(rows) and not (rows[0] >= 0 and rows[-1] < shape[0] and (rows[1:] > rows[:-1]).all()):
            raise ValueError(_BAD_ROWS)
        return adopt(storage.RowSparse(values, rows, shape), cpu())


def from_bytes(data: bytes, name: str) -> Any:
    """Undoes `to_bytes`. `name` is what errors call the data."""
    return Reader(io.BytesIO(data), name).read()


def read_file(path: FilePath) -> Any:
    """The tree in a file."""
    finish_killed_save(path)
    with open(path, "rb") as file:
        return Reader(file, os.fspath(path)).read()


def check_saved_together(states: FilePath, params: FilePath) -> None:
    """Refuse optimizer state that a checkpoint saved beside other weights than those now in `params`."""
    with open(states, "rb") as file:
        checksum = Reader(file, os.fspath(states)).params_checksum()
    if checksum is not None and checksum != checksum_of(params):
        raise FormatError(
            f"the optimizer state in {os.fspath(states)} does not match {os.fspath(params)}, which has been saved "
            "again or changed without it; load the weights alone, and then the state if you still want it"
        )
