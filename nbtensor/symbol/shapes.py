"""Shape inference: forwards and backwards over a graph, from shapes that are partly known."""

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import Any

from nbtensor.core.arguments import FLOAT32, Shape
from nbtensor.core.context import cpu
from nbtensor.core.errors import InvalidArgument, MXNetError
from nbtensor.core.modes import Scope
from nbtensor.core.op import Op, PartialShape
from nbtensor.core.plan import named_error
from nbtensor.core.spec import CSR, DENSE, spec_of
from nbtensor.engine.tracing import output_specs
from nbtensor.operators.elementwise.pointwise import unify
from nbtensor.operators.shape.creation import Source
from nbtensor.operators.shape.reshaping import Squeeze
from nbtensor.symbol.attributes import declared_shape
from nbtensor.symbol.nodes import Output, SymbolNode, touching

# Tried in place of unknown sizes. They divide by every number up to 10, so that most splits and reshapes fit.
_STAND_INS = (2520, 5040)


def is_known(shape: PartialShape) -> bool:
    """Whether the rank and all sizes are known."""
    return shape is not None and 0 not in shape


def has_open_shape(node: SymbolNode) -> bool:
    """Whether this is an operator such as `zeros((0, 5))`, which leaves a size to the rest of the graph."""
    return isinstance(node.op, Source) and 0 in node.op.attributes().get("shape", ())


def _filled(shapes: Sequence[Any], size: int) -> tuple[Shape, ...]:
    return tuple([tuple([known or size for known in shape]) for shape in shapes])


def _agreed(trials: Sequence[list[Shape]]) -> list[PartialShape]:
    """For each output, the sizes that are the same in all trials."""
    return [
        tuple([sizes[0] if len(set(sizes)) == 1 else 0 for sizes in zip(*shapes, strict=True)])
        if len(set(map(len, shapes))) == 1
        else None
        for shapes in zip(*trials, strict=True)
    ]


class _Rules:
    """Draws conclusions at one node from the operator's own shape rule, which takes only whole shapes."""

    def __init__(self) -> None:
        self._results: dict[Any, list[Shape]] = {}

    def forward(self, op: Op, shapes: tuple[Any, ...]) -> list[Shape]:
        key = op.key, shapes
        if key not in self._results:
            stype = CSR if op.name == "_contrib_getnnz" else DENSE
            specs = [spec_of(shape, FLOAT32, stype, cpu()) for shape in shapes]
            if op.is_composite:
                result = [spec.shape for spec in output_specs(op, specs)]
            else:
                try:
                    found = op.infer_shape(*specs)
                except MXNetError as error:
                    raise named_error(op, error) from None
                result = found if isinstance(found, list) else [found]
            self._results[key] = result
        return self._results[key]

    def _trial(self, op: Op, inputs: Sequence[PartialShape], size: int) -> list[Shape] | None:
        try:
            return self.forward(op, _filled(inputs, size))
        except MXNetError:
            return None

    def _solved_size(self, op: Op, inputs: Sequence[Any], outputs: Sequence[PartialShape], trials: Any) -> int | None:
        """The unknown size, if a known size of an output is a whole multiple of it plus a constant."""
        unknowns = [shape.count(0) for shape in inputs]
        if max(unknowns) > 1 or (sum(unknowns) > 1 and getattr(op, "broadcasts", False)):
            return None
        for known, small, large in zip(outputs, *trials, strict=False):
            if known is not None and len(known) == len(small) == len(large):
                for size, low, high in zip(known, small, large, strict=True):
                    slope, rest = divmod(high - low, _STAND_INS[1] - _STAND_INS[0])
                    offset = low - slope * _STAND_INS[0]
                    is_linear = slope > 0 and not rest and (sum(unknowns) == 1 or (slope, offset) == (1, 0))
                    if is_linear and size > max(offset, 0) and (size - offset) % slope == 0:
                        return (size - offset) // slope
        return None

    def probe(self, op: Op, inputs: list[Any], outputs: list[PartialShape]) -> list[PartialShape]:
        """What is known of the outputs although some input sizes are not. Fills in those that follow."""
        if isinstance(op, Squeeze) and op.axis is None:
            return []  # even the rank depends on the unknown sizes
        if op.name in ("RNN", "CTCLoss"):
            return []  # a trial may unroll thousands of steps
        if op.name in ("diag", "_linalg_extractdiag"):
            return []  # the smaller of two sizes is the same in all trials, and still unknown
        trials = [trial for size in _STAND_INS if (trial := self._trial(op, inputs, size)) is not None]
        if len(trials) == len(_STAND_INS):
            size = self._solved_size(op, inputs, outputs, trials)
        elif trials or max(shape.count(0) for shape in inputs) > 1:
            return []
        else:
            # The other inputs constrain the size, as in Concat or dot: see which of their sizes fit.
            sizes = {size for shape in inputs for size in shape if size}
            if is_known(outputs[0]):
                sizes.add(math.prod(outputs[0] or ()) // math.prod(filter(None, inputs[0])) or 1)
            fitting = {size: trial for size in {1, *sizes} if (trial := self._trial(op, inputs, size)) is not None}
            if not sizes & fitting.keys():
                return []
            trials, size = list(fitting.values()), next(iter(fitting)) if len(fitting) == 1 else None  # 1 broadcasts
        if size is not None:
            inputs[:] = _filled(inputs, size)
        return _agreed(trials)

    def refine(self, op: Op, inputs: list[PartialShape], outputs: list[PartialShape]) -> list[Any]:
        """Complete both lists in place, and return what the inputs then imply for the outputs."""
        if not all(map(is_known, inputs)):
            try:
                op.complete(inputs, outputs)
            except MXNetError as error:
                raise named_error(op, error) from None
        if all(map(is_known, inputs)):
            return self.forward(op, tuple(inputs))
        return [] if None in inputs else self.probe(op, inputs, outputs)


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
    neighbours, rules, direction = touching(operators), _Rules(), 1

    def visit(node: SymbolNode) -> set[Output]:
        """Apply one node's rules, and return the values whose shapes are better known for it."""
        results = node.outputs()
        inputs, outputs = [shapes.get(entry) for entry in node.inputs], [shapes.get(entry) for entry in results]
        implied = rules.refine(node.op, inputs, outputs)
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
