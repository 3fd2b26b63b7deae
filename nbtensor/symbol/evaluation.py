"""Applying a symbol's operators to arrays: at once, on the tape, or inside a trace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from nbtensor.core.arguments import Shape
from nbtensor.core.array import Tensor
from nbtensor.core.context import Context, current_context
from nbtensor.core.dispatch import apply
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.modes import Scope, local
from nbtensor.core.op import Op
from nbtensor.core.spec import Spec
from nbtensor.engine.tracing import Trace
from nbtensor.symbol.input_checks import REQUIRED_SHAPE, check_input
from nbtensor.symbol.nodes import ControlFlow, SymbolNode
from nbtensor.symbol.shapes import has_open_shape, infer_shapes, is_known

if TYPE_CHECKING:
    from nbtensor.symbol.symbol import Symbol


def _closed_shapes(nodes: Sequence[SymbolNode], inputs: Mapping[str, Tensor]) -> dict[SymbolNode, Shape]:
    """The shape that these inputs give to each source that leaves a size open."""
    sources = list(filter(has_open_shape, nodes))
    if not sources:
        return {}
    shapes = infer_shapes(nodes, {name: array.shape for name, array in inputs.items()})
    for node in sources:
        if not is_known(shapes[node, 0]) and all(array.size for array in inputs.values()):
            raise node.blamed(InvalidArgument(f"cannot infer the sizes that are 0 in the shape {shapes[node, 0]}"))
    return {node: shapes[node, 0] or () for node in sources}


def evaluate(
    symbol: Symbol,
    inputs: Mapping[str, Tensor],
    ctx: Context | None = None,
    stateful: dict[SymbolNode, Op] | None = None,
    tap: Callable[[SymbolNode, list[Tensor]], list[Tensor]] | None = None,
    watch: Callable[[SymbolNode, Sequence[Tensor], Sequence[Tensor]], None] | None = None,
) -> list[Tensor]:
    """The outputs of `symbol`, given an array for each argument and auxiliary state.

    Operators without inputs make their arrays on `ctx`, by default that of the inputs. Custom
    operators keep their state from call to call in `stateful`, if it is given. `tap` is shown the
    inputs of each operator, and returns the arrays to use for them. `watch` is shown its inputs and outputs.
    """
    nodes, trace = symbol._nodes(), local.mode.builder
    missing = [node.name for node in nodes if node.op is None and node.name not in inputs]
    if missing:
        raise InvalidArgument(f"got no array for the inputs {missing}")
    ctx = ctx or next((array.ctx for array in inputs.values()), None) or current_context()
    shapes = _closed_shapes(nodes, inputs)
    uses = Counter(source for node in nodes for source, _ in node.inputs)
    uses.update(node for node, _ in symbol._heads)
    values: dict[SymbolNode, Sequence[Tensor]] = {}
    outer_label = getattr(trace, "label", "")
    try:
        for node in nodes:
            op = node.op
            if op is None:
                values[node] = [inputs[node.name]]
                continue
            if "ctx" in op.fields:
                op = op.replace(ctx=ctx, **({"shape": shapes[node]} if node in shapes else {}))
            elif stateful is not None and "instances" in op.fields:
                op = stateful.setdefault(node, op.replace(instances={}))
            if trace is not None:
                trace.label = node.name
            operands = [values[source][index] for source, index in node.inputs]
            if REQUIRED_SHAPE in node.attrs and operands:
                check_input(node.attrs, operands[0].shape, is_partial=False)
            operands = operands if tap is None else tap(node, operands)
            result = op.run(*operands) if isinstance(op, ControlFlow) else apply(op, operands)
            values[node] = result if isinstance(result, list) else [result]
            if watch is not None:
                watch(node, operands, values[node])
            for source, _ in node.inputs:
                uses[source] -= 1
                if not uses[source]:
                    del values[source]
    except MXNetError as error:
        raise node.blamed(error) from error.__cause__
    finally:
        if trace is not None:
            trace.label = outer_label
    return [values[node][index] for node, index in symbol._heads]


def trace_symbol(
    symbol: Symbol,
    specs: Mapping[str, Spec],
    ctx: Context,
    is_train: bool,
    stateful: dict[SymbolNode, Op] | None = None,
) -> tuple[Trace, list[Tensor]]:
    """The trace of `symbol`, with a variable for each of `specs` in their order, and its outputs."""
    trace, inputs = Trace(), {}
    for name, spec in specs.items():
        trace.label = name
        inputs[name] = trace.variable(spec)
    with Scope(True, is_train), trace.active():
        return trace, evaluate(symbol, inputs, ctx, stateful)
