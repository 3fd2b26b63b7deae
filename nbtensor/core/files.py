"""Writing files, alone or together, so that a failure never damages what was there."""

import contextlib
import contextvars
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

from nbtensor.core.errors import MXNetError
from nbtensor.core.journal import edition, finish_renames, rename_together
from nbtensor.core.partial_files import PartialFile, sweep, sync_folder

FilePath = str | os.PathLike[str]

_LARGEST_COMPARED = 1 << 24
_CHECKSUM_BLOCK = 1 << 20
# Inside `save_together`: the files that are complete, and wait for the rest.
_waiting: contextvars.ContextVar[list[PartialFile] | None] = contextvars.ContextVar("waiting", default=None)


def _folder_of(path: FilePath) -> str:
    return os.path.realpath(os.path.dirname(os.fsdecode(path)))


def _is_special(path: FilePath) -> bool:
    """Whether something other than a file is there. It looks once, since another save may remove the file meanwhile."""
    try:
        return not stat.S_ISREG(os.stat(path).st_mode)
    except (OSError, ValueError):
        return False


@contextlib.contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` only once the `with` block has finished and the data is on disk."""
    if _is_special(path):
        with open(path, "wb") as stream:  # a pipe or a device has nothing to lose, and must not be replaced
            yield stream
        return
    finish_killed_save(path)
    partial, waiting = PartialFile(os.fsdecode(path)), _waiting.get()
    try:
        file = partial.create()
        yield file
        file.flush()
        os.fsync(file.fileno())
        if waiting is None:
            _put_in_place([partial])
        else:
            waiting.append(partial)
    except OSError as error:
        if error.errno is None or error.filename not in (None, partial.name):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if partial not in (waiting or ()):
            partial.discard()


def _is_unchanged(file: PartialFile) -> bool:
    new, old = edition(file.name), edition(file.target)
    if new is None or old is None or new[0] != old[0] or new[0] > _LARGEST_COMPARED:
        return False
    with contextlib.suppress(OSError), open(file.name, "rb") as first, open(file.target, "rb") as second:
        return first.read() == second.read()
    return False


def _put_in_place(files: list[PartialFile]) -> None:
    changed = files[:1] + [file for file in files[1:] if not _is_unchanged(file)]
    if len(changed) > 1:
        rename_together(changed, _folder_of(files[0].path))
    for file in files:
        if len(changed) == 1 or file not in changed:
            os.replace(file.name, file.target)
    for folder in {os.path.dirname(file.target) for file in files}:
        sync_folder(folder)
        sweep(folder)


def is_saving_together() -> bool:
    """Whether this thread is inside `save_together`."""
    return _waiting.get() is not None


def save_together(write: Callable[[], object]) -> None:
    """Call `write`, and replace all the files of one folder that it saves through `atomic_write`, or none."""
    if is_saving_together():
        write()
        return
    files: list[PartialFile] = []
    context = contextvars.copy_context()  # unlike a `with`, its end cannot be interrupted
    context.run(_waiting.set, files)
    try:
        context.run(write)
        _put_in_place(files)
    finally:
        if files:
            finish_renames(_folder_of(files[0].path))  # once begun, they can only go forward
        for file in files:
            file.discard()


def withdraw(path: FilePath) -> None:
    """Inside `save_together`, drop what has been written for `path`."""
    files = _waiting.get() or []
    for file in [file for file in files if file.path == os.fsdecode(path)]:
        files.remove(file)
        file.discard()


def checksum_of(path: FilePath) -> int:
    """The CRC-32 of a file."""
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(_CHECKSUM_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum


def checksum_of_companion(suffix: str) -> int | None:
    """Inside `save_together`, the CRC-32 of the file that was written last, if its name ends in `suffix`."""
    files = _waiting.get()
    return checksum_of(files[-1].name) if files and files[-1].path.endswith(suffix) else None


def finish_killed_save(path: FilePath) -> None:
    """Before `path` is used, complete a save in its folder that was killed between its renames."""
    # In a folder that cannot be written, some of that save's files stay absent. No two are mismatched.
    with contextlib.suppress(OSError):
        finish_renames(_folder_of(path))


@contextlib.contextmanager
def read_together(*paths: FilePath) -> Iterator[None]:
    """Raise after the `with` block if one of the files was replaced during it."""
    finish_killed_save(paths[0])
    before = [edition(path) if os.path.isfile(path) else None for path in paths]
    yield
    for path, old in zip(paths, before, strict=True):
        if old is not None and edition(path) != old:
            raise MXNetError(f"{os.fsdecode(path)} was saved again while its checkpoint was being read; load it again")
