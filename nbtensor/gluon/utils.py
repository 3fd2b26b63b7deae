"""Splitting batches over devices, clipping gradients, and fetching files."""

import hashlib
import math
import os
import shutil
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nbtensor import ndarray as nd
from nbtensor.core.arguments import FLOAT16, FLOAT32, FLOAT64, as_float, as_int, resolve_axis
from nbtensor.core.array import Tensor
from nbtensor.core.context import Context, as_context
from nbtensor.core.errors import FormatError, InvalidArgument, MXNetError, WrongType, user_frame
from nbtensor.core.files import FilePath, atomic_write
from nbtensor.core.modes import Scope
from nbtensor.core.spec import DENSE
from nbtensor.core.writes import check_writable
from nbtensor.engine.tape import array_list
from nbtensor.gluon.base_block import HookHandle

__all__ = [
    "HookHandle", "check_sha1", "clip_global_norm", "download", "replace_file", "shape_is_known", "split_and_load",
    "split_data",
]  # fmt: skip

_MXNET_REPOSITORY = "https://apache-mxnet.s3-accelerate.dualstack.amazonaws.com/"
_TIMEOUT_SECONDS = 60
_SMALLEST_SAFE_NORM = 1e-12
# Below these, a number loses digits in the dtype.
_SMALLEST_NORMAL = {dtype: float(np.finfo(dtype).smallest_normal) for dtype in (FLOAT16, FLOAT32)}


def split_data(data: Tensor, num_slice: int, batch_axis: int = 0, even_split: bool = True) -> list[Tensor]:
    """`num_slice` consecutive parts of `data`. Without `even_split`, the first parts may have one sample more."""
    if not isinstance(data, nd.NDArray):
        raise WrongType(f"split_data needs an NDArray, not {type(data).__name__}")
    if as_int(num_slice, "num_slice") < 1:
        raise InvalidArgument(f"num_slice must be at least 1, not {num_slice}")
    axis = resolve_axis(as_int(batch_axis, "batch_axis"), data.ndim)
    size, rest = divmod(data.shape[axis], num_slice)
    if even_split and rest:
        raise InvalidArgument(
            f"data of shape {data.shape} cannot be split evenly into {num_slice} parts along axis {axis}; "
            "pass even_split=False to allow that"
        )
    starts = [part * size + min(part, rest) for part in range(num_slice + 1)]
    return [data[(*[slice(None)] * axis, slice(starts[part], starts[part + 1]))] for part in range(num_slice)]


def split_and_load(
    data: Any, ctx_list: Sequence[Context], batch_axis: int = 0, even_split: bool = True
) -> list[Tensor]:
    """`split_data`, with one part on each context."""
    if not isinstance(ctx_list, Sequence) or not ctx_list:
        raise WrongType(f"ctx_list must be a list of one or more contexts, not {ctx_list!r}")
    contexts = [as_context(ctx) for ctx in ctx_list]
    data = data if isinstance(data, nd.NDArray) else nd.array(data, ctx=contexts[0])
    parts = split_data(data, len(contexts), batch_axis, even_split) if len(contexts) > 1 else [data]
    return [part.as_in_context(ctx) for part, ctx in zip(parts, contexts, strict=True)]


def _norm(array: Tensor) -> float:
    narrow = array.astype(FLOAT64 if array.dtype == FLOAT64 else FLOAT32, copy=False)
    norm = math.sqrt(float(nd._internal._square_sum(narrow)))  # quicker than `norm`, which works in float64
    if _SMALLEST_SAFE_NORM < norm < math.inf:
        return norm
    # The squares may have overflowed or vanished, which they cannot once the largest is 1.
    values = array if array.stype == DENSE else array.data  # type: ignore[attr-defined]
    peak = float(values.abs().max()) if values.size else 0.0
    return peak * float((values.astype(FLOAT64) / peak).norm()) if 0 < peak < math.inf else peak


def _scale(array: Tensor, factor: float) -> None:
    if 0 < factor < _SMALLEST_NORMAL.get(array._spec.dtype, 0):
        array[:] = (array.astype(FLOAT64) * factor).astype(array.dtype)
    else:
        array *= factor


def clip_global_norm(arrays: Iterable[Tensor], max_norm: float, check_isfinite: bool = True) -> Any:
    """Scale the arrays in place so that their joint 2-norm is at most `max_norm`, and return the norm before.

    An array listed twice, as a tied parameter's gradient is, counts once. A norm that is not finite
    scales nothing, and with `check_isfinite` warns. Without `check_isfinite` the result is an NDArray.
    """
    listed = array_list(arrays if isinstance(arrays, nd.NDArray) else list(arrays), "arrays")
    distinct = list({id(array): array for array in listed}.values())
    if not distinct or not as_float(max_norm, "max_norm") >= 0:
        raise InvalidArgument(f"needs one or more arrays and a max_norm of 0 or more, not {len(listed)} and {max_norm}")
    with Scope(False, None):
        for array in distinct:
            check_writable(array)
        total = math.hypot(*map(_norm, distinct))
        if not math.isfinite(total):
            if check_isfinite:
                warnings.warn(f"the norm is {total} (nan or inf), so nothing is clipped", stacklevel=user_frame()[2])
        elif (scale := max_norm / (total + 1e-8)) < 1:
            for array in distinct:
                _scale(array, scale)
    is_wide = 0 < total < _SMALLEST_NORMAL[FLOAT32] or float(np.finfo(FLOAT32).max) < total < math.inf
    dtype = FLOAT64 if is_wide else FLOAT32
    return dtype.type(total) if check_isfinite else nd.array([total], ctx=distinct[0].ctx, dtype=dtype)


def check_sha1(filename: FilePath, sha1_hash: str) -> bool:
    """Whether the file's SHA-1 digest, in hexadecimal, is `sha1_hash`."""
    with open(filename, "rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest() == sha1_hash.lower()


def _downloader(url: str, verify_ssl: bool) -> Any:
    """What pooch is to fetch `url` with."""
    from urllib.request import urlretrieve

    try:
        import pooch
    except ImportError:
        raise MXNetError("download needs the pooch package: pip install 'nbtensor[download]'") from None
    scheme = url.partition(":")[0].lower()
    if scheme in ("http", "https"):
        headers = {"Accept-Encoding": "identity"}  # or a server may send a .gz file in a way that unpacks it
        return pooch.HTTPDownloader(chunk_size=2**20, timeout=_TIMEOUT_SECONDS, verify=verify_ssl, headers=headers)
    if scheme == "ftp":
        return pooch.FTPDownloader(timeout=_TIMEOUT_SECONDS)
    if scheme == "file":
        return lambda url, output, _: urlretrieve(url, output)
    raise InvalidArgument(f"url must start with http:, https:, ftp: or file:, but is {url!r}")


def download(
    url: str,
    path: FilePath | None = None,
    overwrite: bool = False,
    sha1_hash: str | None = None,
    retries: int = 5,
    verify_ssl: bool = True,
) -> str:
    """Fetch `url` into the file or folder `path`, unless a matching file is there, and return the file's name.

    It needs the `pooch` package. A failed HTTP request or a wrong digest is tried `retries` more times.
    """
    target = os.path.expanduser(path or "")
    if not target or os.path.isdir(target):
        target = os.path.join(target, url.partition("?")[0].rpartition("/")[2])
    if not os.path.basename(target) or as_int(retries, "retries") < 0:
        raise InvalidArgument(f"download needs a file name in {url!r} or in path, and retries of 0 or more")
    if not overwrite and os.path.exists(target) and (not sha1_hash or check_sha1(target, sha1_hash)):
        return target
    downloader, (folder, name) = _downloader(url, verify_ssl), os.path.split(os.path.abspath(target))
    from tempfile import TemporaryDirectory  # slow to import

    from pooch import Pooch

    os.makedirs(folder, exist_ok=True)
    # In its own folder pooch would keep a file that is to be overwritten, and make a new one private to its owner.
    with TemporaryDirectory(prefix=".nbtensor-", dir=folder) as scratch:
        source = Pooch(scratch, "", {name: f"sha1:{sha1_hash}" if sha1_hash else None}, {name: url}, retries)
        try:
            fetched = source.fetch(name, downloader=downloader)
        except ValueError as error:
            if isinstance(error, OSError) or not sha1_hash:  # a bad URL, say
                raise
            raise FormatError(f"{url} does not have the SHA-1 digest {sha1_hash}: {error}") from None
        with open(fetched, "rb") as content, atomic_write(target) as file:
            shutil.copyfileobj(content, file)
    return target


def replace_file(src: FilePath, dst: FilePath) -> None:
    """Rename `src` to `dst` in one step, which replaces any file there. If that fails, both stay as they were."""
    os.replace(src, dst)


def shape_is_known(shape: Sequence[int] | None) -> bool:
    """Whether a parameter's shape is complete: it has sizes, and none of them is 0."""
    if shape and min(shape) < 0:
        raise InvalidArgument(f"a shape has no negative sizes, but got {shape}")
    return shape is not None and len(shape) > 0 and 0 not in shape


# Private in MXNet too, but libraries and programs import them.


def _get_repo_url() -> str:
    """Where Gluon's models and data sets are published, or the mirror in MXNET_GLUON_REPO. It ends in a slash."""
    return (os.environ.get("MXNET_GLUON_REPO") or _MXNET_REPOSITORY).removesuffix("/") + "/"


def _get_repo_file_url(namespace: str, filename: str) -> str:
    return f"{_get_repo_url()}{namespace}/{filename}"


def _indent(s_: str, numSpaces: int) -> str:
    """The text with every line but the first indented."""
    return s_.replace("\n", "\n" + " " * numSpaces)


def _brief_print_list(lst: Iterable[object], limit: int = 7) -> str:
    """The items in quotes, with an ellipsis for the middle ones if there are more than `limit`."""
    quoted = [f"'{item}'" for item in lst]
    if len(quoted) > limit:
        quoted[limit // 2 : len(quoted) - (limit + 1) // 2] = ["..."]
    return ", ".join(quoted)
