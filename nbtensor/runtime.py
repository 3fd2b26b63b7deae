"""How nbtensor runs on this machine: its threads, its kernels and its features."""

import importlib.util
from typing import NamedTuple

import numpy as np

from nbtensor.core.context import num_gpus
from nbtensor.core.errors import InvalidArgument
from nbtensor_ops import kernel, launcher, targets
from nbtensor_ops.launcher import get_num_threads, set_num_threads

__all__ = ["Feature", "Features", "KernelInfo", "feature_list", "get_num_threads", "kernel_info", "set_num_threads"]


class KernelInfo(NamedTuple):
    """Where the CPU kernels come from."""

    instruction_set: str
    is_prebuilt: bool
    has_native_launcher: bool


def kernel_info() -> KernelInfo:
    """The instruction set in use, and whether the kernels and the C launcher were built at install time."""
    library = kernel.prebuilt_library()
    return KernelInfo(library[0] if library else targets.supported()[0], library is not None, launcher.IS_NATIVE)


class Feature(NamedTuple):
    """One of the options with which MXNet could be built, and whether nbtensor has its like here."""

    name: str
    enabled: bool

    def __repr__(self) -> str:
        return f"{'✔' if self.enabled else '✖'} {self.name}"


def feature_list() -> list[Feature]:
    """MXNet's build options. Those that hold for this installation, on this machine, are enabled."""
    instruction_set = kernel_info().instruction_set
    levels = targets.known()
    x86_level = len(levels) - levels.index(instruction_set) if instruction_set.startswith("x86") else 0
    blas = np.show_config("dicts")["Build Dependencies"]["blas"]["name"].lower()
    groups = {
        "CUDA": num_gpus() > 0,
        "CPU_SSE CPU_SSE2 SSE": x86_level >= 1,
        "CPU_SSE3 CPU_SSE4_1 CPU_SSE4_2": x86_level >= 2,
        "CPU_AVX CPU_AVX2 F16C": x86_level >= 3,
        "BLAS_OPEN": "openblas" in blas,
        "BLAS_ATLAS": "atlas" in blas,
        "BLAS_MKL": "mkl" in blas,
        "BLAS_APPLE": "accelerate" in blas,
        "OPENCV": importlib.util.find_spec("cv2") is not None,
        "DIST_KVSTORE": importlib.util.find_spec("mpi4py") is not None,
        "LAPACK PROFILER INT64_TENSOR_SIZE": True,
        "CUDNN NCCL CUDA_RTC TENSORRT CPU_SSE4A OPENMP JEMALLOC MKLDNN CAFFE CXX14 SIGNAL_HANDLER DEBUG TVM_OP": False,
    }
    return [Feature(name, enabled) for names, enabled in groups.items() for name in names.split()]


class Features(dict[str, Feature]):
    """`feature_list()` by name."""

    def __init__(self) -> None:
        super().__init__({feature.name: feature for feature in feature_list()})

    def __repr__(self) -> str:
        return repr(list(self.values()))

    def is_enabled(self, feature_name: str) -> bool:
        """Whether the feature of this name, in any case, is enabled."""
        if feature_name.upper() not in self:
            raise InvalidArgument(f"unknown feature {feature_name!r}; the known ones are {', '.join(self)}")
        return self[feature_name.upper()].enabled
