"""Saying what a compiled step runs."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable

from nbtensor.engine.lowering.replays import Replay
from nbtensor.training.compiled import StepProgram


def _listed(names: Iterable[str]) -> str:
    counts = Counter(name.lstrip("_") for name in names)
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())


def _by_purpose(launches: Iterable[tuple[str, str]]) -> list[str]:
    """A line for each run of launches that serve the same."""
    runs = itertools.groupby(launches, operator.itemgetter(1))
    return [f"  {served} [{_listed(kernel for kernel, _ in run)}]" for served, run in runs]


def describe(step: StepProgram) -> str:
    """What `step` computes, in order, with the kernels that it launches in brackets."""
    lines, launches, calls = [], len(step.update_launches), 0
    for node in step.program.nodes:
        if isinstance(node.op, Replay):
            lines += ["Replayed natively:", *_by_purpose((kernel, _listed(x)) for kernel, x in node.op.launches)]
            launches += len(node.op.launches)
        else:
            why = "falls back on dense copies" if node.plan.is_fallback else "has no native form for these inputs"
            lines.append(f"From Python: {node.op.name.lstrip('_')}, giving {node.plan.spec}, which {why}")
            calls += 1
    if step.reason is None:
        lines += ["Updates, replayed natively:", *_by_purpose(step.update_launches)]
    else:
        lines.append(f"From Python: the updates, because {step.reason}")
    return "\n".join([f"The step has {launches} native launches, and Python calls {calls} of its operators.", *lines])
