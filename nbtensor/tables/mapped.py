"""Dense arrays whose memory is a shared map of a file, and the unnamed files that hold their optimizer state."""

import errno
import math
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from nbtensor.core.arguments import DType, Shape
from nbtensor.core.array import Hollow, Tensor, adopt
from nbtensor.core.context import Context, cpu
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.files import FilePath
from nbtensor.core.spec import DENSE, Spec
from nbtensor.core.storage import Storage
from nbtensor.ndarray.streamed import RowSource, row_spans, source_of, streamed
from nbtensor_ops.backend import HostArray

# Linux cuts a request for pages down to the device's limit, which is usually no less than this.
_LARGEST_REQUEST = 1 << 17
_LARGEST_CACHED = 32 << 20


class Mapping(mmap.mmap):
    """A mapped file with the rows of one array from byte `start` on. `path` names the table that they belong to."""

    path: str
    start: int
    row_bytes: int

    def values(self, shape: Shape, dtype: DType) -> HostArray:
        """The rows as a NumPy array, which keeps the map alive."""
        self.row_bytes = math.prod(shape[1:]) * dtype.itemsize
        # Reading around each fault would fetch rows that nobody wants, into pages so large that writing one row
        # sends megabytes back to the disk.
        self.madvise(mmap.MADV_RANDOM)
        return np.ndarray(shape[0] * self.row_bytes, np.uint8, self, self.start).view(dtype).reshape(shape)

    def request_bytes(self, begin: int, end: int) -> None:
        """Have the system start to read these bytes of the file, without waiting for them."""
        for at in range(begin - begin % mmap.PAGESIZE, min(end, len(self)), _LARGEST_REQUEST):
            self.madvise(mmap.MADV_WILLNEED, at, min(end - at, _LARGEST_REQUEST))


# The maps that hold the optimizer state of the table at each path.
_states: dict[str, list[weakref.ref[Mapping]]] = {}


def state_mappings(path: str) -> list[Mapping]:
    """The live maps that `array_beside` has made for the table at `path`."""
    return [mapping for reference in _states.get(path, ()) if (mapping := reference()) is not None]


def mapping_under(values: object) -> Mapping | None:
    """The map in which a buffer lies, if it is in one."""
    while isinstance(values, np.ndarray):
        values = values.base
    return values if isinstance(values, Mapping) else None


def mapping_of(array: Tensor) -> Mapping | None:
    """The map that holds the values of `array`, if one does."""
    has_memory = array.stype == DENSE and not isinstance(array, Hollow) and source_of(array) is None
    return mapping_under(array._data) if has_memory else None


def requested(block: HostArray) -> HostArray:
    """A contiguous `block` that is about to be used. If it is mapped, its pages and as many after it are asked for."""
    if (mapping := mapping_under(block)) is not None:
        begin = block.ctypes.data - np.frombuffer(mapping, np.uint8, 1).ctypes.data
        mapping.request_bytes(begin, begin + 2 * block.nbytes)
    return block


def reserve(descriptor: int, size: int, path: str) -> None:
    """Give a file `size` bytes of the disk. Without them, a write through a map to a full disk kills the process."""
    disk, missing = os.fstatvfs(descriptor), size - 512 * os.fstat(descriptor).st_blocks
    try:
        if disk.f_blocks and missing > disk.f_bfree * disk.f_frsize:  # an attempt would first fill the disk
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
        else:
            os.ftruncate(descriptor, size)
    except OSError as error:
        problem = f"{error.strerror}: cannot reserve {size:,} bytes for a table or its optimizer state"
        raise OSError(error.errno, problem, path) from None


def _write_through(file: BinaryIO, blocks: Iterable[HostArray]) -> None:
    """Write `blocks` to the disk, and keep few of them cached: such pages are large, and so are their later writes."""
    settled = 0
    for block in blocks:
        file.write(block.reshape(-1).view(np.uint8).data)
        if file.tell() - settled >= _LARGEST_CACHED and hasattr(os, "posix_fadvise"):
            file.flush()
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            settled = file.tell()
    file.flush()


def array_beside(path: str, shape: Shape, dtype: DType, ctx: Context, blocks: Iterable[HostArray] = ()) -> Tensor:
    """`blocks` and then zeros, in the folder of the table at `path`. The file has no name, and goes with the array."""
    import tempfile  # slow to import

    size = math.prod(shape) * dtype.itemsize
    with tempfile.TemporaryFile(dir=os.path.dirname(path)) as file:
        reserve(file.fileno(), size, path)
        _write_through(file, blocks)
        mapping = Mapping(file.fileno(), size)
    mapping.path, mapping.start = path, 0
    _states[path] = [*map(weakref.ref, (*state_mappings(path), mapping))]
    return adopt(mapping.values(shape, dtype), ctx)


def zeros_beside(path: str, shape: Shape, dtype: DType, ctx: Context) -> Tensor:
    """An `array_beside` of zeros, for rows that will be written in any order."""
    # Reserved space would read as zeros too. But each row written there splits the file system's record of it, and a
    # file in a million pieces takes minutes to remove.
    blocks = (np.zeros((stop - start, *shape[1:]), dtype) for start, stop in row_spans(shape))
    return array_beside(path, shape, dtype, ctx, blocks)


def check_not_table(destination: FilePath, path: str | None) -> None:
    """Refuse to save over the table at `path`, whose later steps would go to a file that has lost its name."""
    if path is not None and os.path.realpath(os.fsdecode(destination)) == path:
        raise InvalidArgument(f"{os.fsdecode(destination)} is the file of a table in use; save to another name")


class MappedRows(RowSource):
    """The rows of a whole mapped array, for a reader that takes them in order."""

    def __init__(self, values: HostArray, mapping: Mapping) -> None:
        self._values, self._mapping = values, mapping

    def block(self, start: int, stop: int) -> HostArray:
        return requested(self._values[start:stop])

    def check_destination(self, path: FilePath) -> None:
        check_not_table(path, self._mapping.path)

    def storage(self, spec: Spec) -> Storage:
        return self._values if spec.stype == DENSE else super().storage(spec)


def read_in_order(array: Tensor) -> Tensor:
    """What to save in place of `array`. If it is mapped, that reads ahead, and does not wait for every page."""
    mapping = mapping_of(array)
    return array if mapping is None else streamed(array._spec, MappedRows(array._data, mapping))


def blocks_of(array: Tensor, dtype: DType) -> Iterator[tuple[slice, Any]]:
    """Each span of rows of a dense or streamed array, and their values on the host in `dtype`."""
    source = source_of(array := read_in_order(array))
    for start, stop in row_spans(array.shape):
        if source is None:
            rows = adopt(array._data[start:stop], array.ctx).as_in_context(cpu()).astype(dtype, copy=False)._data
        else:
            rows = source.converted_block(start, stop, dtype, cpu())
        yield slice(start, stop), rows


def copy_beside(path: str, array: Tensor, dtype: DType, ctx: Context) -> Tensor:
    """An `array_beside` with the values of a dense or streamed `array`."""
    return array_beside(path, array.shape, dtype, ctx, (rows for _, rows in blocks_of(array, dtype)))
