import errno
import os

import pytest

from nbtensor.core.files import atomic_write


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
