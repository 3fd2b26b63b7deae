"""The table behind `Executor.explain`."""

from collections.abc import Sequence

from nbtensor.core.spec import DENSE, Spec
from nbtensor.engine.program import Program
from nbtensor.executor.graphs import Function

_COLUMNS = ("pass", "node", "operator", "inputs", "outputs", "kernel")


def _described(specs: Sequence[Spec]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}{'' if x.stype == DENSE else ' ' + x.stype}" for x in specs)


def _rows(direction: str, program: Program) -> list[tuple[str, ...]]:
    return [
        (
            direction,
            program.label(node),
            node.op.name,
            _described(node.plan.inputs),
            _described(node.plan.outputs),
            node.plan.kernel_name + (" (FALLBACK)" if node.plan.is_fallback else ""),
        )
        for node in program.nodes
    ]


def explain(function: Function) -> str:
    """One line for each kernel call of a Function, and a count of the fallbacks."""
    from tabulate import tabulate

    programs = {"forward": function.programs.forward}
    if any(function.wanted):
        programs["backward"] = function.gradient(function.output_stypes).backward.program
    rows = [row for direction, program in programs.items() for row in _rows(direction, program)]
    table = tabulate(rows, _COLUMNS, "plain", disable_numparse=True, preserve_whitespace=True)
    fallbacks = sum(node.plan.is_fallback for program in programs.values() for node in program.nodes)
    return f"{table}\nkernel calls: {len(rows)}; on dense copies of sparse inputs: {fallbacks}"
