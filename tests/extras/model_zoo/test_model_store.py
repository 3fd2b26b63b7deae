import hashlib
import warnings
from pathlib import Path

import pytest
from nbtensor.gluon.model_zoo import model_store

from archive_files import files_in, write_zip
from nbtensor.core.errors import FormatError

DIGEST = hashlib.sha1(b"good").hexdigest()
FILE = f"tiny-{DIGEST[:8]}.params"


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """Where a mirror on disk has the archive of the registered model "tiny"."""
    monkeypatch.setenv("MXNET_GLUON_REPO", (tmp_path / "mirror").as_uri())
    monkeypatch.setitem(model_store._model_sha1, "tiny", DIGEST)
    return tmp_path / "mirror" / "gluon" / "models" / f"tiny-{DIGEST[:8]}.zip"


def test_a_registered_model_is_fetched_once(archive, tmp_path):
    write_zip(archive, {FILE: b"good", "../other": b"unwanted"})
    root = tmp_path / "new" / "models"
    assert model_store.get_model_file("tiny", root) == str(root / FILE)
    archive.unlink()
    assert model_store.get_model_file("tiny", str(root)) == str(root / FILE)
    assert files_in(tmp_path) == {f"new/models/{FILE}": b"good"}


@pytest.mark.parametrize(
    ("members", "message"), [({FILE: b"evil"}, "SHA-1"), ({"x": b"good"}, "does not hold"), (None, "not a sound zip")]
)
def test_a_bad_download_leaves_nothing(archive, tmp_path, members, message):
    write_zip(archive, members or {})
    if members is None:
        archive.write_bytes(b"<html>")
    with pytest.raises(FormatError, match=f"{archive.name}.*{message}"):
        model_store.get_model_file("tiny", tmp_path / "models")
    assert not list((tmp_path / "models").iterdir())


def test_a_file_with_another_digest_is_refused_and_kept(archive, tmp_path):
    write_zip(archive, {FILE: b"good"})
    (tmp_path / FILE).write_bytes(b"tuned")
    with pytest.raises(FormatError, match="move it away"):
        model_store.get_model_file("tiny", tmp_path)
    assert (tmp_path / FILE).read_bytes() == b"tuned"


def test_which_local_file_serves(tmp_path, monkeypatch):
    monkeypatch.setitem(model_store._VISION_HASHES, "vgg11", DIGEST[:8])

    def chosen_after_adding(name):
        (tmp_path / name).write_bytes(b"good" if DIGEST[:8] in name else b"other")
        return Path(model_store.get_model_file("vgg11", tmp_path)).name

    with pytest.raises(FileNotFoundError, match=f"{tmp_path} has no parameters for vgg11"):
        chosen_after_adding("vgg11_bn-ee79a809.params")
    with pytest.warns(UserWarning, match="not the file that MXNet published"):
        assert chosen_after_adding("vgg11-00000000.params") == "vgg11-00000000.params"
    with pytest.raises(FileNotFoundError, match="which are other weights"):
        chosen_after_adding("vgg11-11111111.params")
    with warnings.catch_warnings(action="error"):
        for name in ("vgg11.params", f"vgg11-{DIGEST[:8]}.params"):
            assert chosen_after_adding(name) == name


def test_purge_keeps_the_users_own_files(tmp_path):
    own = {"vgg11.params", "model-0001.params", "notes.txt"}
    for name in (*own, FILE):
        (tmp_path / name).touch()
    model_store.purge(tmp_path)
    model_store.purge(tmp_path / "absent")
    assert files_in(tmp_path).keys() == own
