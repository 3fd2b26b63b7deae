"""The zip of `.npy` files in which MXNet 2.0 saves parameters. docs/formats.md has the layout."""

import functools
import math
import os
import struct
import tokenize
import zipfile
import zlib
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from nbtensor.core.arguments import FLOAT32, INT64, MAX_RANK, DType, Shape, as_dtype, as_shape
from nbtensor.core.array import Tensor, adopt
from nbtensor.core.context import cpu
from nbtensor.core.errors import FormatError, MXNetError
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, spec_of
from nbtensor.ndarray.canonical import as_indices, from_compressed, from_rows
from nbtensor.ndarray.file_rows import BLOCK_BYTES, FileRows, HeldFile, is_worth_leaving, sparse_rows
from nbtensor.ndarray.streamed import streamed
from nbtensor_ops import cpu as host
from nbtensor_ops.backend import HostArray

_MAX_EXPANSION, _ALWAYS_UNPACKED_BYTES = 100, 1 << 26
_BFLOAT16 = np.dtype([("bfloat16", "<u2")])
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_SPARSE_PARTS = {CSR: ("data", "indices", "indptr", "shape"), ROW_SPARSE: ("data", "indices", "shape")}
# What zipfile and NumPy raise for damaged input. RuntimeError includes our own errors.
_DAMAGE = (
    zipfile.BadZipFile, zlib.error, struct.error, tokenize.TokenError, EOFError, OSError, OverflowError, RuntimeError,
    SyntaxError, TypeError, ValueError,
)  # fmt: skip


class _Member(NamedTuple):
    """A `.npy` file, whose elements begin `start` bytes into it."""

    info: zipfile.ZipInfo
    start: int
    shape: Shape
    is_column_major: bool
    dtype: DType


def _fill(stream: IO[bytes], target: HostArray) -> None:
    for start in range(0, len(target), BLOCK_BYTES):
        part = target[start : start + BLOCK_BYTES]
        if len(block := stream.read(len(part))) < len(part):
            raise EOFError("the elements are cut short")
        part[:] = np.frombuffer(block, np.uint8)


class ZipReader:
    """Checks each size against the file before it allocates. For a refill, large arrays stay in the file."""

    def __init__(self, file: Any, name: str, is_for_refill: bool) -> None:
        self._file, self._name, self._is_for_refill = file, name, is_for_refill
        self._place = "the zip's directory"

    def arrays(self) -> dict[str, Tensor]:
        """Every array, by name."""
        try:
            with zipfile.ZipFile(self._file) as self._archive:
                return self._arrays(self._members())
        except FormatError:
            raise
        except _DAMAGE as error:
            raise FormatError(f"{self._name} is truncated or corrupt: in {self._place}, {error}") from None

    def _members(self) -> dict[str, _Member]:
        infos = [info for info in self._archive.infolist() if not info.filename.endswith("/")]
        size = self._file.seek(0, os.SEEK_END)
        for info in infos:
            if not info.filename.endswith(".npy"):
                raise FormatError(
                    f"{self._name} is not in MXNet's array format: it looks like a zip archive of other things, "
                    f"such as a PyTorch file, since it holds {info.filename!r}"
                )
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{info.filename!r} is compressed by another method than deflate")
        claimed = sum(x.file_size if x.compress_type == zipfile.ZIP_STORED else x.compress_size for x in infos)
        if claimed > size:
            raise ValueError(f"{claimed} bytes are announced, but the file has {size}")
        if (unpacked := sum(info.file_size for info in infos)) > max(_MAX_EXPANSION * size, _ALWAYS_UNPACKED_BYTES):
            raise FormatError(
                f"{self._name} would unpack to {unpacked} bytes, and the limit is {_MAX_EXPANSION} times its size; "
                "save it without compression"
            )
        members: dict[str, _Member] = {}
        for info in infos:
            self._place, name = repr(info.filename), info.filename.removesuffix(".npy")
            if name in members:
                raise ValueError("the name occurs twice")
            members[name] = self._member(info)
        return members

    def _member(self, info: zipfile.ZipInfo) -> _Member:
        with self._archive.open(info) as stream:
            if (version := npy.read_magic(stream)) not in _HEADER_READERS:
                raise ValueError(f"the .npy version {version} is unknown")
            shape, is_column_major, dtype = _HEADER_READERS[version](stream)
            start = stream.tell()
        if dtype.hasobject:
            raise ValueError("the elements are a pickle, which is never read because it can run code")
        if len(shape) > MAX_RANK or any(size < 0 for size in shape):
            raise ValueError(f"the shape {shape} has a negative size, or more than {MAX_RANK} axes")
        if (needed := math.prod(shape) * dtype.itemsize) != info.file_size - start:
            raise ValueError(f"the shape {shape} needs {needed} bytes, but there are {info.file_size - start}")
        return _Member(info, start, shape, is_column_major, dtype)

    def _arrays(self, members: dict[str, _Member]) -> dict[str, Tensor]:
        formats = {name.rpartition("/")[0]: x for name, x in members.items() if name.rpartition("/")[2] == "format"}
        sparse = {name for name, member in formats.items() if member.dtype.kind in "SU"}
        arrays: dict[str, Tensor] = {}
        for name, member in members.items():
            folder, slash, part = name.rpartition("/")
            is_part = folder in sparse and part in ("format", "_is_array", *_SPARSE_PARTS[CSR])  # SciPy adds the second
            if is_part and part != "format":
                continue
            key = folder if is_part else name
            self._place = repr(key)
            if key in arrays:
                raise ValueError("the name occurs twice")
            arrays[key] = self._sparse(members, folder + slash) if is_part else self._dense(member)
        return arrays

    def _elements(self, member: _Member) -> HostArray:
        flat = host.empty((member.info.file_size - member.start,), np.dtype(np.uint8))
        with self._archive.open(member.info) as stream:
            stream.read(member.start)
            _fill(stream, flat)
        return flat.view(member.dtype).reshape(member.shape, order="F" if member.is_column_major else "C")

    def _values(self, member: _Member) -> HostArray:
        if member.dtype == _BFLOAT16:  # the upper half of a float32
            return np.array(self._elements(member)["bfloat16"].astype(np.uint32) << 16, order="C").view(FLOAT32)
        try:
            dtype = as_dtype(member.dtype.newbyteorder("="))
        except MXNetError:
            raise FormatError(f"cannot load {self._name}: {self._place} has the dtype {member.dtype}") from None
        values = np.asarray(self._elements(member), dtype, order="C")
        if dtype.kind == "b" and values.view(np.uint8).max(initial=0) > 1:
            raise ValueError("a bool is neither 0 nor 1")
        return values

    @functools.cached_property
    def _held(self) -> HeldFile:
        return HeldFile(self._file)

    @staticmethod
    def _is_plain(member: _Member) -> bool:
        """Whether the file has the elements just as memory would."""
        is_usual = member.dtype.isnative and member.dtype.kind in "fiu" and member.dtype.itemsize <= 8
        return is_usual and member.info.compress_type == zipfile.ZIP_STORED and not member.is_column_major

    def _may_leave(self, member: _Member, has_every_row: bool) -> bool:
        return self._is_plain(member) and is_worth_leaving(
            self._file, member.shape, member.dtype, self._is_for_refill, has_every_row
        )

    def _left_in_file(self, member: _Member) -> FileRows:
        with self._archive.open(member.info) as stream:
            offset = self._file.tell()  # opening has read up to the end of the member's zip header
            size = sum(map(len, iter(lambda: stream.read(BLOCK_BYTES), b"")))  # which checks its checksum
        if size < member.info.file_size:
            raise EOFError("the elements are cut short")
        return FileRows(self._held, offset + member.start, member.shape, member.dtype)

    def _dense(self, member: _Member) -> Tensor:
        if self._may_leave(member, has_every_row=True):
            return streamed(spec_of(member.shape, as_dtype(member.dtype), DENSE, cpu()), self._left_in_file(member))
        return adopt(self._values(member), cpu())

    def _sparse(self, members: dict[str, _Member], prefix: str) -> Tensor:
        stype = str(self._elements(members[prefix + "format"]).astype(str).item())
        if stype not in _SPARSE_PARTS:
            raise FormatError(f"cannot load {self._name}: {self._place} has the sparse format {stype!r}")
        if missing := [part for part in _SPARSE_PARTS[stype] if prefix + part not in members]:
            raise ValueError(f"a {stype} array lacks its {missing[0]}")
        data, ids = members[prefix + "data"], members[prefix + "indices"]
        shape = as_shape(as_indices(self._values(members[prefix + "shape"]), "shape").tolist())
        has_plain_rows = stype == ROW_SPARSE and self._is_plain(ids) and ids.dtype == INT64 and len(ids.shape) == 1
        fits = bool(shape) and data.shape == ids.shape + shape[1:]
        if has_plain_rows and fits and self._may_leave(data, ids.shape == shape[:1]):
            source = sparse_rows(self._left_in_file(ids), self._left_in_file(data), shape[0])
            if source is not None:
                return streamed(spec_of(shape, as_dtype(data.dtype), stype, cpu()), source)
        values, indices = self._values(data), as_indices(self._values(ids), "indices")
        if stype == ROW_SPARSE:
            return from_rows(values, indices, shape, cpu(), values.dtype, is_disposable=True)
        indptr = as_indices(self._values(members[prefix + "indptr"]), "indptr")
        return from_compressed(values, indices, indptr, shape, cpu(), values.dtype, is_disposable=True)
