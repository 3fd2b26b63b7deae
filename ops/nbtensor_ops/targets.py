"""The instruction sets that kernels are compiled for, and which of them this CPU runs."""

import functools
import os
import platform

# A private part of NumPy, but already loaded. archspec would add 22 ms, a tenth of `import nbtensor`.
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found,unused-ignore]

# Best first. Each level also needs the features of those after it.
_X86_LEVELS = {
    "x86-64-v4": ("AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ"),
    "x86-64-v3": ("AVX", "AVX2", "FMA3", "F16C", "BMI", "BMI2", "LZCNT", "MOVBE"),
    "x86-64-v2": ("SSE3", "SSSE3", "SSE41", "SSE42", "POPCNT", "CX16", "LAHF"),
    "x86-64": (),
}
# An older NumPy does not list these. Real CPUs with the rest of a level have them; only a virtual one may hide them.
_LISTED_SINCE_NUMPY_2_4 = ("BMI", "BMI2", "LZCNT", "MOVBE", "CX16", "LAHF")


def known() -> list[str]:
    """Every instruction set of this processor family, best first."""
    return list(_X86_LEVELS) if platform.machine().lower() in ("x86_64", "amd64") else ["generic"]


@functools.cache
def supported() -> list[str]:
    """The instruction sets that this CPU runs, best first, none above NBTENSOR_MAX_TARGET."""
    levels = known()
    features = dict.fromkeys(_LISTED_SINCE_NUMPY_2_4, True) | __cpu_features__
    runnable: list[str] = []
    for level in reversed(levels):
        if not all(features.get(feature) for feature in _X86_LEVELS.get(level, ())):
            break
        runnable.insert(0, level)
    limit = os.environ.get("NBTENSOR_MAX_TARGET") or levels[0]
    if limit not in levels:
        raise ValueError(f"NBTENSOR_MAX_TARGET must be one of {', '.join(levels)}, not {limit!r}")
    return [level for level in runnable if levels.index(level) >= levels.index(limit)]
