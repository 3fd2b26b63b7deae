"""Renaming several files as one, through a journal from which the next save or load finishes after a kill.

The old files go before any new one comes, so even a reader that knows no journal never sees old beside new.
"""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

from nbtensor.core.partial_files import JOURNAL_NAME, PARTIAL_NAME, PartialFile, lock, sync_folder

_VERSION = 1
_MAX_BYTES = 1 << 24

# The size of a file and the time of its last change, or None if it is absent.
Edition = list[int] | None


def edition(path: str | os.PathLike[str]) -> Edition:
    """What tells one save of a file from another."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return [status.st_size, status.st_mtime_ns]


class _Rename(NamedTuple):
    partial: str
    target: str
    old: Edition
    new: Edition

    @property
    def is_due(self) -> bool:
        return edition(self.partial) == self.new and edition(self.target) in (self.old, None)


def _renames(journal: BinaryIO, folder: str) -> list[_Rename]:
    """The journal's entries; none if it is incomplete, since nothing is renamed before it is whole."""
    renames = []
    journal.seek(0)
    try:
        content = json.loads(journal.read(_MAX_BYTES))
        for name, partial, old, new in content["renames"] if content["version"] == _VERSION else ():
            # A folder may have come from anyone, so its journal reaches only the folder's own files.
            if name != os.path.basename(name) or not PARTIAL_NAME.fullmatch(partial) or new is None:
                return []
            target = os.path.realpath(os.path.join(folder, name))
            renames.append(_Rename(os.path.join(os.path.dirname(target), partial), target, old, new))
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
    return renames


def _carry_out(journal: BinaryIO, folder: str) -> None:
    renames = _renames(journal, folder)
    due = [rename for rename in renames if rename.is_due]
    # Files that someone has changed since are left as they are.
    if due and all(rename in due or edition(rename.target) == rename.new for rename in renames):
        folders = {os.path.dirname(rename.target) for rename in due}
        for rename in due[1:]:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(rename.target)
        for place in folders:
            sync_folder(place)
        for rename in due:
            os.replace(rename.partial, rename.target)
        for place in folders:
            sync_folder(place)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(journal.name)


def _opener(name: str, flags: int) -> int:
    return os.open(name, flags | os.O_NOFOLLOW, 0o666)


def finish_renames(folder: str) -> None:
    """Wait for the renames that are under way in `folder`, or do those that a dead process has left."""
    path = os.path.join(folder, JOURNAL_NAME)
    if os.path.lexists(path):
        with contextlib.suppress(FileNotFoundError), open(path, "r+b", opener=_opener) as journal:
            if lock(journal):
                _carry_out(journal, folder)


def rename_together(files: Sequence[PartialFile], folder: str) -> None:
    """Put complete files, whose paths are all in `folder`, in their places. The first is never absent."""
    while True:
        with open(os.path.join(folder, JOURNAL_NAME), "a+b", buffering=0, opener=_opener) as journal:
            if not lock(journal):
                continue
            if os.fstat(journal.fileno()).st_size:
                _carry_out(journal, folder)
                continue
            entries = [
                [os.path.basename(x.path), os.path.basename(x.name), edition(x.target), edition(x.name)] for x in files
            ]
            content = json.dumps({"version": _VERSION, "renames": entries}).encode()
            while content:
                content = content[journal.write(content) :]
            os.fsync(journal.fileno())
            sync_folder(folder)
            _carry_out(journal, folder)
            return
