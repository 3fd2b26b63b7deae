"""Compiled kernels, kept on disk so that each is compiled once per machine."""

import functools
import hashlib
from importlib import metadata
from pathlib import Path

from nbtensor_ops.compiler.cache import cached
from nbtensor_ops.cuda.kernel import Variant
from nbtensor_ops.kernel import PACKAGE_FOLDER

ENTRY_NAME = "nbtensor_kernel"


@functools.cache
def _digest() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(PACKAGE_FOLDER).rglob("*.py")))
    return hashlib.sha256(sources + metadata.version("numba-cuda").encode()).hexdigest()[:16]


def cubin_of(variant: Variant, architecture: str) -> bytes:
    """Fetch or compile a variant for an architecture such as `sm_90`."""

    def compile_now() -> bytes:
        from nbtensor_ops.cuda.compiler.ptx import assemble, ptx_of  # brings in Numba

        return assemble(ptx_of(variant), architecture)[0]

    return cached(f"cuda-{architecture}-{_digest()}", variant.name, compile_now)
