"""Finding GPUs, and binding the functions of this package to one of them."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

from nbtensor_ops import cuda
from nbtensor_ops.backend import Backend
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.runtime.device import Device

_CUDA_13 = 13000
# The oldest compute capability that CUDA 13 compiles for.
OLDEST_CAPABILITY = (7, 5)
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # the driver's numbers for these attributes


def is_simulated() -> bool:
    """Whether the GPU is Numba's simulator."""
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")


def load_driver() -> ctypes.CDLL:
    """NVIDIA's driver library. Raises OSError if there is none."""
    return ctypes.CDLL("libcuda.so.1")


def _why_unusable(driver: ctypes.CDLL, index: int) -> str | None:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if status := (
        driver.cuDeviceGet(ctypes.byref(device), index)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    ):
        return f"the NVIDIA driver cannot describe GPU {index} (CUDA error {status})"
    if (major.value, minor.value) < OLDEST_CAPABILITY:
        needed = ".".join(map(str, OLDEST_CAPABILITY))
        return f"GPU {index} is too old: its compute capability is {major.value}.{minor.value}, below {needed}"
    return None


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
    for index in range(count.value):
        if problem := _why_unusable(driver, index):  # GPUs are counted from 0, so those after it are lost too
            advice = "; hide it with CUDA_VISIBLE_DEVICES to use those after it" * (index + 1 < count.value)
            return index, problem + advice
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


class DeviceBackend:
    """The functions of this package, each of which runs with `device` as the current one."""

    def __init__(self, device: Device) -> None:
        self.device = device
        functions: Backend[Buffer] = cuda
        for name in vars(Backend):
            if not name.startswith("_"):
                setattr(self, name, self._bound(name, getattr(functions, name)))

    def _bound(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        bound = functools.partial(self.device.run, function)
        if name.startswith("prepare_"):  # what these return is called later, and needs the device as well
            return lambda *arguments: functools.partial(self.device.run, bound(*arguments))
        return bound
