import os
import signal
import subprocess
import sys

import pytest

CAUGHT = "try: sys.exit(2)\nexcept SystemExit: pass"
UNWOUND = "def main():\n try: sys.exit(2)\n finally: print()\nmain()"


@pytest.mark.parametrize(
    ("ranks", "program", "status"),
    [
        (2, "1 / 0", -signal.SIGTERM),
        (2, UNWOUND, -signal.SIGTERM),
        (2, "sys.exit(0)", 0),
        (2, CAUGHT, 0),
        (1, "sys.exit(3)", 3),
    ],
)
def test_a_rank_that_fails_before_mpi_starts_dies_of_a_signal(ranks, program, status):
    command = [sys.executable, "-c", f"import sys, nbtensor\n{program}"]
    assert subprocess.run(command, env=os.environ | {"PMI_SIZE": str(ranks)}, capture_output=True).returncode == status
