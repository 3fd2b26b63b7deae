"""Fetching files, archives and checkpoints. What is already on disk is used, and never replaced."""

import bz2
import os
import shutil
import tempfile
from collections.abc import Mapping

from nbtensor.core.archives import unpack_zip
from nbtensor.core.arguments import as_choice
from nbtensor.core.errors import FormatError
from nbtensor.core.files import FilePath, atomic_write

DATA_SERVER = "http://data.mxnet.io/"

# Where each model's files begin on that server, and the epoch of its parameters.
_MODELS = {
    "imagenet1k-inception-bn": ("imagenet/inception-bn/Inception-BN", 126),
    **{f"imagenet1k-resnet-{n}": (f"imagenet/resnet/{n}-layers/resnet-{n}", 0) for n in (18, 34, 50, 101, 152)},
    **{f"imagenet1k-resnext-{n}": (f"imagenet/resnext/{n}-layers/resnext-{n}", 0) for n in (50, 101)},
    "imagenet1k-resnext-101-64x4d": ("imagenet/resnext/101-layers/resnext-101-64x4d", 0),
    "imagenet11k-resnet-152": ("imagenet-11k/resnet-152/resnet-152", 0),
    **{f"imagenet11k-place365ch-resnet-{n}": (f"imagenet-11k-place365-ch/resnet-{n}", 0) for n in (50, 152)},
}


def download(
    url: str, fname: FilePath | None = None, dirname: FilePath | None = None, overwrite: bool = False, retries: int = 5
) -> str:
    """Fetch `url` as `fname` in the folder `dirname`, and return the path. See `gluon.utils.download`."""
    from nbtensor.gluon import utils  # tests of symbols do without Gluon

    path = os.path.join(dirname or "", fname or url.partition("?")[0].rpartition("/")[2])
    return utils.download(url, path, overwrite, retries=retries)


def download_model(
    model_name: str, dst_dir: FilePath = "./", meta_info: Mapping[str, Mapping[str, str]] | None = None
) -> tuple[str, int]:
    """Fetch a checkpoint, and return the prefix and the epoch for `model.load_checkpoint`.

    `meta_info` gives each model's URLs under "symbol" and "params". By default it has MXNet's ImageNet models.
    """
    if meta_info is None:
        stems = {name: (f"{DATA_SERVER}models/{stem}", epoch) for name, (stem, epoch) in _MODELS.items()}
        meta_info = {
            name: {"symbol": f"{stem}-symbol.json", "params": f"{stem}-{epoch:04d}.params"}
            for name, (stem, epoch) in stems.items()
        }
    urls, prefix = meta_info[as_choice(model_name, "model_name", list(meta_info))], os.path.join(dst_dir, model_name)
    download(urls["symbol"], f"{prefix}-symbol.json")
    download(urls["params"], f"{prefix}-0000.params")
    return prefix, 0


def get_zip_data(data_dir: FilePath, url: str, data_origin_name: str) -> None:
    """Fetch a zip archive as `data_origin_name` in `data_dir`, and unpack there the files that are absent."""
    archive = download(url, data_origin_name, data_dir)
    unpack_zip(archive, os.path.expanduser(data_dir))


def get_bz2_data(data_dir: FilePath, data_name: str, url: str, data_origin_name: str) -> None:
    """Make `data_name` in `data_dir` from the bzip2 file `data_origin_name` there, or else from the one at `url`."""
    folder = os.path.expanduser(data_dir) or os.curdir
    target, local = os.path.join(folder, data_name), os.path.join(folder, data_origin_name)
    if os.path.exists(target):
        return
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".nbtensor-", dir=folder) as scratch:
        source = local if os.path.exists(local) else url
        with bz2.open(local if source == local else download(url, "archive", scratch)) as content:
            try:
                with atomic_write(target) as file:
                    shutil.copyfileobj(content, file)
            except (EOFError, OSError) as error:
                if getattr(error, "errno", None):  # the disk's fault, not the archive's
                    raise
                raise FormatError(f"{source} is not a sound bzip2 file: {error}") from None
