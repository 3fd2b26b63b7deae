"""Dtype inference: forwards and backwards over a graph, by each operator's own rule."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from nbtensor.core.arguments import FLOAT32, FLOAT64, DType
from nbtensor.core.context import cpu
from nbtensor.core.errors import MXNetError
from nbtensor.core.op import Op, PartialShape
from nbtensor.core.plan import named_error
from nbtensor.core.spec import DENSE, spec_of
from nbtensor.symbol.attributes import declared_dtype
from nbtensor.symbol.nodes import Output, SymbolNode, touching
from nbtensor.symbol.shapes import infer_shapes

Types = list[DType | None]
Shapes = Mapping[Output, PartialShape]


def _depends_on_sizes(op: Op) -> bool:
    """Whether the operator widens a dtype for long axes, as `argmax` does."""
    return type(op).output_dtypes is not Op.output_dtypes


def _outputs(node: SymbolNode, inputs: Types, stand_in: DType, shapes: Shapes) -> Types:
    """What the operator's rule gives, with `stand_in` for the inputs that are open."""
    op, trial = node.op, list(inputs)
    for at, dtype in enumerate(trial):
        if dtype is None and at not in op.free_inputs:
            trial[at] = stand_in
            op.complete_dtypes(trial)
    dtypes = [dtype or stand_in for dtype in trial]
    if _depends_on_sizes(op) and all(shapes.get(entry) for entry in node.inputs):
        least = [tuple(size or 1 for size in shapes[entry] or ()) for entry in node.inputs]
        found = op.output_dtypes(*[spec_of(*pair, DENSE, cpu()) for pair in zip(least, dtypes, strict=True)])
    else:
        found = op.infer_dtype(*dtypes)
    return [*found[: node.output_count]] if isinstance(found, list) else [found] * node.output_count


def _trial(node: SymbolNode, inputs: Types, stand_in: DType, shapes: Shapes) -> Types:
    try:
        return _outputs(node, inputs, stand_in, shapes)
    except MXNetError:
        return [None] * node.output_count


def _equal(a: DType | None, b: DType | None) -> bool:
    return a is not None and b is not None and a == b  # NumPy takes None for float64


def _refine(node: SymbolNode, inputs: Types, outputs: Types, is_strict: bool, shapes: Shapes) -> None:
    """Fill in what follows at one node: forwards by its rule, and backwards by trying the rule."""
    node.op.complete_dtypes(inputs)
    tied = [at for at in range(len(inputs)) if at not in node.op.free_inputs]
    if is_open := [at for at in tied if inputs[at] is None]:
        # An output that is the same for two different inputs does not depend on them.
        trials = zip(_trial(node, inputs, FLOAT32, shapes), _trial(node, inputs, FLOAT64, shapes), strict=True)
        fixed, wanted = [a if _equal(a, b) else None for a, b in trials], outputs[0]
        if wanted is None or fixed[0] is not None or not _equal(_trial(node, inputs, wanted, shapes)[0], wanted):
            outputs[:] = fixed
            return
        inputs[is_open[0]] = wanted
        node.op.complete_dtypes(inputs)
    try:
        outputs[:] = _outputs(node, inputs, FLOAT32, shapes)
    except MXNetError as error:
        if is_strict:
            raise node.blamed(named_error(node.op, error)) from error.__cause__
        outputs[:] = [inputs[tied[0]] if tied else FLOAT32] * len(outputs)


def infer_dtypes(
    nodes: Sequence[SymbolNode],
    given: Mapping[str, DType],
    is_strict: bool,
    default: DType | None = None,
    shapes: Shapes | None = None,
) -> dict[Output, DType]:
    """The dtypes that follow from the `given` and declared ones. Variables that stay open get `default`, if any.

    With `is_strict`, dtypes that an operator refuses are an error; otherwise that is left to whatever runs the graph.
    Without `shapes`, the few rules that depend on sizes go by the shapes that the variables declare.
    """
    dtypes: dict[Output, DType] = {}
    for node in nodes:
        if node.op is None:
            dtype = given[node.name] if node.name in given else declared_dtype(node.attrs)
            if dtype is not None:
                dtypes[node, 0] = dtype
    operators = [node for node in nodes if node.op is not None]
    neighbours = touching(operators)
    if shapes is None:
        shapes = infer_shapes(nodes, {}) if any(_depends_on_sizes(node.op) for node in operators) else {}

    def spread(start: Iterable[int]) -> None:
        queue = deque(dict.fromkeys(start))
        waiting = set(queue)
        while queue:
            position = queue.popleft()
            node = operators[position]
            results = node.outputs()
            inputs: Types = [dtypes.get(entry) for entry in node.inputs]
            outputs: Types = [dtypes.get(entry) for entry in results]
            _refine(node, inputs, outputs, is_strict, shapes)
            for entry, dtype in zip((*node.inputs, *results), (*inputs, *outputs), strict=True):
                if dtype is not None and entry not in dtypes:
                    dtypes[entry] = dtype
                    queue.extend(other for other in dict.fromkeys(neighbours[entry]) if other not in waiting)
                    waiting.update(neighbours[entry])
            waiting.discard(position)

    spread(range(len(operators)))
    defaults = [(node.inputs[at], dtype) for node in operators for at, dtype in node.op.default_dtypes.items()]
    if default is not None:
        defaults += [((node, 0), default) for node in nodes if node.op is None]
    for entry, dtype in defaults:
        if entry not in dtypes:
            dtypes[entry] = dtype
            spread(neighbours[entry])
    return dtypes
