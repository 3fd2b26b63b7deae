"""Zips of `.npy` files, written here by NumPy and SciPy."""

import io
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from nbtensor import nd
from nbtensor.core.errors import FormatError
from nbtensor.ndarray.files import read_file
from nbtensor.ndarray.streamed import source_of

MATRIX = np.array([[0, 1.5, 0], [0, 0, 0], [2, 0, 3]], "f")
ROWS = {"t/format": b"row_sparse", "t/shape": [3, 3], "t/indices": [0, 2], "t/data": MATRIX[::2]}


def zipped(arrays, save=np.savez):
    stream = io.BytesIO()
    save(stream, **arrays)
    return stream.getvalue()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_dense_arrays_of_every_layout(save):
    arrays = {dtype: MATRIX.astype(dtype) for dtype in ("f2", "f4", ">f8", "i1", "i8", "?")}
    arrays |= {"a/format": np.asfortranarray(MATRIX), "scalar": np.float32(4), "empty": np.zeros((0, 2))}
    halves = (MATRIX.view("u4") >> 16).astype("u2").view([("bfloat16", "<u2")])
    loaded = nd.load_frombuffer(zipped(arrays | {"bfloat16": halves}, save))
    assert list(loaded) == [*arrays, "bfloat16"]
    for name, array in (arrays | {"bfloat16": MATRIX}).items():
        assert_array_equal(loaded[name].asnumpy(), array.astype(array.dtype.newbyteorder("=")), strict=True)


def test_sparse_arrays(tmp_path):
    sparse.save_npz(tmp_path / "m.npz", sparse.csr_array(MATRIX))
    with np.load(tmp_path / "m.npz") as parts:
        loaded = nd.load_frombuffer(zipped(ROWS | {f"arg:m/{name}": part for name, part in parts.items()}))
    assert {name: array.stype for name, array in loaded.items()} == {"t": "row_sparse", "arg:m": "csr"}
    for array in [*loaded.values(), nd.load(tmp_path / "m.npz")[""]]:
        assert_array_equal(array.asnumpy(), MATRIX, strict=True)


def test_large_arrays_stay_in_the_file_for_a_refill(tmp_path):
    table = np.random.RandomState(0).rand(20_000, 2).astype("f")
    rows = ROWS | {"t/shape": table.shape, "t/indices": np.arange(0, 20_000, 2), "t/data": table[::2]}
    (tmp_path / "p").write_bytes(zipped(rows | {"dense": table}))
    loaded = read_file(tmp_path / "p", is_for_refill=True)
    assert all(map(source_of, loaded.values()))
    assert_array_equal(loaded["dense"].asnumpy(), table)
    table[1::2] = 0
    assert_array_equal(loaded["t"].asnumpy(), table)


def archive_of(name, content):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return stream.getvalue()


def header(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: zipped({"a": np.array([print])}), "pickle"),
        (lambda: zipped({"a": np.array(["text"])}), "dtype"),
        (lambda: zipped({"a": np.array([2], "u1").view("?")}), "bool"),
        (lambda: zipped(ROWS | {"t/indices": [0, 3]}), "out of range"),
        (lambda: zipped(ROWS | {"t/format": "csr"}), "lacks its indptr"),
        (lambda: zipped(ROWS | {"t/format": "coo"}), "coo"),
        (lambda: zipped(ROWS | {"t": MATRIX}), "twice"),
        (lambda: archive_of("archive/data.pkl", b""), "PyTorch"),
        (lambda: archive_of("a.npy", header((2**40,))), "needs 4398046511104 bytes"),
        (lambda: archive_of("a.npy", header((17 << 20,)) + bytes(68 << 20)), "without compression"),
    ],
)
def test_what_cannot_be_read_is_named(content, cause):
    with pytest.raises(FormatError, match=cause):
        nd.load_frombuffer(content())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_is_refused_or_harmless(save):
    good, random = zipped(ROWS, save), np.random.RandomState(0)
    for position in range(len(good)):
        with pytest.raises(FormatError):
            nd.load_frombuffer(good[:position])
        damaged = bytearray(good)
        damaged[position] ^= random.randint(1, 256)
        try:
            loaded = nd.load_frombuffer(damaged)
        except FormatError:
            continue
        assert_array_equal(loaded["t"].asnumpy(), MATRIX)
