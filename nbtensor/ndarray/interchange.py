"""Sharing dense arrays with other libraries, through DLPack and `__cuda_array_interface__`.

Writes made through another library escape the stamps that protect recorded arrays.
"""

import ctypes
import weakref
from typing import Any

import numpy as np

from nbtensor.core.arguments import DTYPES, as_bool, as_dtype
from nbtensor.core.array import Array, Stamp, Tensor, adopt, stamp_of, wrap
from nbtensor.core.context import Context, backend_of, cpu, device_of, gpu
from nbtensor.core.derived import note_lent
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.modes import READS_VALUES, refuse_in_step
from nbtensor.core.spec import DENSE, spec_of
from nbtensor.core.writes import check_writable, note_write
from nbtensor.ndarray import conversion
from nbtensor_ops.backend import Buffer, HostArray

# DLPack's device types.
_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
# Where a capsule's DLTensor, whose first field is the data pointer, has its device.
_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}

_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def dlpack_device(array: Array) -> tuple[int, int]:
    """DLPack's type and number for the device of `array`."""
    return (_CUDA, array.ctx.device_id) if array.ctx.device_type == "gpu" else (_CPU, 0)


def export(array: Array, **options: Any) -> Any:
    """A DLPack capsule. `options` are those of `__dlpack__`."""
    if array.stype != DENSE:
        raise BufferError(f"a {array.stype} array cannot be shared through DLPack; share its data and indices")
    refuse_in_step(READS_VALUES)
    note_lent(array)
    if array.ctx.device_type != "gpu":
        return array._data.__dlpack__(**{name: value for name, value in options.items() if value is not None})
    device = device_of(array.ctx)
    return device.run(device.to_dlpack, array._data, **options)


def cuda_array_interface(array: Array) -> dict[str, Any]:
    """The description of a dense GPU array. Others have no such attribute, which is how libraries tell."""
    if array.ctx.device_type != "gpu" or array.stype != DENSE:
        raise AttributeError(f"a {array.stype} array on {array.ctx} has no __cuda_array_interface__")
    from nbtensor_ops.cuda.runtime.sharing import describe  # a CPU program never loads the CUDA kernels

    note_lent(array)
    return device_of(array.ctx).run(describe, array._data)


def _checked(data: Any, caller: str) -> Array:
    if not isinstance(data, Array):
        raise WrongType(f"{caller} needs an NDArray, not {type(data).__name__}")
    if data.stype != DENSE:
        raise InvalidArgument(f"{caller} needs a dense array, not a {data.stype} one")
    backend_of(data.ctx).synchronize()  # a bare capsule cannot say which stream to wait for
    return data


def to_dlpack_for_read(data: Tensor) -> Any:
    """A DLPack capsule on the memory of a dense array, for a library that will only read it."""
    return export(_checked(data, "to_dlpack_for_read"))


def to_dlpack_for_write(data: Tensor) -> Any:
    """A DLPack capsule on the memory of a dense array, which counts as modified from now on."""
    check_writable(_checked(data, "to_dlpack_for_write"))
    capsule = export(data)
    note_write(data)
    return capsule


class _Capsule:
    """A bare capsule as a DLPack producer, which is all that NumPy and CuPy take."""

    def __init__(self, capsule: Any) -> None:
        name = next((name for name in _DEVICE_OFFSETS if _is_capsule(capsule, name)), None)
        if name is None:
            raise InvalidArgument("from_dlpack: the capsule holds no DLPack tensor, or has been used already")
        self._capsule, self.has_flags = capsule, name == b"dltensor_versioned"
        self._device = (ctypes.c_int32 * 2).from_address(_capsule_address(capsule, name) + _DEVICE_OFFSETS[name])[:]

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device[0], self._device[1]


class _Writable:
    """The memory of a NumPy array, without its read-only flag."""

    def __init__(self, values: HostArray) -> None:
        self.owner = values
        self.__array_interface__ = {**values.__array_interface__, "data": (values.ctypes.data, False)}


def _obstacle(values: HostArray) -> str | None:
    """Why an array cannot use the memory of `values`, if it cannot."""
    flags = values.flags
    needs = {"C-contiguous": flags.c_contiguous, "aligned": flags.aligned, "writable": flags.writeable}
    needs["in this machine's byte order"] = values.dtype in DTYPES
    return next((need for need, is_met in needs.items() if not is_met), None)


def _borrowed(data: Buffer, ctx: Context) -> Tensor:
    array = adopt(data, ctx)
    note_lent(array)
    return array


def _from_host_producer(source: Any) -> Tensor:
    if not isinstance(source, _Capsule):
        try:
            source = _Capsule(source.__dlpack__(max_version=(1, 0)))
        except TypeError:
            source = _Capsule(source.__dlpack__())
    try:
        values = np.from_dlpack(source)
    except RuntimeError as error:
        raise WrongType(f"from_dlpack: {error}") from None
    as_dtype(values.dtype)
    if not source.has_flags:  # such a tensor is always writable, though NumPy marks it otherwise
        values = np.asarray(_Writable(values))
    return conversion.from_numpy(values, cpu()) if _obstacle(values) else _borrowed(values, cpu())


def _from_interface(source: Any, index: int | None = None) -> Tensor:
    from nbtensor_ops.cuda.runtime.sharing import borrow  # a CPU program never loads the CUDA kernels

    interface = source.__cuda_array_interface__
    as_dtype(interface["typestr"])
    if interface.get("mask") is not None:
        raise InvalidArgument("from_dlpack: a masked array cannot be shared")
    address = interface["data"][0]
    if index is None:
        index = device_of(gpu()).index_of(address) if address else 0
    return _borrowed(device_of(gpu(index)).run(borrow, source, interface), gpu(index))


def from_dlpack(dlpack: Any) -> Tensor:
    """An array on the memory of another library's, on the same device.

    Takes an object with `__dlpack__` or `__cuda_array_interface__`, or a DLPack capsule. Memory
    that is read-only or not C-contiguous is copied instead.
    """
    if isinstance(dlpack, Array):
        return _checked(dlpack, "from_dlpack").detach()  # type: ignore[attr-defined]
    source = _Capsule(dlpack) if type(dlpack).__name__ == "PyCapsule" else dlpack
    if not hasattr(source, "__dlpack__"):
        if hasattr(source, "__cuda_array_interface__"):
            return _from_interface(source)
        raise WrongType(f"from_dlpack: a {type(source).__name__} has neither __dlpack__ nor __cuda_array_interface__")
    kind, index = source.__dlpack_device__()
    if kind in (_CPU, _PINNED):
        return _from_host_producer(source)
    if kind not in (_CUDA, _MANAGED):
        raise InvalidArgument(f"from_dlpack: DLPack's device type {int(kind)} is neither the CPU nor a CUDA GPU")
    return _from_interface(device_of(gpu(index)).from_dlpack(source), index)


# By id, the write stamp of each live NumPy array that `from_numpy` has made read-only.
_shared: dict[int, Stamp] = {}


def from_numpy(ndarray: HostArray, zero_copy: bool = True) -> Tensor:
    """A CPU array with the dtype and, if `zero_copy`, the memory of a NumPy array.

    Sharing makes `ndarray` read-only, as in MXNet, since the array could not tell that it had changed.
    One that was read-only from the start is copied.
    """
    if not isinstance(ndarray, np.ndarray):
        raise WrongType(f"from_numpy needs a NumPy array, not {type(ndarray).__name__}")
    if as_bool(zero_copy, "zero_copy") and (shared := _shared.get(id(ndarray))) is not None:
        return wrap(
            np.asarray(_Writable(ndarray)), spec_of(ndarray.shape, as_dtype(ndarray.dtype), DENSE, cpu()), shared
        )
    if not zero_copy or not ndarray.flags.writeable:
        return conversion.from_numpy(ndarray, cpu())
    as_dtype(ndarray.dtype.newbyteorder("="))
    if obstacle := _obstacle(ndarray):
        raise InvalidArgument(f"from_numpy can share only an array that is {obstacle}; pass zero_copy=False to copy")
    array = _borrowed(ndarray.view(np.ndarray), cpu())
    ndarray.flags.writeable = False
    _shared[id(ndarray)] = stamp_of(array)
    weakref.finalize(ndarray, _shared.pop, id(ndarray), None)
    return array
