import os
import struct
import threading
import tracemalloc

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd
from nbtensor.core.errors import FormatError
from nbtensor_ops import cpu as host

V1, V2, V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
MATRIX = np.array([[0, 1.5, 0], [0, 0, 0], [2, 0, -3]], "f4")


def shape(*sizes):
    return struct.pack(f"<i{len(sizes)}q", len(sizes), *sizes)


def ints(*values):
    return struct.pack(f"<{len(values)}i", *values)


def longs(*values):
    return struct.pack(f"<{len(values)}q", *values)


def container(*records, names=()):
    tail = b"".join(longs(len(name)) + name for name in names)
    return longs(0x112, 0, len(records)) + b"".join(records) + longs(len(names)) + tail


def dense(sizes=(3, 3), elements=None, code=0, version=V2, device=(1, 0)):
    elements = MATRIX.tobytes() if elements is None else elements
    return struct.pack("<Ii", version, 0) + shape(*sizes) + ints(*device, code) + elements


def csr(values=(1.5, 2, -3), indptr=(0, 1, 1, 3), indices=(1, 0, 2), stated=3):
    head = struct.pack("<Ii", V2, 2) + shape(stated) + shape(3, 3) + ints(1, 0, 0)
    head += ints(6) + shape(len(indptr)) + ints(6) + shape(len(indices))
    return head + np.array(values, "f4").tobytes() + longs(*indptr, *indices)


def row_sparse(values=MATRIX[::2], indices=(0, 2)):
    head = struct.pack("<Ii", V2, 1) + shape(*values.shape) + shape(3, 3) + ints(1, 0, 0, 6) + shape(len(indices))
    return head + values.tobytes() + longs(*indices)


def test_bytes_follow_the_layout(tmp_path):
    matrix = nd.array(MATRIX)
    nd.save(tmp_path / "p", {"d": matrix, "é": matrix.tostype("csr"), "r": matrix.tostype("row_sparse")})
    assert (tmp_path / "p").read_bytes() == container(dense(), csr(), row_sparse(), names=[b"d", "é".encode(), b"r"])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "u1", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "?"])
def test_round_trip(tmp_path, dtype):
    values = np.abs(MATRIX).astype(dtype)
    arrays = [nd.array(values, dtype=dtype), nd.zeros((0, 2), dtype=dtype)]
    arrays += [nd.sparse.zeros(stype, (4, 2), dtype=dtype) for stype in ("csr", "row_sparse")]
    nd.save(tmp_path / "p", arrays)
    for loaded, array in zip(nd.load(tmp_path / "p"), arrays, strict=True):
        assert loaded.stype == array.stype
        np.testing.assert_array_equal(loaded.asnumpy(), array.asnumpy(), strict=True)


@pytest.mark.parametrize(
    "record",
    [
        dense(version=V3),
        dense(device=(2, 999)),
        struct.pack("<I", V1) + shape(3, 3) + ints(1, 0, 0) + MATRIX.tobytes(),
        ints(2, 3, 3, 1, 0, 0) + MATRIX.tobytes(),
        dense(elements=(MATRIX.view("u4") >> 16).astype("u2").tobytes(), code=12),
        csr(stated=0),
        csr((1.5, -1, 2, -2), (0, 1, 1, 4), (1, 2, 0, 2)),
        row_sparse(MATRIX[::-2], (2, 0)),
    ],
    ids=["v3", "absent gpu", "v1", "oldest", "bfloat16", "stale count", "unsorted and repeated", "unsorted rows"],
)
def test_other_writers(record):
    (array,) = nd.load_frombuffer(container(record))
    assert array.context == mx.cpu()
    np.testing.assert_array_equal(array.asnumpy(), MATRIX, strict=True)
    if array.stype != "default":
        assert array.indices.asnumpy().tolist() == ([1, 0, 2] if array.stype == "csr" else [0, 2])


def test_scalars_are_saved_as_v3(tmp_path):
    content = container(dense((), struct.pack("<f", 7), version=V3), dense(version=V3))
    arrays = nd.load_frombuffer(content)
    assert arrays[0].shape == () and arrays[0].asnumpy() == 7
    nd.save(tmp_path / "p", arrays)
    assert (tmp_path / "p").read_bytes() == content


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>", "web page"),
        (b"\x80\x04K\x01.", "pickle"),
        (longs(0x112, 0, 2**40), "arrays are announced"),
        (container(dense((2**40, 3))), "array 1 of 1, 13194139533312 more bytes"),
        (container(dense((0, 2**62, 2**62), b"")), "too large"),
        (container(dense((-3, -3))), "negative"),
        (container(dense((1,) * 33)), "rank is 33"),
        (container(dense(code=99)), "dtype code 99"),
        (container(dense((1,), b"\2", code=7)), "bool"),
        (container(dense(), bytes(40)), "array 2 of 2, the record holds no array"),
        (container(csr(indices=(1, 0, 3))), "column index 3"),
        (container(csr(indptr=(0, 2, 1, 3))), "indptr"),
        (container(row_sparse(indices=(0, -1))), "row index -1"),
        (container(dense(), dense(), names=[b"w"]), "1 names for 2"),
        (container(dense(), dense(), names=[b"w", b"w"]), "'w' occurs twice"),
        (container(dense(), names=[b"\xff"]), "UTF-8"),
        (container(dense()) + b"\0", "1 bytes follow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(tmp_path, content, cause):
    (tmp_path / "m.params").write_bytes(content)
    with pytest.raises(FormatError, match=rf"m\.params .*{cause}"):
        nd.load(tmp_path / "m.params")


def test_every_truncation_is_refused():
    content = container(dense(), csr(), row_sparse(), names=[b"a", b"b", b"c"])
    for size in range(len(content)):
        with pytest.raises(FormatError):
            nd.load_frombuffer(content[:size])


def test_failed_saves_keep_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    nd.save(tmp_path / "p", nd.array(MATRIX))
    for bad in ({"w": MATRIX}, {1: nd.ones(1)}, "text"):
        with pytest.raises(TypeError):
            nd.save(tmp_path / "p", bad)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        nd.save(tmp_path / "p", nd.ones(3))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [container(dense())]


@pytest.mark.parametrize("stype", ["default", "row_sparse", "csr"])
def test_tables_are_not_copied(tmp_path, monkeypatch, stype):
    table = nd.ones((1000, 1000)).tostype(stype)
    monkeypatch.setattr(host.memory.launcher, "empty", np.empty)  # tracemalloc does not see the pool
    tracemalloc.start()
    try:
        nd.save(tmp_path / "p", table)
        saving = tracemalloc.get_traced_memory()[1]
        nd.load(tmp_path / "p")
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    size = (tmp_path / "p").stat().st_size
    assert saving < 0.1 * size and 0.99 * size < loading < 1.2 * size


def test_a_pipe_can_be_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[container(csr())], daemon=True).start()
    np.testing.assert_array_equal(nd.load(tmp_path / "pipe")[0].asnumpy(), MATRIX)
