"""Opening and unpacking downloaded archives."""

import contextlib
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import PureWindowsPath

from nbtensor.core.errors import FormatError
from nbtensor.core.files import FilePath


@contextlib.contextmanager
def opened_zip(path: FilePath, source: str | None = None) -> Iterator[zipfile.ZipFile]:
    """A zip archive. Damage that shows in the `with` block is a FormatError, which names `source` or else `path`."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise FormatError(f"{source or path} is not a sound zip archive: {error}") from None


def unpack_zip(path: FilePath, folder: FilePath) -> None:
    """Add to `folder` the archive's files that it lacks. A damaged archive, or one that leads outside, adds none."""
    with opened_zip(path) as archive:
        for name in archive.namelist():
            if (member := PureWindowsPath(name)).anchor or ".." in member.parts:  # which knows both separators
                raise FormatError(f"{path} holds {name!r}, which would lie outside the folder")
        absent = [name for name in archive.namelist() if not os.path.lexists(os.path.join(folder, name))]
        if not absent:
            return
        with tempfile.TemporaryDirectory(prefix=".nbtensor-", dir=folder or os.curdir) as scratch:
            for name, unpacked in {name: archive.extract(name, scratch) for name in absent}.items():
                target = os.path.join(folder, name)
                os.makedirs(os.path.dirname(target) or os.curdir, exist_ok=True)
                if not name.endswith("/"):
                    shutil.move(unpacked, target)
