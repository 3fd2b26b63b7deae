import hashlib
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from nbtensor import nd
from nbtensor.gluon import utils

X = np.arange(30.0).reshape(10, 3)


@pytest.mark.parametrize("stype", ["default", "csr"])
@pytest.mark.parametrize("parts,axis", [(1, 0), (4, 0), (2, 1), (4, -1)])
def test_split_data(parts, axis, stype):
    got = utils.split_data(nd.array(X).tostype(stype), parts, axis, even_split=False)
    for part, want in zip(got, np.array_split(X, parts, axis), strict=True):
        assert part.stype == stype
        assert_array_equal(part.asnumpy(), want)


def test_split_and_load():
    contexts = [mx.cpu(1), mx.cpu(2)]
    assert [part.ctx for part in utils.split_and_load(X, contexts)] == contexts
    with pytest.raises(ValueError, match="evenly"):
        utils.split_and_load(X[1:], contexts)


@pytest.mark.parametrize("dtype,unit", [("float16", 5000), ("float32", 1), ("float32", 1e25)])
def test_clipping_counts_each_array_once_and_does_not_overflow(dtype, unit):
    sparse = nd.array([[0, 0], [3 * unit, 4 * unit]], dtype=dtype).tostype("row_sparse")
    dense = nd.array([12 * unit], dtype=dtype)
    assert utils.clip_global_norm([sparse, dense, dense], 6.5) == pytest.approx(13 * unit, rel=1e-3)
    assert_allclose(sparse.data, [[1.5, 2]], rtol=1e-2)
    assert utils.clip_global_norm([dense], 100, check_isfinite=False).asscalar() == pytest.approx(6, rel=1e-2)
    assert_allclose(dense, [6], rtol=1e-2)


def test_clipping_warns_of_an_infinite_norm_and_changes_nothing():
    array = nd.array([np.inf, 1])
    with pytest.warns(UserWarning, match="nan or inf"):
        utils.clip_global_norm([array], 1)
    assert_array_equal(array, [np.inf, 1])


def test_download_checks_the_digest_and_keeps_what_it_has(tmp_path):
    source, folder, digest = tmp_path / "data.bin", tmp_path / "folder", hashlib.sha1(b"old").hexdigest()
    source.write_bytes(b"old")
    folder.mkdir()
    target = utils.download(source.as_uri(), folder, sha1_hash=digest)
    source.write_bytes(b"new")
    assert utils.download(source.as_uri(), folder) == target == str(folder / "data.bin")
    with pytest.raises(ValueError, match="SHA-1"):
        utils.download(source.as_uri(), folder, overwrite=True, sha1_hash=digest, retries=1)
    assert utils.check_sha1(target, digest) and os.listdir(folder) == ["data.bin"]


def test_replace_file_loses_nothing(tmp_path):
    new, old = tmp_path / "new", tmp_path / "old"
    new.write_text("new")
    old.write_text("old")
    with pytest.raises(FileNotFoundError):
        mx.gluon.utils.replace_file(new, tmp_path / "absent" / "old")
    mx.gluon.utils.replace_file(new, old)
    assert old.read_text() == "new" and not new.exists()


def test_a_hook_handle_of_ones_own():
    hooks, handle = {}, mx.gluon.utils.HookHandle()
    with handle:
        handle.attach(hooks, print)
        assert list(hooks.values()) == [print]
    assert not hooks


def test_small_helpers_agree_with_mxnet(monkeypatch):
    helpers = mx.gluon.utils
    assert [*map(helpers.shape_is_known, [None, (), (2, 0), (1, 2)])] == [False, False, False, True]
    assert helpers._indent("a\nb\n\nc", 2) == "a\n  b\n  \n  c"
    assert helpers._brief_print_list(range(10)) == "'0', '1', '2', ..., '6', '7', '8', '9'"
    for mirror in ("file:///mirror", "file:///mirror/"):
        monkeypatch.setenv("MXNET_GLUON_REPO", mirror)
        assert helpers._get_repo_file_url("a/b", "c") == "file:///mirror/a/b/c"
