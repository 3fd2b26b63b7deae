"""Chains of operators that a Program runs as one kernel.

Fusion happens after gradients are derived, so a fused operator needs no gradient of its own.
"""

from collections.abc import Callable, Sequence

from nbtensor.core.arguments import Shape
from nbtensor.core.graph import Entry, Node
from nbtensor.core.op import Op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, ROW_SPARSE, Spec
from nbtensor.core.storage import RowSparse
from nbtensor.engine.fusion.graph import Call, Graph, spec_at
from nbtensor.operators.elementwise import binary
from nbtensor.operators.elementwise.binary import Binary
from nbtensor.operators.elementwise.unary import Unary
from nbtensor.operators.lookup.ids import positions_of
from nbtensor.operators.lookup.rows import ScatterRows
from nbtensor.operators.reductions.reduce import Sum
from nbtensor.operators.shape.broadcasting import Stretch, broadcast_shape
from nbtensor_ops import formulas, fused_formulas
from nbtensor_ops.backend import Buffer
from nbtensor_ops.products import Product


def _are_dense_floats(entries: Sequence[Entry]) -> bool:
    return all(spec_at(entry).stype == DENSE and spec_at(entry).dtype.kind == "f" for entry in entries)


def _operands(call: Call | None, formula: Callable[..., object]) -> Sequence[Entry]:
    """The inputs of `call` if it applies `formula` to dense floats, else none."""
    if call and isinstance(call[0], Unary | Binary) and call[0].formula is formula and _are_dense_floats(call[1]):
        return call[1]
    return ()


def _broadcast_in_kernel(node: Node, graph: Graph) -> Call | None:
    """A binary kernel broadcasts by itself, so the gradient of a sum need not be written out."""
    if isinstance(node.op, Binary) and _are_dense_floats(node.inputs):
        for side, (source, _) in enumerate(node.inputs):
            if isinstance(source.op, Stretch) and _are_dense_floats(source.inputs):
                inputs = list(node.inputs)
                inputs[side] = source.inputs[0]
                if broadcast_shape(spec_at(inputs[0]).shape, spec_at(inputs[1]).shape) == node.plan.shape:
                    return node.op.replace(name=f"{node.op.name}_stretched", broadcasts=True), inputs
    return None


def _add_then_activate(node: Node, graph: Graph) -> Call | None:
    fused = fused_formulas.AFTER_ADD.get(node.op.formula) if isinstance(node.op, Unary) else None
    terms = fused and _operands(graph(node.inputs[0]), formulas.add)
    return (binary.ADD.replace(name=f"_{fused.__name__}", formula=fused), terms) if fused and terms else None


class _RowDots(Op):
    """The sum of a product over the last axis."""

    name: str
    shape: tuple[int, ...]

    def infer_shape(self, a: Spec, b: Spec) -> Shape:
        return self.shape

    @kernel(prepares=True)
    def row_dots(self, plan: Plan, a: Spec, b: Spec) -> Callable[..., Buffer]:
        return plan.backend.prepare_matmul(Product(plan.spec.size, 1, a.shape[-1], 1, False, True), a.dtype, self.shape)


def _multiply_then_sum(node: Node, graph: Graph) -> Call | None:
    if type(node.op) is not Sum:
        return None
    call, terms = graph(node.inputs[0]), spec_at(node.inputs[0])
    factors = _operands(call, formulas.multiply) or 2 * list(_operands(call, formulas.square))
    is_by_row = terms.ndim > 1 and node.op.axes(terms.ndim) == (terms.ndim - 1,)
    if factors and is_by_row and all(spec_at(factor).shape == terms.shape for factor in factors):
        return _RowDots(name="_mul_sum", shape=node.plan.shape), factors
    return None


class _ScatterScaledRows(Op):
    """A row-sparse gradient whose rows are each scaled by one number on the way."""

    free_inputs = (2,)
    name: str
    shape: tuple[int, ...]
    mode: str

    def infer_shape(self, scales: Spec, rows: Spec, ids: Spec) -> Shape:
        return self.shape

    @kernel(gives=ROW_SPARSE)
    def scaled_sums_by_row(self, plan: Plan, scales: Buffer, rows: Buffer, ids: Buffer) -> RowSparse:
        backend, count, (limit, width) = plan.backend, ids.size, self.shape
        positions = positions_of(plan.backend, ids, limit, self.mode, self.name, known=True).reshape(count)
        distinct, sums = backend.sum_by_position(positions, limit, rows.reshape((count, width)), scales.reshape(count))
        return RowSparse(sums, distinct, self.shape)


def _scale_then_scatter(node: Node, graph: Graph) -> Call | None:
    if not isinstance(node.op, ScatterRows) or node.plan.spec.stype != ROW_SPARSE or len(node.op.shape) != 2:
        return None
    product, ids = node.inputs
    shape = spec_at(product).shape
    factors = sorted(_operands(graph(product), formulas.multiply), key=lambda factor: spec_at(factor).size)
    if [spec_at(factor).shape for factor in factors] != [(*shape[:-1], 1), shape]:
        return None
    return _ScatterScaledRows(name="_mul_scatter_rows", shape=node.op.shape, mode=node.op.mode), [*factors, ids]


# Each looks at a node and returns a better call for it, or None.
FUSIONS = (_broadcast_in_kernel, _add_then_activate, _multiply_then_sum, _scale_then_scatter)
