"""The cases of the operator sweep, each in nbtensor and in its peer.

A process passes in only its own library, and None for the other. Where PyTorch would give a view and nbtensor a copy,
PyTorch is made to copy too.
"""

from typing import Any

from nbtensor_bench.suite.data import Data
from nbtensor_bench.suite.sweep import common, detection, grids, images, linalg, steps
from nbtensor_bench.suite.sweep.case import Case

# Ends the name of a line that times both passes of a case.
BACKWARD = " +backward"


def cases(data: Data, mx: Any = None, torch: Any = None) -> dict[str, Case]:
    """Every case by its name. No input is made until it is asked for."""
    families = common, detection, grids, images, linalg, steps
    return {case.name: case for family in families for case in family.cases(data, mx, torch)}


def lines(words: list[str]) -> dict[str, str]:
    """The peer of each line whose name holds one of the `words` in any case, or of every line if there are none."""
    found = {
        case.name + ending: case.peer
        for case in cases(Data(1, "float32")).values()
        for ending in (["", BACKWARD] if case.gradient else [""])
    }
    return {line: peer for line, peer in found.items() if any(word.lower() in line.lower() for word in words or [""])}
