"""Finding GPUs, and binding the functions of this package to one of them."""

import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor_ops import cpu
from nbtensor_ops.cuda.memory import assign, from_host, to_host
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.runtime.device import Device

Reporter = Callable[[str], None]

_CUDA_13 = 13000


def is_simulated() -> bool:
    """Whether the GPU is Numba's simulator."""
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")


def load_driver() -> ctypes.CDLL:
    """NVIDIA's driver library. Raises OSError if there is none."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _ask_driver() -> tuple[int, str]:
    try:
        driver = load_driver()
    except OSError:
        return 0, "no NVIDIA driver is installed"
    version, count = ctypes.c_int(), ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) or version.value < _CUDA_13:
        return 0, f"the NVIDIA driver supports only CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return 0, f"the NVIDIA driver finds no usable GPU (CUDA error {status})"
    return count.value, f"this machine has {count.value} GPU(s)"


@functools.cache
def survey() -> tuple[int, str]:
    """How many GPUs can be used, and why there are no more. Imports neither Numba nor CuPy."""
    if is_simulated():
        return 1, "the simulator is a single GPU"
    if missing := [name for name in ("numba_cuda", "cupy") if importlib.util.find_spec(name) is None]:
        return 0, f"Python cannot find {' or '.join(missing)}"
    return _ask_driver()


def open_device(index: int) -> Device:
    """One of the devices that `survey` counted."""
    if is_simulated():
        from nbtensor_ops.cuda.runtime.simulator import Simulator

        return Simulator()
    from nbtensor_ops.cuda.runtime.gpu import Gpu

    return Gpu(index)


def _map_leaves(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_map_leaves(kind, change, item) for item in value)
    return change(value) if isinstance(value, kind) else value


def _through_host(name: str, report: Reporter, /, *arguments: Any, **keywords: Any) -> Any:
    report(f"{name} has no CUDA kernel and is computed on the host")
    copies: dict[Buffer, Any] = {}

    def fetch(x: Buffer) -> Any:
        return copies[x] if x in copies else copies.setdefault(x, to_host(x))

    named = {key: _map_leaves(Buffer, fetch, value) for key, value in keywords.items()}
    result = getattr(cpu, name)(*_map_leaves(Buffer, fetch, arguments), **named)
    for x, values in copies.items():  # the function may have written to any of them
        if values.tobytes() != to_host(x).tobytes():
            assign(x, from_host(values, x.dtype))
    return _map_leaves(np.ndarray, lambda values: from_host(values, values.dtype), result)


class Backend:
    """The functions of `nbtensor_ops.cpu`, on one device.

    One that this package lacks runs on host copies, after `report` has been told and not objected.
    """

    def __init__(self, device: Device, report: Reporter) -> None:
        self.device, self._report = device, report

    def _bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self.device.run, function)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not callable(getattr(cpu, name, None)):
            raise AttributeError(f"no backend has a function {name!r}")
        function = getattr(sys.modules["nbtensor_ops.cuda"], name, None) or functools.partial(
            _through_host, name, self._report
        )
        bound = self._bound(function)
        # What `prepare_*` returns is called later, and needs the device as well.
        method = (lambda *arguments: self._bound(bound(*arguments))) if name.startswith("prepare_") else bound
        setattr(self, name, method)
        return method
