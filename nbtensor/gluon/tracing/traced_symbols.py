"""Symbols for blocks that run only on arrays, made from their traces.

A trace has a size written into it wherever forward read a shape or indexed an array. Twins of the trace, made
with other sizes, show where, and those operators are replaced by ones that leave the size open.
"""

from collections.abc import Sequence
from typing import Any

from nbtensor import symbol
from nbtensor.core.array import Tensor
from nbtensor.core.dispatch import SYMBOL_BUILDER
from nbtensor.core.graph import Entry, Node, ancestors
from nbtensor.core.modes import Scope, local
from nbtensor.core.spec import Spec
from nbtensor.gluon.base_block import Block
from nbtensor.gluon.loading import CONSTANT_PREFIX
from nbtensor.gluon.nesting import Layout
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.tracing.graph_cache import BlockTrace, paths_in, trace_block
from nbtensor.operators import api
from nbtensor.symbol import Symbol
from nbtensor.symbol.internal_operators import saved_form, slice_assign

# For each axis of each input: its size in every twin, the input, and the axis.
InputAxes = Sequence[tuple[tuple[int, ...], Symbol, int]]


def _sizes(specs: Sequence[Spec]) -> list[tuple[int, ...]]:
    """For each axis, its size in every twin."""
    return list(zip(*[spec.shape for spec in specs], strict=True))


def _open_reshape(twins: Sequence[Node], x: Symbol, name: str) -> Symbol | None:
    before, after = _sizes([node.plan.inputs[0] for node in twins]), _sizes([node.plan.spec for node in twins])
    codes = [
        0 if before[axis : axis + 1] == [sizes] else sizes[0] if len(set(sizes)) == 1 else -1
        for axis, sizes in enumerate(after)
    ]
    return api.reshape(x, shape=codes, name=name) if codes.count(-1) <= 1 else None


def _open_bounds(twins: Sequence[Node]) -> dict[str, Any]:
    """The bounds of a region, counted from the end wherever they keep their distance from it."""
    bounds = (saved_form(twins[0].op) or ("", {}))[1]
    for axis, sizes in enumerate(_sizes([node.plan.inputs[0] for node in twins])):
        spans = [node.op.spans[axis] for node in twins]
        for key, places in (("begin", [span.start for span in spans]), ("end", [span.stop for span in spans])):
            if len(set(places)) > 1:
                from_end = {place - size for place, size in zip(places, sizes, strict=True)}
                # Else it is a fixed bound, which the shorter axes have cut off.
                bounds[key][axis] = (from_end.pop() or None) if len(from_end) == 1 else max(places)
    return bounds


def _open_source(twins: Sequence[Node], axes: InputAxes, name: str) -> Symbol | None:
    """An array of equal numbers, stretched to the sizes of the inputs."""
    node, shape = twins[0], _sizes([twin.plan.spec for twin in twins])
    smallest = tuple([sizes[0] if len(set(sizes)) == 1 else 1 for sizes in shape])
    result = SYMBOL_BUILDER[0](node.op.replace(shape=smallest), [], {"name": f"{name}_one"})
    for axis, sizes in enumerate(shape):
        if len(set(sizes)) > 1:
            data, its_axis = next(((x, at) for same, x, at in axes if same == sizes), (None, 0))
            if data is None:
                return None
            like = api.cast(
                api.zeros_like(data, name=f"{name}_blank{axis}"), node.plan.dtype, name=f"{name}_like{axis}"
            )
            result = api.broadcast_like(result, like, lhs_axes=(axis,), rhs_axes=(its_axis,), name=f"{name}_{axis}")
    return result


def _opened(twins: Sequence[Node], inputs: list[Symbol], axes: InputAxes, name: str) -> Symbol | None:
    """A symbol that may do the work of all these nodes, or None."""
    kind = twins[0].op.name
    if kind in ("Reshape", "_view_as"):
        return _open_reshape(twins, inputs[0], name)
    if kind == "_take_region":
        return api.slice(inputs[0], **_open_bounds(twins), name=name)
    if kind == "_replace_region":
        return slice_assign(inputs[0], inputs[1], **_open_bounds(twins), name=name)
    return _open_source(twins, axes, name) if kind in ("_zeros", "_ones", "_full") else None


def is_own_loss(block: Block) -> bool:
    """Whether `block` is one of our losses. On symbols they have further operators, since they cannot read dtypes."""
    return type(block).__module__ in ("nbtensor.gluon.loss", "nbtensor.gluon.loss_retrieval")


def _run_with_symbolic_losses(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    trace = local.mode.builder
    trace.run_block = _run_with_symbolic_losses
    return (block._forward_through_symbols if is_own_loss(block) else block._forward_on_arrays)(args, kwargs)


def trace_with_symbolic_losses(block: Block, layout: Layout, specs: Sequence[Spec]) -> BlockTrace:
    """The trace of a call on arrays, in which our losses apply the operators that they would to symbols."""
    with Scope(False, False):
        return BlockTrace(block, layout, specs, True, _run_with_symbolic_losses, paths_in(block))


class Traced:
    """The operators that a block applies, in prediction, to arrays of given specs."""

    def __init__(self, block: Block, layout: Layout, specs: Sequence[Spec]) -> None:
        self.block, self.layout, self.specs = block, layout, specs
        with Scope(False, False):
            self.trace = trace_block(block, layout, specs, keeps_composites=True)
        self.heads = [self.trace.entry_of(output) for output in self.trace.outputs]
        self.nodes = [node for node in ancestors(self.heads) if node.op is not None]

    def is_twin_of(self, other: "Traced") -> bool:
        """Whether both have the same operators in the same order."""
        steps = [[(node.op.name, node.plan.spec.ndim) for node in each.nodes] for each in (self, other)]
        return steps[0] == steps[1]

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

    def as_symbol(
        self, inputs: list[Symbol], names: dict[Parameter, str], twins: Sequence["Traced"] = ()
    ) -> tuple[Symbol, dict[str, Tensor]]:
        """The graph from the variables `inputs`, and the arrays in it that are not among the parameters `names`.

        Sizes that differ in the `twins` are left open where that seems possible. The caller checks that it was.
        """
        symbols, constants = self._captured(names)
        symbols |= {(node, 0): x for node, x in zip(self.trace.variables, inputs, strict=False)}
        axes = [
            (sizes, x, axis)
            for x, *specs in zip(inputs, self.specs, *[twin.specs for twin in twins], strict=True)
            for axis, sizes in enumerate(_sizes(specs))
        ]
        for number, (node, *others) in enumerate(zip(self.nodes, *[twin.nodes for twin in twins], strict=True)):
            name = f"{self.trace.labels[node] or self.block.name}_{node.op.name.strip('_').lower()}{number}"
            sources, outputs = [symbols[entry] for entry in node.inputs], None
            if any(other.op.attributes() != node.op.attributes() for other in others):
                outputs = _opened([node, *others], sources, axes, name)
            if outputs is None:
                outputs = SYMBOL_BUILDER[0](node.op, sources, {"name": name})
            symbols |= {(node, index): output for index, output in enumerate(outputs)}
        return symbol.Group([symbols[head] for head in self.heads]), constants
