"""Deciding, as a lookup is traced, whether it goes before the function that made its table."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from nbtensor.core.arguments import FLOAT32, FLOAT64
from nbtensor.core.array import Tensor
from nbtensor.core.dispatch import apply, apply1, apply2
from nbtensor.core.graph import Node
from nbtensor.core.modes import local
from nbtensor.core.op import Op
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE
from nbtensor.engine.fusion.graph import array_at
from nbtensor.engine.fusion.past_lookups.functions import Found, Function, find_row_function
from nbtensor.engine.fusion.past_lookups.gradient_rows import IN_USE, Flow, NonzeroRows, flows_of
from nbtensor.engine.fusion.past_lookups.operators import GatherFirst, MappedDot, MappedRows, PoolMapped
from nbtensor.operators.elementwise.binary import AddN
from nbtensor.operators.linalg.dot import Dot
from nbtensor.operators.lookup.bags import _Pool, _PoolCsr
from nbtensor.operators.lookup.rows import Embedding, GatherRows, _SparseEmbedding
from nbtensor.operators.lookup.take import Take
from nbtensor.operators.reductions.reduce import _SquareSum
from nbtensor.operators.shape.reshaping import view_as

# The positions of the table, and of the input that names its rows.
_LOOKUPS: dict[type[Op], tuple[int, int]] = {
    **dict.fromkeys((GatherRows, Take), (0, 1)),
    **dict.fromkeys((Embedding, _SparseEmbedding, Dot, _PoolCsr), (1, 0)),
    _Pool: (3, 0),
}
REWRITTEN = frozenset({*_LOOKUPS, AddN})


def _reads_few_rows(node: Node) -> bool:
    """Whether `node` is a lookup of so few rows that the function costs less after it."""
    op, (table, index) = node.op, [node.plan.inputs[at] for at in _LOOKUPS[type(node.op)]]
    if isinstance(op, Dot):
        # The number of entries is not known yet. A batch is far wider than tall, unlike the matrix of a graph.
        is_lookup = index.stype == CSR and not (op.transpose_a or op.transpose_b)
        return is_lookup and 2 * index.shape[0] <= table.shape[0] > 1
    is_lookup = index.stype == DENSE and not (isinstance(op, Take) and op.axis % table.ndim)
    return is_lookup and index.size <= table.shape[0] > 1


def _skips_unstored_rows(node: Node) -> bool:
    """Whether a row that is not stored stays zero, where a row of zeros might become NaN."""
    if node.plan.spec.stype == DENSE or node.plan.kernel_name.startswith("union"):
        return False
    return len(node.inputs) > 1 or not 0 < abs(getattr(node.op, "scalar", 1)) < math.inf


def _as_gather(node: Node) -> GatherRows:
    op = node.op
    if isinstance(op, Embedding):
        return GatherRows(mode=op._mode(node.plan.inputs[1]), caller=op.name)
    return GatherRows(mode=op.mode or "padded", caller=op.name if isinstance(op, Take) else op.caller)


def _is_product_with_square_sums(node: Node, function: Function) -> bool:
    first, table = function.calls[0], function.operands[0]
    is_alone = len(function.calls) == 1 and type(first.op) is _SquareSum and first.is_recorded
    return type(node.op) is Dot and is_alone and table.ndim == 2 and table.dtype in (FLOAT32, FLOAT64)


def _moved(node: Node, found: Found, function: Function, flows: tuple[Flow, ...], labels: Sequence[str]) -> Tensor:
    op, inputs = node.op, [*map(array_at, node.inputs)]
    index, tables, shared = (
        inputs[_LOOKUPS[type(op)][1]],
        [*map(array_at, found.tables)],
        [*map(array_at, found.shared)],
    )
    keeps_storage = any(map(_skips_unstored_rows, found.nodes))
    fields: dict[str, Any] = {"function": function, "flows": flows, "keeps_storage": keeps_storage}
    if type(op) is Dot:
        return apply(MappedDot(**fields), [index, *tables, *shared])
    if isinstance(op, _Pool):
        mapped = apply(MappedRows(lookup=op, **fields), [*inputs[:2], *tables, *shared])
        return apply(op._like(PoolMapped, sparse_grad=True), [*inputs[:3], mapped])
    gather = _as_gather(node)
    if keeps_storage:
        return apply2(gather, apply(MappedRows(lookup=gather, **fields), [index, *tables, *shared]), index)
    ids = view_as(index, (index.size,))
    rows = [
        apply2(GatherFirst(mode=gather.mode, caller=gather.caller, stores=flow.stores), table, ids)
        for table, flow in zip(tables, flows, strict=False)
    ]
    return view_as(function([*rows, *shared], labels), node.plan.shape)


def _looked_up_first(trace: Any, node: Node, new_trace: Callable[[], Any]) -> Tensor | None:
    table = node.inputs[_LOOKUPS[type(node.op)][0]]
    found = table[0].op is not None and _reads_few_rows(node) and find_row_function(table)
    if not found or all(each.plan.aliases for each in found.nodes):
        return None
    if any(later.op.writes and later.time > found.nodes[0].time for later in trace.nodes):
        return None  # an operand may have changed since the function read it
    if type(node.op) is _PoolCsr:
        matrix = array_at(node.inputs[0])
        return apply2(Dot(transpose_a=False, transpose_b=False), matrix, array_at(table).astype(matrix.dtype))
    function = Function.of(found.nodes, [*found.tables, *found.shared], table, len(found.tables))
    flows: tuple[Flow, ...] | None = (Flow(IN_USE),) * len(function.operands)
    if local.mode.recording:
        is_sparse = isinstance(node.op, Dot) or getattr(node.op, "sparse_grad", False)
        flows = flows_of(function, ROW_SPARSE if is_sparse else function.spec.stype, new_trace())
    if flows is None:
        return None
    # An executor, whose trace is a plain one, gives such a table a dense buffer only if it sees a dense gradient.
    stypes = [spec.stype for spec in function.operands]
    if type(trace) is new_trace and any(flow.stores == DENSE != stypes[at] for at, flow in enumerate(flows)):
        return None
    trace.bypassed.update(found.nodes)
    if getattr(trace, "is_step", False) and _is_product_with_square_sums(node, function):
        # With the sum last, the gradient's terms are as wide as the table, and an update can add them up itself.
        products = apply2(node.op, array_at(node.inputs[0]), array_at(found.tables[0]).square())
        return view_as(products.sum(1), node.plan.shape)
    return _moved(node, found, function, flows, [trace.labels[each] for each in found.nodes])


def _summed_first(node: Node) -> Tensor | None:
    """A sum with a dense term is dense, so it too loses its rows of zeros."""
    terms = [entry[0].inputs[0] if getattr(entry[0].op, "stands_for_dense", False) else entry for entry in node.inputs]
    if terms == node.inputs or node.plan.spec.stype != ROW_SPARSE:
        return None
    return apply1(NonzeroRows(stands_for_dense=True), apply(node.op, [*map(array_at, terms)]))


def rewritten(trace: Any, node: Node, new_trace: Callable[[], Any]) -> Tensor | None:
    """The output of `node`, whose type is in `REWRITTEN`, from other nodes added to the active trace; or None."""
    return _summed_first(node) if type(node.op) is AddN else _looked_up_first(trace, node, new_trace)
