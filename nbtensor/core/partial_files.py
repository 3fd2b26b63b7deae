"""The hidden file in which a save is written, and the removal of those that killed saves left behind."""

import contextlib
import fcntl
import os
import re
import stat
import time
import zlib
from typing import BinaryIO

PARTIAL_NAME = re.compile(r"\.nbtensor-[0-9a-f-]+\.partial")
JOURNAL_NAME = ".nbtensor-renames"
# Some network file systems keep locks to one machine, so another machine's file must also have been idle this long.
_IDLE_SECONDS = 3600
_NAMES_LISTED_PER_SAVE = 1000
# How many saves pass before a crowded folder is listed again. Only the latest such folder is remembered.
_sweeps_to_skip: dict[str, int] = {}


def lock(file: BinaryIO) -> bool:
    """Wait to be the only holder of an open file, until it is closed. Says whether the file still has a name."""
    with contextlib.suppress(OSError):  # not every file system has locks
        fcntl.flock(file, fcntl.LOCK_EX)
    return os.fstat(file.fileno()).st_nlink > 0


def sync_folder(folder: str) -> None:
    """Put the folder's names on disk, where the system allows that."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _own_prefix() -> str:
    return f".nbtensor-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    mode = stat.S_IMODE(old.st_mode)
    if os.fstat(descriptor).st_gid != old.st_gid:
        mode &= ~0o070 | mode << 3  # a different group gets no more than everyone has
    with contextlib.suppress(PermissionError):  # FAT and some network shares have no modes
        os.fchmod(descriptor, mode)


class PartialFile:
    """The next contents of `path`. Its lock tells other processes that the writer is alive."""

    def __init__(self, path: str) -> None:
        self.path, self.target = path, os.path.realpath(path)  # a link keeps pointing at the new contents
        self.name = ""
        self.file: BinaryIO | None = None

    def create(self) -> BinaryIO:
        """Open the file, with the owner and permissions of the one that it will replace."""
        try:
            old = os.stat(self.target)
        except (FileNotFoundError, NotADirectoryError):
            old = None
        mode = 0o666 if old is None else 0o600
        while True:
            self.name = os.path.join(os.path.dirname(self.target), f"{_own_prefix()}{os.urandom(6).hex()}.partial")
            self.file = open(self.name, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
            if lock(self.file):
                break
            self.file.close()  # a sweep came between the creation and the lock
        if old is not None:
            _copy_access(old, self.file.fileno())
        return self.file

    def close(self) -> None:
        """Let go of the file, and leave it where it is."""
        if self.file is not None:
            with contextlib.suppress(OSError):  # a flush that has failed fails again
                self.file.close()

    def discard(self) -> None:
        """Remove the file, unless it has been renamed."""
        self.close()
        with contextlib.suppress(OSError):
            os.unlink(self.name)


def _remove_if_abandoned(path: str, is_from_here: bool) -> None:
    status = os.lstat(path)
    if not stat.S_ISREG(status.st_mode):
        return
    if not is_from_here and time.time() - status.st_mtime < _IDLE_SECONDS:
        return
    with open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if not os.path.exists(os.path.join(os.path.dirname(path), JOURNAL_NAME)):  # it may be due to be renamed
            os.unlink(path)


def sweep(folder: str) -> None:
    """Remove the partial files whose writers have died."""
    if skips := _sweeps_to_skip.get(folder):
        _sweeps_to_skip[folder] = skips - 1
        return
    try:
        names = os.listdir(folder)
    except OSError:
        return
    if len(names) >= _NAMES_LISTED_PER_SAVE:
        _sweeps_to_skip.clear()
        _sweeps_to_skip[folder] = len(names) // _NAMES_LISTED_PER_SAVE
    for name in filter(PARTIAL_NAME.fullmatch, names):
        with contextlib.suppress(OSError):
            _remove_if_abandoned(os.path.join(folder, name), name.startswith(_own_prefix()))
