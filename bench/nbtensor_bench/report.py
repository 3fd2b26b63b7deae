"""Turns the timings of `run` into comparisons, and those into text."""

import math
import statistics
from typing import Any, NamedTuple

from tabulate import tabulate

from nbtensor_bench.peers import OURS

_AGREEMENT = 2e-3
SLOW_RATIO = 1.5
_SLOWEST_SHOWN = 15


class Timings(NamedTuple):
    """For one benchmark or line of the sweep, each library's best outcome so far, or why it has none."""

    best: dict[str, dict[str, Any]]
    failures: dict[str, str]

    @property
    def ms(self) -> dict[str, float]:
        """Each library's time."""
        return {library: outcome["ms"] for library, outcome in self.best.items()}

    @property
    def fastest_peer(self) -> str | None:
        """The peer with the best time, if any ran."""
        return min((library for library in self.best if library not in OURS), key=self.ms.__getitem__, default=None)


def benchmark_row(timings: Timings, bandwidth: float) -> dict[str, Any]:
    """What is reported of a benchmark. A lead below 1 is a loss."""
    ms, peer, ours = timings.ms, timings.fastest_peer, timings.best["nbtensor"]
    results = {library: outcome["result"] for library, outcome in timings.best.items()}
    return {
        "ms": ms,
        "lead": ms[peer] / ours["ms"] if peer else None,
        "compiled_lead": ms[peer] / ms["compiled"] if peer and "compiled" in ms else None,
        "fastest_peer": peer,
        "is_loss": ms[peer] < ours["ms"] if peer else None,
        "is_compiled_loss": ms[peer] < ms["compiled"] if peer and "compiled" in ms else None,
        "bandwidth_share": 1e3 * ours["traffic"] / ours["ms"] / bandwidth,
        "results": results,
        "agree": all(math.isclose(result, ours["result"], rel_tol=_AGREEMENT) for result in results.values()),
        "failures": timings.failures,
    }


def signatures_agree(ours: list[list[float]], theirs: list[list[float]]) -> bool:
    """Whether the signatures of two lists of arrays match. Each starts with the error that it allows."""
    return len(ours) == len(theirs) and all(
        abs(a - b) <= first[0]
        for first, second in zip(ours, theirs, strict=True)
        for a, b in zip(first, second, strict=True)
    )


def sweep_summary(timings: dict[str, Timings]) -> dict[str, Any]:
    """What is reported of the operator sweep, slowest line first. A ratio is nbtensor's time over the peer's."""
    lines: dict[str, dict[str, Any]] = {}
    for name, line in timings.items():
        peer, ours = line.fastest_peer, line.best["nbtensor"]["result"]
        lines[name] = {
            "ms": line.ms,
            "peer": peer,
            "ratio": line.ms["nbtensor"] / line.ms[peer] if peer else None,
            "agree": all(signatures_agree(ours, outcome["result"]) for outcome in line.best.values()),
            "failures": line.failures,
        }
    ratios = [line["ratio"] for line in lines.values() if line["peer"]]
    return {
        "lines": dict(sorted(lines.items(), key=lambda item: (-(item[1]["ratio"] or 0), -item[1]["ms"]["nbtensor"]))),
        "compared": len(ratios),
        "slow_ratio": SLOW_RATIO,
        "slow": sum(ratio > SLOW_RATIO for ratio in ratios),
        "geometric_mean": statistics.geometric_mean(ratios) if ratios else None,
    }


def verdict(row: dict[str, Any]) -> str:
    """Whether nbtensor won a benchmark, and against whom."""
    peer, is_loss = row["fastest_peer"], row["is_loss"]
    if peer and row["is_compiled_loss"] not in (None, is_loss):
        return f"beats {peer} only when {'compiled' if is_loss else 'plain'}"
    return f"{'loses to' if is_loss else 'beats'} {peer}" if peer else "no peer"


def _table(headers: list[str], cells: list[list[str]]) -> str:
    alignment = ["left", *["right"] * (len(headers) - 2), "left"]
    return tabulate(cells, headers, "plain", disable_numparse=True, colalign=alignment)


def _cell(number: float | None, template: str) -> str:
    return "-" if number is None else template.format(number)


def _failures(rows: dict[str, Any]) -> list[str]:
    return [f"{peer} did not run {name}: {why}" for name, row in rows.items() for peer, why in row["failures"].items()]


def benchmarks_text(rows: dict[str, Any], libraries: list[str]) -> str:
    """The table of benchmarks, and a count of wins and losses."""
    cells = [
        [
            name,
            *(_cell(row["ms"].get(library), "{:.2f}") for library in libraries),
            f"{row['bandwidth_share']:.0%}",
            _cell(row["lead"], "{:.2f}x"),
            _cell(row["compiled_lead"], "{:.2f}x"),
            verdict(row),
        ]
        for name, row in rows.items()
    ]
    text = [_table(["", *libraries, "bandwidth", "lead", "compiled lead", "fastest peer"], cells), *_failures(rows)]
    for subject, key in (("\nnbtensor", "is_loss"), ("Compiled, it", "is_compiled_loss")):
        if compared := sum(row[key] is not None for row in rows.values()):
            losses = [name for name, row in rows.items() if row[key]]
            text.append(f"{subject} is the fastest in {compared - len(losses)} of {compared}.")
            text[-1] += f" It loses in {', '.join(losses)}." if losses else ""
    return "\n".join(text)


def sweep_text(summary: dict[str, Any]) -> str:
    """The slowest lines of the sweep, among them all that are past the limit, and the figures for the whole."""
    lines, compared = summary["lines"], summary["compared"]
    cells = [
        [
            name,
            f"{line['ms']['nbtensor']:.3f}",
            _cell(line["ms"].get(line["peer"]), "{:.3f}"),
            _cell(line["ratio"], "{:.2f}x"),
            line["peer"] or "no peer",
        ]
        for name, line in list(lines.items())[: max(_SLOWEST_SHOWN, summary["slow"])]
    ]
    text = [_table([f"slowest {len(cells)} of {len(lines)} lines", "nbtensor", "peer", "ratio", ""], cells)]
    text += [*_failures(lines), ""]
    if compared:
        slow = f"{summary['slow']} of {compared} lines take over {SLOW_RATIO}x their peer's time"
        text.append(f"{slow}. The geometric mean is {summary['geometric_mean']:.2f}x; lower is better.")
    if compared < len(lines):
        text.append(f"{len(lines) - compared} lines had no peer. The sweep's peers are torch, and scipy for CSR.")
    return "\n".join(text)


def measure_text(name: str, row: dict[str, Any]) -> str:
    """A measure's figures, one on each line, or the reason why it has none."""
    if row["skipped"] or row["failure"]:
        return f"{name} is skipped: {row['skipped']}" if row["skipped"] else f"{name} failed: {row['failure']}"
    cells = [
        [f"  {key.replace('_', ' ')}", f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"]
        for key, value in row["figures"].items()
    ]
    options = {"disable_numparse": True, "preserve_whitespace": True, "colalign": ["left", "right"]}
    return f"{name}\n{tabulate(cells, tablefmt='plain', **options)}"
