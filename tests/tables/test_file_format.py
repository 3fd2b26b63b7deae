"""A table's file: its bytes, its creation, and the files that are refused."""

import errno
import os
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nbtensor as mx
from nbtensor import nd
from nbtensor.gluon import nn

SAMPLE = Path(__file__).parents[1] / "golden" / "table-1" / "weights.table"
VALUES = np.arange(15, dtype="float32").reshape(5, 3) / 4


def opened(path, init=None, shape=(5, 3), dtype="float32", **options):
    table = nn.Embedding(*shape, dtype=dtype, path=path)
    table.initialize(init, **options)
    return table


def in_child(action):
    """The exit code of a forked process, in which `action` may end it as abruptly as a kill does."""
    if (child := os.fork()) == 0:
        try:
            action()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_the_golden_file_opens_and_is_what_is_written_today(tmp_path):
    assert_array_equal(opened(shutil.copy(SAMPLE, tmp_path)).weight.data().asnumpy(), VALUES)
    opened(tmp_path / "new", mx.init.Constant(VALUES))
    assert (tmp_path / "new").read_bytes() == SAMPLE.read_bytes()


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8"])
def test_the_layout_is_the_documented_one(dtype, tmp_path):
    opened(tmp_path / "t", mx.init.Constant(4 * VALUES), dtype=dtype)
    fields = struct.pack("<QQ16sQ", 5, 3, dtype.encode(), 1)
    header = b"NBTTABLE" + struct.pack("<II", 1, zlib.crc32(fields)) + fields
    assert (tmp_path / "t").read_bytes() == header.ljust(4096, b"\0") + (4 * VALUES).astype(dtype).tobytes()


@pytest.mark.parametrize("force_reinit", [False, True])
@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda raw: raw[:-1], "cut short"),
        (lambda raw: raw[:20], "cut short"),
        (lambda raw: b"", "it is empty"),
        (lambda raw: raw + b"\n", "past its end"),
        (lambda raw: raw[:8] + b"\2" + raw[9:], "version 2"),
        (lambda raw: raw[:16] + b"\6" + raw[17:], "header is damaged"),
        (lambda raw: b"user,item\n1,2\n", "does not start as"),
        (lambda raw: b"\x93NUMPY" + raw, "NumPy"),
    ],
)
def test_a_damaged_or_foreign_file_is_named_and_left_alone(change, cause, force_reinit, tmp_path):
    (tmp_path / "t").write_bytes(raw := change(SAMPLE.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        opened(tmp_path / "t", force_reinit=force_reinit)
    with pytest.raises(ValueError, match=cause):
        nn.Embedding(5, 3, path=tmp_path / "t").weight.set_data(VALUES)
    assert (tmp_path / "t").read_bytes() == raw and os.listdir(tmp_path) == ["t"]


@pytest.mark.parametrize("options", [{"shape": (3, 5)}, {"dtype": "int32"}])
def test_another_shape_or_dtype_of_the_same_size_is_refused(options, tmp_path):
    path = shutil.copy(SAMPLE, tmp_path)
    with pytest.raises(ValueError, match=r"shape \(5, 3\) and dtype float32"):
        opened(path, force_reinit=True, **options)
    assert Path(path).read_bytes() == SAMPLE.read_bytes()


def test_paths_that_cannot_be_a_table(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(ValueError, match="not a regular file"):
            opened(path)
    with pytest.raises(FileNotFoundError, match="folder"):
        opened(tmp_path / "absent" / "t")
    with pytest.raises(TypeError, match="path"):
        opened(3)
    with pytest.raises(ValueError, match="path="):
        nd.load(SAMPLE)


def test_the_disk_is_reserved_or_the_table_refused(tmp_path):
    opened(tmp_path / "t", lambda name, array: None, (1000, 64))
    assert 512 * os.stat(tmp_path / "t").st_blocks >= 1000 * 64 * 4
    with pytest.raises(OSError, match="cannot reserve") as raised:
        opened(tmp_path / "huge", shape=(2**45, 64))
    assert raised.value.errno == errno.ENOSPC and os.listdir(tmp_path) == ["t"]


def test_a_kill_while_initializing_leaves_no_table(tmp_path):
    def die_half_way(name, array):
        array[:2] = 7
        os._exit(9)

    assert in_child(lambda: opened(tmp_path / "t", die_half_way)) == 9
    assert len(os.listdir(tmp_path)) == 1 and not (tmp_path / "t").exists()
    assert (opened(tmp_path / "t", "ones").weight.data().asnumpy() == 1).all() and os.listdir(tmp_path) == ["t"]


def test_of_two_that_create_a_file_at_once_both_get_the_first_one(tmp_path):
    late = opened(tmp_path / "t", lambda name, array: opened(tmp_path / "t", "ones"))
    assert (late.weight.data().asnumpy() == 1).all() and os.listdir(tmp_path) == ["t"]


def test_a_kill_while_overwriting_is_noticed_until_the_values_are_set_again(tmp_path, monkeypatch):
    path = shutil.copy(SAMPLE, tmp_path)

    def first_block_only(value, dtype):
        yield slice(0, 2), np.zeros((2, 3), dtype)
        os._exit(9)

    with monkeypatch.context() as patch:
        patch.setattr("nbtensor.gluon.file_parameter.blocks_of", first_block_only)
        assert in_child(lambda: opened(path).weight.set_data(VALUES)) == 9
    with pytest.raises(ValueError, match="partly overwritten"):
        opened(path)
    nn.Embedding(5, 3, path=path).weight.set_data(VALUES)
    assert Path(path).read_bytes() == SAMPLE.read_bytes()
