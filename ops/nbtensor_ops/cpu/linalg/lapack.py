"""Running a routine of SciPy's LAPACK or BLAS on many matrices, from our own thread pool.

BLAS is held to one thread meanwhile, since its threads would keep spinning and starve the kernels that follow.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Sequence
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

    return ThreadpoolController().select(user_api="blas").lib_controllers


@functools.lru_cache(1024)
def _constant(value: int | str) -> tuple[HostArray, int]:
    """A number or a letter in memory, and its address."""
    held = np.array(value, "S1" if isinstance(value, str) else np.int32)
    return held, held.ctypes.data


def _addresses(calls: tuple[int, ...], places: Sequence[tuple[HostArray, int]]) -> HostArray:
    """The arguments of each call, given each array and where it starts."""
    addresses = np.array([start for _, start in places] + [0] * (POINTERS - len(places)), INT64)
    for axis, count in enumerate(calls):
        if count != 1:
            steps = np.zeros(POINTERS, INT64)
            steps[: len(places)] = [x.strides[axis] if x.ndim and x.shape[axis] > 1 else 0 for x, _ in places]
            addresses = addresses[..., None, :] + np.arange(count)[:, None] * steps
    return addresses.reshape(-1, POINTERS)


def run(
    routine: str, dtype: DType, calls: tuple[int, ...], operations: int, *arguments: Argument, is_serial: bool = False
) -> None:
    """Call `routine`, which is named without the letter of its dtype, for each position in the shape `calls`.

    The first axes of an array broadcast to that shape, and a call gets the address at its position. All calls share a
    number or a letter. `operations` is about the cost of one call, and `is_serial` keeps all calls on one thread.
    Fortran sees each of our matrices transposed.
    """
    function, launch, threads = _address("ds"[dtype == FLOAT32] + routine), _call_each[INT64], get_num_threads()
    places = [(x, x.ctypes.data) if isinstance(x, np.ndarray) else _constant(x) for x in arguments]
    addresses = _addresses(calls, places)
    is_shared = operations >= _WORTH_BLAS_THREADS and len(addresses) < threads
    grain = 0 if is_shared or is_serial else grain_for(operations // 8 + 512)
    with _turn:  # threadpoolctl's own `limit` takes longer than factorizing a matrix of 32 rows
        before = [(library, library.get_num_threads()) for library in _blas_libraries()]
        try:
            for library, _ in before:
                library.set_num_threads(threads if is_shared else 1)
            launch(len(addresses), grain, function, addresses)
        finally:
            for library, count in before:
                library.set_num_threads(count)
