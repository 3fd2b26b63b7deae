"""Devices."""

from nbtensor.core.context import Context, cpu, cpu_pinned, current_context, device_of, gpu, num_gpus
from nbtensor.core.errors import MXNetError

__all__ = ["Context", "cpu", "cpu_pinned", "current_context", "gpu", "gpu_memory_info", "num_gpus"]


def gpu_memory_info(device_id: int = 0) -> tuple[int, int]:
    """The free and the total bytes of a GPU's memory. What is pooled counts as used until `empty_cache()`."""
    device = device_of(gpu(device_id))
    if not hasattr(device.library, "cuda"):
        raise MXNetError("the simulated GPU has no memory of its own to measure")
    free, total = device.run(device.library.cuda.runtime.memGetInfo)
    return free, total
