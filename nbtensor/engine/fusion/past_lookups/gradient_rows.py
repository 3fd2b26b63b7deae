"""Which rows the gradient of a table would store if nothing were moved. A lazy optimizer steps just those."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtensor.core.array import Tensor
from nbtensor.core.dispatch import apply1
from nbtensor.core.graph import Node, ancestors
from nbtensor.core.modes import Scope, local
from nbtensor.core.op import kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, ROW_SPARSE
from nbtensor.core.step import Step
from nbtensor.core.storage import RowSparse
from nbtensor.engine.fusion.past_lookups.functions import Function
from nbtensor.operators.elementwise.binary import AddN
from nbtensor.operators.elementwise.pointwise import SameShape, densely
from nbtensor.operators.shape.slicing import _PlaceRows

# For the kernels whose row-sparse result stores the rows that some inputs do, those inputs.
_ROWS_COME_FROM = {
    **dict.fromkeys(("left_entries", "left_rows", "stored_entries", "stored_rows", "within_rows"), slice(1)),
    **dict.fromkeys(("union_of_entries", "union_of_rows", "through_wider"), slice(None)),
    "stored_rows_times_dense": slice(1),
    "right_entries": slice(1, 2),
}


# A gradient stores the rows that were looked up, or those of them that are not zero, or is dense, or there is none.
IN_USE, NONZERO, NOTHING = "in use", "nonzero", "nothing"


class Flow(NamedTuple):
    """How a gradient reaches an operand. `stores` is `IN_USE`, `NONZERO`, `DENSE` or `NOTHING`.

    Where the operators' own rules already cost just the rows in use, `rule` takes the function's gradient and operands.
    """

    stores: str
    rule: Function | None = None


def _on_rows_of(head: Node, nodes: Sequence[Node]) -> set[Node]:
    """Those of `nodes` that store the same rows as `head`."""
    alike = {head} if head.plan.spec.stype == ROW_SPARSE else set()
    for node in nodes:
        sources = _ROWS_COME_FROM.get(node.plan.kernel_name)
        if sources and node.plan.spec.stype == ROW_SPARSE and all(x in alike for x, _ in node.inputs[sources]):
            alike.add(node)
    return alike


def _is_of_slices(node: Node) -> bool:
    return isinstance(node.op, _PlaceRows) or (type(node.op) is AddN and all(_is_of_slices(x) for x, _ in node.inputs))


def _flow(gradient: Tensor | None, scratch: Any) -> Flow | None:
    if gradient is None or gradient.stype == DENSE:
        return Flow(NOTHING if gradient is None else DENSE)
    entry = scratch.entry_of(gradient)
    nodes = [node for node in ancestors([entry]) if node.op is not None]
    alike = _on_rows_of(scratch.variables[0], nodes)
    if entry[0] not in alike:
        return Flow(NONZERO) if _is_of_slices(entry[0]) else None
    if not alike.issuperset(nodes):
        return Flow(IN_USE)
    for node in nodes:
        node.cut_at = 0  # a recorded backward pass goes through the rule
    return Flow(IN_USE, Function.of(nodes, [(node, 0) for node in scratch.variables], entry))


def flows_of(function: Function, head_stype: str, scratch: Any) -> tuple[Flow, ...] | None:
    """The flow to each operand, found by differentiating in the empty trace `scratch`.

    It is None if a gradient stores other rows, such as all that its table does.
    """
    head = scratch.variable(function.spec.unmasked().stored_as(head_stype))
    operands = [scratch.variable(spec) for spec in function.operands]
    stypes = [ROW_SPARSE if at < function.table_count else DENSE for at in range(len(operands))]
    wanted = [stype if x._spec.dtype.kind == "f" else None for stype, x in zip(stypes, operands, strict=True)]
    with Scope(False, None), scratch.active():
        gradients = function.gradients(operands, head, wanted)
    flows = [_flow(each, scratch) if stype else Flow(DENSE) for each, stype in zip(gradients, wanted, strict=True)]
    return tuple(filter(None, flows)) if all(flows) else None


class NonzeroRows(SameShape):
    """Drops rows of zeros, as a dense gradient does on its way into a row-sparse buffer."""

    name = "_nonzero_rows"
    stands_for_dense: bool

    @kernel(ROW_SPARSE, gives=ROW_SPARSE)
    def without_zeros(self, plan: Plan, x: RowSparse) -> RowSparse:
        backend = plan.backend
        kept = backend.nonzero_rows(x.values)
        return RowSparse(backend.gather_rows(x.values, kept), backend.gather_rows(x.indices, kept), x.shape)

    def gradient(self, step: Step, grad: Tensor, x: Tensor) -> list[Tensor]:
        return [grad]


def stored_as_before(rows: Tensor, stores: str, wanted: str) -> Tensor:
    """A gradient that stores the rows in use, as its flow would give it for a buffer in the `wanted` storage."""
    if stores == IN_USE:
        return rows
    if wanted != ROW_SPARSE or (stores == DENSE and local.mode.recording):
        return densely(rows)
    return apply1(NonzeroRows(stands_for_dense=stores == DENSE), rows)
