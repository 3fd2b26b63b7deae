"""Saying what a compiled step runs."""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nbtensor.engine.lowering.calls import Replay
from nbtensor.training.compiled import StepProgram


def _listed(names: Iterable[str]) -> str:
    counts = Counter(name.lstrip("_") for name in names)
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())


def _by_purpose(launches: Iterable[tuple[str, str]]) -> list[str]:
    """A line for each run of launches that serve the same."""
    runs = itertools.groupby(launches, operator.itemgetter(1))
    return [f"  {served} [{_listed(kernel for kernel, _ in run)}]" for served, run in runs]


def _launched(kernels: Sequence[tuple[str, str]], run: Callable[..., Any]) -> tuple[list[str], int]:
    """The lines for a replay, and its number of launches. On a GPU, `kernels` are parts, and a line is a launch."""
    if not hasattr(run, "latest_launches"):
        return _by_purpose(kernels), len(kernels)
    launches = [_by_purpose([kernels[number] for number in parts]) for parts in run.latest_launches()]
    return [";".join([first, *[x[1:] for x in others]]) for first, *others in launches], len(launches)


def describe(step: StepProgram) -> str:
    """What `step` computes, in order, with the kernels that it launches in brackets."""
    updates, launches = _launched(step.updates.launches, step.updates.run)
    lines, calls = [], 0
    not_native = "has no native form for these inputs" if step.program.is_lowered else "is in a step on several devices"
    for node in step.program.nodes:
        if isinstance(node.op, Replay):
            own, count = _launched([(kernel, _listed(x)) for kernel, x in node.op.launches], node.plan.run)
            lines += ["Replayed natively:", *own]
            launches += count
        else:
            why = "falls back on dense copies" if node.plan.is_fallback else not_native
            lines.append(f"From Python: {node.op.name.lstrip('_')}, giving {node.plan.spec}, which {why}")
            calls += 1
    if step.reason is None:
        lines += ["Updates, replayed natively:", *updates]
    else:
        lines.append(f"From Python: the updates, because {step.reason}")
    return "\n".join([f"The step has {launches} native launches, and Python calls {calls} of its operators.", *lines])
