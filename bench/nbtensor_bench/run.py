"""Time kernels and whole training steps, beside whichever peers are installed."""

import argparse
import json
import math
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import nbtensor as mx
from nbtensor_bench.cli import CommandError
from nbtensor_bench.suite.problems import BENCHMARKS

# For each peer, the module to look for and the benchmarks that it has (None: all).
_PEERS = {
    "torch": ("torch", None),
    "mxnet": ("mxnet", None),
    "fbgemm": ("fbgemm_gpu", ("embedding_bags",)),
    "scipy": ("scipy", ("csr_dot", "csr_t_dot")),
}
_THREAD_VARIABLES = ("NBTENSOR_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_AGREEMENT = 2e-3
# The folder goes last on the path, so that a peer's interpreter keeps its own NumPy.
_LAUNCH = "import sys; sys.path.append(sys.argv[2]); from nbtensor_bench.suite import worker; worker.main(sys.argv[1])"


class _Failed(Exception):
    """A worker ended without a result."""


def _positive(kind: type) -> Any:
    def parse(text: str) -> Any:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    parse.__name__ = kind.__name__
    return parse


def _benchmark(name: str) -> str:
    if name not in BENCHMARKS:
        raise argparse.ArgumentTypeError(f"no benchmark is called {name!r}; choose from {', '.join(BENCHMARKS)}")
    return name


def _peer(text: str) -> tuple[str, str]:
    name, _, python = text.partition("=")
    if name not in (*_PEERS, "none"):
        raise argparse.ArgumentTypeError(f"no peer is called {name!r}; choose from {', '.join(_PEERS)} or none")
    return name, python or sys.executable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `run`."""
    parser.add_argument(
        "names", nargs="*", type=_benchmark, metavar="NAME", help="the benchmarks to run (default: all)"
    )
    parser.add_argument(
        "--size", type=_positive(float), default=1.0, help="scale tables and batches by this (default: 1)"
    )
    parser.add_argument("--threads", type=_positive(int), default=mx.get_num_threads(), help="for every library")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument(
        "--rounds", type=_positive(int), default=2, help="processes for each timing; the best counts (default: 2)"
    )
    parser.add_argument("--seconds", type=_positive(float), default=0.5, help="to time each process for (default: 0.5)")
    peers = (
        f"{', '.join(_PEERS)} or none, with the interpreter that has it; repeatable (default: all that are installed)"
    )
    parser.add_argument("--peer", action="append", type=_peer, metavar="NAME[=PYTHON]", help=peers)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw them, with matplotlib")


def _is_installed(python: str, module: str) -> bool:
    probe = f"import importlib.util, sys; sys.exit(importlib.util.find_spec({module!r}) is None)"
    return subprocess.run([python, "-c", probe], check=False).returncode == 0


def _interpreters(options: argparse.Namespace) -> dict[str, str]:
    chosen = {
        name: python for name, python in options.peer or [(name, sys.executable) for name in _PEERS] if name != "none"
    }
    found = {name: python for name, python in chosen.items() if _is_installed(python, _PEERS[name][0])}
    absent = [name for name in chosen if name not in found]
    if absent and options.peer:
        raise CommandError(f"{absent[0]} is not installed for {chosen[absent[0]]}")
    if absent:
        print(f"Not installed, and so left out: {', '.join(absent)}")
    if options.device == "gpu":
        found.pop("scipy", None)
    return {"nbtensor": sys.executable, **found}


def _work(python: str, library: str, name: str, options: argparse.Namespace) -> dict[str, float]:
    request = {key: getattr(options, key) for key in ("size", "threads", "dtype", "device", "seconds")}
    command = [
        python,
        "-c",
        _LAUNCH,
        json.dumps({**request, "library": library, "name": name}),
        str(Path(__file__).parents[1]),
    ]
    environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(options.threads))
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise _Failed((done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1][:200])
    return json.loads(done.stdout.splitlines()[-1])


def _compare(name: str, interpreters: dict[str, str], bandwidth: float, options: argparse.Namespace) -> dict[str, Any]:
    libraries = [lib for lib in interpreters if lib == "nbtensor" or name in (_PEERS[lib][1] or BENCHMARKS)]
    runs: dict[str, list[dict[str, float]]] = {}
    failures: dict[str, str] = {}
    for library in libraries * options.rounds:  # in turn, so that a noisy spell hits all alike
        try:
            if library not in failures:
                outcome = _work(interpreters[library], library, name, options)
                runs.setdefault(library, []).append(outcome)
        except _Failed as error:
            failures[library] = str(error)
    if "nbtensor" in failures:
        raise CommandError(f"{name} failed: {failures['nbtensor']}")
    ms, ours = {library: min(run["ms"] for run in done) for library, done in runs.items()}, runs["nbtensor"][0]
    results = {library: done[0]["result"] for library, done in runs.items()}
    peers = [time for library, time in ms.items() if library != "nbtensor"]
    return {
        "ms": ms,
        "lead": min(peers) / ms["nbtensor"] if peers else None,
        "bandwidth_share": 1e3 * ours["traffic"] / ms["nbtensor"] / bandwidth,
        "results": results,
        "agree": all(math.isclose(result, ours["result"], rel_tol=_AGREEMENT) for result in results.values()),
        "failures": failures,
    }


def _row(first: str, cells: list[str]) -> str:
    return f"{first:<23}" + "".join(f"{cell:>11}" for cell in cells)


def run(options: argparse.Namespace) -> None:
    """Print the table. Raises if the libraries' results disagree."""
    if options.plot and not _is_installed(sys.executable, "matplotlib"):
        raise CommandError("--plot needs matplotlib: pip install matplotlib")
    interpreters = _interpreters(options)
    try:
        bandwidth = _work(sys.executable, "nbtensor", "bandwidth", options)["bytes_per_second"]
    except _Failed as error:
        raise CommandError(str(error)) from None
    setting = f"{options.device}, {options.threads} threads, {options.dtype}, size {options.size:g}"
    print(f"Median ms a step ({setting}). Copying memory runs at {bandwidth / 1e9:.1f} GB/s.\n")
    print(_row("", [*interpreters, "lead", "bandwidth"]))
    rows = {}
    for name in options.names or BENCHMARKS:
        row = rows[name] = _compare(name, interpreters, bandwidth, options)
        times = [f"{row['ms'][library]:.2f}" if library in row["ms"] else "-" for library in interpreters]
        print(
            _row(name, [*times, f"{row['lead']:.1f}x" if row["lead"] else "-", f"{row['bandwidth_share']:.0%}"]),
            flush=True,
        )
        for library, reason in row["failures"].items():
            print(f"  {library} did not run: {reason}")
    if options.json:
        context = {key: getattr(options, key) for key in ("size", "threads", "dtype", "device")}
        context |= {"machine": platform.machine(), "version": mx.__version__, "bytes_per_second": bandwidth}
        # JSON has no NaN or infinity, which a run that diverged gives as its result.
        report = json.loads(json.dumps({**context, "benchmarks": rows}), parse_constant=lambda _: None)
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    if options.plot:
        from nbtensor_bench.plot import draw

        draw({name: row["ms"] for name, row in rows.items()}, setting, options.plot)
    disagreements = {name: row["results"] for name, row in rows.items() if not row["agree"]}
    if disagreements:
        raise CommandError(f"the libraries' results differ: {disagreements}")
