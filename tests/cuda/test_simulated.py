"""The device checks, on Numba's simulator. That is chosen at import, so each file runs in a process of its own."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
# The longest starts first.
CHECKS = sorted(
    [*FOLDER.glob("check_*.py"), FOLDER / "simulator_faults.py", FOLDER / "stream_order.py"],
    key=lambda path: "operators" not in path.stem,
)


def run_simulated(path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--maxfail=10", str(path)]
    return subprocess.run(command, env={**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}, capture_output=True, text=True)


@pytest.fixture(scope="module")
def results():
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(CHECKS, pool.map(run_simulated, CHECKS), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("path", CHECKS, ids=lambda path: path.stem)
def test_on_the_simulator(results, path):
    result = results[path]
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    assert "skipped" not in result.stdout.splitlines()[-1]
