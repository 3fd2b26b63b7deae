"""Saying what a compiled step runs."""

from collections import Counter
from collections.abc import Iterable

from nbtensor.engine.lowering.replays import Replay
from nbtensor.training.compiled import StepProgram


def _listed(names: Iterable[str]) -> str:
    counts = Counter(name.lstrip("_") for name in names)
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())


def describe(step: StepProgram) -> str:
    """A line for each launch of `step`, and for each operator that Python calls."""
    lines, launches, calls = [], 0, 0
    for node in step.program.nodes:
        if isinstance(node.op, Replay):
            lines += ["Replayed natively:", *[f"  {kernel}: {_listed(parts)}" for kernel, parts in node.op.launches]]
            launches += len(node.op.launches)
        else:
            why = (
                "works on dense copies of sparse arrays" if node.plan.is_fallback else "runs as it does outside a step"
            )
            lines.append(f"From Python: {node.op.name}, giving {node.plan.spec}, which {why}")
            calls += 1
    if step.reason is None:
        lines += ["Updates, replayed natively:", *[f"  {kernel}: {names}" for kernel, names in step.update_launches]]
    else:
        lines.append(f"From Python: the updates, because {step.reason}")
    launches += len(step.update_launches)
    return "\n".join([f"The step has {launches} native launches, and Python calls {calls} of its operators.", *lines])
