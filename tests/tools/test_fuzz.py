import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "tools" / "fuzz.py"


@pytest.mark.parametrize("target", ["libsvm", "csv", "params", "symbol"])
def test_a_short_run_finds_nothing(target):
    result = subprocess.run([sys.executable, SCRIPT, target, "--cases", "300"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "300 cases" in result.stdout and " 0 loaded" not in result.stdout and " 0 refused" not in result.stdout
