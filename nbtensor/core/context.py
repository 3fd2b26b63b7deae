"""Contexts: the device that an array lives on."""

from __future__ import annotations

import operator
import threading
from typing import TYPE_CHECKING, Any, cast

from nbtensor.core.errors import InvalidArgument, MXNetError, WrongType
from nbtensor.core.scoped import HasInnermost, Innermost
from nbtensor_ops import backend as backends
from nbtensor_ops import cpu as cpu_functions
from nbtensor_ops.backend import Buffer, HostArray

if TYPE_CHECKING:
    from nbtensor_ops.cuda.runtime.backend import DeviceBackend
    from nbtensor_ops.cuda.runtime.device import Device

Backend = backends.Backend[Buffer]

_host: backends.Backend[HostArray] = cpu_functions
# Each backend takes only its own buffers. Plans see to that, so from here on a buffer is just a Buffer.
_CPU = cast(Backend, _host)


class Context(metaclass=HasInnermost):
    """A device. As a `with` block, it is the default for new arrays in this thread."""

    __slots__ = ("device_id", "device_type")
    device_type: str
    device_id: int

    devstr2type = {"cpu": 1, "gpu": 2, "cpu_pinned": 3, "cpu_shared": 5}
    devtype2str = {number: name for name, number in devstr2type.items()}
    default_ctx = Innermost(lambda: _defaults.stack)
    _interned: dict[tuple[str, int], Context] = {}

    def __new__(cls, device_type: str | Context, device_id: int = 0) -> Context:
        if isinstance(device_type, Context):
            return device_type
        if device_type not in cls.devstr2type or operator.index(device_id) < 0:
            raise InvalidArgument(f"no such device: {device_type}({device_id})")
        context = super().__new__(cls)
        context.device_type, context.device_id = device_type, operator.index(device_id)
        return cls._interned.setdefault((device_type, context.device_id), context)

    def __reduce__(self) -> tuple[Any, ...]:
        return Context, (self.device_type, self.device_id)

    def __repr__(self) -> str:
        return f"{self.device_type}({self.device_id})"

    def __enter__(self) -> Context:
        _defaults.stack.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _defaults.stack.pop()

    @property
    def device_typeid(self) -> int:
        """The number that stands for the device type in MXNet's files."""
        return self.devstr2type[self.device_type]

    def empty_cache(self) -> None:
        """Give the device's pooled, unused memory back to the system."""
        backend_of(self).empty_pool()


class _Defaults(threading.local):
    def __init__(self) -> None:
        self.stack: list[Context] = [Context("cpu")]


_defaults: _Defaults = _Defaults()


def cpu(device_id: int = 0) -> Context:
    """The CPU. Every id means the same processors and memory."""
    return Context("cpu", device_id)


def cpu_pinned(device_id: int = 0) -> Context:
    """The CPU, under the name that MXNet gives to page-locked memory."""
    return Context("cpu_pinned", device_id)


def gpu(device_id: int = 0) -> Context:
    """An NVIDIA GPU."""
    return Context("gpu", device_id)


def current_context() -> Context:
    """The context of the innermost `with` block in this thread, else the CPU."""
    return _defaults.stack[-1]


def num_gpus() -> int:
    """How many GPUs nbtensor can use."""
    from nbtensor_ops.cuda.runtime.backend import survey  # a CPU program never loads the CUDA kernels

    return survey()[0]


def as_context(ctx: Context | None) -> Context:
    """Check a `ctx` argument, which defaults to the current context."""
    if ctx is None:
        return _defaults.stack[-1]
    if not isinstance(ctx, Context):
        raise WrongType(f"ctx must be a Context such as cpu(), not {ctx!r}")
    return ctx


_gpu_backends: dict[Context, Backend] = {}


def _open_gpu(ctx: Context) -> Backend:
    from nbtensor_ops.cuda.runtime import backend

    count, reason = backend.survey()
    if ctx.device_id >= count:
        advice = '. It takes an NVIDIA GPU, a driver for CUDA 13 and `pip install "nbtensor[cuda]"`'
        raise MXNetError(f"cannot use {ctx}: {reason}{'' if count else advice}")
    return _gpu_backends.setdefault(ctx, cast(Backend, backend.DeviceBackend(backend.open_device(ctx.device_id))))


def backend_of(ctx: Context) -> Backend:
    """The kernels of a device. Contexts that share memory share a backend."""
    if ctx.device_type == "gpu":
        return _gpu_backends.get(ctx) or _open_gpu(ctx)
    return _CPU


def device_of(ctx: Context) -> Device:
    """The GPU behind a context, for exchanging its memory with other libraries."""
    return cast("DeviceBackend", backend_of(ctx)).device


def synchronize_all() -> None:
    """Wait for every device that has been used."""
    for backend in (_CPU, *_gpu_backends.values()):
        backend.synchronize()
