"""Running our kernels on PyTorch's memory and on its threads."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from nbtensor_ops import launcher
from nbtensor_ops.backend import HostArray
from nbtensor_ops.dtypes import bfloat16

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def _team_addresses() -> list[int]:
    """Those of the OpenMP library that PyTorch is linked with, or zeros if it has other threads."""
    library = ctypes.CDLL(torch._C.__file__)
    functions: list[Any] = [getattr(library, name, None) for name in ("GOMP_parallel", "omp_get_thread_num")]
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


_TEAM = _team_addresses()


@contextlib.contextmanager
def pytorchs_threads() -> Iterator[None]:
    """Launch kernels on PyTorch's threads, which spin between its operators and would take the cores from ours."""
    try:
        launcher.set_team(*_TEAM, torch.get_num_threads())
        yield
    finally:
        launcher.set_team(0, 0, 0)


def buffer_of(tensor: torch.Tensor) -> HostArray:
    """The memory of a tensor, or a copy if that is not contiguous."""
    tensor = tensor.detach().contiguous()
    return tensor.view(torch.int16).numpy().view(bfloat16()) if tensor.dtype is torch.bfloat16 else tensor.numpy()


def computing_buffer(tensor: torch.Tensor, weight: torch.Tensor) -> HostArray:
    """`buffer_of`, in the dtype that arithmetic on `weight` is done in."""
    return buffer_of(tensor.to(torch.float64 if weight.dtype is torch.float64 else torch.float32))


def table_of(weight: torch.Tensor) -> HostArray:
    """The memory of a weight, which is first made contiguous."""
    if not weight.is_contiguous():
        weight.data = weight.data.contiguous()
    return buffer_of(weight)


def tensor_of(buffer: HostArray, dtype: torch.dtype) -> torch.Tensor:
    """A tensor on the memory of a buffer that holds `dtype`, or on a copy if it holds a wider one."""
    if buffer.itemsize == 2 and dtype is torch.bfloat16:
        return torch.from_numpy(buffer.view(np.int16)).view(dtype)
    return torch.from_numpy(buffer).to(dtype)


def empty_table(rows: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    """A table on huge pages, where PyTorch's own would cost a TLB miss for nearly every row that is read."""
    return torch.from_numpy(launcher.empty((rows, width), np.dtype(f"i{dtype.itemsize}"))).view(dtype)
