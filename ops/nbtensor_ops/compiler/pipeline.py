"""Numba's pipeline, stopped at LLVM's intermediate code.

Numba would optimise each function and load its machine code, though `objects` does both again for the whole kernel.
That takes a fifth of the build, and a kernel that is optimised twice comes out slower.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.cpu import CPUContext


class _Library(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _no_executable(library: Any, description: Any, environment: Any) -> object:
    """Numba knows a compiled function by this object, which must be a built-in of its own. Nothing calls it."""
    library._ensure_finalized()
    return object().__sizeof__


class UnoptimisedCompiler(Compiler):
    """A `pipeline_class` whose functions can be linked into others, but not called from Python."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        context: CPUContext = self.state.targetctx  # a copy, for this function alone
        context.get_executable = _no_executable
        self.state.library = _Library(context.codegen(), "kernel")
