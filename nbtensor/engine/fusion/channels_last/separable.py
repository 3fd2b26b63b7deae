"""The rule that joins a depthwise convolution with the 1x1 ones around it."""

from nbtensor.core.graph import Entry, Node
from nbtensor.engine.fusion.channels_last.operators import ConvolveLast, SeparableLast
from nbtensor.engine.fusion.graph import Call, Graph, spec_at
from nbtensor_ops.cpu.vision.channels_last.separable import pays_to_join
from nbtensor_ops.windows import Window

_POINT = Window((1, 1), (1, 1), (1, 1), (0, 0))


def _inner_layer(entry: Entry, graph: Graph) -> tuple[ConvolveLast, list[Entry]] | None:
    """The convolution behind `entry`, if nothing else needs its result and it adds no residual."""
    call = graph(entry)
    if call and type(call[0]) is ConvolveLast and not call[0].finish.residual:
        return call[0], list(call[1])
    return None


def _is_pointwise(op: ConvolveLast) -> bool:
    return op.groups == 1 and op.window == _POINT


def _join_separable(node: Node, graph: Graph) -> Call | None:
    middle = _inner_layer(node.inputs[0], graph) if type(node.op) is ConvolveLast and _is_pointwise(node.op) else None
    if middle is None:
        return None
    depthwise, wide = middle[0], spec_at(middle[1][0]).shape
    first, layers, depth = _inner_layer(middle[1][0], graph), [middle, (node.op, list(node.inputs))], 0
    if first and _is_pointwise(first[0]):
        layers, depth = [first, *layers], spec_at(first[1][0]).shape[-1]
    is_depthwise = depthwise.groups == wide[-1] == depthwise.shape[-1]
    if not (is_depthwise and pays_to_join(depth, wide, depthwise.window, node.op.shape)):
        return None
    finishes = tuple([op.finish for op, _ in layers])
    op = SeparableLast(window=depthwise.window, channels=wide[-1], shape=node.op.shape, finishes=finishes)
    return op, [layers[0][1][0], *[entry for _, inputs in layers for entry in inputs[1:]]]


FUSIONS = (_join_separable,)
