import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbtensor.core.files import atomic_write, finish_killed_save, save_together
from nbtensor.core.journal import edition
from nbtensor.core.partial_files import JOURNAL_NAME, PartialFile


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path, failure):
    path = tmp_path / "model"
    path.write_bytes(b"old")
    with pytest.raises(type(failure)), atomic_write(path) as file:
        file.write(b"new")
        raise failure
    assert path.read_bytes() == b"old" and os.listdir(tmp_path) == ["model"]


def test_links_and_permissions_survive(tmp_path):
    path, link = tmp_path / "model", tmp_path / "latest"
    path.touch(0o600)
    link.symlink_to(path)
    with atomic_write(link) as file:
        file.write(b"new")
    assert link.is_symlink() and path.read_bytes() == b"new" and path.stat().st_mode & 0o777 == 0o600


def test_an_error_names_the_users_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent/model"), atomic_write(tmp_path / "absent" / "model"):
        pass


def test_a_save_removes_what_dead_writers_left_and_spares_a_live_one(tmp_path):
    dead = PartialFile(str(tmp_path / "epoch1"))
    dead.create().write(b"half")
    dead.close()
    foreign = [tmp_path / f".nbtensor-{digit * 12}.partial" for digit in "ab"]
    for path in foreign:
        path.touch()
    os.utime(foreign[0], (0, 0))
    with atomic_write(tmp_path / "slow") as slow:
        slow.write(b"slow")
        with atomic_write(tmp_path / "epoch2"):
            pass
        assert not os.path.exists(dead.name)
    assert (tmp_path / "slow").read_bytes() == b"slow"
    assert sorted(os.listdir(tmp_path)) == [foreign[1].name, "epoch2", "slow"]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666])
def test_the_new_file_has_the_old_access_from_its_first_byte(tmp_path, mode):
    path = tmp_path / "model"
    path.touch()
    path.chmod(mode)
    if os.geteuid() == 0:
        os.chown(path, 1234, 4321)
    old = path.stat()
    with atomic_write(path) as file:
        new = os.fstat(file.fileno())
    assert (new.st_mode, new.st_uid, new.st_gid) == (old.st_mode, old.st_uid, old.st_gid)


def write_all(paths, content):
    def write():
        for path in paths:
            with atomic_write(path) as file:
                file.write(content)

    save_together(write)


@pytest.mark.parametrize("count", [1, 2])
def test_the_folder_is_synced_after_the_last_rename(tmp_path, monkeypatch, count):
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", lambda *names: (replace(*names), events.clear()))
    write_all([tmp_path / name for name in "ab"[:count]], b"new")
    assert tmp_path.stat().st_ino in events


def test_links_pipes_and_the_longest_names_are_saved_together(tmp_path):
    (tmp_path / "disk").mkdir()
    link, pipe, longest = tmp_path / "link", tmp_path / "pipe", tmp_path / ("n" * 255)
    link.symlink_to(tmp_path / "disk" / "real")
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_all([link, pipe, longest], b"new")
        assert reader.read() == link.read_bytes() == longest.read_bytes() == b"new"
    assert link.is_symlink() and pipe.is_fifo() and len(list(tmp_path.rglob("*"))) == 5


def test_writers_that_race_leave_the_files_of_one(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: write_all(paths, b"%d" % number), range(40)))
    assert len({path.read_bytes() for path in paths}) == 1 and len(os.listdir(tmp_path)) == 3


def test_a_journal_is_not_replayed_over_files_that_have_changed_since(tmp_path, monkeypatch):
    paths = [tmp_path / name for name in "ab"]
    write_all(paths, b"old")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(os, "replace", lambda *_: 1 / 0)
        write_all(paths, b"new")
    for path in paths:
        path.write_bytes(b"restored from a backup")
    finish_killed_save(paths[0])
    assert {path.read_bytes() for path in paths} == {b"restored from a backup"}


def test_a_journal_reaches_no_file_outside_its_folder(tmp_path):
    folder, partial = tmp_path / "download", tmp_path / ".nbtensor-0.partial"
    folder.mkdir()
    partial.write_bytes(b"other")
    entry = ["../mine", partial.name, None, edition(partial)]
    (folder / JOURNAL_NAME).write_text(json.dumps({"version": 1, "renames": [entry]}))
    finish_killed_save(folder / "model")
    assert not (tmp_path / "mine").exists() and not os.listdir(folder)


def test_a_file_that_another_save_removes_meanwhile_is_not_taken_for_a_pipe(tmp_path, monkeypatch):
    path, look = tmp_path / "model", os.stat
    path.write_bytes(b"old")

    def look_and_remove(name, **options):
        status = look(name, **options)
        if name == path:
            path.unlink()
        return status

    monkeypatch.setattr(os, "stat", look_and_remove)
    with atomic_write(path) as file:
        assert file.name.endswith(".partial")
