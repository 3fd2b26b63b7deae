import bz2
import gzip
import struct

import numpy as np
import pytest

import nbtensor as mx
from archive_files import files_in, write_zip
from nbtensor import test_utils
from nbtensor.core.errors import FormatError

IMAGES = np.random.RandomState(0).randint(0, 256, (4, 28, 28)).astype(np.uint8)
MNIST = {
    f"{part}-{kind}-ubyte": struct.pack(f">{1 + x.ndim}I", 0x800 + x.ndim, *x.shape) + x.tobytes()
    for part, count in (("train", 4), ("t10k", 2))
    for kind, x in (("images-idx3", IMAGES[:count]), ("labels-idx1", np.arange(count, dtype=np.uint8)))
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A folder that stands for MXNet's server."""
    (tmp_path / "server").mkdir()
    monkeypatch.setattr(test_utils.fetching, "DATA_SERVER", f"{(tmp_path / 'server').as_uri()}/")
    return tmp_path / "server"


@pytest.fixture
def here(tmp_path, monkeypatch, server):
    """The current folder, which is empty."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "here"


def test_download_names_the_file_and_keeps_what_is_there(server, here):
    (source := server / "a.txt").write_bytes(b"1")
    url = source.as_uri()
    paths = [test_utils.download(url, *names) for names in ([], ["x/b"], [None, "y"], ["c", "z"])]
    assert paths == ["a.txt", "x/b", "y/a.txt", "z/c"]
    source.write_bytes(b"2")
    test_utils.download(url)
    test_utils.download(url, "x/b", overwrite=True)
    assert files_in(here) == dict.fromkeys(paths, b"1") | {"x/b": b"2"}


def test_a_zip_adds_only_what_is_absent(server, here):
    url = write_zip(server / "other.zip", {"top/": b"", "top/a": b"a", "top/deep/b": b"b", "empty/": b""})
    test_utils.get_zip_data("data", url, "kept.zip")
    (server / "other.zip").unlink()
    (here / "data/top/a").write_bytes(b"edited")
    (here / "data/top/deep/b").unlink()
    test_utils.get_zip_data("data", url, "kept.zip")
    assert files_in(here / "data/top") == {"a": b"edited", "deep/b": b"b"}
    assert {path.name for path in (here / "data").iterdir()} == {"top", "empty", "kept.zip"}


@pytest.mark.parametrize("name", ["../out", "a/../../out", "..\\out", "{here}/out"])
def test_a_zip_that_leads_outside_unpacks_nothing(server, here, name):
    url = write_zip(server / "a.zip", {"first": b"", name.format(here=here): b""})
    with pytest.raises(FormatError, match="outside the folder"):
        test_utils.get_zip_data("data", url, "a.zip")
    assert list(files_in(here)) == ["data/a.zip"]


def test_a_damaged_zip_unpacks_nothing(server, here):
    url = write_zip(archive := server / "a.zip", {"first": b"fine", "second": b"content"})
    archive.write_bytes(archive.read_bytes().replace(b"content", b"damaged"))
    with pytest.raises(FormatError, match=r"data/a\.zip .*second"):
        test_utils.get_zip_data("data", url, "a.zip")
    assert list(files_in(here)) == ["data/a.zip"]


def test_bz2(server, here):
    packed, url = bz2.compress(b"rows"), (server / "a.bz2").as_uri()
    for damaged in (packed[:-9], b"<html>"):
        (server / "a.bz2").write_bytes(damaged)
        with pytest.raises(FormatError, match=r"a\.bz2 is not a sound"):
            test_utils.get_bz2_data("data", "a", url, "a.bz2")
    assert not files_in(here)
    (server / "a.bz2").write_bytes(packed)
    test_utils.get_bz2_data("data", "a", url, "a.bz2")
    (here / "data/b.bz2").write_bytes(local := bz2.compress(b"local"))
    for name in "ab":
        test_utils.get_bz2_data("data", name, url, "b.bz2")
    assert files_in(here / "data") == {"a": b"rows", "b": b"local", "b.bz2": local}


def test_mnist(server, here):
    (folder := server / "data/mnist").mkdir(parents=True)
    for name, content in MNIST.items():
        (folder / f"{name}.gz").write_bytes(gzip.compress(content))
    mnist = test_utils.get_mnist()
    np.testing.assert_allclose(mnist["train_data"], IMAGES[:, None] / 255, rtol=1e-6)
    assert (mnist["test_data"].shape, mnist["test_data"].dtype) == ((2, 1, 28, 28), np.float32)
    assert mnist["train_label"].tolist() == [0, 1, 2, 3] and mnist["test_label"].dtype == np.int8
    name = "t10k-images-idx3-ubyte"
    for damaged in (gzip.compress(MNIST[name])[:-20], gzip.compress(MNIST[name][:-1]), b"<html>"):
        (here / f"{name}.gz").write_bytes(damaged)
        with pytest.raises(FormatError, match=name):
            test_utils.get_mnist()


@pytest.mark.parametrize(
    ("get", "archive", "files"),
    [
        (test_utils.get_mnist_ubyte, "mnist.zip", MNIST),
        (
            test_utils.get_cifar10,
            "cifar10.zip",
            {f"cifar/{x}.{y}": b"1" for x in ("train", "test") for y in ("rec", "lst")},
        ),
    ],
)
def test_unpacked_files_need_no_archive(server, here, get, archive, files):
    write_zip(server / "mxnet/data" / archive, files)
    get()
    (here / "data" / archive).unlink()
    get()
    assert files_in(here / "data") == files


@pytest.mark.parametrize("shape", [(784,), (1, 28, 28)])
def test_mnist_iterators(server, here, shape):
    write_zip(server / "mxnet/data/mnist.zip", MNIST)
    train, validation = test_utils.get_mnist_iterator(1, shape, num_parts=2, part_index=1)
    assert train.provide_data[0].shape == (1, *shape)
    assert [sorted(batch.label[0].asscalar() for batch in part) for part in (train, validation)] == [[2, 3], [1]]


def test_download_model(server, here):
    (folder := server / "models/imagenet/inception-bn").mkdir(parents=True)
    mx.model.save_checkpoint(folder / "Inception-BN", 126, -mx.sym.var("w"), {"w": mx.nd.ones(2)}, {})
    prefix, epoch = test_utils.download_model("imagenet1k-inception-bn", "m")
    assert prefix == "m/imagenet1k-inception-bn" and list(mx.model.load_checkpoint(prefix, epoch)[1]) == ["w"]
    urls = {
        "symbol": f"{folder.as_uri()}/Inception-BN-symbol.json",
        "params": f"{folder.as_uri()}/Inception-BN-0126.params",
    }
    assert list(mx.model.load_checkpoint(*test_utils.download_model("own", "m", {"own": urls}))[1]) == ["w"]
    with pytest.raises(ValueError, match="model_name"):
        test_utils.download_model("own")
