"""Which convolutions are better off with their channels last.

Convolutions and the operators between them form regions. A region changes its layout if that saves more than the
transposes around it cost. Costs are rough, and in multiplications. A wrong guess costs only time.
"""

import math
from collections import Counter

from nbtensor.core.arguments import FLOAT32, Shape
from nbtensor.core.graph import Entry, Node
from nbtensor.core.op import Op
from nbtensor.core.spec import DENSE, Spec
from nbtensor.engine.fusion.folding import before_widening
from nbtensor.engine.fusion.graph import Graph, spec_at
from nbtensor.operators.elementwise.binary import AddN, Binary
from nbtensor.operators.elementwise.casting import Identity
from nbtensor.operators.elementwise.parametric import Parametric
from nbtensor.operators.elementwise.scalar import Clip, WithScalar
from nbtensor.operators.elementwise.unary import Unary
from nbtensor.operators.nn.channels import Rescale
from nbtensor.operators.reductions.reduce import Mean, Sum
from nbtensor.operators.shape.joining import Concat
from nbtensor.operators.shape.reshaping import Transpose
from nbtensor.operators.vision.convolution import Convolve
from nbtensor_ops.cpu.vision.channels_last.dense import MAX_DEPTH
from nbtensor_ops.cpu.vision.channels_last.tiles import HALF
from nbtensor_ops.simd import LANES
from nbtensor_ops.windows import Window

# The kernels' tables grow with the taps, and their offsets must not overflow.
_MOST_TAPS, _LONGEST_STEP = 256, 1 << 16
# For each element: a transpose, and a pass that joins a convolution or gets simpler.
_TRANSPOSE, _PASS = 36, 12


def to_last(rank: int) -> Shape:
    """The order of axes that moves the channels to the end."""
    return 0, *range(2, rank), 1


def suits_kernels(x: Spec, window: Window) -> bool:
    """Whether the channels-last kernels can slide `window` over `x`."""
    is_on_cpu = x.ctx.device_type != "gpu"
    return is_on_cpu and x.dtype == FLOAT32 and x.ndim <= 4 and x.size > 0 and max(map(max, window)) <= _LONGEST_STEP


def is_depthwise(run: Node) -> bool:
    """Whether a convolution has one filter for each channel, which reads no other."""
    return bool(run.op.groups == run.plan.shape[1] == run.plan.inputs[0].shape[1])


def is_average(run: Node, graph: Graph) -> bool:
    """Whether a convolution is pooling: depthwise, with a weight that is one number throughout."""
    call = graph.call(run.inputs[1])
    return call is not None and call[0].name == "_full" and is_depthwise(run)


def stored_weight(weight: Entry, graph: Graph) -> tuple[Entry, Shape]:
    """A weight before any change of its dtype and layout, and the order of axes that puts its channels last."""
    weight, axes = before_widening(weight, graph), to_last(spec_at(weight).ndim)
    call = graph.call(weight)
    if call and type(call[0]) is Transpose:
        order = call[0].order(len(axes))
        return call[1][0], tuple([order[axis] for axis in axes])
    return weight, axes


def ignores_layout(op: Op) -> bool:
    """Whether `op` treats each element of a single array on its own."""
    return isinstance(op, Unary | WithScalar | Parametric | Clip | Identity) or op.name == "Cast"


def _has_fixed_weight(run: Node, graph: Graph) -> bool:
    if type(run.op) is not Convolve:
        return False
    weight = stored_weight(run.inputs[1], graph)[0]
    return graph.is_parameter(weight) and spec_at(weight).stype == DENSE


def _may_write_images(graph: Graph) -> bool:
    """Whether more than vectors like BatchNorm's are written in place. A copy in another layout would miss that."""
    written = [entry for run in graph.runs.values() for at, entry in enumerate(run.inputs) if at in run.op.writes]
    return any(entry[0].op is not None or spec_at(entry).ndim > 1 for entry in written)


def _convolution_saving(run: Node) -> float | None:
    """What a convolution gains from the layout, or None if it is better off even between two transposes."""
    (x, weight, *_), out, op = run.plan.inputs, run.plan.spec, run.op
    taps, depth = math.prod(op.window.kernel), weight.shape[1]
    if not (suits_kernels(x, op.window) and out.size and taps <= _MOST_TAPS and taps * depth <= MAX_DEPTH):
        return None
    # A panel costs the same however few filters it has, or two thirds of that for up to half of them.
    filters = out.shape[1] if is_depthwise(run) else out.shape[1] // op.groups
    lanes = filters // LANES * LANES + (0 if not filters % LANES else 11 if filters % LANES <= HALF else LANES)
    adjacent = depth * op.window.kernel[-1] if op.groups == op.window.dilate[-1] == 1 else depth
    short_loops = 1 if is_depthwise(run) else 1 + 2 / adjacent
    moved = x.size + out.size
    saving = out.size * taps * depth * (1.25 - lanes / filters * short_loops) + 5 * moved + _TRANSPOSE * weight.size
    return saving if saving > -_TRANSPOSE * moved else None


def _follower_saving(run: Node) -> float | None:
    """What another operator gains from the layout, or None if it needs the standard one."""
    op = run.op
    if isinstance(op, Binary | Parametric) or op.name == "_max_pool":
        return _PASS * run.plan.inputs[0].size
    follows = ignores_layout(op) or isinstance(op, AddN | Concat | Rescale) or (type(op) in (Sum, Mean) and op.keepdims)
    return 0 if follows else None


def chosen_convolutions(graph: Graph) -> set[Node]:
    """The convolutions to run with their channels last. Their weights need no gradient."""
    if not any(_has_fixed_weight(run, graph) for run in graph.runs.values()) or _may_write_images(graph):
        return set()
    parents: dict[Node, Node] = {}
    savings: dict[Node, float] = {}
    inner_uses: Counter[Entry] = Counter()
    entering: dict[Entry, Node] = {}

    def region(node: Node) -> Node:
        while parents[node] is not node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for node, run in graph.runs.items():
        is_convolution = type(run.op) is Convolve
        images = run.inputs[:1] if is_convolution else run.inputs
        inside = [entry for entry in images if entry[0] in parents]
        if not is_convolution:
            saving = _follower_saving(run) if inside else None
        elif _has_fixed_weight(run, graph) or (inside and is_average(run, graph)):
            saving = _convolution_saving(run)
        else:
            saving = None
        if saving is not None:
            parents[node], savings[node] = node, saving
            for entry in inside:
                parents[region(entry[0])] = node
            entering.update({entry: node for entry in images if entry not in inside})
        if saving is not None or type(run.op) is Transpose:  # a transpose of the network's own stands in for ours
            inner_uses.update(inside)
    for entry, node in entering.items():
        savings[node] -= 0 if type(entry[0].op) is Transpose else _TRANSPOSE * spec_at(entry).size
    balances = dict.fromkeys(parents, 0.0)
    for node, saving in savings.items():
        leaves = graph.uses((node, 0)) > inner_uses[node, 0]
        balances[region(node)] += saving - leaves * _TRANSPOSE * node.plan.spec.size
    return {node for node in parents if type(graph.runs[node].op) is Convolve and balances[region(node)] > 0}
