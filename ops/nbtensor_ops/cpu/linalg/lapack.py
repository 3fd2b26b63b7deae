"""Running a routine of SciPy's LAPACK or BLAS on many matrices, from our own thread pool.

BLAS is held to one thread meanwhile, since its threads would keep spinning and starve the kernels that follow.
"""

import ctypes
import functools
import os
import threading
from typing import Any

import numpy as np

from nbtensor_ops.backend import DType, HostArray
from nbtensor_ops.foreign import POINTERS, call_with_pointers
from nbtensor_ops.kernel import FLOAT32, INT64, grain_for, kernel
from nbtensor_ops.language import IdRows
from nbtensor_ops.launcher import get_num_threads

Argument = HostArray | int | str

# A call with this many operations outlasts that spinning, so BLAS's threads share it if ours would stand idle.
_WORTH_BLAS_THREADS = 1 << 32

# The number of BLAS's threads is one setting for the whole process. A fork must not copy it half restored.
_turn = threading.RLock()
os.register_at_fork(before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release)


@kernel(prebuilt=())
def _call_each(lo: int, hi: int, function: int, addresses: IdRows) -> None:
    for call in range(lo, hi):
        call_with_pointers(function, addresses, call * POINTERS)


@functools.cache
def _address(name: str) -> int:
    from scipy.linalg import cython_blas, cython_lapack  # slow to import

    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule)))


@functools.cache
def _blas_libraries() -> Any:
    """Those that are loaded, so SciPy's must be by now."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _as_array(argument: Argument, rank: int) -> HostArray:
    if isinstance(argument, np.ndarray):
        return argument
    return np.array(argument, "S1" if isinstance(argument, str) else np.int32, ndmin=rank)


def run(
    routine: str, dtype: DType, calls: tuple[int, ...], operations: int, *arguments: Argument, is_serial: bool = False
) -> None:
    """Call `routine`, which is named without the letter of its dtype, for each position in the shape `calls`.

    The first axes of an array broadcast to that shape, and a call gets the address at its position. All calls share a
    number or a letter. `operations` is about the cost of one call, and `is_serial` keeps all calls on one thread.
    Fortran sees each of our matrices transposed.
    """
    function, arrays = _address("ds"[dtype == FLOAT32] + routine), [_as_array(x, len(calls)) for x in arguments]
    firsts, steps = np.zeros(POINTERS, INT64), np.zeros((len(calls), POINTERS), INT64)
    for at, x in enumerate(arrays):
        firsts[at] = x.ctypes.data
        for axis in range(len(calls)):
            steps[axis, at] = x.strides[axis] if x.shape[axis] > 1 else 0
    addresses: HostArray = firsts
    for count, step in zip(calls, steps, strict=True):
        addresses = addresses[..., None, :] + np.arange(count)[:, None] * step
    addresses, launch, threads = addresses.reshape(-1, POINTERS), _call_each[INT64], get_num_threads()
    is_shared = operations >= _WORTH_BLAS_THREADS and len(addresses) < threads
    with _turn, _blas_libraries().limit(limits=threads if is_shared else 1):
        launch(len(addresses), 0 if is_shared or is_serial else grain_for(operations // 8 + 512), function, addresses)
