"""Rules that save passes over the activations of a convolutional network, forwards and backwards."""

import math
from collections.abc import Callable

from nbtensor.core.arguments import Shape
from nbtensor.core.graph import Node
from nbtensor.core.op import Op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, Spec
from nbtensor.engine.fusion.graph import Call, Graph, spec_at
from nbtensor.operators.elementwise.binary import Binary
from nbtensor.operators.elementwise.scalar import Clip
from nbtensor.operators.elementwise.unary import Unary
from nbtensor.operators.vision.convolution import Convolve
from nbtensor.operators.vision.pooling import ScatterChosen
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer
from nbtensor_ops.windows import Bounds, Window


class _ConvolveWithin(Op):
    """A convolution whose results are clamped as they are written."""

    name: str
    window: Window
    groups: int
    shape: Shape
    # In hexadecimal, since -0.0 and 0.0 would share a plan.
    bounds: tuple[str, str]

    def infer_shape(self, *inputs: Spec) -> Shape:
        return self.shape

    @kernel(prepares=True)
    def dense(self, plan: Plan, *inputs: Spec) -> Callable[..., Buffer]:
        low, high = map(float.fromhex, self.bounds)
        convolve, settings = plan.backend.convolve, (self.window, self.groups, self.shape[2:], (low, high))
        return lambda x, weight, bias=None: convolve(x, weight, bias, *settings)


def _bounds_of(op: Op) -> Bounds | None:
    if isinstance(op, Unary) and op.formula is formulas.relu:
        return 0, math.inf
    return (op.a_min, op.a_max) if isinstance(op, Clip) and op.a_min <= op.a_max else None


def _convolve_then_clamp(node: Node, graph: Graph) -> Call | None:
    bounds = _bounds_of(node.op)
    call = bounds and graph(node.inputs[0])
    if not (bounds and call and type(call[0]) is Convolve):
        return None
    op, exact = call[0], (float(bounds[0]).hex(), float(bounds[1]).hex())
    name = "_convolve_clip" if isinstance(node.op, Clip) else "_convolve_relu"
    return _ConvolveWithin(name=name, window=op.window, groups=op.groups, shape=node.plan.shape, bounds=exact), call[1]


class _ScatterThroughRelu(Op):
    """The gradient of max pooling, and then that of the ReLU which gave `activations`."""

    free_inputs = (1,)
    name: str
    window: Window

    def infer_shape(self, y: Spec, choices: Spec, activations: Spec) -> Shape:
        return activations.shape

    @kernel()
    def dense(self, plan: Plan, y: Buffer, choices: Buffer, activations: Buffer) -> Buffer:
        return plan.backend.scatter_chosen(y, choices, self.window, activations.shape[2:], activations)


def _scatter_then_relu_slope(node: Node, graph: Graph) -> Call | None:
    if not (isinstance(node.op, Binary) and node.op.formula is formulas.relu_slope):
        return None
    (grad, activations), call = map(spec_at, node.inputs), graph(node.inputs[0])
    if call and type(call[0]) is ScatterChosen and (activations.stype, activations.shape) == (DENSE, grad.shape):
        return _ScatterThroughRelu(name="_scatter_chosen_relu", window=call[0].window), [*call[1], node.inputs[1]]
    return None


FUSIONS = (_convolve_then_clamp, _scatter_then_relu_slope)
