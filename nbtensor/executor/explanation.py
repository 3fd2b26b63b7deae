"""What `Executor.explain` and `debug_str` report."""

from collections.abc import Collection, Sequence

from nbtensor.core.graph import Entry
from nbtensor.core.spec import DENSE, Spec
from nbtensor.engine.program import Program
from nbtensor.executor.graphs import Function

_COLUMNS = ("pass", "node", "operator", "inputs", "outputs", "kernel")
# Every line of a table is as wide as the widest, so one operator of many inputs must not list them all.
_MAX_SHOWN = 6


def _described(specs: Sequence[Spec]) -> str:
    shown = (f"{x.dtype}{list(x.shape)}{'' if x.stype == DENSE else ' ' + x.stype}" for x in specs[:_MAX_SHOWN])
    return ", ".join(shown) + (f" and {len(specs) - _MAX_SHOWN} more" if len(specs) > _MAX_SHOWN else "")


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


def _held_bytes(program: Program, kept: Collection[Entry]) -> tuple[int, int]:
    """The most bytes of dense results that a run holds at one time, and those that it holds at its end."""
    slot_of = program.slot_of
    owners = {slot_of[view]: slot_of[owner] for view, owner in program.owners.items()}

    def memory(entry: Entry) -> int:
        return owners.get(slot_of[entry], slot_of[entry])

    last_use = {memory(entry): node for node in program.nodes for entry in node.inputs}
    lasting = {memory(entry) for entry in (*program.outputs, *kept)}
    sizes: dict[int, int] = {}
    held = peak = 0
    for node in program.nodes:
        results = {} if node.plan.aliases else dict(enumerate(node.plan.outputs, slot_of[node, 0]))
        for slot, spec in results.items():
            sizes[slot] = spec.size * spec.dtype.itemsize * (spec.stype == DENSE)
            held += sizes[slot]
        peak = max(peak, held)
        for slot in {*results, *map(memory, node.inputs)} - lasting:
            if last_use.get(slot, node) is node:
                held -= sizes.pop(slot, 0)
    return peak, held


def peak_bytes(function: Function) -> int:
    """The most bytes of dense results that a forward and a backward pass hold at one time."""
    if not any(function.wanted):
        return _held_bytes(function.programs.forward, ())[0]
    backward = function.gradient(function.output_stypes).backward
    peak, saved = _held_bytes(function.programs.forward, backward.reads)
    return max(peak, saved + _held_bytes(backward.program, ())[0])
