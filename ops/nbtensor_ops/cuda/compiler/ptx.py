"""From a kernel variant to PTX, and from PTX to a cubin. Neither step needs a GPU or a driver."""

import re
import types as python
from unittest import mock

from nbtensor_ops.cuda.compiler.cubins import ENTRY_NAME
from nbtensor_ops.cuda.compiler.toolkit import cuda
from nbtensor_ops.cuda.compiler.translation import translated, type_of, with_translated_names
from nbtensor_ops.cuda.kernel import Variant
from nbtensor_ops.cuda.runtime.backend import OLDEST_CAPABILITY
from nbtensor_ops.cuda.runtime.device import Device

# isort: split
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba.cuda import dispatcher, types
from numba.cuda.core.compiler_lock import global_compiler_lock


def ptx_of(variant: Variant) -> str:
    """The PTX of a variant, whose entry point is called ENTRY_NAME. It serves every GPU, and the tests inspect it."""
    static = [types.Omitted(translated(value)) for value in variant.static]
    signature = (*map(type_of, variant.parameters), *static)
    # A fault of numba-cuda 0.30: its `CUDADispatcher.compile_device` ignores the `cc` given to `compile_ptx` and asks
    # the driver, which a machine without a GPU lacks. It has no setting for that, so it is patched while we compile.
    target = python.SimpleNamespace(compute_capability=OLDEST_CAPABILITY)
    with global_compiler_lock, mock.patch.object(dispatcher, "get_current_device", lambda: target):
        function = with_translated_names(variant.function)
        ptx: str = cuda.compile_ptx(function, signature, cc=OLDEST_CAPABILITY, launch_bounds=Device.block)[0]
    (entry,) = re.findall(r"\.entry (\w+)", ptx)
    return ptx.replace(entry, ENTRY_NAME)


def assemble(ptx: str, architecture: str) -> tuple[bytes, str]:
    """The cubin for an architecture such as `sm_90`, and the assembler's report of registers and spills."""
    options = LinkerOptions(arch=architecture, ptxas_options=["-v"], no_cache=True)
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
    return bytes(linker.link("cubin").code), linker.get_info_log()
