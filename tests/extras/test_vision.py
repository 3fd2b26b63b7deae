import functools
import gzip
import hashlib
import http.server
import io
import tarfile
import threading

import cv2
import numpy as np
import pytest
from nbtensor.gluon.data.vision import transforms as T
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from image_files import idx_bytes, jpeg, picture, png, write_records
from nbtensor import MXNetError, gluon, nd
from nbtensor.core.errors import FormatError
from nbtensor.gluon.data import vision

PIXELS = picture()
SOURCE = nd.array(PIXELS, dtype="uint8")
DIGITS = np.arange(3 * 28 * 28).reshape(3, 28, 28) % 251
MNIST_FILES = {
    "t10k-images-idx3-ubyte.gz": gzip.compress(idx_bytes(DIGITS)),
    "t10k-labels-idx1-ubyte.gz": gzip.compress(idx_bytes(np.array([7, 2, 1]))),
}
PHOTOS = np.stack([picture(32, 32, seed) for seed in range(2)])


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """No test may reach the real repository."""
    monkeypatch.setenv("MXNET_GLUON_REPO", (tmp_path / "mirror").as_uri())
    monkeypatch.setenv("MXNET_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("time.sleep", lambda _: None)
    return tmp_path / "mirror"


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def cifar(*labels):
    return np.column_stack([*labels, PHOTOS.transpose(0, 3, 1, 2).reshape(2, -1)]).astype("uint8").tobytes()


def test_mnist_is_read_from_its_folder_and_cannot_be_changed(tmp_path):
    write_files(tmp_path / "home/datasets/fashion-mnist", MNIST_FILES)
    dataset = vision.FashionMNIST(train=False)
    dataset[1][0][:] = 0
    assert (len(dataset), dataset[1][1], dataset[1][1].dtype) == (3, 2, np.int32)
    assert_array_equal(dataset[1][0].asnumpy(), DIGITS[1, ..., None].astype("uint8"), strict=True)
    assert dataset[:2][0].shape == (2, 28, 28, 1)
    write_files(tmp_path, {name[:-3]: gzip.decompress(data) for name, data in MNIST_FILES.items()})
    assert vision.MNIST(tmp_path, False, lambda image, label: label + 1)[0] == 8


def test_downloads_come_from_the_mirror_and_are_checked(tmp_path, mirror, monkeypatch):
    write_files(mirror / "gluon/dataset/mnist", MNIST_FILES)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=mirror)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("MXNET_GLUON_REPO", f"http://127.0.0.1:{server.server_port}")
        try:
            with pytest.raises(MXNetError, match=r"Put t10k-images.*gz and t10k-labels.*gz into .*own.*SHA-1"):
                vision.MNIST(tmp_path / "own", train=False)
            for name, data in MNIST_FILES.items():
                monkeypatch.setitem(vision.MNIST._digests, name, hashlib.sha1(data).hexdigest())
            assert len(vision.MNIST(tmp_path / "own", train=False)) == 3
        finally:
            server.shutdown()
    with pytest.raises(MXNetError, match=r"Put cifar-10-binary\.tar\.gz into .*cifar10"):
        monkeypatch.setenv("MXNET_GLUON_REPO", mirror.as_uri())
        vision.CIFAR10()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzip.compress(idx_bytes(DIGITS))[:-20], "cannot be decompressed"),
        (idx_bytes(DIGITS)[:-800], "ends in image 1 of 3"),
        (idx_bytes(DIGITS) + b"x", "1 bytes follow"),
        (idx_bytes(DIGITS[:2]), "has 2 images"),
        (b"<html>Not found</html>", "does not start like"),
    ],
    ids=range(5),
)
def test_damaged_mnist(tmp_path, data, cause):
    write_files(tmp_path, MNIST_FILES | {"t10k-images-idx3-ubyte.gz": data})
    with pytest.raises(FormatError, match=f"t10k-images-idx3-ubyte.gz .*{cause}"):
        vision.MNIST(tmp_path, train=False)


def test_cifar_is_unpacked_and_checked(tmp_path):
    write_files(tmp_path, {f"data_batch_{number}.bin": cifar([number, 0]) for number in range(1, 6)})
    assert [label for _, label in vision.CIFAR10(tmp_path)][::2] == [1, 2, 3, 4, 5]
    path = tmp_path / "cifar-100-binary.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        member, data = tarfile.TarInfo("cifar-100-binary/test.bin"), cifar([3, 4], [30, 40])
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    assert [vision.CIFAR100(tmp_path, fine, train=False)[1][1] for fine in (False, True)] == [4, 40]
    assert_array_equal(vision.CIFAR100(tmp_path, train=False)[1][0].asnumpy(), PHOTOS[1])
    with pytest.raises(FormatError, match=r"does not hold train\.bin"):
        vision.CIFAR100(tmp_path)
    (tmp_path / "test.bin").unlink()
    whole = path.read_bytes()
    for damaged in (whole[:3000], whole[:3000] + bytes([whole[3000] ^ 1]) + whole[3001:]):
        path.write_bytes(damaged)
        with pytest.raises(FormatError, match=r"tar\.gz is truncated or corrupt"):
            vision.CIFAR100(tmp_path, train=False)
        assert not (tmp_path / "test.bin").exists()
    for data, cause in (cifar([1, 2])[:-1], " is truncated: it ends in record 1"), (cifar([1, 10]), ", record 1"):
        write_files(tmp_path, {"test_batch.bin": data})
        with pytest.raises(FormatError, match=f"test_batch.bin{cause}"):
            vision.CIFAR10(tmp_path, train=False)


def test_folders_are_classes(tmp_path):
    names = "zèbre/a.PNG", "cat/b.png", "cat/._b.png", ".checkpoints/c.png", "cat/notes.txt", "loose.png"
    write_files(tmp_path, dict.fromkeys(names, png(PIXELS)))
    with pytest.warns(UserWarning, match=r"notes\.txt \(2 in all\)"):
        dataset = vision.ImageFolderDataset(tmp_path)
    assert (dataset.synsets, [label for _, label in dataset]) == (["cat", "zèbre"], [0, 1])
    assert_array_equal(dataset[1][0].asnumpy(), PIXELS)


def test_a_damaged_image_names_its_record(tmp_path):
    path, _ = write_records(tmp_path, [PIXELS, jpeg(PIXELS)[:-30]], [[1, 2], 3])
    dataset = vision.ImageRecordDataset(path, flag=0, transform=lambda image, label: (image.shape, label.tolist()))
    assert dataset[0] == ((12, 16, 1), [1, 2])
    with pytest.raises(FormatError, match=r"données\.rec, record 101 at byte \d+: the image is truncated"):
        dataset[1]


def test_a_pipeline_runs_hybridizes_and_exports(tmp_path):
    steps = [T.CropResize(2, 0, 12, 8, (6, 4), 3), T.Cast("float64"), T.ToTensor(), T.Normalize((0.1, 0.2, 0.3), 0.5)]
    x, pipeline = SOURCE.astype("float32"), T.Compose([T.CenterCrop((16, 10)), *steps])
    wanted = (PIXELS[1:9, 2:14].reshape(4, 2, 6, 2, 3).mean((1, 3)) / 255 - [0.1, 0.2, 0.3]).transpose(2, 0, 1) / 0.5
    assert_allclose(pipeline(x).asnumpy(), wanted, atol=1e-6)
    pipeline.hybridize()
    assert_allclose(pipeline(x).asnumpy(), wanted, atol=1e-6)
    pipeline[1].export(str(tmp_path / "steps"))
    assert '"_image_to_tensor"' in (tmp_path / "steps-symbol.json").read_text()
    loaded = gluon.SymbolBlock.imports(str(tmp_path / "steps-symbol.json"), ["data"])
    assert_allclose(loaded(x[1:11]).asnumpy(), wanted, atol=1e-6)


@pytest.mark.parametrize(
    "block",
    [
        T.RandomFlipLeftRight(), T.RandomFlipTopBottom(), T.RandomBrightness(0.5), T.RandomContrast(0.5),
        T.RandomSaturation(0.5), T.RandomHue(0.2), T.RandomColorJitter(0.1, 0.2, 0.3, 0.1), T.RandomLighting(0.5),
    ],
    ids=lambda block: type(block).__name__,
)  # fmt: skip
def test_random_blocks_follow_the_seed_when_hybridized(block):
    runs = []
    for active in (False, True):
        block.hybridize(active)
        mx.random.seed(3)
        runs.append([block(SOURCE).asnumpy().astype(int) for _ in range(8)])
    assert_allclose(*runs, atol=1)
    assert np.ptp(runs[0], axis=0).max() > 5


def test_the_other_blocks():
    tensor = T.ToTensor()(SOURCE[:, :12])
    assert_allclose(T.Rotate(90)(tensor).asnumpy(), np.rot90(tensor.asnumpy(), 1, (1, 2)), atol=1e-6)
    assert_allclose(T.RandomRotation((90, 90.0001))(tensor).asnumpy(), T.Rotate(90)(tensor).asnumpy(), atol=1e-4)
    assert T.RandomRotation((1, 9), rotate_with_proba=0)(tensor) is tensor
    assert [T.RandomApply([T.Resize(6, True)], p)(SOURCE).shape for p in (0, 1)] == [(12, 16, 3), (6, 8, 3)]
    with pytest.raises(MXNetError, match="lower and a higher"):
        T.RandomRotation((9, 1))


def test_workers_resize_after_a_fork_and_do_not_repeat_each_other():
    large, threads = nd.array(picture(600, 800), dtype="uint8"), cv2.getNumThreads()
    mx.image.imresize(large, 900, 700, 2)  # starts OpenCV's threads
    for steps in ([T.Resize(700), T.RandomResizedCrop(4)], [T.CenterCrop(4), T.RandomLighting(0.5)]):
        dataset = gluon.data.SimpleDataset([large] * 6).transform(T.Compose(steps))
        assert len({batch.asnumpy().tobytes() for batch in gluon.data.DataLoader(dataset, 1, num_workers=2)}) == 6
    counts = gluon.data.SimpleDataset([0]).transform(lambda _: cv2.getNumThreads())
    assert [count.asscalar() for count in gluon.data.DataLoader(counts, 1, num_workers=1)] == [1]
    assert cv2.getNumThreads() == threads
