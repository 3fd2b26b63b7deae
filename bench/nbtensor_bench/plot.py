"""The chart of `nbtensor-bench run --plot`."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from nbtensor_bench.peers import PEERS
from nbtensor_bench.report import verdict

_LOSS = "firebrick"


def _draw_benchmarks(axes: Axes, rows: dict[str, Any]) -> None:
    for number, (peer, marker) in enumerate(zip([*PEERS, "compiled"], "osD^vPhX*", strict=True)):
        times = {place: row["ms"] for place, row in enumerate(rows.values()) if peer in row["ms"]}
        if times:
            ratios = [ms[peer] / ms["nbtensor"] for ms in times.values()]
            color, label = (f"C{number}", peer) if peer in PEERS else ("black", "nbtensor, compiled")
            axes.plot(ratios, list(times), marker, color=color, label=label, alpha=0.85)
    for place, row in enumerate(rows.values()):
        leads = [f"{row[key]:.2f}x{words}" for key, words in (("lead", ""), ("compiled_lead", " compiled")) if row[key]]
        text = ", ".join([*leads, verdict(row)])
        color = _LOSS if row["is_loss"] else "black"
        axes.text(1.02, place, text, color=color, va="center", transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.5, -0.5)


def _draw_sweep(axes: Axes, lines: dict[str, Any]) -> None:
    leads = [1 / line["ratio"] for line in lines.values() if line["ratio"]]
    axes.scatter(leads, range(len(leads)), 6, [_LOSS if lead < 1 else "black" for lead in leads])
    text = f"loses {sum(lead < 1 for lead in leads)} of {len(leads)}"
    axes.text(1.02, 0.5, text, va="center", transform=axes.transAxes)
    axes.set_yticks([len(leads) / 2], ["single operators"])


def draw(report: dict[str, Any], setting: str, path: Path) -> None:
    """Draw each peer's time and the compiled one as multiples of plain nbtensor's, over red where that loses."""
    panels: list[Any] = []
    if report["benchmarks"]:
        panels.append((_draw_benchmarks, report["benchmarks"], 0.2 + 0.3 * len(report["benchmarks"])))
    if report["operators"]:
        panels.append((_draw_sweep, report["operators"]["lines"], 1.2))
    heights = [height for *_, height in panels]
    figure = Figure(figsize=(11, 1.4 + sum(heights)), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (draw_panel, rows, _) in zip(column, panels, strict=True):
        axes.set_xscale("log")
        axes.plot([0.5, 2], [0, 0], linestyle="none")  # both sides of 1 are always in view
        draw_panel(axes, rows)
    low, high = column[0].get_xlim()
    ticks = [tick for tick in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100) if low <= tick <= high]
    for axes in column:
        axes.axvspan(low, 1, color=_LOSS, alpha=0.08)
        axes.axvline(1, color="black", linewidth=1)
        axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    column[0].set(title=setting, xlim=(low, high))
    column[-1].set_xlabel("time as a multiple of plain nbtensor's (further left is faster)")
    if column[0].get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=len(PEERS) + 1, frameon=False)
    figure.savefig(path, dpi=110)
