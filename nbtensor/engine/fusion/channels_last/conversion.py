"""Keeps the images of a network in prediction with their channels last, from one convolution to the next.

Each node that can work in that layout gets a twin that does, and is itself replaced with a transpose of the twin.
Later twins read earlier ones, so the only transposes that remain are those that some other operator needs.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from nbtensor.core.arguments import FLOAT16, FLOAT32, Shape, resolve_axis
from nbtensor.core.graph import Entry, Node
from nbtensor.core.spec import DENSE
from nbtensor.engine.fusion.channels_last.choice import (
    chosen_convolutions,
    ignores_layout,
    is_average,
    is_depthwise,
    stored_weight,
    suits_kernels,
    to_last,
)
from nbtensor.engine.fusion.channels_last.operators import ConvolveLast, MaxPoolLast, PackFilters
from nbtensor.engine.fusion.folding import ChannelTerms, is_by_channel, parameters_by_role
from nbtensor.engine.fusion.graph import Call, Graph, spec_at
from nbtensor.operators.elementwise.binary import AddN, Binary
from nbtensor.operators.elementwise.casting import Identity
from nbtensor.operators.elementwise.parametric import Parametric
from nbtensor.operators.elementwise.scalar import Clip
from nbtensor.operators.elementwise.unary import Unary
from nbtensor.operators.nn.channels import Rescale
from nbtensor.operators.reductions.reduce import Mean, Sum
from nbtensor.operators.shape.creation import Full
from nbtensor.operators.shape.joining import Concat
from nbtensor.operators.shape.reshaping import Transpose
from nbtensor.operators.vision.convolution import Convolve
from nbtensor_ops import activation_formulas, formulas, parametric_formulas
from nbtensor_ops.cpu.vision.channels_last.packing import packed_shape
from nbtensor_ops.cpu.vision.channels_last.tiles import Finish


def _to_first(rank: int) -> Shape:
    return 0, rank - 1, *range(1, rank - 1)


def _channels_last(shape: Shape) -> Shape:
    return shape[0], *shape[2:], shape[1]


class _Layer(NamedTuple):
    """A convolution that later operators may yet join. `bias` holds its own bias, until a BatchNorm has joined."""

    op: ConvolveLast
    inputs: Sequence[Entry]
    bias: Sequence[Entry] | None

    def joined(self, *inputs: Entry, **changes: Any) -> "_Layer":
        return _Layer(self.op.replace(finish=self.op.finish._replace(**changes)), [*self.inputs, *inputs], None)


class _Conversion:
    """The pass over one graph."""

    def __init__(self, graph: Graph, chosen: Collection[Node]) -> None:
        self.graph, self.chosen = graph, chosen
        self.twins: dict[Entry, Entry] = {}
        self.layers: dict[Entry, _Layer] = {}
        # The twins that are mere transposes, made for operators that needed them.
        self.transposed: dict[Entry, Entry] = {}

    def visit(self, node: Node) -> None:
        graph, run = self.graph, self.graph.runs[node]
        is_transpose, is_convolution = type(run.op) is Transpose, type(run.op) is Convolve
        if not (node in self.chosen if is_convolution else is_transpose or any(map(self.twins.get, run.inputs))):
            return
        if not node.plan.spec.size or any(spec.stype != DENSE for spec in run.plan.inputs):
            return
        if is_transpose:
            self._transpose(node, run.op.order(node.plan.spec.ndim), run.inputs[0])
            return
        layer = self._convolution(run) if is_convolution else self._extended_layer(run)
        call = layer[:2] if layer else self._twin_call(run)
        if call is not None:
            twin = graph.add(*call)
            if graph.replace(node, Transpose(axes=_to_first(node.plan.spec.ndim)), [twin]):
                self.twins[node, 0] = twin
                if layer:
                    self.layers[node, 0] = layer

    def _transpose(self, node: Node, order: Shape, x: Entry) -> None:
        """The network's own transposes merge with ours, and one that puts the channels first has a twin already."""
        back = _to_first(len(order))
        if x in self.twins:
            axes = tuple([back[axis] for axis in order])
            op = Identity() if list(axes) == sorted(axes) else Transpose(axes=axes)
            self.graph.replace(node, op, [self.twins[x]])
        elif order == back and len(order) in (3, 4):
            self.twins[node, 0] = x

    def _twin(self, entry: Entry) -> Entry:
        if entry not in self.twins and entry not in self.transposed:
            self.transposed[entry] = self.graph.add(Transpose(axes=to_last(spec_at(entry).ndim)), [entry])
        return self.twins.get(entry) or self.transposed[entry]

    # ---- convolutions, and what joins them

    def _convolution(self, run: Node) -> _Layer:
        op, (x, weight, *bias) = run.op, run.inputs
        if is_average(run, self.graph):  # its weight may have one tap that stands for all
            filler = self.graph.runs[weight[0]].op.replace(shape=packed_shape((op.groups, *op.window.kernel), 1))
            packed = self.graph.add(filler, [])
        else:
            stored, axes = stored_weight(weight, self.graph)
            packed = self.graph.add(PackFilters(axes=axes, groups=1 if is_depthwise(run) else op.groups), [stored])
        terms = [self._terms(bias)] if bias else []
        shape = _channels_last(run.plan.shape)
        last = ConvolveLast(window=op.window, groups=op.groups, shape=shape, finish=Finish(terms=bool(bias)))
        return _Layer(last, [self._twin(x), packed, *terms], bias)

    def _terms(self, bias: Sequence[Entry], norm: Sequence[Entry] = (), eps: float = 0) -> Entry:
        parameters = parameters_by_role(self.graph, bias, norm)
        return self.graph.add(ChannelTerms(roles=tuple(parameters), eps=eps), [*parameters.values()])

    def _has_one_reader(self, entry: Entry) -> bool:
        uses = self.graph.uses(entry)  # while there are any, the transpose that serves them reads the twin
        return entry in self.twins and uses + self.graph.uses(self.twins[entry]) - (uses > 0) == 1

    def _open_layer(self, entry: Entry) -> _Layer | None:
        """The layer behind `entry`, if nothing else reads its result and it has no activation yet."""
        layer = self.layers.get(entry)
        if layer is None or not self._has_one_reader(entry):
            return None
        finish = layer.op.finish
        return None if finish.slopes or (finish.low, finish.high) != (-math.inf, math.inf) else layer

    def _before_rounding(self, entry: Entry) -> Entry:
        """The float32 result that a float16 layer rounded and the next one widened to `entry`, or else `entry`."""
        source = entry
        for dtype in (FLOAT32, FLOAT16):
            if not (self._has_one_reader(source) and source[0].op.name == "Cast" and spec_at(source).dtype == dtype):
                return entry
            source = source[0].inputs[0]
        return source

    def _extended_layer(self, run: Node) -> _Layer | None:
        op, inputs, shape = run.op, run.inputs, run.plan.shape
        formula = op.formula if isinstance(op, Unary | Binary | Parametric) else None
        if formula is formulas.add and all(spec.shape == shape for spec in run.plan.inputs):
            for own, other in (inputs, inputs[::-1]):
                if (layer := self._open_layer(own)) and not layer.op.finish.residual:
                    return layer.joined(self._twin(other), residual=True)
        layer = self._open_layer(self._before_rounding(inputs[0]) if type(op) is Rescale else inputs[0])
        if layer is None or spec_at(inputs[0]).shape != shape:
            return None
        if type(op) is Rescale and layer.bias is not None and is_by_channel(op, shape):
            terms = self._terms(layer.bias, inputs[1:], op.eps)
            return layer._replace(inputs=layer.inputs[:2]).joined(terms, terms=True)
        if formula is formulas.relu:
            return layer.joined(low=0.0)
        if type(op) is Clip and "-0.0" not in (str(op.a_min), str(op.a_max)):  # it would share its plan with 0.0
            return layer.joined(low=float(op.a_min), high=float(op.a_max))
        if formula is parametric_formulas.leaky:
            slope = Full(shape=(1,), dtype=FLOAT32, ctx=run.plan.spec.ctx, value=op.numbers[0])
            return layer.joined(self.graph.add(slope, []), slopes=True)
        if formula is activation_formulas.prelu:
            slopes = spec_at(inputs[1])
            if slopes.size == 1 or slopes.shape == (1, shape[1], *[1] * (len(shape) - 2)):
                return layer.joined(inputs[1], slopes=True)
        return None

    # ---- other operators, which follow their inputs

    def _twin_call(self, run: Node) -> Call | None:
        op, inputs, spec = run.op, run.inputs, run.plan.spec
        shape, first = spec.shape, run.plan.inputs[0]
        if ignores_layout(op) and len(inputs) == 1:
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
        if op.name == "_max_pool" and suits_kernels(spec, op.window) and not self.graph.uses((run, 1)):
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
    if chosen := chosen_convolutions(graph):
        conversion = _Conversion(graph, chosen)
        for node in graph.walk():
            conversion.visit(node)
