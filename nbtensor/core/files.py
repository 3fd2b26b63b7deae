"""Writing files so that a failure never damages what was there."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import BinaryIO

FilePath = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` only once the `with` block has finished and the data is on disk."""
    target = os.path.realpath(path)  # a link keeps pointing at the new contents
    if os.path.exists(target) and not os.path.isfile(target):
        with open(path, "wb") as stream:  # a pipe or a device has nothing to lose, and must not be replaced
            yield stream
        return
    partial = os.path.join(os.path.dirname(target), f".nbtensor-{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if os.path.exists(target):
            shutil.copymode(target, partial)
        os.replace(partial, target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, partial):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)
