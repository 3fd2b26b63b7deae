"""Time kernels, models and single operators beside whichever peers are installed, and measure tables."""

import argparse
import json
import math
import platform
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

import nbtensor as mx
from nbtensor import MXNetError
from nbtensor_bench import peers, report
from nbtensor_bench.peers import OURS, PEERS, WorkerError, Workers
from nbtensor_bench.report import Timings
from nbtensor_bench.suite.problems import BENCHMARKS
from nbtensor_bench.suite.sweep import lines as sweep_lines
from nbtensor_bench.tables.measures import MEASURES, why_skipped

_NAMES = (*BENCHMARKS, *MEASURES)
_SETTINGS = ("size", "threads", "dtype", "device")
# A peer that took more than this multiple of the fastest peer's time cannot decide the lead, and is not timed again.
_CONTENDING = 1.5


def _positive(kind: type) -> Any:
    def parse(text: str) -> Any:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    parse.__name__ = kind.__name__
    return parse


def _benchmark(name: str) -> str:
    if name not in _NAMES:
        raise argparse.ArgumentTypeError(f"no benchmark is called {name!r}; choose from {', '.join(_NAMES)}")
    return name


def _peer(text: str) -> tuple[str, str]:
    name, _, python = text.partition("=")
    if name not in (*PEERS, "none"):
        raise argparse.ArgumentTypeError(f"no peer is called {name!r}; choose from {', '.join(PEERS)} or none")
    return name, python or sys.executable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `run`."""
    parser.add_argument(
        "names",
        nargs="*",
        type=_benchmark,
        metavar="NAME",
        help="the benchmarks and measures to run (default: all, and the sweep)",
    )
    parser.add_argument(
        "--operators", nargs="*", metavar="WORD", help="run the operator sweep, or its lines that hold one of the words"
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
    parser.add_argument(
        "--seconds",
        type=_positive(float),
        default=0.5,
        help="for each timing, and a tenth of it in the sweep (default: 0.5)",
    )
    choices = (
        f"{', '.join(PEERS)} or none, with the interpreter that has it; repeatable (default: all that are installed)"
    )
    parser.add_argument("--peer", action="append", type=_peer, metavar="NAME[=PYTHON]", help=choices)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw them, with matplotlib")


def _chosen(options: argparse.Namespace) -> tuple[list[str], dict[str, str]]:
    """The benchmarks and measures to run, and the lines of the sweep with their peers."""
    if options.operators is None:
        return (options.names, {}) if options.names else (list(_NAMES), sweep_lines([]))
    for word in options.operators:
        if not sweep_lines([word]):
            raise MXNetError(f"no line of the operator sweep has {word!r} in its name")
    return options.names, sweep_lines(options.operators)


def _work(workers: Workers, library: str, name: str, options: argparse.Namespace) -> dict[str, Any]:
    request = {key: getattr(options, key) for key in (*_SETTINGS, "seconds")}
    return workers.ask({**request, "library": library, "name": name})


def _take_turns(
    workers: Workers, name: str, libraries: list[str], timings: Timings, options: argparse.Namespace
) -> None:
    """Time one library straight after another, so that a noisy spell hits all alike."""
    ms, fastest = timings.ms, timings.fastest_peer
    outrun = [peer for peer in ms if fastest and peer not in OURS and ms[peer] > _CONTENDING * ms[fastest]]
    for library in libraries:
        if library in outrun or library in timings.failures:
            continue
        try:
            outcome = _work(workers, library, name, options)
        except WorkerError as error:
            if library in OURS:
                raise MXNetError(f"{name} failed{' when compiled' * (library == 'compiled')}: {error}") from None
            timings.failures[library] = str(error)
        else:
            if outcome["ms"] < ms.get(library, math.inf):
                timings.best[library] = outcome


def _time_all(
    entrants: dict[str, list[str]], interpreters: dict[str, str], options: argparse.Namespace
) -> dict[str, Timings]:
    """Time each name in the libraries that enter it. Each round has new processes."""
    timings = {name: Timings({}, {}) for name in entrants}
    with tqdm(total=options.rounds * len(entrants), leave=False, disable=None) as progress:
        for _ in range(options.rounds):
            with Workers(interpreters, options.threads) as workers:
                for name, entering in entrants.items():
                    progress.set_description(name)
                    libraries = [library for library in interpreters if library in entering]
                    _take_turns(workers, name, libraries, timings[name], options)
                    progress.update()
    return timings


def _measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    """A measure's figures, or why it has none. Each round has a new process, whose memory nothing else has used."""
    if reason := why_skipped(name, options.device, options.dtype):
        return {"figures": {}, "skipped": reason, "failure": None}
    rounds = []
    try:
        for _ in range(options.rounds if MEASURES[name].is_timed else 1):
            with Workers({"nbtensor": sys.executable}, options.threads) as workers:
                rounds.append(_work(workers, "nbtensor", name, options))
    except WorkerError as error:
        return {"figures": {}, "skipped": None, "failure": str(error)}
    # The two sides of a ratio must come from one process, so the quickest round counts as a whole.
    best = min(rounds, key=lambda figures: sum(value for key, value in figures.items() if key.endswith("_ms")))
    return {"figures": best, "skipped": None, "failure": None}


def run(options: argparse.Namespace) -> None:
    """Print the tables. Raises if the libraries' results disagree, or a measure fails."""
    if options.plot and not peers.is_installed(sys.executable, "matplotlib"):
        raise MXNetError("--plot needs matplotlib: pip install matplotlib")
    for path in filter(None, (options.json, options.plot)):
        if not path.parent.is_dir():  # found now, and not after minutes of timing
            raise MXNetError(f"cannot write {path}: there is no folder {path.parent}")
    chosen, lines = _chosen(options)
    names = [name for name in chosen if name in BENCHMARKS]
    for name in names.copy():
        if reason := peers.why_not_run(name, options.device):
            print(f"{name} is skipped: {reason}")
            names.remove(name)
    if options.plot and not (names or lines):
        raise MXNetError("--plot draws benchmarks and the sweep, and only measures are left to run")
    interpreters, left_out = peers.choose(options.peer, options.device, options.dtype)
    if left_out:
        print("Left out: " + ", ".join(f"{peer} ({reason})" for peer, reason in left_out.items()))
    try:
        with Workers(interpreters, options.threads) as workers:
            bandwidth = _work(workers, "nbtensor", "bandwidth", options)["bytes_per_second"]
    except WorkerError as error:
        raise MXNetError(str(error)) from None
    setting = f"{options.device}, {options.threads} threads, {options.dtype}, size {options.size:g}"
    print(f"Median ms a step ({setting}). Copying memory runs at {bandwidth / 1e9:.1f} GB/s.")

    rows, sweep = {}, None
    if names:
        entries = {**OURS, **{name: peer.benchmarks for name, peer in PEERS.items()}}
        entrants = {name: [library for library in entries if name in entries[library]] for name in names}
        timings = _time_all(entrants, interpreters, options)
        rows = {name: report.benchmark_row(timings[name], bandwidth) for name in names}
        print("\n" + report.benchmarks_text(rows, list(interpreters)))
    if lines:
        sweep = report.sweep_summary(
            _time_all({line: ["nbtensor", peer] for line, peer in lines.items()}, interpreters, options)
        )
        print("\n" + report.sweep_text(sweep))
    measured = {}
    for name in filter(MEASURES.__contains__, chosen):
        measured[name] = _measure(name, options)
        print("\n" + report.measure_text(name, measured[name]))

    results = {key: getattr(options, key) for key in _SETTINGS}
    results |= {"machine": platform.machine(), "version": mx.__version__, "bytes_per_second": bandwidth}
    results |= {"left_out": left_out, "benchmarks": rows, "operators": sweep, "measures": measured}
    if options.json:
        # JSON has no NaN or infinity, which a run that diverged gives as its result.
        finite = json.loads(json.dumps(results), parse_constant=lambda _: None)
        options.json.write_text(json.dumps(finite, indent=2) + "\n")
    if options.plot:
        from nbtensor_bench.plot import draw

        draw(results, setting, options.plot)
    disagreements = [f"{name} {row['results']}" for name, row in rows.items() if not row["agree"]]
    disagreements += [name for name, line in (sweep["lines"] if sweep else {}).items() if not line["agree"]]
    if disagreements:
        raise MXNetError(f"the libraries' results differ: {'; '.join(disagreements)}")
    if failures := [f"{name} failed: {row['failure']}" for name, row in measured.items() if row["failure"]]:
        raise MXNetError("; ".join(failures))
