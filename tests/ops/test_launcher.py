import math

import numpy as np
import pytest

from nbtensor_ops import launcher

FLOAT32 = np.dtype("float32")


@pytest.mark.skipif(not launcher.IS_NATIVE, reason="only the C launcher has a pool")
@pytest.mark.parametrize("size", [256, 5000, 600_000])
def test_pooled_buffers_are_aligned_reused_and_cleared_on_request(size):
    first = launcher.empty((size,), FLOAT32)
    first[:] = 1
    address, view = first.ctypes.data, first[1:]
    del first
    other = launcher.empty((size,), FLOAT32)
    assert address % 64 == 0 and other.ctypes.data != address
    del view
    again = launcher.zeros((size,), FLOAT32)
    assert again.ctypes.data == address and not again.any()


@pytest.mark.parametrize(
    "files,cores",
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"a/cpu.max": "150000 100000", "a/b/cpu.max": "400000 100000"}, 1.5),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ({"cpu/c/d/cpu.cfs_quota_us": "50000", "cpu/c/d/cpu.cfs_period_us": "100000"}, 0.5),
        ({"cpu/c/cpu.cfs_quota_us": "200000", "cpu/c/cpu.cfs_period_us": "100000", "a/cpu.max": "3 1"}, 2),
        ({"cpu/e/cpu.cfs_quota_us": "200000", "cpu/e/cpu.cfs_period_us": "100000", "c/cpu.max": "3 1"}, math.inf),
    ],
)
def test_the_cpu_quota_is_the_tightest_of_the_control_groups(tmp_path, files, cores):
    membership = "3:cpuset:/e\n2:cpu,cpuacct:/c/d\n1:name=systemd:/e f\n0::/a/b\n"
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert launcher._cpu_quota(str(tmp_path), str(tmp_path / "membership")) == cores


def test_a_bad_thread_count_is_refused():
    before = launcher.get_num_threads()
    with pytest.raises(ValueError, match="threads"):
        launcher.set_num_threads(0)
    assert launcher.get_num_threads() == before
