"""Small helpers of MXNet's, and its switches for the `np` interface, which are always off."""

import contextlib
import os
from typing import NoReturn

from nbtensor.context import gpu_memory_info, num_gpus
from nbtensor.core.errors import MXNetError
from nbtensor.core.files import FilePath
from nbtensor.missing import explain_missing

__all__ = [
    "get_gpu_count", "get_gpu_memory", "getenv", "is_np_array", "is_np_shape", "makedirs", "np_array", "np_shape",
    "reset_np", "set_np", "set_np_shape", "setenv", "use_np", "use_np_array", "use_np_shape",
]  # fmt: skip

_NO_NUMPY_MODE = "nbtensor does not implement mxnet.np, so NumPy semantics cannot be switched on; use mx.nd"


def get_gpu_count() -> int:
    """How many GPUs nbtensor can use."""
    return num_gpus()


def get_gpu_memory(gpu_dev_id: int) -> tuple[int, int]:
    """The free and the total bytes of a GPU's memory."""
    return gpu_memory_info(gpu_dev_id)


def makedirs(d: FilePath) -> None:
    """Make a folder and its parents, unless they exist. A leading `~` is the home folder."""
    os.makedirs(os.path.expanduser(d), exist_ok=True)


def getenv(name: str) -> str | None:
    """An environment variable, or None if it is not set."""
    return os.environ.get(name)


def setenv(name: str, value: str | None) -> None:
    """Set an environment variable, or remove it if `value` is None."""
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def is_np_array() -> bool:
    """Whether blocks work on `mxnet.np` arrays, which they never do."""
    return False


def is_np_shape() -> bool:
    """Whether shapes follow `mxnet.np`, which they never do."""
    return False


def set_np(shape: bool = True, array: bool = True) -> None:
    """Refuse, unless both switches are to be off."""
    if shape or array:
        raise MXNetError(_NO_NUMPY_MODE)


def reset_np() -> None:
    """Leave both switches off."""


def set_np_shape(active: bool) -> bool:
    """Refuse if `active`, and else return the earlier state."""
    set_np(active, False)
    return is_np_shape()


def np_shape(active: bool = True) -> contextlib.AbstractContextManager[None]:
    """Refuse if `active`, and else give a `with` block in which the switch is off."""
    set_np(active, False)
    return contextlib.nullcontext()


def use_np(func: object) -> NoReturn:
    """Refuse to run a function or class with NumPy semantics."""
    raise MXNetError(_NO_NUMPY_MODE)


np_array = np_shape
use_np_array = use_np_shape = use_np

explain_missing(__name__)
