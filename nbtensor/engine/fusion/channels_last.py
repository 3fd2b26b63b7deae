"""Keeps the images of a network in prediction with their channels last, from one convolution to the next.

Each node that can work in that layout gets a twin that does, and is itself replaced with a transpose of the twin.
Later twins read earlier ones, so the only transposes that remain are those that some other operator needs.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtensor.core.arguments import FLOAT32, Shape, resolve_axis
from nbtensor.core.graph import Entry, Node
from nbtensor.core.op import Op
from nbtensor.core.spec import DENSE, Spec
from nbtensor.engine.fusion.channels_last_ops import ConvolveLast, MaxPoolLast, PackFilters, SeparableLast
from nbtensor.engine.fusion.folding import ChannelTerms, before_widening, is_by_channel, parameters_by_role
from nbtensor.engine.fusion.graph import Call, Graph, spec_at
from nbtensor.operators.elementwise.binary import AddN, Binary
from nbtensor.operators.elementwise.casting import Identity
from nbtensor.operators.elementwise.scalar import Clip, WithScalar
from nbtensor.operators.elementwise.unary import Unary
from nbtensor.operators.nn.channels import Rescale
from nbtensor.operators.reductions.reduce import Mean, Sum
from nbtensor.operators.shape.joining import Concat
from nbtensor.operators.shape.reshaping import _Transpose
from nbtensor.operators.vision.convolution import Convolve
from nbtensor_ops import activation_formulas, formulas
from nbtensor_ops.cpu.vision.channels_last.dense import MAX_DEPTH
from nbtensor_ops.cpu.vision.channels_last.separable import pays_to_join
from nbtensor_ops.cpu.vision.channels_last.tiles import Finish
from nbtensor_ops.simd import LANES
from nbtensor_ops.windows import Window

# The kernels' tables grow with the taps, and their offsets must not overflow.
_MOST_TAPS, _LONGEST_STEP = 256, 1 << 16


def _to_last(rank: int) -> Shape:
    return 0, *range(2, rank), 1


def _to_first(rank: int) -> Shape:
    return 0, rank - 1, *range(1, rank - 1)


def _channels_last(shape: Shape) -> Shape:
    return shape[0], *shape[2:], shape[1]


def _suits(x: Spec, window: Window) -> bool:
    """Whether the kernels can slide `window` over `x`."""
    is_on_cpu = x.ctx.device_type != "gpu"
    return is_on_cpu and x.dtype == FLOAT32 and x.ndim <= 4 and x.size > 0 and max(map(max, window)) <= _LONGEST_STEP


def _has_fixed_weight(node: Node, graph: Graph) -> bool:
    return type(node.op) is Convolve and graph.is_parameter(_stored_weight(node.inputs[1], graph)[0])


def _stored_weight(weight: Entry, graph: Graph) -> tuple[Entry, Shape]:
    """A weight before any change of its dtype and layout, and the order of axes that puts its channels last."""
    weight, axes = before_widening(weight, graph), _to_last(spec_at(weight).ndim)
    call = graph.call(weight)
    if call and type(call[0]) is _Transpose:
        order = call[0].order(len(axes))
        return call[1][0], tuple([order[axis] for axis in axes])
    return weight, axes


class _Layer(NamedTuple):
    """A convolution that later operators may yet join. `bias` holds its own bias, until a BatchNorm has joined."""

    op: ConvolveLast
    inputs: Sequence[Entry]
    bias: Sequence[Entry] | None

    def joined(self, *inputs: Entry, **changes: Any) -> "_Layer":
        return _Layer(self.op.replace(finish=self.op.finish._replace(**changes)), [*self.inputs, *inputs], None)


class _Conversion:
    """The pass over one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.twins: dict[Entry, Entry] = {}
        self.layers: dict[Entry, _Layer] = {}
        # The twins that are mere transposes, made for operators that needed them.
        self.transposed: dict[Entry, Entry] = {}

    def visit(self, node: Node) -> None:
        graph, run = self.graph, self.graph.runs[node]
        is_transpose = type(run.op) is _Transpose
        if not (is_transpose or any(entry in self.twins for entry in run.inputs) or _has_fixed_weight(run, graph)):
            return
        if not node.plan.spec.size or any(spec.stype != DENSE for spec in run.plan.inputs):
            return
        if is_transpose:
            self._transpose(node, run.op.order(node.plan.spec.ndim), run.inputs[0])
            return
        layer = self._convolution(run) if type(run.op) is Convolve else self._extended_layer(run)
        call = layer[:2] if layer else self._twin_call(run)
        if call is not None:
            twin = graph.add(*call)
            if graph.replace(node, _Transpose(axes=_to_first(node.plan.spec.ndim)), [twin]):
                self.twins[node, 0] = twin
                if layer:
                    self.layers[node, 0] = layer

    def _transpose(self, node: Node, order: Shape, x: Entry) -> None:
        """The network's own transposes merge with ours, and one that puts the channels first has a twin already."""
        back = _to_first(len(order))
        if x in self.twins:
            axes = tuple([back[axis] for axis in order])
            self.graph.replace(
                node, Identity() if list(axes) == sorted(axes) else _Transpose(axes=axes), [self.twins[x]]
            )
        elif order == back and len(order) in (3, 4):
            self.twins[node, 0] = x

    def _twin(self, entry: Entry) -> Entry:
        if entry not in self.twins and entry not in self.transposed:
            self.transposed[entry] = self.graph.add(_Transpose(axes=_to_last(spec_at(entry).ndim)), [entry])
        return self.twins.get(entry) or self.transposed[entry]

    # ---- convolutions, and what joins them

    def _convolution(self, run: Node) -> _Layer | None:
        graph, op, (x, weight, *bias) = self.graph, run.op, run.inputs
        data, (filters, depth, *_) = spec_at(x), spec_at(weight).shape
        taps, is_depthwise = math.prod(op.window.kernel), op.groups == filters == data.shape[1]
        if not _suits(data, op.window) or taps > _MOST_TAPS or taps * depth > MAX_DEPTH:
            return None
        # A panel costs the same however few filters it has. Only a single tap is cheaper than a transpose even then.
        lanes = filters if is_depthwise else filters // op.groups
        if lanes < LANES // 2 and not (taps == 1 and x in self.twins):
            return None
        if not (is_depthwise or _has_fixed_weight(run, graph)):  # average pooling makes its weight in each run
            return None
        stored, axes = _stored_weight(weight, graph)
        shape = filters, *op.window.kernel, depth
        packed = graph.add(PackFilters(axes=axes, shape=shape, groups=1 if is_depthwise else op.groups), [stored])
        terms = [self._terms(bias)] if bias else []
        shape = _channels_last(run.plan.shape)
        last = ConvolveLast(window=op.window, groups=op.groups, shape=shape, finish=Finish(terms=bool(bias)))
        return _Layer(last, [self._twin(x), packed, *terms], bias)

    def _terms(self, bias: Sequence[Entry], norm: Sequence[Entry] = (), eps: float = 0) -> Entry:
        parameters = parameters_by_role(self.graph, bias, norm)
        return self.graph.add(ChannelTerms(roles=tuple(parameters), eps=eps), [*parameters.values()])

    def _open_layer(self, entry: Entry) -> _Layer | None:
        """The layer behind `entry`, if nothing else reads its result in either layout, and it has no activation."""
        layer = self.layers.get(entry)
        if layer is None or self.graph.uses(entry) > 1 or self.graph.uses(self.twins[entry]) > 1:
            return None
        return layer if layer.op.finish[2:] == Finish()[2:] else None

    def _extended_layer(self, run: Node) -> _Layer | None:
        op, inputs, shape = run.op, run.inputs, run.plan.shape
        formula = op.formula if isinstance(op, Unary | Binary) else None
        if formula is formulas.add and all(spec.shape == shape for spec in run.plan.inputs):
            for own, other in (inputs, inputs[::-1]):
                if (layer := self._open_layer(own)) and not layer.op.finish.residual:
                    return layer.joined(self._twin(other), residual=True)
        layer = self._open_layer(inputs[0])
        if layer is None or spec_at(inputs[0]).shape != shape:
            return None
        if type(op) is Rescale and layer.bias is not None and is_by_channel(op, shape):
            return layer._replace(inputs=layer.inputs[:2]).joined(
                self._terms(layer.bias, inputs[1:], op.eps), terms=True
            )
        if formula is formulas.relu:
            return layer.joined(low=0.0)
        if type(op) is Clip:
            return layer.joined(low=float(op.a_min), high=float(op.a_max))
        if formula is activation_formulas.prelu:
            slopes = spec_at(inputs[1])
            if slopes.size == 1 or slopes.shape == (1, shape[1], *[1] * (len(shape) - 2)):
                return layer.joined(inputs[1], slopes=True)
        return None

    # ---- other operators, which follow their inputs

    def _twin_call(self, run: Node) -> Call | None:
        op, inputs, spec = run.op, run.inputs, run.plan.spec
        shape, first = spec.shape, run.plan.inputs[0]
        if isinstance(op, Unary | WithScalar | Clip | Identity) or op.name == "Cast":
            return op, [self._twin(inputs[0])]
        if isinstance(op, Binary | AddN | Concat):
            return self._combination(run)
        if inputs[0] not in self.twins:
            return None
        x = self.twins[inputs[0]]
        if type(op) is Rescale and is_by_channel(op, shape):
            return op.replace(cube=(spec.size // shape[1], shape[1], 1)), [x, *inputs[1:]]
        if type(op) in (Sum, Mean) and op.keepdims and op.axes(first.ndim) == tuple(range(2, first.ndim)):
            return op.replace(axis=tuple(range(1, first.ndim - 1)), exclude=False), [x]
        if op.name == "_max_pool" and _suits(spec, op.window) and not self.graph.uses((run, 1)):
            return MaxPoolLast(window=op.window, shape=_channels_last(shape), lowest=op.lowest), [x]
        return None

    def _combination(self, run: Node) -> Call | None:
        """The twin of an operator on several arrays, unless transposing the others would cost more than it saves."""
        op, rank = run.op, run.plan.spec.ndim
        arrays = [entry for entry in run.inputs if spec_at(entry).size != 1 or spec_at(entry).ndim >= rank]
        sizes = [spec_at(entry).size * (1 if entry in self.twins else -1) for entry in arrays]
        if not arrays or sum(sizes) < 0 or rank > 4 or any(spec_at(entry).ndim != rank for entry in arrays):
            return None
        if isinstance(op, Concat):
            op = op.replace(dim=_to_first(rank)[resolve_axis(op.dim, rank)])
        return op, [self._twin(entry) if entry in arrays else entry for entry in run.inputs]


def keep_channels_last(graph: Graph) -> None:
    """Run float32 convolutions whose weights need no gradient, and what lies between them, with the channels last."""
    if any(_has_fixed_weight(run, graph) and _suits(run.plan.spec, run.op.window) for run in graph.runs.values()):
        conversion = _Conversion(graph)
        for node in graph.walk():
            conversion.visit(node)


def _is_pointwise(op: Op) -> bool:
    return (
        type(op) is ConvolveLast
        and op.groups == 1
        and max(*op.window.kernel, *op.window.stride) == 1
        and not any(op.window.pad)
    )


def _join_separable(node: Node, graph: Graph) -> Call | None:
    middle = graph(node.inputs[0]) if _is_pointwise(node.op) else None
    if middle is None or type(middle[0]) is not ConvolveLast or middle[0].finish.residual:
        return None
    depthwise, wide = middle[0], spec_at(middle[1][0]).shape
    if not depthwise.groups == wide[-1] == depthwise.shape[-1]:
        return None
    calls: list[Any] = [middle, (node.op, node.inputs)]
    first: Any = graph(middle[1][0])
    if first and _is_pointwise(first[0]) and not first[0].finish.residual:
        calls.insert(0, first)
    x = calls[0][1][0]
    if not pays_to_join(spec_at(x).shape[-1] if len(calls) == 3 else 0, wide, depthwise.window, node.op.shape):
        return None
    finishes = tuple([op.finish for op, _ in calls])
    op = SeparableLast(window=depthwise.window, channels=wide[-1], shape=node.op.shape, finishes=finishes)
    return op, [x, *[entry for _, inputs in calls for entry in inputs[1:]]]


FUSIONS = (_join_separable,)
