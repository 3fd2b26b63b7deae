"""What the launchers and the build assume of the processor, the system and the interpreter."""

import os
import platform
import subprocess
import sys

import pytest

from nbtensor_ops import launcher
from nbtensor_ops.compiler import build


def run(program, **environment):
    return subprocess.run([sys.executable, "-c", program], env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.skipif((platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"), reason="sets MXCSR by hand")
@pytest.mark.parametrize("kernels", ["prebuilt", "portable"])
def test_workers_round_and_flush_as_their_caller_does(kernels):
    program = """if True:
        import ctypes
        import numpy as np
        from nbtensor_ops import cpu, formulas, launcher

        x = np.resize(np.array([3e-20, 0.1, 1e-42], "f4"), 3_000_000)
        libm, modes = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        libm.fegetenv(modes)
        usual, seen = modes[7], set()
        launcher.set_num_threads(3)
        for bits in (0, 0x8040, 0x2000, 0):  # as usual, without denormals, rounding down, and as usual again
            modes[7] = usual | bits
            libm.fesetenv(modes)
            want = (x * x).view("u4")
            seen.add(want[:3].tobytes())
            for _ in range(10):
                assert (cpu.binary(formulas.multiply, x, x).view("u4") == want).all(), hex(bits)
        assert len(seen) == 3
    """
    done = run(program, NBTENSOR_KERNELS=kernels)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not launcher.IS_NATIVE or sys.platform != "linux", reason="needs the pool, and /proc")
def test_idle_blocks_give_way_when_memory_is_short():
    program = """if True:
        import resource
        import numpy as np
        from nbtensor_ops import launcher

        launcher.empty((40 << 20,), np.dtype("u1"))
        assert launcher.pool_statistics()[1] == 40 << 20
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (8 << 20),) * 2)
        launcher.empty((24 << 20,), np.dtype("u1"))
    """
    done = run(program)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name,value,cause", [("platform", "win32", "on Windows"), ("abiflags", "t", "free-threaded")])
def test_an_unsupported_system_is_refused_at_import(name, value, cause):
    done = run(f"import sys, numpy; sys.{name} = {value!r}; import nbtensor_ops.launcher")
    assert "ImportError" in done.stderr and cause in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "compiler,has_headers,cause",
    [("absent-compiler", True, "No working C compiler"), ("true", True, "No working C compiler")]
    + [("cc", False, "headers are not installed"), ("cc", True, "rejected the launcher")] * launcher.IS_NATIVE,
)
def test_the_build_says_why_it_has_no_launcher(monkeypatch, tmp_path, capsys, compiler, has_headers, cause):
    (tmp_path / "launcher.c").write_text("#include <Python.h>\n")
    if has_headers:
        (tmp_path / "Python.h").write_text("#error unusable\n")
    monkeypatch.setattr(build, "_NATIVE", tmp_path)
    monkeypatch.setattr(build.sysconfig, "get_path", lambda _: str(tmp_path))
    monkeypatch.setattr(os, "environ", os.environ | {"CC": compiler})
    assert build.main() == build.NO_LAUNCHER
    assert cause in capsys.readouterr().err
