"""How nbtensor runs on this machine: its threads and its kernels."""

from typing import NamedTuple

from nbtensor.missing import explain_missing
from nbtensor_ops import kernel, launcher, targets
from nbtensor_ops.launcher import get_num_threads, set_num_threads

__all__ = ["KernelInfo", "get_num_threads", "kernel_info", "set_num_threads"]


class KernelInfo(NamedTuple):
    """Where the CPU kernels come from."""

    instruction_set: str
    is_prebuilt: bool
    has_native_launcher: bool


def kernel_info() -> KernelInfo:
    """The instruction set in use, and whether the kernels and the C launcher were built at install time."""
    library = kernel.prebuilt_library()
    return KernelInfo(library[0] if library else targets.supported()[0], library is not None, launcher.IS_NATIVE)


explain_missing(__name__)
