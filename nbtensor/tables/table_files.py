"""Creating, opening and overwriting the file of a table, which one process at a time may write."""

import contextlib
import errno
import fcntl
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator

from nbtensor.core.arguments import DType, Shape
from nbtensor.core.array import Tensor, stamp_of, wrap
from nbtensor.core.derived import keep_nothing_of
from nbtensor.core.errors import MXNetError
from nbtensor.core.partial_files import PartialFile, sweep, sync_folder
from nbtensor.core.spec import Spec
from nbtensor.core.writes import last_write, watch_rows
from nbtensor.tables.file_format import HEADER_BYTES, Header, read_header
from nbtensor.tables.mapped import Mapping, mapping_of, reserve


class Claim:
    """This process's right to write a table, which lasts as long as the object."""

    def __init__(self, descriptor: int) -> None:
        self.release = weakref.finalize(self, os.close, descriptor)


class TableFile(Mapping):
    """The map of a table's file. All layers of a process that name the file share it."""

    header: Header
    status: os.stat_result
    # Why this process must not write the table, if it must not.
    refusal: str | None = None

    @property
    def identity(self) -> tuple[int, int]:
        """The device and the number of the file, which all its names share."""
        return self.status.st_dev, self.status.st_ino

    def check_writable(self, *_: object) -> None:
        """Raise if this process must not write the table."""
        if self.refusal is not None:
            raise MXNetError(f"cannot write to the table in {self.path}: {self.refusal}")

    def claim(self) -> Claim:
        """Become the table's only writer, or raise."""
        self.check_writable()
        if not (os.path.exists(self.path) and os.path.samestat(os.stat(self.path), self.status)):
            raise MXNetError(f"the file {self.path} was removed or replaced, so writes to its table would be lost")
        with _opening:
            return _claims.get(self.identity) or _claims.setdefault(self.identity, self._new_claim())

    def _new_claim(self) -> Claim:
        claim = Claim(descriptor := os.open(self.path, os.O_RDWR))
        try:
            if not _try_locking(descriptor):
                raise MXNetError(f"cannot write to the table in {self.path}: another process is training or loading it")
            if 512 * os.fstat(descriptor).st_blocks < len(self):  # a copy of the file may have holes
                reserve(descriptor, len(self), self.path)
        except BaseException:
            claim.release()
            raise
        return claim

    @property
    def is_whole(self) -> bool:
        """False from the start of an overwrite until its end."""
        packed = self.header._replace(is_whole=True).packed()
        return self[: len(packed)] == packed

    def mark(self, is_whole: bool) -> None:
        """Say on the disk whether the values are whole."""
        packed = self.header._replace(is_whole=is_whole).packed()
        self[: len(packed)] = packed
        self.flush(0, HEADER_BYTES)


def _try_locking(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # not every file system has locks
        return not isinstance(error, BlockingIOError)
    return True


# Every array that `open_table` has returned, by its id.
_arrays: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_claims: weakref.WeakValueDictionary[tuple[int, int], Claim] = weakref.WeakValueDictionary()
_opening = threading.RLock()


def file_of(array: Tensor) -> TableFile | None:
    """The file of the table that `array` is, or is a view of."""
    mapping = mapping_of(array)
    return mapping if isinstance(mapping, TableFile) else None


def _leave_claims_to_parent() -> None:
    """A forked child shares the parent's table and optimizer state, where it would get copies of other arrays."""
    _opening._at_fork_reinit()  # type: ignore[attr-defined]
    for array in [*_arrays.values()]:
        if (file := file_of(array)) is not None and file.identity in _claims:
            file.refusal, array._data.flags.writeable = "this process was forked from one that is training it", False
    while _claims:
        _claims.popitem()[1].release()


os.register_at_fork(after_in_child=_leave_claims_to_parent)


def check_file(path: str, shape: Shape, dtype: DType) -> Header | None:
    """The header of the file at `path`, or None if there is no file. Raises unless it holds such a table."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe would else wait for a writer
    except FileNotFoundError:
        return None
    try:
        return read_header(descriptor, path, shape, dtype)
    finally:
        os.close(descriptor)


def _mapped(path: str, descriptor: int, header: Header, spec: Spec, is_writable: bool) -> Tensor:
    file = TableFile(descriptor, header.file_size, access=mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ)
    file.path, file.start, file.header, file.status = path, HEADER_BYTES, header, os.fstat(descriptor)
    file.refusal = None if is_writable else "the file is read-only"
    array = wrap(file.values(spec.shape, spec.dtype), spec)
    keep_nothing_of(array)  # another process may write it
    watch_rows(array, file.check_writable)
    return array


def open_table(path: str, spec: Spec) -> Tensor:
    """An array on the file of a table, which may not be whole. It is read-only if the file is."""
    is_writable = os.access(path, os.W_OK) and bool(os.stat(path).st_mode & 0o222)  # the second binds root too
    with _opening, open(path, "r+b" if is_writable else "rb", buffering=0) as stream:
        header, status = read_header(stream.fileno(), path, spec.shape, spec.dtype), os.fstat(stream.fileno())
        for known in [*_arrays.values()]:
            file = file_of(known)
            is_same = file is not None and file.path == path and os.path.samestat(file.status, status)
            if is_same and (known._data.flags.writeable, known.shape, known._spec.dtype) == (is_writable, *header[:2]):
                array = wrap(known._data, spec, stamp_of(known))  # so that each layer notices the other's writes
                break
        else:
            array = _mapped(path, stream.fileno(), header, spec, is_writable)
        _arrays[id(array)] = array
    return array


@contextlib.contextmanager
def _alone_in(folder: str) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # not every file system has locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def create_table(path: str, spec: Spec, fill: Callable[[Tensor], object]) -> bool:
    """Make the file from zeros that `fill` writes to. It gets its name only once it is whole and on the disk.

    Returns False if another process has made the file meanwhile, and then leaves that one.
    """
    folder, header, partial = os.path.dirname(path), Header(spec.shape, spec.dtype), PartialFile(path)
    if not os.path.isdir(folder):
        raise FileNotFoundError(errno.ENOENT, "The folder for a table's file does not exist", path)
    sweep(folder)  # first, since what a killed process has left may take the room
    try:
        try:
            partial.create()
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        with open(partial.name, "r+b", buffering=0) as stream:
            reserve(stream.fileno(), header.file_size, path)
            stream.write(header.packed())
            fill(_mapped(path, stream.fileno(), header, spec, True))
            os.fsync(stream.fileno())
        with _alone_in(folder):
            if os.path.exists(path):
                return False
            os.rename(partial.name, path)
        sync_folder(folder)
    finally:
        partial.discard()
    return True


def overwrite_table(array: Tensor, fill: Callable[[Tensor], object]) -> None:
    """Have `fill` replace all the values in place. Should it stop half way, the file says that it is not whole."""
    file = file_of(array)
    assert file is not None
    _claim, was_whole, written_at = file.claim(), file.is_whole, last_write(array)
    file.mark(False)
    try:
        fill(array)
    except BaseException:
        if last_write(array) == written_at:
            file.mark(was_whole)
        raise
    file.flush()
    file.mark(True)
