"""The build hook that compiles the launcher and the kernels into the package."""

import compileall
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NO_LAUNCHER = 3  # as in nbtensor_ops.compiler.build, which cannot be imported before it is installed


class KernelBuildHook(BuildHookInterface):
    """Runs the ahead-of-time build, or leaves a pure Python package where the C launcher does not compile."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Build in the source tree, which serves wheels and editable installs alike."""
        if version == "editable":  # installers write bytecode only for the files that they copy
            for folder in ("nbtensor", "ops", "bench"):
                compileall.compile_dir(Path(self.root, folder), quiet=1)
        command = [sys.executable, "-m", "nbtensor_ops.compiler.build"]
        environment = {**os.environ, "NBTENSOR_KERNELS": "portable", "NUMBA_BOUNDSCHECK": "0"}
        done = subprocess.run(command, cwd=Path(self.root, "ops"), env=environment, check=False)
        if done.returncode == NO_LAUNCHER:
            self.app.display_warning("For that reason, nbtensor will compile its kernels on first use instead.")
            return
        done.check_returncode()
        # This tag promises nothing about other machines. auditwheel replaces it with one that names a glibc.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}", artifacts=["ops/nbtensor_ops/native/*.so"])
