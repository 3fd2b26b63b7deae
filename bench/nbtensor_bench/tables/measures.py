"""The measures by name, and when each applies."""

import importlib
import sys
from typing import NamedTuple


class Measure(NamedTuple):
    """A line for `list`, and the module of this package that has a function of the measure's name.

    The function takes the size, and also the seconds for each timing if it `is_timed`.
    """

    summary: str
    module: str
    is_timed: bool = False
    needs_linux: bool = False


MEASURES = {
    "hash_table": Measure("measure: a step on a HashEmbedding of ten million ids, over an Embedding's", "steps", True),
    "bfloat16_table": Measure(
        "measure: a step on a bfloat16 table over a float32 one's, and their bytes", "steps", True
    ),
    "retrieval_scratch": Measure("measure: the memory that retrieval's search takes", "scratch", needs_linux=True),
    "checkpoint_share": Measure("measure: a checkpoint's bytes after 1% of the rows have changed", "checkpoints"),
    "killed_saves": Measure("measure: restarts after kill -9 at 200 moments of saving", "checkpoints"),
    "file_backed": Measure(
        "measure: training a table in a file, of four times the memory allowed", "file_backed", needs_linux=True
    ),
}


def why_skipped(name: str, device: str, dtype: str) -> str | None:
    """The reason why a measure cannot run with these settings, if there is one."""
    if device != "cpu":
        return f"not run with --device {device}"
    if dtype != "float32":
        return f"not run with --dtype {dtype}"
    return "needs Linux" if MEASURES[name].needs_linux and sys.platform != "linux" else None


def take(name: str, size: float, seconds: float) -> dict[str, float]:
    """A measure's figures by name."""
    measure = MEASURES[name]
    # Imported only now, since a peer's worker loads this module with an interpreter that may lack nbtensor.
    function = getattr(importlib.import_module(f"{__package__}.{measure.module}"), name)
    figures = function(size, seconds) if measure.is_timed else function(size)
    if name == "killed_saves" and figures["consistent"] < figures["kills"]:
        raise RuntimeError(f"kill number {figures['kills']} left no consistent checkpoint")
    return figures
