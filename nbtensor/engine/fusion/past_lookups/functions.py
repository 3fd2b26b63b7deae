"""Finding the part of a trace that works on each row of some tables alone, and applying it to other rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbtensor.core.array import Tensor
from nbtensor.core.dispatch import _Densify, apply
from nbtensor.core.graph import Entry, Node, creation_time
from nbtensor.core.modes import Scope
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE, Spec
from nbtensor.engine.fusion.graph import spec_at
from nbtensor.engine.gradients import backpropagate
from nbtensor.operators.elementwise.binary import AddN, Binary
from nbtensor.operators.elementwise.casting import BlockGrad, Identity, _Cast, _CastStorage
from nbtensor.operators.elementwise.parametric import Parametric
from nbtensor.operators.elementwise.scalar import Clip, WithScalar
from nbtensor.operators.elementwise.special import _Special
from nbtensor.operators.elementwise.unary import Unary
from nbtensor.operators.linalg.dot import Dot
from nbtensor.operators.lookup.indexing import _Where
from nbtensor.operators.nn.dense import Linear
from nbtensor.operators.nn.row_norms import StandardiseRows
from nbtensor.operators.nn.softmaxes import Normalise
from nbtensor.operators.reductions.base import Reduction
from nbtensor.operators.shape.broadcasting import _Broadcasting, stretch
from nbtensor.operators.shape.creation import _OnesLike, _ZerosLike
from nbtensor.operators.shape.joining import Concat, Splitting, _Stack
from nbtensor.operators.shape.reshaping import Reshaping, view_as
from nbtensor.operators.shape.slicing import Slicing, take_region
from nbtensor_ops.dtypes import is_bfloat16

# Every lookup searches anew, so a long search would make tracing quadratic.
_MAX_NODES = 64
_ELEMENTWISE = (Unary, WithScalar, Clip, Parametric, AddN, _Cast, _Special, _Where, _Densify, _ZerosLike, _OnesLike)


def _stays_within_rows(op: Op, plan: Plan) -> bool:
    """Whether each row of the outputs comes from that row of the inputs alone, given that all have one height."""
    x, is_alone = plan.inputs[0], len(plan.inputs) == 1
    match op:
        case Reduction():
            return 0 not in op.axes(x.ndim)
        case Normalise() | Splitting() | _Stack():
            return op.axis % max(x.ndim, plan.spec.ndim) != 0
        case Concat():
            return op.dim % x.ndim != 0
        case Slicing():
            return is_alone and op.region(x.shape)[0] == range(x.shape[0])
        case Reshaping():
            return is_alone
        case _Broadcasting():
            return is_alone and x.ndim == plan.spec.ndim
        case _CastStorage():
            return op.stype == DENSE
    return isinstance(op, _ELEMENTWISE) or type(op) in (Identity, BlockGrad)


def _table_inputs(op: Op, plan: Plan) -> list[bool] | None:
    """For a function of each row, which inputs have a row for each. All rows share the others."""
    if not plan.inputs:
        return None
    x, *others = plan.inputs
    if isinstance(op, Binary):
        return [spec.ndim == plan.spec.ndim and spec.shape[0] == plan.shape[0] for spec in plan.inputs]
    is_product = isinstance(op, Linear) or (type(op) is Dot and not op.transpose_a)
    if is_product or (isinstance(op, StandardiseRows) and not op.by_row):
        return [True, *[False] * len(others)] if x.ndim > 1 else None
    return [True] * len(plan.inputs) if x.ndim and _stays_within_rows(op, plan) else None


class Call(NamedTuple):
    """An operator of a `Function`. It reads values by their numbers: the operands first, then each output in turn."""

    op: Op
    plan: Plan
    reads: tuple[int, ...]
    is_recorded: bool

    def on(self, inputs: list[Tensor], label: str) -> Any:
        """The outputs for inputs that may have another height than the planned ones."""
        op, x, planned = self.op, inputs[0], self.plan.inputs[0]
        if x.shape != planned.shape:  # these operators hold the height in their attributes
            shape = (len(x), *self.plan.shape[1:])
            match op:
                case Reshaping():
                    return view_as(x, shape)
                case _Broadcasting():
                    return stretch(x, shape)
                case Slicing():
                    return view_as(take_region(x, (range(len(x)), *op.region(planned.shape)[1:])), shape)
                case StandardiseRows():
                    op = op.replace(matrix=(op.matrix[0] // planned.shape[0] * len(x), op.matrix[1]))
        return apply(op, inputs, {"name": label} if label else None)


@dataclass(frozen=True)
class Function:
    """Some nodes of a trace, apart from it. Functions that do the same to the same specs are equal."""

    calls: tuple[Call, ...] = field(compare=False)
    identity: tuple[Any, ...]
    operands: tuple[Spec, ...]
    # So many of the first operands have a row for each row of the result.
    table_count: int
    result: int
    spec: Spec

    @staticmethod
    def of(nodes: Sequence[Node], operands: Sequence[Entry], result: Entry, table_count: int = 0) -> "Function":
        """What `nodes`, which are in order, make of `operands`."""
        outputs = [(node, index) for node in nodes for index in range(len(node.plan.outputs))]
        number = {entry: at for at, entry in enumerate([*operands, *outputs])}
        calls = [
            Call(node.op, node.plan, tuple(map(number.__getitem__, node.inputs)), not node.cut_at) for node in nodes
        ]
        identity = [(op.key, repr(op.varying), reads, is_recorded) for op, _, reads, is_recorded in calls]
        specs = tuple(map(spec_at, operands))
        return Function(tuple(calls), tuple(identity), specs, table_count, number[result], spec_at(result))

    def __call__(self, operands: Sequence[Tensor], labels: Sequence[str] = ()) -> Tensor:
        """The result for real or traced operands. In a trace, each call's nodes get its entry in `labels`."""
        values = list(operands)
        for at, call in enumerate(self.calls):
            with Scope(None if call.is_recorded else False, None):
                result = call.on([values[number] for number in call.reads], labels[at] if labels else "")
            values += result if isinstance(result, list) else [result]
        return values[self.result]

    def gradients(self, operands: Sequence[Tensor], grad: Tensor, wanted: Sequence[str | None]) -> list[Tensor | None]:
        """The gradient of each operand for which a storage type is `wanted`. Those need entries of their own."""
        with Scope(True, None):
            head = self(operands)._entry
        targets: dict[Any, str] = {x._entry: stype for x, stype in zip(operands, wanted, strict=True) if stype}
        found = backpropagate([head], [grad], targets, {node for node, _ in targets})[0] if head else {}
        return [x._entry and found.get(x._entry) for x in operands]


class Found(NamedTuple):
    """The nodes that compute each row of an array from that row of the `tables`, and from `shared` arrays."""

    nodes: list[Node]
    tables: list[Entry]
    shared: list[Entry]


def find_row_function(result: Entry) -> Found | None:
    """The function behind `result`, if it leads all the way back to variables.

    Anything else on the way, such as a random draw, has the table's size whatever is moved.
    """
    height = spec_at(result).shape[0]
    nodes: set[Node] = set()
    tables: dict[Entry, None] = {}
    shared: dict[Entry, None] = {}
    entries = [result]
    for entry in entries:
        node, spec = entry[0], spec_at(entry)
        if spec.stype == CSR or spec.shape[:1] != (height,) or len(nodes) > _MAX_NODES:
            return None
        if node.op is None:
            tables[entry] = None
        elif node not in nodes:
            are_tables = _table_inputs(node.op, node.plan)
            # An integer result is checked for overflow, in every row.
            if not are_tables or not any(are_tables) or spec.dtype.kind in "iu" or is_bfloat16(spec.dtype):
                return None
            nodes.add(node)
            for source, is_table in zip(node.inputs, are_tables, strict=True):
                if is_table:
                    entries.append(source)
                else:
                    shared[source] = None
    if any(spec_at(entry).stype != DENSE or entry in tables or entry[0] in nodes for entry in shared):
        return None
    return Found(sorted(nodes, key=creation_time), [*tables], [*shared])
