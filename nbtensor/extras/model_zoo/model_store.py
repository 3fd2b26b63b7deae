"""Finding the parameter files of published models. One is called NAME-HASH.params, where HASH begins its SHA-1."""

import hashlib
import os
import re
import shutil
import tempfile
import warnings
from pathlib import Path

from nbtensor.base import data_dir
from nbtensor.core.archives import opened_zip
from nbtensor.core.errors import FormatError, InvalidArgument, MXNetError, user_frame
from nbtensor.core.files import FilePath, atomic_write
from nbtensor.gluon.utils import _get_repo_file_url, check_sha1, download

__all__ = ["get_model_file", "purge", "short_hash"]

# The digest of each model that may be downloaded. Libraries add theirs.
_model_sha1: dict[str, str] = {}

# MXNet's files for `vision`. Other libraries keep different weights in the same folder under the same NAME.
_VISION_FILES = """
    alexnet-44335d1f densenet121-f27dbf2d densenet161-b6c8a957 densenet169-2603f878 densenet201-1cdbc116
    inceptionv3-ed47ec45 mobilenet0.25-9f83e440 mobilenet0.5-8e9d539c mobilenet0.75-529b2c7f mobilenet1.0-6b8c5106
    mobilenetv2_1.0-36da4ff1 mobilenetv2_0.75-e2be7b72 mobilenetv2_0.5-aabd26cd mobilenetv2_0.25-ae8f9392
    resnet18_v1-a0666292 resnet34_v1-48216ba9 resnet50_v1-0aee57f9 resnet101_v1-d988c13d resnet152_v1-671c637a
    resnet18_v2-a81db45f resnet34_v2-9d6b80bb resnet50_v2-ecdde353 resnet101_v2-18e93e4f resnet152_v2-f2695542
    squeezenet1.0-264ba497 squeezenet1.1-33ba0f93 vgg11-dd221b16 vgg11_bn-ee79a809 vgg13-6bc5de58 vgg13_bn-7d97a06c
    vgg16-e660d456 vgg16_bn-7f01cf05 vgg19-ad2f660d vgg19_bn-f360b758
"""
_VISION_HASHES = dict(stem.split("-") for stem in _VISION_FILES.split())
_FILE_NAME = re.compile(r"(?P<name>.+)-[0-9a-f]{8}\.params")


class MissingModelFile(MXNetError, FileNotFoundError):
    """A model's parameters are not in the folder."""


def short_hash(name: str) -> str:
    """The HASH in the name of a model's published file."""
    if name not in _model_sha1 and name not in _VISION_HASHES:
        raise InvalidArgument(f"no pretrained model is called {name!r}")
    return (_model_sha1.get(name) or _VISION_HASHES[name])[:8]


def _folder(root: FilePath | None) -> Path:
    return Path(os.path.join(data_dir(), "models") if root is None else root).expanduser()


def _model_files(folder: Path) -> dict[Path, str]:
    """The files that are named like published ones, and the model of each."""
    return {path: found["name"] for path in folder.glob("*.params") if (found := _FILE_NAME.fullmatch(path.name))}


def _url(path: Path) -> str:
    return _get_repo_file_url("gluon/models", f"{path.stem}.zip")


def _fetch(path: Path, digest: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=".nbtensor-", dir=path.parent) as scratch,
        opened_zip(download(_url(path), scratch), _url(path)) as archive,
    ):
        if path.name not in archive.namelist():
            raise FormatError(f"{_url(path)} does not hold {path.name}")
        fetched = archive.extract(path.name, scratch)
        if not check_sha1(fetched, digest):
            raise FormatError(f"{path.name} in {_url(path)} does not have the SHA-1 digest {digest}")
        with open(fetched, "rb") as content, atomic_write(path) as file:
            shutil.copyfileobj(content, file)


def _local_file(name: str, published: Path) -> Path:
    own = published.with_name(f"{name}.params")
    if not published.exists() and own.exists():
        return own
    found = sorted(path for path, model in _model_files(published.parent).items() if model == name)
    if published not in found and len(found) != 1:
        others = f" It has {' and '.join(path.name for path in found)}, which are other weights." if found else ""
        raise MissingModelFile(
            f"the folder {published.parent} has no parameters for {name}.{others} Put {published.name} there, "
            f"which MXNet published in {_url(published)}, or save your own there as {own.name}"
        )
    path = published if published in found else found[0]
    with open(path, "rb") as file:
        if not hashlib.file_digest(file, "sha1").hexdigest().startswith(short_hash(name)):
            problem = f"{path} is not the file that MXNet published; if it is meant to differ, call it {own.name}"
            warnings.warn(problem, stacklevel=user_frame()[2])
    return path


def get_model_file(name: str, root: FilePath | None = None) -> str:
    """The path of a model's parameters in `root`, which by default is `models` in `base.data_dir()`.

    A model in `_model_sha1` must have that digest, and is downloaded if its file is absent. The networks of `vision`
    are never downloaded: their file is MXNet's, or else NAME.params, or else the only NAME-HASH.params.
    """
    path = _folder(root) / f"{name}-{short_hash(name)}.params"
    if name not in _model_sha1:
        return str(_local_file(name, path))
    if not path.exists():
        _fetch(path, _model_sha1[name])
    elif not check_sha1(path, _model_sha1[name]):
        raise FormatError(f"{path} does not have the SHA-1 digest {_model_sha1[name]}; move it away to fetch it again")
    return str(path)


def purge(root: FilePath | None = None) -> None:
    """Delete the files in `root` that are called NAME-HASH.params. Other parameter files, which are yours, stay."""
    for path in _model_files(_folder(root)):
        path.unlink()
