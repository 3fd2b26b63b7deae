"""The list of calls that the passes of lowering rewrite."""

from collections.abc import Sequence
from typing import NamedTuple

from nbtensor.core.graph import Entry, Node
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan
from nbtensor.engine.fusion.graph import spec_at


class Call(NamedTuple):
    """An operator with its plan, the entries that it reads and those that it gives. `label` says where it is from."""

    op: Op
    plan: Plan
    inputs: Sequence[Entry]
    outputs: Sequence[Entry]
    label: str


class Replay(Op):
    """Launches that run with no Python between them. `launches` has each kernel's name, and the operators it serves."""

    name = "_replay"
    launches: tuple[tuple[str, tuple[str, ...]], ...]


def new_entry(op: Op, plan: Plan, inputs: Sequence[Entry]) -> Entry:
    """A name for the first output of a call that the trace does not have."""
    node = Node(op, inputs)
    node.plan = plan
    return node, 0


def joined(op: Op, inputs: Sequence[Entry], outputs: Sequence[Entry], label: str) -> Call:
    """A call that stands for several others. Its plan has no kernel yet."""
    return Call(op, Plan([*map(spec_at, inputs)], [*map(spec_at, outputs)], True), inputs, outputs, label)
