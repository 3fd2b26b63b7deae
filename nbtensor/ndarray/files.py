"""MXNet's array container: `.params` files, and whatever `nd.save` wrote. docs/formats.md has the layout."""

import functools
import io
import itertools
import math
import os
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from nbtensor.core.arguments import BOOL, FLOAT32, INT64, MAX_RANK, DType, Shape
from nbtensor.core.array import adopt
from nbtensor.core.context import Context, backend_of, cpu, gpu, num_gpus
from nbtensor.core.errors import FormatError, InvalidArgument, OutOfRange, WrongType
from nbtensor.core.files import FilePath, atomic_write, finish_killed_save, save_together
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, Spec, spec_of
from nbtensor.core.storage import snapshot, values_of
from nbtensor.ndarray.canonical import as_indices, from_compressed, from_rows
from nbtensor.ndarray.dense_array import RECORD_READER, NDArray
from nbtensor.ndarray.file_kinds import ARRAYS_START, ZIP_STARTS, known_kind
from nbtensor.ndarray.file_rows import Bfloat16FileRows, FileRows, HeldFile, is_worth_leaving, sparse_rows
from nbtensor.ndarray.streamed import full_source_of, row_number_blocks, row_spans, streamed, write_once
from nbtensor_ops import cpu as host
from nbtensor_ops.backend import HostArray
from nbtensor_ops.dtypes import is_bfloat16

_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA

# The position of each is its code in a file.
_STYPES = (DENSE, ROW_SPARSE, CSR)
_DTYPES = tuple(map(np.dtype, ("f4", "f8", "f2", "u1", "i4", "i1", "i8", "?", "i2", "u2", "u4", "u8")))
_BFLOAT16 = len(_DTYPES)
_LOADED_AS = (*_DTYPES, FLOAT32)

_INDEX_FIELDS = {DENSE: (), ROW_SPARSE: ("indices",), CSR: ("indptr", "indices")}
_SMALLEST_RECORD = 20


def save(fname: FilePath, data: NDArray | Sequence[NDArray] | Mapping[str, NDArray]) -> None:
    """Write an array, a list of arrays or a dict of them, in MXNet's format.

    An existing file is replaced only once the new one is complete.
    """
    names, arrays = _names_and_arrays(data)
    write_once(arrays, fname, lambda: _write_container(fname, names, arrays))


def save_on_one_rank(path: FilePath, write: Callable[[], None], store: Any, arrays: Iterable[NDArray] = ()) -> None:
    """`save_together`. If the `store` or the `arrays` are distributed, one rank writes all the files, led by `path`."""
    save_all, world = functools.partial(save_together, write), getattr(store, "_world", None)
    if world is None:
        write_once(arrays, path, save_all)
    else:
        world.write_once(path, save_all)


def _write_container(fname: FilePath, names: list[bytes], arrays: list[NDArray]) -> None:
    version = _V3 if any(array.ndim == 0 for array in arrays) else _V2  # V2 cannot hold a scalar
    with atomic_write(fname) as file:
        file.write(ARRAYS_START + struct.pack("<2Q", 0, len(arrays)))
        for array in arrays:
            _write_record(file, array, version if array.stype == DENSE else _V2)
        file.write(struct.pack("<Q", len(names)))
        file.writelines(struct.pack("<Q", len(name)) + name for name in names)


def _names_and_arrays(data: Any) -> tuple[list[bytes], list[NDArray]]:
    if isinstance(data, NDArray):
        return [], [data]
    if not isinstance(data, Mapping | list | tuple):
        raise WrongType(f"save takes an NDArray, or a list or dict of them, not a {type(data).__name__}")
    items = dict(data) if isinstance(data, Mapping) else dict(enumerate(data))
    for key, value in items.items():
        if not isinstance(value, NDArray):
            raise WrongType(f"only NDArrays can be saved, but item {key!r} is a {type(value).__name__}")
        if isinstance(data, Mapping) and not isinstance(key, str):
            raise WrongType(f"the names of saved arrays must be strings, not {key!r}")
    return [key.encode() for key in items if isinstance(key, str)], list(items.values())


def _packed_shape(shape: Shape) -> bytes:
    return struct.pack(f"<i{len(shape)}q", len(shape), *shape)


def _stored_bytes(shape: Shape, code: int) -> int:
    return math.prod(shape) * (2 if code == _BFLOAT16 else _DTYPES[code].itemsize)


def _bytes_of(buffer: HostArray) -> Any:
    return buffer.reshape(-1).view(np.uint8)


def _write_record(file: BinaryIO, array: NDArray, version: int) -> None:
    source, backend = full_source_of(array), backend_of(array.ctx)
    # The shape and the blocks of the values, then of each buffer of indices.
    parts: list[tuple[Shape, Iterable[HostArray]]]
    if source is None:
        data = snapshot(array._data)
        buffers = [values_of(data), *[getattr(data, field) for field in _INDEX_FIELDS[array.stype]]]
        parts = [(buffer.shape, map(backend.to_host, [buffer])) for buffer in buffers]
    else:
        parts = [(array.shape, itertools.starmap(source.block, row_spans(array.shape)))]
        parts += [(array.shape[:1], row_number_blocks(len(array))) for _ in _INDEX_FIELDS[array.stype]]
    file.write(struct.pack("<Ii", version, _STYPES.index(array.stype)))
    if parts[1:]:
        file.write(_packed_shape(parts[0][0]))
    file.write(_packed_shape(array.shape))
    code = _BFLOAT16 if is_bfloat16(array._spec.dtype) else _DTYPES.index(array._spec.dtype)
    file.write(struct.pack("<3i", array.ctx.device_typeid, array.ctx.device_id, code))
    for shape, _ in parts[1:]:
        file.write(struct.pack("<i", _DTYPES.index(INT64)) + _packed_shape(shape))
    for _, blocks in parts:
        for block in blocks:
            file.write(_bytes_of(block))


def load(fname: FilePath) -> Any:
    """Read a list or a dict of arrays that `save`, or any version of MXNet, wrote.

    Arrays go to the GPU that they were saved from if this machine has it, else to the CPU. bfloat16 becomes float32.
    A damaged file raises an error that names it and the cause.
    """
    return read_file(fname, is_for_refill=False)


def read_file(fname: FilePath, is_for_refill: bool) -> Any:
    """`load`. For a refill, the whole file is checked, but large arrays stay in it until they are written somewhere."""
    name = os.fsdecode(fname)
    finish_killed_save(name)
    with open(fname, "rb") as file:
        # A pipe has no size to check the file's claims against until it has been read.
        return _Reader(file if file.seekable() else io.BytesIO(file.read()), name, is_for_refill).container()


def load_frombuffer(buf: bytes | bytearray | memoryview) -> Any:
    """Like `load`, from the contents of a file."""
    if not isinstance(buf, bytes | bytearray | memoryview):
        raise WrongType(f"buf must be bytes, not a {type(buf).__name__}")
    return _Reader(io.BytesIO(buf), "the buffer").container()


def _read_record(record: bytes) -> NDArray:
    return _Reader(io.BytesIO(record), "the pickled array").record()


RECORD_READER.append(_read_record)


class _Reader:
    """Reads a container, and checks each size against the bytes that are left before it allocates."""

    def __init__(self, file: Any, name: str, is_for_refill: bool = False) -> None:
        self.file, self.name, self.is_for_refill = file, name, is_for_refill
        self.left = file.seek(0, os.SEEK_END)
        self.place = "the header"
        file.seek(0)

    def corrupt(self, cause: str) -> FormatError:
        return FormatError(f"{self.name} is truncated or corrupt: in {self.place}, {cause}")

    def claim(self, size: int) -> None:
        if size > self.left:
            raise self.corrupt(f"{size} more bytes are needed, but {self.left} are left")
        self.left -= size

    def fill(self, target: Any) -> Any:
        if self.file.readinto(target) != len(target):
            raise self.corrupt("the file shrank while it was being read")
        return target

    def raw(self, size: int) -> bytearray:
        self.claim(size)
        return self.fill(bytearray(size))

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.raw(struct.calcsize(f"<{layout}")))

    def number(self, layout: str) -> int:
        return self.numbers(layout)[0]

    def container(self) -> Any:
        start = bytes(self.raw(min(8, self.left)))
        if start.startswith(ZIP_STARTS):
            from nbtensor.ndarray.zip_files import ZipReader  # zipfile is slow to import

            return ZipReader(self.file, self.name, self.is_for_refill).arrays()
        if start != ARRAYS_START:
            cause = known_kind(start) or f"it starts with {start!r}"
            raise FormatError(f"{self.name} is not in MXNet's array format: {cause}")
        _, count = self.numbers("2Q")
        if count * _SMALLEST_RECORD > self.left:
            raise self.corrupt(f"{count} arrays are announced, but only {self.left} bytes follow")
        arrays = []
        for position in range(count):
            self.place = f"array {position + 1} of {count}"
            arrays.append(self.record())
        self.place = "the names"
        names = self.names(count)
        if self.left:
            raise self.corrupt(f"{self.left} bytes follow what should be the end of the file")
        return dict(zip(names, arrays, strict=True)) if names else arrays

    def names(self, arrays: int) -> dict[str, None]:
        count = self.number("Q")
        if count not in (0, arrays):
            raise self.corrupt(f"there are {count} names for {arrays} arrays")
        names: dict[str, None] = {}
        for position in range(count):
            try:
                name = self.raw(self.number("Q")).decode()
            except UnicodeDecodeError:
                raise self.corrupt(f"name {position + 1} is not UTF-8") from None
            if name in names:
                raise self.corrupt(f"{name!r} occurs twice")
            names[name] = None
        return names

    def shape(self, rank: int | None = None, size_layout: str = "q", may_be_scalar: bool = False) -> Shape:
        rank = self.number("i") if rank is None else rank
        if rank == (-1 if may_be_scalar else 0):
            raise self.corrupt("the record holds no array")
        if not 0 <= rank <= MAX_RANK:
            raise self.corrupt(f"the rank is {rank}, and the limit is {MAX_RANK}")
        shape = self.numbers(f"{rank}{size_layout}")
        if any(size < 0 for size in shape):
            raise self.corrupt(f"the shape {shape} has a negative size")
        return shape

    def context(self) -> Context:
        kind, device_id = self.numbers("2i")
        if kind not in Context.devstr2type.values():
            raise self.corrupt(f"the device type {kind} is unknown")
        return gpu(device_id) if kind == gpu().device_typeid and 0 <= device_id < num_gpus() else cpu()

    def dtype_code(self) -> int:
        code = self.number("i")
        if not 0 <= code <= _BFLOAT16:
            raise self.corrupt(f"the dtype code {code} is unknown")
        return code

    def elements(self, shape: Shape, dtype: DType) -> HostArray:
        self.claim(math.prod(shape) * dtype.itemsize)
        if math.prod(filter(None, shape)) >= 2**60:  # NumPy refuses these even with no elements
            raise self.corrupt(f"the shape {shape} is too large")
        buffer = host.empty(shape, dtype)
        self.fill(_bytes_of(buffer))
        return buffer

    def values(self, shape: Shape, code: int) -> HostArray:
        if code == _BFLOAT16:  # the upper half of a float32
            halves = self.elements(shape, np.dtype(np.uint16))
            return np.left_shift(halves, 16, out=host.empty(shape, np.dtype(np.uint32)), dtype=np.uint32).view(FLOAT32)
        values = self.elements(shape, _DTYPES[code])
        if values.dtype == BOOL and _bytes_of(values).max(initial=0) > 1:
            raise self.corrupt("a bool is neither 0 nor 1")
        return values

    def record(self) -> NDArray:
        version = self.number("I")
        if version in (_V2, _V3):
            stype = self.number("i")
            if not 0 <= stype < len(_STYPES):
                raise self.corrupt(f"the storage type {stype} is unknown")
            if _STYPES[stype] != DENSE:
                return self.sparse_record(_STYPES[stype])
        # The oldest layout has no version, and starts with the rank.
        shape = self.shape(may_be_scalar=version == _V3) if version in (_V1, _V2, _V3) else self.shape(version, "I")
        ctx, code = self.context(), self.dtype_code()
        if self.may_leave(shape, code, has_every_row=True):
            return streamed(spec_of(shape, _LOADED_AS[code], DENSE, ctx), self.skipped(shape, code))
        return adopt(self.values(shape, code), cpu()).as_in_context(ctx)

    def may_leave(self, shape: Shape, code: int, has_every_row: bool) -> bool:
        if _stored_bytes(shape, code) > self.left:
            return False
        return is_worth_leaving(self.file, shape, _LOADED_AS[code], self.is_for_refill, has_every_row)

    @functools.cached_property
    def held(self) -> HeldFile:
        return HeldFile(self.file)

    def skipped(self, shape: Shape, code: int) -> FileRows:
        place, size = (self.held, self.file.tell(), shape), _stored_bytes(shape, code)
        rows = Bfloat16FileRows(*place) if code == _BFLOAT16 else FileRows(*place, _DTYPES[code])
        self.claim(size)
        self.file.seek(size, os.SEEK_CUR)
        return rows

    def rows_left_in_file(self, spec: Spec, stored: Shape, code: int) -> NDArray | None:
        """A row_sparse array; or None, with nothing read, if its rows have to be sorted or refused."""
        position, left = self.file.tell(), self.left
        values = self.skipped(stored + spec.shape[1:], code)
        source = sparse_rows(self.skipped(stored, _DTYPES.index(INT64)), values, spec.shape[0])
        if source is not None:
            return streamed(spec, source)
        self.file.seek(position)
        self.left = left
        return None

    def index_header(self) -> tuple[Shape, DType]:
        code, shape = self.dtype_code(), self.shape()
        if code == _BFLOAT16 or _DTYPES[code].kind not in "iu" or len(shape) != 1:
            raise self.corrupt(f"indices must be a vector of integers, but have shape {shape} and dtype code {code}")
        return shape, _DTYPES[code]

    def sparse_record(self, stype: str) -> NDArray:
        self.shape()  # of the values: MXNet can write a stale one, so the indices give their number
        shape, ctx, code = self.shape(), self.context(), self.dtype_code()
        headers = [self.index_header() for _ in _INDEX_FIELDS[stype]]
        stored = headers[-1][0]
        has_plain_rows = stype == ROW_SPARSE and headers[0][1] == INT64
        if has_plain_rows and self.may_leave(stored + shape[1:], code, stored == shape[:1]):
            left = self.rows_left_in_file(spec_of(shape, _LOADED_AS[code], stype, ctx), stored, code)
            if left is not None:
                return left
        values = self.values(stored if stype == CSR else stored + shape[1:], code)
        buffers = [self.elements(*header) for header in headers]
        try:
            indices = [as_indices(buffer, "indices") for buffer in buffers]
            if stype == CSR:
                array = from_compressed(values, indices[1], indices[0], shape, cpu(), values.dtype, is_disposable=True)
            else:
                array = from_rows(values, indices[0], shape, cpu(), values.dtype, is_disposable=True)
        except (InvalidArgument, OutOfRange) as error:
            raise self.corrupt(str(error)) from None
        return array.as_in_context(ctx)
