"""Symbols for blocks that run only on arrays, made from their traces.

A trace has the batch size written into it wherever forward read a shape or indexed an array. A second
trace, with one more sample, shows where, and those operators are replaced by ones that leave it open.
"""

import warnings
from collections.abc import Sequence

from nbtensor import symbol
from nbtensor.core.array import Tensor
from nbtensor.core.dispatch import SYMBOL_BUILDER
from nbtensor.core.errors import MXNetError, user_frame
from nbtensor.core.graph import Entry, Node, ancestors
from nbtensor.core.modes import Scope
from nbtensor.core.spec import Spec, spec_of
from nbtensor.gluon.base_block import Block
from nbtensor.gluon.loading import CONSTANT_PREFIX
from nbtensor.gluon.nesting import Layout
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.tracing.graph_cache import trace_block
from nbtensor.operators import api
from nbtensor.symbol import Symbol
from nbtensor.symbol.internal_operators import saved_form


def _open_reshape(node: Node, twin: Node, x: Symbol, name: str) -> Symbol | None:
    before, after = zip(*[(each.plan.inputs[0].shape, each.plan.shape) for each in (node, twin)], strict=True)
    sizes = [a if a == b else -1 for a, b in zip(*after, strict=True)]
    if all(old[:1] == new[:1] for old, new in zip(before, after, strict=True)):
        sizes[0] = 0
    return api.reshape(x, shape=sizes, name=name) if sizes.count(-1) <= 1 else None


def _open_slice(node: Node, twin: Node, x: Symbol, name: str) -> Symbol | None:
    bounds = (saved_form(node.op) or ("", {}))[1]
    for axis, (span, other) in enumerate(zip(node.op.spans, twin.op.spans, strict=True)):
        if span != other:
            size = node.plan.inputs[0].shape[axis]
            for key, here, there in (("begin", span.start, other.start), ("end", span.stop, other.stop)):
                if there - here not in (0, twin.plan.inputs[0].shape[axis] - size):
                    return None
                if here != there:
                    bounds[key][axis] = here - size or None  # counted from the end
    return api.slice(x, **bounds, name=name)


def _open_source(node: Node, twin: Node, data: Symbol, batch: int, name: str) -> Symbol | None:
    """An array of equal numbers, stretched along the batch's axis to the length of `data`."""
    axes = [axis for axis, sizes in enumerate(zip(node.plan.shape, twin.plan.shape, strict=True)) if len({*sizes}) > 1]
    if len(axes) != 1 or (node.plan.shape[axes[0]], twin.plan.shape[axes[0]]) != (batch, batch + 1):
        return None
    shape = tuple([1 if axis in axes else size for axis, size in enumerate(node.plan.shape)])
    one = SYMBOL_BUILDER[0](node.op.replace(shape=shape), [], {"name": f"{name}_one"})
    return api.broadcast_like(one, api.cast(data, node.plan.dtype), lhs_axes=axes, rhs_axes=(0,), name=name)


class Traced:
    """The operators that a block applies, in prediction, to arrays of given specs."""

    def __init__(self, block: Block, layout: Layout, specs: Sequence[Spec]) -> None:
        self.block, self.layout, self.specs = block, layout, specs
        with Scope(False, False):
            self.trace = trace_block(block, layout, specs, keeps_composites=True)
        self.heads = [self.trace.entry_of(output) for output in self.trace.outputs]
        self.nodes = [node for node in ancestors(self.heads) if node.op is not None]

    def _twins(self) -> list[Node] | None:
        """The same nodes for a batch of one more. None if that takes other operators."""
        batch = self.specs[0].shape[:1] if self.specs else ()
        larger = [
            spec_of((x.shape[0] + 1, *x.shape[1:]), x.dtype, x.stype, x.ctx) if batch and x.shape[:1] == batch else x
            for x in self.specs
        ]
        try:
            twins = Traced(self.block, self.layout, larger).nodes
        except MXNetError:
            return self.nodes  # the block itself takes no other batch size
        outlines = [[(node.op.name, node.plan.spec.ndim) for node in nodes] for nodes in (self.nodes, twins)]
        return twins if outlines[0] == outlines[1] else None

    def _opened(self, node: Node, twin: Node, inputs: list[Symbol], data: Symbol, name: str) -> Symbol | None:
        """A symbol that does the work of both nodes, or None."""
        if node.op.name in ("Reshape", "_view_as"):
            return _open_reshape(node, twin, inputs[0], name)
        if node.op.name == "_take_region":
            return _open_slice(node, twin, inputs[0], name)
        if node.op.name in ("_zeros", "_full") and node.op.varying == twin.op.varying:
            return _open_source(node, twin, data, self.specs[0].shape[0], name)
        return None

    def _captured(self, names: dict[Parameter, str]) -> tuple[dict[Entry, Symbol], dict[str, Tensor]]:
        owners = {id(array): parameter for parameter in names for array in parameter._arrays.values()}
        symbols: dict[Entry, Symbol] = {}
        constants: dict[str, Tensor] = {}
        for node, array in self.trace.captured.items():
            if id(array) in owners:
                symbols[node, 0] = owners[id(array)]._new_var(names[owners[id(array)]])
            else:
                key = f"{CONSTANT_PREFIX}{len(constants)}"
                constants[key] = array
                symbols[node, 0] = symbol.var(key, shape=array.shape, dtype=array.dtype, stype=array.stype)
        return symbols, constants

    def as_symbol(self, inputs: list[Symbol], names: dict[Parameter, str]) -> tuple[Symbol, dict[str, Tensor]]:
        """The graph from the variables `inputs`, and the arrays in it that are not among the parameters `names`."""
        symbols, constants = self._captured(names)
        symbols |= {(node, 0): x for node, x in zip(self.trace.variables, inputs, strict=False)}
        twins = self._twins()
        is_open = twins is not None
        for number, (node, twin) in enumerate(zip(self.nodes, twins or self.nodes, strict=True)):
            name = f"{self.trace.labels[node] or self.block.name}_{node.op.name.strip('_').lower()}{number}"
            sources, outputs = [symbols[entry] for entry in node.inputs], None
            if node.op.attributes() != twin.op.attributes():
                outputs = self._opened(node, twin, sources, inputs[0], name)
                is_open &= outputs is not None
            if outputs is None:
                outputs = SYMBOL_BUILDER[0](node.op, sources, {"name": name})
            symbols |= {(node, index): output for index, output in enumerate(outputs)}
        if not is_open:
            problem = (
                f"the forward of {type(self.block).__name__} computes with the batch size, so the exported graph "
                f"is right only for inputs of shape {', '.join(str(spec.shape) for spec in self.specs)}"
            )
            warnings.warn(problem, stacklevel=user_frame()[2])
        return symbol.Group([symbols[head] for head in self.heads]), constants
