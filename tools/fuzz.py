"""Fuzz the readers of LibSVM, CSV, `.params` and symbol JSON: `python tools/fuzz.py TARGET --seconds 300`.

Each case writes a valid file, usually damages it, and reads it. The only allowed outcomes are
FormatError and a correct load. fuzz_targets/ says for each format what correct means.
"""

import argparse
import collections
import faulthandler
import importlib
import itertools
import random
import resource
import sys
import tempfile
import time
import traceback
from pathlib import Path

TARGETS = ("libsvm", "csv", "params", "symbol")

_SECONDS_PER_CASE = 60
_MEMORY_BYTES = 4 * 2**30
_MOST_FINDINGS = 10


def fuzz(target: str, seeds: range, seconds: float, folder: Path) -> collections.Counter[str]:
    """Run a case for each seed until the time is up, and count the outcomes."""
    run_case = importlib.import_module(f"fuzz_targets.{target}").run_case
    outcomes: collections.Counter[str] = collections.Counter()
    deadline, path = time.monotonic() + seconds, folder / "case"
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, seeds):
        faulthandler.dump_traceback_later(_SECONDS_PER_CASE, exit=True)
        try:
            outcomes[run_case(random.Random(seed), path)] += 1
        except Exception:
            outcomes["findings"] += 1
            print(f"--seed {seed} --cases 1 fails on {path.read_bytes()[:600]!r}\n{traceback.format_exc(-3)}")
            if outcomes["findings"] == _MOST_FINDINGS:
                break
    faulthandler.cancel_dump_traceback_later()
    return outcomes


def main() -> int:
    """Fuzz one target. The exit status is 1 if anything was found."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=300, help="how long to run (default: 300)")
    parser.add_argument("--cases", type=int, default=10**12, help="stop after this many")
    parser.add_argument("--seed", type=int, default=0, help="of the first case; the next ones count up")
    options = parser.parse_args()
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    with tempfile.TemporaryDirectory() as folder:
        outcomes = fuzz(
            options.target, range(options.seed, options.seed + options.cases), options.seconds, Path(folder)
        )
    counts = ", ".join(f"{outcomes[name]} {name}" for name in ("loaded", "refused", "findings"))
    print(f"{options.target}: {outcomes.total()} cases, {counts}")
    return int(outcomes["findings"] > 0)


if __name__ == "__main__":
    sys.exit(main())
