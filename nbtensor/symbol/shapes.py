"""Shape inference: forwards and backwards over a graph, from shapes that are partly known."""

import heapq
from collections.abc import Mapping, Sequence
from typing import Any

from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.modes import Scope
from nbtensor.core.op import Op, PartialShape
from nbtensor.core.plan import named_error
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.shape.creation import Source
from nbtensor.symbol.attributes import declared_shape
from nbtensor.symbol.input_checks import REQUIRED_SHAPE, check_input
from nbtensor.symbol.nodes import ControlFlow, Output, SymbolNode, touching
from nbtensor.symbol.probing import ShapeRules, probe


def is_known(shape: PartialShape) -> bool:
    """Whether the rank and all sizes are known."""
    return shape is not None and 0 not in shape


def has_open_shape(node: SymbolNode) -> bool:
    """Whether this is an operator such as `zeros((0, 5))`, which leaves a size to the rest of the graph."""
    return isinstance(node.op, Source) and 0 in node.op.attributes().get("shape", ())


def _refine(rules: ShapeRules, op: Op, inputs: list[PartialShape], outputs: list[PartialShape]) -> list[Any]:
    """Complete both lists in place, and return what the inputs then imply for the outputs."""
    if not all(map(is_known, inputs)):
        try:
            op.complete(inputs, outputs)
        except MXNetError as error:
            raise named_error(op, error) from None
    if all(map(is_known, inputs)):
        return rules.forward(op, tuple(inputs))
    return [] if None in inputs or isinstance(op, ControlFlow) else probe(rules, op, inputs, outputs)


def _merged(old: PartialShape, new: PartialShape, entry: Output) -> PartialShape:
    if old is None:
        return new
    try:
        return unify(old, new)
    except InvalidArgument:
        name = entry[0].output_names()[entry[1]]
        raise InvalidArgument(f"{name!r} cannot have both the shape {old} and the shape {new}") from None


def _explained(node: SymbolNode, error: MXNetError, shapes: Mapping[Output, PartialShape]) -> MXNetError:
    inputs = [f"{source.name} {shapes.get((source, index)) or '(unknown)'}" for source, index in node.inputs[:8]]
    return node.blamed(type(error)(f"{error}; its inputs are {', '.join(inputs)}"))


def infer_shapes(nodes: Sequence[SymbolNode], given: Mapping[str, PartialShape]) -> dict[Output, PartialShape]:
    """All that follows for the outputs of `nodes` from the `given` and the declared shapes of the variables."""
    shapes: dict[Output, PartialShape] = {}
    for node in nodes:
        if node.op is None:
            shape = given.get(node.name)
            shapes[node, 0] = declared_shape(node.attrs) if shape is None else shape
        elif isinstance(node.op, Source):
            shapes[node, 0] = node.op.shape
    operators = [node for node in nodes if node.op is not None and not isinstance(node.op, Source)]
    neighbours, rules, direction = touching(operators), ShapeRules(), 1

    def visit(node: SymbolNode) -> set[Output]:
        """Apply one node's rules, and return the values whose shapes are better known for it."""
        results = node.outputs()
        inputs, outputs = [shapes.get(entry) for entry in node.inputs], [shapes.get(entry) for entry in results]
        if REQUIRED_SHAPE in node.attrs and inputs[0] is not None:
            check_input(node.attrs, inputs[0], is_partial=True)
        implied = _refine(rules, node.op, inputs, outputs)
        changed = set()
        for entry, shape in zip((*node.inputs, *results, *results), (*inputs, *outputs, *implied), strict=False):
            old = shapes.get(entry)
            if shape is not None and shape != old and (merged := _merged(old, shape, entry)) != old:
                shapes[entry] = merged
                changed.add(entry)
        return changed

    # Sweeps alternate in direction and visit only nodes next to a change, so the work stays linear.
    waiting = set(range(len(operators)))
    with Scope(False, False):
        while waiting:
            sweep = sorted(direction * position for position in waiting)
            while sweep:
                position = direction * heapq.heappop(sweep)
                try:
                    changed = visit(operators[position])
                except MXNetError as error:
                    raise _explained(operators[position], error, shapes) from error.__cause__
                for other in {other for entry in changed for other in neighbours[entry]} - waiting:
                    waiting.add(other)
                    if direction * other > direction * position:
                        heapq.heappush(sweep, direction * other)
                # Sizes that a probe has just filled in may let `complete` conclude more.
                if all(source is operators[position] for source, _ in changed):
                    waiting.remove(position)
            direction = -direction
    return shapes
