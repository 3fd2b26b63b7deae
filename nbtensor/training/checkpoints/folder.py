"""A checkpoint's folder: its lock, its index and the row files that this lists. Replacing the index commits a save."""

import contextlib
import errno
import fcntl
import os
import re
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from nbtensor.core.errors import FormatError, MXNetError
from nbtensor.core.files import atomic_write
from nbtensor.optimizer import archive
from nbtensor.training.checkpoints.row_files import Layer, Listing, RowFile, stacked_blocks
from nbtensor.training.checkpoints.rows import Blocks, Extent

VERSION = 1
INDEX_NAME = "nbtensor-checkpoint"
_ROW_FILE = re.compile(r"nbtensor-[0-9a-f]{16}\.rows")


class DamagedCheckpoint(FormatError):
    """Some of a checkpoint's files are missing, or are not as they were written."""


class FolderLock:
    """As a `with` block, keeps other saves out of a folder; an exclusive one also keeps out loads."""

    _taken: weakref.WeakValueDictionary[tuple[int, int, int], "FolderLock"] = weakref.WeakValueDictionary()

    def __init__(self, folder: str, is_exclusive: bool) -> None:
        self._folder, self._kind = folder, fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH
        self._descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        self._key = threading.get_ident(), status.st_dev, status.st_ino

    def __enter__(self) -> None:
        if self._taken.setdefault(self._key, self) is not self:  # waiting would never end
            raise MXNetError(f"this call interrupted a save or load in {self._folder}, which must end first")
        with contextlib.suppress(OSError):  # not every file system has locks
            fcntl.flock(self._descriptor, self._kind)

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a forked child may have the descriptor too
        del self._taken[self._key]  # only now, or an interruption could leave this thread waiting for itself
        self._close()


@contextlib.contextmanager
def naming_damage(folder: str) -> Iterator[None]:
    """Turn what the `with` block raises on files that make no sense into a `DamagedCheckpoint`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise DamagedCheckpoint(f"the checkpoint in {folder} is damaged: {error}") from None


def new_row_file_name() -> str:
    """A name that no save has used."""
    return f"nbtensor-{os.urandom(8).hex()}.rows"


def _row_file_names(folder: str) -> set[str]:
    return set(filter(_ROW_FILE.fullmatch, os.listdir(folder)))


def _incomplete(folder: str, name: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"the checkpoint in {folder} is incomplete: its file {name} is missing")


def read_index(folder: str) -> dict[str, Any] | None:
    """The index, or None if the folder has no trace of a checkpoint. It is empty until the first save has ended."""
    try:
        with open(os.path.join(folder, INDEX_NAME), "rb") as file:
            data = file.read()
    except FileNotFoundError:
        if _row_file_names(folder):
            raise _incomplete(folder, INDEX_NAME) from None
        return None
    with naming_damage(folder):
        index = archive.from_bytes(data, INDEX_NAME)
        version = int(index.pop("checkpoint_version"))
    if version != VERSION:
        raise FormatError(
            f"the checkpoint in {folder} is from a newer nbtensor: it has format version {version}, and this one "
            f"reads version {VERSION}"
        )
    return index


def write_index(folder: str, index: dict[str, Any]) -> None:
    """Replace the index, whole or not at all."""
    with atomic_write(os.path.join(folder, INDEX_NAME)) as file:
        archive.write_tree(file, {"checkpoint_version": VERSION} | index)


def remove_unlisted(folder: str) -> None:
    """Remove the row files that the index does not list. Without a sound index, all of them stay."""
    with contextlib.suppress(OSError, FormatError):
        listed = {name for name, _, _ in (read_index(folder) or {}).get("files", ())}
        for name in _row_file_names(folder) - listed:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(folder, name))


class Checkpoint:
    """An open checkpoint. Its `fingerprint` differs after another save, and after any change to its files."""

    def __init__(self, folder: str, index: dict[str, Any]) -> None:
        self.folder = folder
        self.layers: dict[str, list[Layer]] = {}
        with naming_damage(folder):
            self.id, self.contents, self._names = index["id"], index["contents"], index["arrays"]
            self.files = [self._open(Listing(*listing)) for listing in index["files"]]
        self.fingerprint = self.id, [file.edition for file in self.files]

    def _open(self, listing: Listing) -> RowFile:
        if not _ROW_FILE.fullmatch(listing.name):
            raise ValueError(f"it lists the file {listing.name!r}")
        return RowFile(self.folder, listing)

    def find_layers(self, is_trusted: bool = False) -> None:
        """Fill `layers`. Unless the files are known to be sound, all their bytes are checked first."""
        with naming_damage(self.folder):
            self.layers = {name: [] for name in self._names}
            for file in self.files:
                if not is_trusted:
                    file.verify()
                for name, layer in file.layers().items():
                    if name in self.layers:
                        self.layers[name] = [layer] if layer.is_first else [*self.layers[name], layer]

    def check_extent(self, name: str, extent: Extent) -> None:
        """Raise unless the files have the array `name`, with this extent."""
        layers = self.layers.get(name)
        if not layers or not layers[0].is_first or layers[-1].extent != extent:
            raise ValueError(f"its files lack the array {name!r}")

    def blocks(self, name: str) -> Blocks:
        """The rows of an array."""
        layers = self.layers[name]
        return stacked_blocks(layers, layers[-1].extent)


def open_listed(folder: str, index: dict[str, Any]) -> Checkpoint:
    """The checkpoint that `index` describes. The caller has the folder's lock."""
    try:
        return Checkpoint(folder, index)
    except FileNotFoundError as error:
        raise _incomplete(folder, os.path.basename(error.filename)) from None


def open_checkpoint(folder: str) -> Checkpoint:
    """The checkpoint in `folder`, with every byte checked."""
    with FolderLock(folder, is_exclusive=False):
        index = read_index(folder)
        if not index:
            raise FileNotFoundError(errno.ENOENT, "No checkpoint has been saved in this folder", folder)
        checkpoint = open_listed(folder, index)
    checkpoint.find_layers()
    return checkpoint
