"""The chart of `nbtensor-bench run --plot`."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter


def draw(times: dict[str, dict[str, float]], setting: str, path: Path) -> None:
    """Draw each library's time on each benchmark as a multiple of nbtensor's."""
    figure = Figure(figsize=(8, 1.6 + 0.35 * len(times)), layout="constrained")
    axes = figure.subplots()
    libraries = dict.fromkeys(library for row in times.values() for library in row)
    for library, marker in zip(libraries, "|osD^", strict=False):
        names = [name for name in times if library in times[name]]
        axes.plot(
            [times[name][library] / times[name]["nbtensor"] for name in names],
            names,
            marker,
            label=library,
            markersize=8,
        )
    axes.axvline(1, color="C0", linewidth=1)
    axes.set(xscale="log", xlabel="time as a multiple of nbtensor's (further right is slower)", title=setting)
    ticks = [tick for tick in (0.2, 0.5, 1, 2, 5, 10, 20, 50, 100) if axes.get_xlim()[0] <= tick <= axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(libraries), frameon=False)
    figure.savefig(path, dpi=110)
