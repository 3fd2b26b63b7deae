"""Data sets whose examples are a uint8 image of shape (height, width, channels) and a label."""

import gzip
import os
import shutil
import tarfile
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor import base
from nbtensor.core.context import cpu
from nbtensor.core.errors import FormatError, MXNetError, user_frame
from nbtensor.core.files import FilePath, atomic_write, save_together
from nbtensor.extras.image.functions import channels_of, decode_from, imread
from nbtensor.extras.mnist_files import read_mnist
from nbtensor.extras.opencv import Pixels
from nbtensor.extras.record_dataset import RecordFileDataset
from nbtensor.extras.record_files import as_path
from nbtensor.extras.recordio import unpack_from
from nbtensor.gluon import utils
from nbtensor.gluon.data.dataset import Dataset
from nbtensor.ndarray.conversion import from_numpy

__all__ = ["CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "ImageFolderDataset", "ImageRecordDataset"]

# Takes an image and its label.
Transform = Callable[[Any, Any], Any] | None

_CIFAR_SHAPE = (3, 32, 32)
_CIFAR_BYTES = 3 * 32 * 32


def _example(transform: Transform, image: Any, label: Any) -> Any:
    return (image, label) if transform is None else transform(image, label)


class _Published(Dataset):
    """A data set that is held in memory, and whose files are downloaded if `root` lacks them."""

    _namespace: str
    _digests: dict[str, str]  # the SHA-1 of each file that can be downloaded

    def __init__(self, root: FilePath | None = None, train: bool = True, transform: Transform = None) -> None:
        usual = os.path.join(base.data_dir(), "datasets", self._namespace)
        self._root = os.path.expanduser(usual if root is None else as_path(root, "root"))
        self._train, self._transform = train, transform
        images, labels = self._read()
        self._data, self._label = from_numpy(images, cpu()), labels.astype(np.int32)

    def _read(self) -> tuple[Pixels, Pixels]:
        raise NotImplementedError

    def _fetch(self, name: str, needed: Sequence[str]) -> str:
        """The path of a file, which is downloaded if it is absent. A file that is there is never replaced."""
        path = os.path.join(self._root, name)
        if os.path.exists(path):
            return path
        url = utils._get_repo_file_url(f"gluon/dataset/{self._namespace}", name)
        try:
            return utils.download(url, path, sha1_hash=self._digests[name])
        except (OSError, MXNetError) as error:
            advice = f"Put {' and '.join(needed)} into {self._root}, or set MXNET_GLUON_REPO to a mirror."
            raise MXNetError(f"{type(self).__name__} could not download {url}. {advice} The cause: {error}") from error

    def __getitem__(self, idx: Any) -> Any:
        # Copies, so that a transform that works in place cannot change the data set.
        return _example(self._transform, self._data[idx].copy(), self._label[idx].copy())

    def __len__(self) -> int:
        return len(self._label)


class MNIST(_Published):
    """Handwritten digits, of shape (28, 28, 1). `root` defaults to `datasets/mnist` in `base.data_dir()`."""

    _namespace = "mnist"
    _digests = {
        "train-images-idx3-ubyte.gz": "6c95f4b05d2bf285e1bfb0e7960c31bd3b3f8a7d",
        "train-labels-idx1-ubyte.gz": "2a80914081dc54586dbdf242f9805a6b8d2a15fc",
        "t10k-images-idx3-ubyte.gz": "c3a25af1f52dad7f726cce8cacb138654b760d48",
        "t10k-labels-idx1-ubyte.gz": "763e7fa3757d93b0cdec073cef058b2004252c17",
    }

    def _read(self) -> tuple[Pixels, Pixels]:
        names = [name for name in self._digests if name.startswith("train" if self._train else "t10k")]
        unpacked = [os.path.join(self._root, name.removesuffix(".gz")) for name in names]
        paths = [
            path if os.path.isfile(path) else self._fetch(name, names)
            for name, path in zip(names, unpacked, strict=True)
        ]
        images, labels = read_mnist(*paths)
        return images[..., None], labels


class FashionMNIST(MNIST):
    """Pictures of clothes, in the form of `MNIST`. Its usual folder is `datasets/fashion-mnist`."""

    _namespace = "fashion-mnist"
    _digests = {
        "train-images-idx3-ubyte.gz": "0cf37b0d40ed5169c6b3aba31069a9770ac9043d",
        "train-labels-idx1-ubyte.gz": "236021d52f1e40852b06a4c3008d8de8aef1e40b",
        "t10k-images-idx3-ubyte.gz": "626ed6a7c06dd17c0eec72fa3be1740f146a2863",
        "t10k-labels-idx1-ubyte.gz": "17f9ab60e7257a1620f4ad76bbbaf857c3920701",
    }


class CIFAR10(_Published):
    """Photos of shape (32, 32, 3) in 10 classes. `root` defaults to `datasets/cifar10` in `base.data_dir()`."""

    _namespace = "cifar10"
    _digests = {"cifar-10-binary.tar.gz": "fab780a1e191a7eda0f345501ccd62d20f7ed891"}
    _training_files: Sequence[str] = [f"data_batch_{number}.bin" for number in range(1, 6)]
    _test_files: Sequence[str] = ["test_batch.bin"]
    _class_counts: Sequence[int] = (10,)  # for each byte of labels before an image
    _label_position = 0

    def _unpack(self, names: Sequence[str]) -> None:
        """Take files out of the archive, whichever of its folders they are in."""
        (archive_name,) = self._digests
        path, absent = self._fetch(archive_name, [archive_name]), set(names)

        def write() -> None:
            with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
                for member in archive:
                    if (name := os.path.basename(member.name)) in absent and (content := archive.extractfile(member)):
                        with atomic_write(os.path.join(self._root, name)) as file:
                            shutil.copyfileobj(content, file)
                        absent.remove(name)
                stream.read()  # the checksum is at the end

        try:
            save_together(write)
        except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FormatError(f"{path} is truncated or corrupt, and cannot be unpacked: {error}") from None
        if absent:
            raise FormatError(f"{path} does not hold {min(absent)}")

    def _records(self, path: str) -> Pixels:
        data, length = np.fromfile(path, np.uint8), len(self._class_counts) + _CIFAR_BYTES
        if not data.size or data.size % length:
            raise FormatError(f"{path} is truncated: it ends in record {data.size // length}, of {length} bytes each")
        records = data.reshape(-1, length)
        if (is_wrong := (records[:, :-_CIFAR_BYTES] >= self._class_counts).any(1)).any():
            raise FormatError(f"{path}, record {is_wrong.argmax()}: the label is not a class of {type(self).__name__}")
        return records

    def _read(self) -> tuple[Pixels, Pixels]:
        names = self._training_files if self._train else self._test_files
        if absent := [name for name in names if not os.path.exists(os.path.join(self._root, name))]:
            self._unpack(absent)
        records = np.concatenate([self._records(os.path.join(self._root, name)) for name in names])
        images = records[:, -_CIFAR_BYTES:].reshape(-1, *_CIFAR_SHAPE).transpose(0, 2, 3, 1)
        return images, records[:, self._label_position]


class CIFAR100(CIFAR10):
    """Photos like those of `CIFAR10` in 20 classes, or in 100 with `fine_label`. Its folder is `datasets/cifar100`."""

    _namespace = "cifar100"
    _digests = {"cifar-100-binary.tar.gz": "a0bb982c76b83111308126cc779a992fa506b90b"}
    _training_files, _test_files, _class_counts = ["train.bin"], ["test.bin"], (20, 100)

    def __init__(
        self, root: FilePath | None = None, fine_label: bool = False, train: bool = True, transform: Transform = None
    ) -> None:
        self._label_position = int(bool(fine_label))
        super().__init__(root, train, transform)


class ImageRecordDataset(RecordFileDataset):
    """The images and labels of a `.rec` file with an `.idx` file beside it. `flag` is 1 for colour and 0 for grey."""

    def __init__(self, filename: FilePath, flag: int = 1, transform: Transform = None) -> None:
        channels_of(flag)
        super().__init__(filename)
        self._flag, self._transform = flag, transform

    def __getitem__(self, idx: Any) -> Any:
        source = self._record._place(self._record.keys[idx])
        header, encoded = unpack_from(super().__getitem__(idx), source)
        return _example(self._transform, decode_from(source, encoded, self._flag), header.label)


class ImageFolderDataset(Dataset):
    """The JPEG and PNG files in the folders under `root`, each folder being a class. `flag` is 0 for grey images.

    `synsets` has the folders' names in sorted order, and `items` has each image's path and its position in `synsets`.
    Hidden files and folders are left out.
    """

    def __init__(self, root: FilePath, flag: int = 1, transform: Transform = None) -> None:
        channels_of(flag)
        self._root, self._flag, self._transform = os.path.expanduser(as_path(root, "root")), flag, transform
        self._exts = [".jpg", ".jpeg", ".png"]
        self._list_images(self._root)

    def _list_images(self, root: str) -> None:
        self.synsets: list[str] = []
        self.items: list[tuple[str, int]] = []
        skipped = []
        for folder in _visible_paths(root):
            if not os.path.isdir(folder):
                skipped.append(folder)
                continue
            for path in _visible_paths(folder):
                if os.path.splitext(path)[1].lower() in self._exts:
                    self.items.append((path, len(self.synsets)))
                else:
                    skipped.append(path)
            self.synsets.append(os.path.basename(folder))
        if skipped:
            problem = f"skipped what is not a {'/'.join(self._exts)} file in a class's folder: {skipped[0]}"
            warnings.warn(f"ImageFolderDataset {problem} ({len(skipped)} in all)", stacklevel=user_frame()[2])

    def __getitem__(self, idx: Any) -> Any:
        path, label = self.items[idx]
        return _example(self._transform, imread(path, self._flag), label)

    def __len__(self) -> int:
        return len(self.items)


def _visible_paths(folder: str) -> list[str]:
    return [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if not name.startswith(".")]
