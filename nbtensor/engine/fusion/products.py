"""Dense products that take over the bias, residual and activation after them, and weights that are packed once."""

from collections.abc import Callable, Sequence
from typing import Any

from nbtensor.core.arguments import FLOAT32, FLOAT64, DType, Shape
from nbtensor.core.graph import Entry, Node
from nbtensor.core.op import Op, kernel, on_cpu
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, Spec
from nbtensor.engine.fusion.graph import Call, Graph, spec_at
from nbtensor.operators.elementwise.binary import AddN, Binary
from nbtensor.operators.elementwise.scalar import Clip
from nbtensor.operators.elementwise.unary import Unary
from nbtensor.operators.linalg.dot import BatchDot, Dot
from nbtensor.operators.nn.dense import Linear
from nbtensor.operators.shape.reshaping import Reshaping
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer
from nbtensor_ops.products import Epilogue, Product

_PRODUCTS = (Linear, Dot, BatchDot)
_ENDINGS: dict[object, tuple[str, dict[str, Any]]] = {
    formulas.relu: ("relu", {"low": 0.0}),
    formulas.sigmoid: ("sigmoid", {"activation": formulas.sigmoid}),
    formulas.tanh: ("tanh", {"activation": formulas.tanh}),
}


class _Pack(Op):
    """The right factor of a product, in the order in which the tiles read it."""

    remembers = True
    name: str
    depth: int
    columns: int
    transposed: bool
    size: int

    def infer_shape(self, factor: Spec) -> Shape:
        return (self.size,)

    @kernel()
    def packed(self, plan: Plan, factor: Buffer) -> Buffer:
        return plan.backend.pack_factor(factor, self.depth, self.columns, self.transposed)


class _FusedProduct(Op):
    """Takes the two factors, and then the terms that `epilogue` adds."""

    name: str
    product: Product
    shape: Shape
    epilogue: Epilogue
    is_packed: bool

    def infer_shape(self, *inputs: Spec) -> Shape:
        return self.shape

    @kernel(prepares=True)
    def gemm(self, plan: Plan, *inputs: Spec) -> Callable[..., Buffer]:
        return plan.backend.prepare_matmul(self.product, plan.dtype, self.shape, self.epilogue, self.is_packed)


def _are_dense(entries: Sequence[Entry], dtype: DType) -> bool:
    """float16 is left out, since a fused pass would spare it the rounding between the steps."""
    return dtype in (FLOAT32, FLOAT64) and all(
        spec.stype == DENSE and spec.dtype == dtype for spec in map(spec_at, entries)
    )


def _as_fused(call: Call | None, spec: Spec) -> tuple[_FusedProduct, Sequence[Entry]] | None:
    """A call of any dense product, as one that gives `spec` and can be extended."""
    if call is None or not isinstance(call[0], (*_PRODUCTS, _FusedProduct)):
        return None
    op, inputs = call
    if not _are_dense(inputs, spec.dtype):
        return None
    if isinstance(op, _FusedProduct):
        return op, inputs
    if not isinstance(op, _PRODUCTS) or type(op) not in _PRODUCTS:  # a subclass has kernels of its own
        return None
    product, epilogue = op.product(spec_at(inputs[0]), spec_at(inputs[1])), Epilogue(has_bias=len(inputs) > 2)
    return _FusedProduct(name=op.name, product=product, shape=spec.shape, epilogue=epilogue, is_packed=False), inputs


def sole_product(entry: Entry, graph: Graph) -> tuple[_FusedProduct, Sequence[Entry]] | None:
    """The product that gives `entry`, perhaps reshaped, if nothing else needs it."""
    call = graph(entry)
    while call and isinstance(call[0], Reshaping):
        call = graph(call[1][0])
    return _as_fused(call, spec_at(entry))


def _open_product(entry: Entry, graph: Graph) -> tuple[_FusedProduct, Sequence[Entry]] | None:
    """`sole_product`, if that has no activation yet."""
    found = sole_product(entry, graph)
    return found if found and found[0].epilogue == Epilogue(*found[0].epilogue[:2]) else None


def _extended(op: _FusedProduct, node: Node, suffix: str, **steps: Any) -> Op:
    epilogue = op.epilogue._replace(**steps)
    return op.replace(name=f"_{op.name.lstrip('_')}_{suffix}", shape=node.plan.shape, epilogue=epilogue)


def _pack_weight(node: Node, graph: Graph) -> Call | None:
    if type(node.op) not in _PRODUCTS or not graph.is_parameter(node.inputs[1]):
        return None
    found = _as_fused((node.op, node.inputs), node.plan.spec)
    size = found and node.plan.backend.packed_size(found[0].product, node.plan.dtype)
    if not found or not size:
        return None
    op, (data, weight, *bias) = found
    _, _, depth, columns, _, transposed = op.product
    pack = _Pack(name="_pack_factor", depth=depth, columns=columns, transposed=transposed, size=size)
    return op.replace(is_packed=True), (data, graph.add(pack, (weight,)), *bias)


def _add_to_product(node: Node, graph: Graph) -> Call | None:
    is_sum = isinstance(node.op, AddN) or (isinstance(node.op, Binary) and node.op.formula is formulas.add)
    if not is_sum or len(node.inputs) != 2 or not _are_dense(node.inputs, node.plan.dtype):
        return None
    out = node.plan.spec
    for entry, term in (node.inputs[::-1], node.inputs):
        found = _open_product(entry, graph) if spec_at(entry).size == out.size else None
        if not found or found[0].epilogue.has_residual:
            continue
        (op, inputs), added = found, spec_at(term)
        if added.size == out.size:
            return _extended(op, node, "add", has_residual=True), (*inputs, term)
        if not op.epilogue.has_bias and added.shape[-1:] == out.shape[-1:] == (added.size,) == (op.product.columns,):
            return _extended(op, node, "add", has_bias=True), (*inputs, term)
    return None


def _activate_product(node: Node, graph: Graph) -> Call | None:
    op = node.op
    if isinstance(op, Clip) and op.a_min <= op.a_max:
        suffix, steps = "clip", {"low": op.a_min, "high": op.a_max}
    elif isinstance(op, Unary) and op.formula in _ENDINGS:
        suffix, steps = _ENDINGS[op.formula]
    else:
        return None
    found = _open_product(node.inputs[0], graph)
    return found and (_extended(found[0], node, suffix, **steps), found[1])


def _gate_product(node: Node, graph: Graph) -> Call | None:
    """ReLU's gradient, in the product that gives the gradient of its output."""
    if not (isinstance(node.op, Binary) and node.op.formula is formulas.relu_slope and on_cpu(node.op, node.plan.spec)):
        return None
    found, sizes = _open_product(node.inputs[0], graph), {spec_at(entry).size for entry in node.inputs}
    if not found or found[0].epilogue.has_residual or len(sizes) > 1 or not _are_dense(node.inputs, node.plan.dtype):
        return None
    gated = _extended(found[0], node, "relu_slope", has_residual=True, activation=formulas.relu_slope)
    return gated, (*found[1], node.inputs[1])


FUSIONS = (_pack_weight, _add_to_product, _activate_product, _gate_product)
