"""A symbol specialised to the specs of its inputs: traced once for each mode, and differentiated."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nbtensor.core.array import Tensor
from nbtensor.core.context import Context
from nbtensor.core.graph import Node
from nbtensor.core.op import Op
from nbtensor.core.spec import CSR, DENSE, Spec
from nbtensor.engine.differentiable import Backward, Differentiable, Wanted
from nbtensor.engine.tracing import Trace
from nbtensor.operators.elementwise.binary import Binary
from nbtensor.operators.linalg.dot import Dot
from nbtensor.operators.lookup.rows import Embedding
from nbtensor.symbol.evaluation import trace_symbol
from nbtensor.symbol.nodes import SymbolNode, needs_values
from nbtensor.symbol.symbol import Symbol

_PARAMETER_INPUTS = ("weight", "bias", "gamma", "beta", "moving_mean", "moving_var")
_DENSE_SLOPES = {
    "arcsin", "arcsinh", "arctan", "arctanh", "cbrt", "degrees", "expm1", "log1p", "radians", "sin", "sinh", "sqrt",
    "tan", "tanh",
}  # fmt: skip


def _is_dense_in_mxnet(node: Node, position: int) -> bool:
    """Whether MXNet gives this input a dense gradient where ours may be sparse.

    Programs depend on that, since a sparse gradient makes an optimizer skip the decay and momentum of other rows.
    """
    op, specs = node.op, node.plan.inputs
    if isinstance(op, Embedding):
        return not op.sparse_grad
    if specs[position].stype != DENSE:
        return op.name in _DENSE_SLOPES or (op.name == "Concat" and specs[position].stype == CSR)
    if isinstance(op, Dot):
        return specs[0].stype != CSR and specs[1 - position].stype != DENSE
    return isinstance(op, Binary) and specs[1 - position].stype != DENSE


class Gradient(NamedTuple):
    """A backward Program, with what an executor checks before it runs it."""

    backward: Backward
    # Whether each head gradient is used. Output layers ignore theirs.
    reads_head: list[bool]
    # The positions of the forward inputs that it reads.
    reads_input: list[int]


class Function:
    """The Programs of one mode, for gradient buffers of the `wanted` storage types."""

    def __init__(self, trace: Trace, outputs: list[Tensor], wanted: Wanted, are_weights: Sequence[bool]) -> None:
        self.constants = list(trace.captured.values())
        self.wanted = wanted + (None,) * len(self.constants)
        weights = [*itertools.compress(trace.variables, are_weights), *trace.captured]
        self.programs = Differentiable(trace, outputs, self.wanted, weights)
        self.output_stypes = tuple(spec.stype for spec in self.programs.specs)
        self._gradients: dict[tuple[str, ...], Gradient] = {}

    def gradient(self, head_stypes: tuple[str, ...]) -> Gradient:
        """The backward pass for head gradients that are all dense, or all stored like the outputs."""
        if head_stypes not in self._gradients:
            backward = self.programs.backward(head_stypes, self.wanted)
            program = backward.program
            used = {entry[0] for node in program.nodes for entry in node.inputs} | {node for node, _ in program.outputs}
            heads, saved = program.variables[: len(head_stypes)], program.variables[len(head_stypes) :]
            owners = self.programs.forward.owners  # a view is spoilt by a write to what it is a view of
            sources = [entry for entry, variable in zip(backward.reads, saved, strict=True) if variable in used]
            read = {owners.get(entry, entry)[0] for entry in sources}
            inputs = [at for at, variable in enumerate(self.programs.forward.variables) if variable in read]
            self._gradients[head_stypes] = Gradient(backward, [head in used for head in heads], inputs)
        return self._gradients[head_stypes]


class BoundGraph:
    """Builds and keeps the Functions of a symbol for one spec of each input."""

    def __init__(
        self,
        symbol: Symbol,
        specs: Mapping[str, Spec],
        ctx: Context,
        places: Mapping[SymbolNode, Context] | None = None,
    ) -> None:
        self.symbol, self.specs, self.ctx = symbol, specs, ctx
        # The nodes that `group2ctx` puts on a context of their own.
        self.places = places or {}
        self.is_traceable = not needs_values(symbol._nodes())
        self._has_modes = any(node.op is not None and node.op.follows_training for node in symbol._nodes())
        self._stateful: dict[SymbolNode, Op] = {}
        self._traces: dict[bool, tuple[Trace, list[Tensor]]] = {}
        self._functions: dict[tuple[bool, Wanted], Function] = {}

    def _traced(self, is_train: bool) -> tuple[Trace, list[Tensor]]:
        if is_train not in self._traces:
            self._traces[is_train] = trace_symbol(self.symbol, self.specs, self.ctx, is_train, self._stateful)
        return self._traces[is_train]

    def _are_weights(self) -> list[bool]:
        """For each input, whether some layer takes it as a parameter."""
        names = {
            source.name
            for node in self.symbol._nodes()
            for position, (source, _) in enumerate(node.inputs)
            if source.op is None and node.input_name(position) in _PARAMETER_INPUTS
        }
        return [name in names for name in self.specs]

    def function(self, is_train: bool, wanted: Wanted) -> Function:
        """The Programs for a mode. Raises if the operators cannot take the inputs."""
        key = is_train and self._has_modes, wanted
        if key not in self._functions:
            self._functions[key] = Function(*self._traced(key[0]), wanted, self._are_weights())
        return self._functions[key]

    def gradient_stypes(self, names: frozenset[str]) -> dict[str, str]:
        """The storage type in which the backward graph gives the gradient of each of these inputs."""
        if not names or not self.is_traceable:
            return {name: spec.stype for name, spec in self.specs.items() if name in names}
        trace, order = self._traced(self._has_modes)[0], list(self.specs)
        dense = {
            entry[0] for node in trace.nodes for at, entry in enumerate(node.inputs) if _is_dense_in_mxnet(node, at)
        }
        stypes = {
            name: DENSE if variable in dense else self.specs[name].stype
            for name, variable in zip(order, trace.variables, strict=False)
            if name in names
        }
        function = self.function(True, tuple(map(stypes.get, order)))
        backward = function.gradient(function.output_stypes).backward
        for position, (source, index) in zip(backward.positions, backward.program.outputs, strict=True):
            if trace.variables[position] not in dense:
                stypes[order[position]] = source.plan.outputs[index].stype
        return stypes

    def labels(self) -> set[str]:
        """The inputs that only output layers and custom operators use. Programs may fill them in after forward."""
        roles: dict[str, bool] = {}
        for node in self.symbol._nodes():
            for position, (source, _) in enumerate(node.inputs):
                if source.op is None:
                    is_label = node.input_name(position) == "label" or (node.op.name == "Custom" and position > 0)
                    roles[source.name] = is_label and roles.get(source.name, True)
        return {name for name, is_label in roles.items() if is_label}
