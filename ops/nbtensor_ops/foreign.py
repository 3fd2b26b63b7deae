"""Calls from a CPU kernel into another library. `compiler.foreign` translates them."""

from typing import Any

# As many as any routine that we call takes. A C function ignores those beyond its own.
POINTERS = 11


def call_with_pointers(function: int, addresses: Any, at: int) -> None:
    """Call the C function at an address, with the POINTERS int64 `addresses` from `at` on as its arguments."""
    raise NotImplementedError("foreign calls exist only inside compiled kernels")
