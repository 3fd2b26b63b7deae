"""Print the versions, instruction set, threads, kernels and GPUs in use."""

import argparse
import platform
from importlib import metadata

import nbtensor as mx


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command takes none."""


def run(options: argparse.Namespace) -> None:
    """Print one fact a line."""
    kernels = mx.runtime.kernel_info()
    facts = {
        "nbtensor": mx.__version__,
        "Python": platform.python_version(),
        **{name: metadata.version(name) for name in ("NumPy", "SciPy", "Numba")},
        "system": f"{platform.system()} {platform.machine()}",
        "instruction set": kernels.instruction_set,
        "threads": mx.get_num_threads(),
        "kernels": "prebuilt" if kernels.is_prebuilt else "compiled on first use (JIT)",
        "launcher": "native" if kernels.has_native_launcher else "portable (Python)",
        "GPUs": ", ".join(str(mx.gpu(index)) for index in range(mx.num_gpus())) or "none",
    }
    for name, value in facts.items():
        print(f"{name:<17}{value}")
