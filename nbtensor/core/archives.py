"""Opening and unpacking downloaded archives."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator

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
