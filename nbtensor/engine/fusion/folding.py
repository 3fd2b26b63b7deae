"""Folding a BatchNorm in prediction into the weight and bias of the convolution before it, on any device."""

from collections.abc import Sequence

from nbtensor.core.arguments import FLOAT16, DType, Shape
from nbtensor.core.graph import Entry, Node
from nbtensor.core.op import Op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import DENSE, Spec, computing_dtype
from nbtensor.engine.fusion.graph import Call, Graph, spec_at
from nbtensor.operators.nn.channels import Rescale
from nbtensor.operators.vision.convolution import Convolve
from nbtensor_ops import formulas
from nbtensor_ops.backend import Buffer
from nbtensor_ops.layout import around


def before_widening(entry: Entry, graph: Graph) -> Entry:
    """The float16 array that `entry` is a cast of, or else `entry`."""
    call = graph.call(entry)
    if call is None or call[0].name != "Cast":
        return entry
    source = call[1][0]
    return source if (spec_at(source).dtype, spec_at(source).stype) == (FLOAT16, DENSE) else entry


def _before_copying(entry: Entry, graph: Graph) -> Entry:
    """A trace that may be differentiated, as an executor's, copies BatchNorm's gamma and statistics."""
    call = graph.call(entry)
    return call[1][0] if call and call[0].name == "_copy" else entry


def is_by_channel(op: Rescale, shape: Shape) -> bool:
    """Whether `op` normalises axis 1 of data of `shape`."""
    return op.cube == around(shape, 1)


def parameters_by_role(graph: Graph, bias: Sequence[Entry], norm: Sequence[Entry] = ()) -> dict[str, Entry]:
    """The inputs of a `ChannelTerms`, given a convolution's bias if it has one, and the parameters of a `Rescale`."""
    roles = dict(zip(("bias",), bias, strict=False)) | dict(zip(("gamma", "beta", "mean", "var"), norm, strict=False))
    if norm and (call := graph.call(norm[0])) and call[0].name == "ones_like":  # as fix_gamma makes it
        del roles["gamma"]
    return {role: before_widening(_before_copying(entry, graph), graph) for role, entry in roles.items()}


class ChannelTerms(Op):
    """The three rows with which a bias and a BatchNorm turn a convolution's sum into `(sum + first) * second + third`.

    `roles` names the inputs. Either the bias or the BatchNorm may be missing, and so may gamma.
    """

    name = "_channel_terms"
    remembers = True
    roles: tuple[str, ...]
    eps: float

    def infer_shape(self, *inputs: Spec) -> Shape:
        return 3, inputs[0].shape[0]

    def infer_dtype(self, *inputs: DType) -> DType:
        return computing_dtype(inputs[0])

    def terms(self, plan: Plan, inputs: Sequence[Buffer]) -> list[Buffer]:
        """The rows of the output."""
        backend, dtype, shape = plan.backend, plan.dtype, (len(inputs[0]),)
        given = {role: backend.cast(x, dtype) for role, x in zip(self.roles, inputs, strict=True)}
        zeros = backend.zeros(shape, dtype)
        if "var" not in given:
            return [given["bias"], backend.full(shape, dtype, 1), zeros]
        padded = backend.binary(formulas.add, given["var"], backend.scalar(self.eps, dtype))
        scale = backend.unary(formulas.rsqrt, padded)
        if "gamma" in given:
            scale = backend.binary(formulas.multiply, given["gamma"], scale)
        return [backend.binary(formulas.subtract, given.get("bias", zeros), given["mean"]), scale, given["beta"]]

    @kernel()
    def dense(self, plan: Plan, *inputs: Buffer) -> Buffer:
        return plan.backend.concatenate(self.terms(plan, inputs), 0).reshape(plan.shape)


class _FoldedBias(ChannelTerms):
    name = "_folded_bias"

    def infer_shape(self, *inputs: Spec) -> Shape:
        return inputs[0].shape

    @kernel()
    def dense(self, plan: Plan, *inputs: Buffer) -> Buffer:
        start, scale, shift = self.terms(plan, inputs)
        return plan.backend.binary(formulas.add, plan.backend.binary(formulas.multiply, start, scale), shift)


class _FoldedWeight(ChannelTerms):
    """Takes the weight before the inputs that `roles` names."""

    name = "_folded_weight"

    def infer_shape(self, *inputs: Spec) -> Shape:
        return inputs[0].shape

    @kernel()
    def dense(self, plan: Plan, *inputs: Buffer) -> Buffer:
        weight, scale = plan.backend.cast(inputs[0], plan.dtype), self.terms(plan, inputs[1:])[1]
        return plan.backend.binary(formulas.multiply, weight, scale.reshape((-1, *[1] * (weight.ndim - 1))))


def _convolution_behind(entry: Entry, graph: Graph) -> Call | None:
    """The convolution whose result only `entry` needs. float16 layers compute in float32, with casts between them."""
    call = graph(entry)
    if call and (narrow := before_widening(entry, graph)) != entry:
        call = graph(narrow)
        call = graph(call[1][0]) if call and call[0].name == "Cast" else None
    return call if call and type(call[0]) is Convolve else None


def _fold_batch_norm(node: Node, graph: Graph) -> Call | None:
    if type(node.op) is not Rescale or not is_by_channel(node.op, node.plan.shape):
        return None
    call = _convolution_behind(node.inputs[0], graph)
    if call is None or spec_at(call[1][0]).dtype != node.plan.dtype:
        return None
    op, (x, weight, *bias) = call
    weight, parameters = before_widening(weight, graph), parameters_by_role(graph, bias, node.inputs[1:])
    if not all(graph.is_parameter(entry) and spec_at(entry).stype == DENSE for entry in (weight, *parameters.values())):
        return None
    roles, eps = tuple(parameters), node.op.eps
    folded = graph.add(_FoldedWeight(roles=roles, eps=eps), [weight, *parameters.values()])
    return op, [x, folded, graph.add(_FoldedBias(roles=roles, eps=eps), [*parameters.values()])]


FUSIONS = (_fold_batch_norm,)
