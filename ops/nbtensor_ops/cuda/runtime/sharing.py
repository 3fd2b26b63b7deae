"""Buffers to and from `__cuda_array_interface__`."""

from typing import Any

import numpy as np

from nbtensor_ops.cuda.memory import empty, gathered
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.runtime.device import current
from nbtensor_ops.walks import strides_of


def describe(x: Buffer) -> dict[str, Any]:
    """The interface of `x`. Its reader must wait for the device's stream."""
    data = (x.address if x.size else 0, False)
    return {
        "shape": x.shape,
        "typestr": x.dtype.str,
        "data": data,
        "strides": None,
        "stream": current().begin_sharing(),
        "version": 3,
    }


def borrow(owner: Any, interface: dict[str, Any]) -> Buffer:
    """A buffer on the memory that `interface` describes, or a copy if that is read-only, strided or misaligned."""
    shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
    (address, is_read_only), size = interface["data"], dtype.itemsize
    if 0 in shape:
        return empty(shape, dtype)
    own_stream = current().begin_sharing()
    if interface.get("stream") not in (None, own_stream):
        current().wait_for(interface["stream"])
    packed = [stride * size for stride in strides_of(shape)]
    strides = interface.get("strides") or packed
    is_packed = all(length == 1 or a == b for length, a, b in zip(shape, strides, packed, strict=True))
    if is_packed and not is_read_only and address % size == 0:
        return Buffer(owner, address, shape, dtype)
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    below = sum(min(reach, 0) for reach in reaches)
    extent = Buffer(owner, address + below, (sum(map(abs, reaches)) + size,), np.dtype("uint8"))
    copy = gathered(extent, (*shape, size), (-below, [*strides, 1]))
    current().synchronize()  # the owner may free the memory, and reuse it on another stream
    return Buffer(copy.owner, copy.address, shape, dtype)
