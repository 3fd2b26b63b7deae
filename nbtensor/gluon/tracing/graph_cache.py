"""The graphs of a hybridized block: one trace for each kind of call."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from nbtensor.core.array import TRACED, Tensor, alias, hollow
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument, NeedsValues, WrongType
from nbtensor.core.graph import Leaf, tick
from nbtensor.core.modes import Mode
from nbtensor.core.spec import Spec
from nbtensor.core.storage import values_of
from nbtensor.core.writes import keep_out_of_trace
from nbtensor.engine.differentiable import Differentiable, Wanted
from nbtensor.engine.tracing import Trace
from nbtensor.gluon.base_block import Block
from nbtensor.gluon.nesting import Layout, as_arguments, flatten, is_fixed, unflatten
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.tracing.changes import changes
from nbtensor.gluon.tracing.sized_cache import SizedCache

# About what each operator or input in a Program takes.
_BYTES_PER_NODE = 2000
_MAX_GRADIENT_PATTERNS = 8

# The blocks inside a block, by id, with their paths. It keeps none of them alive: a block holds its traces, and must
# not wait for the cycle collector to free its tables.
Paths = dict[int, tuple[weakref.ref[Block], str]]


def paths_in(block: Block) -> Paths:
    """`block` and those inside it. One that is there twice has its first path."""
    return {id(inner): (weakref.ref(inner), path.removesuffix(".")) for path, inner in [*block._walk()][::-1]}


def _blocks_of(paths: Paths) -> list[Block]:
    return [block for reference, _ in [*paths.values()] if (block := reference()) is not None]


class MisleadingShape(InvalidArgument):
    """Shapes with which operators would compute something that cannot have been meant. Symbols would hide it."""


class _NeedsValuesAndSymbols(NeedsValues):
    """A forward that runs only on symbols has made a graph that branches on values."""


class BlockTrace(Trace):
    """The trace of one call of a block. Nodes are labelled with the path of the block that added them."""

    def __init__(
        self,
        block: Block,
        layout: Layout,
        specs: Sequence[Spec],
        keeps_composites: bool,
        run: Callable[..., object],
        paths: Paths,
    ) -> None:
        super().__init__(keeps_composites)
        self._paths = paths
        # The blocks that `forward` has called although they are not inside the block.
        self.strangers: Paths = {}
        inputs = [self.variable(spec) for spec in specs]
        if not keeps_composites:  # a saved graph has outputs alone, but a call must leave a write in the caller's array
            for array in inputs:
                keep_out_of_trace(array)
        args, kwargs = as_arguments(layout, inputs)
        self.outputs: list[Tensor] = []
        with self.active():
            self.output_layout = flatten(run(block, args, kwargs), self.outputs)

    def run_block(self, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Trace the forward of a block inside the traced one."""
        outer, known = self.label, self._paths.get(id(block)) or self.strangers.get(id(block))
        if known is None or known[0]() is not block:
            known = self.strangers[id(block)] = weakref.ref(block), outer
        self.label = known[1]
        try:
            return block._forward_on_arrays(args, kwargs)
        finally:
            self.label = outer


def trace_block(
    block: Any, layout: Layout, specs: Sequence[Spec], keeps_composites: bool = False, paths: Paths | None = None
) -> BlockTrace:
    """The trace of a call on arrays or, if that fails, of the graph that the block builds from symbols.

    MXNet hybridizes with symbols, so its programs may use what only they have, such as `F.Group` or `mx.sym.relu`.
    """
    paths = paths or paths_in(block)
    try:
        return BlockTrace(block, layout, specs, keeps_composites, type(block)._run, paths)
    except Exception as error:  # whatever user code raises when it is given arrays
        if isinstance(error, MisleadingShape | NeedsValues):
            raise
        try:
            return BlockTrace(block, layout, specs, keeps_composites, type(block)._forward_through_symbols, paths)
        except NeedsValues as refusal:
            raise _NeedsValuesAndSymbols(*refusal.args) from None
        except Exception:
            pass  # if both fail, the error about arrays says more
        raise


def _parameter_arrays(blocks: Iterable[Block]) -> set[int]:
    """The ids of the arrays of the blocks' parameters."""
    held = [value for block in blocks for value in (*vars(block).values(), *block.params.values())]
    return {id(array) for value in held if isinstance(value, Parameter) for array in value._traced_arrays()}


class _Graph:
    """A trace, the arrays that it reads besides its inputs, and its Programs. `size` is about its memory in bytes.

    `watched` has the ids of the arrays that the cache would notice being replaced: parameters and attributes.
    """

    def __init__(self, trace: BlockTrace, watched: Collection[int], is_recorded: bool) -> None:
        self.trace, self.layout = trace, trace.output_layout
        self.size = _BYTES_PER_NODE * (len(trace.nodes) * (3 if is_recorded else 1) + len(trace.variables) + 1)
        for node in [node for node, array in trace.captured.items() if id(array) not in watched]:
            # A constant that `forward` made dies once the trace lets go of it. Any other array is held by a list, a
            # closure or the like, in which the next call may find another.
            original = weakref.ref(trace.captured[node])
            trace.captured[node] = alias(trace.captured[node], None)
            if original() is not None:
                raise NeedsValues("forward reads an array that is neither an argument nor part of a block")
            self.size += values_of(trace.captured[node]._data).size * node.plan.dtype.itemsize
        self.captured = list(trace.captured.values())
        self.functions: dict[Wanted | None, Differentiable] = {}

    def run(self, inputs: list[Tensor], is_recording: bool, jit: bool) -> Any:
        inputs += self.captured
        wanted = None
        if is_recording:  # read at each call, so that `grad_req` and `attach_grad` never leave a graph out of date
            stypes = []
            for x in inputs:
                entry = x._entry
                stypes.append(entry and (entry[0].grad if type(entry[0]) is Leaf else x)._spec.stype)
            wanted = tuple(stypes)
        function = self.functions.get(wanted)
        if function is None:
            if not self.trace.outputs:
                return unflatten(self.layout, iter(()))
            function = Differentiable(self.trace, self.trace.outputs, wanted, self.trace.captured, jit)
            # A new dict, so that other threads can go on reading the old one.
            self.functions = dict([*self.functions.items(), (wanted, function)][-_MAX_GRADIENT_PATTERNS:])
        outputs = function.record(inputs) if is_recording else function.forward.call(inputs)[0]
        return outputs[0] if self.layout is None else unflatten(self.layout, iter(outputs))


class GraphCache:
    """Runs a block through its traced graphs, and drops them when a block or parameter in them changes."""

    def __init__(self, jit: bool = False) -> None:
        self.jit = jit
        self._graphs: SizedCache[_Graph] = SizedCache()
        self._paths: Paths = {}
        self._parameter_arrays: set[int] = set()
        # Also those that traces have called although they are not inside the block.
        self._blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        self._started_at = self._checked_at = -1
        self._is_traceable = self._needs_symbols = False

    def __reduce__(self) -> tuple[type[GraphCache], tuple[bool]]:
        return GraphCache, (self.jit,)  # a copy of a block has other arrays

    def _check(self, block: Block) -> None:
        latest, since = changes.latest, self._started_at
        if changes.arrays_replaced_at > since or any(inner._changed_at > since for inner in self._blocks):
            started_at, paths = tick(), paths_in(block)
            blocks = set(_blocks_of(paths))
            # Hooks and plain Blocks expect real values at every call. Their siblings still use graphs.
            self._is_traceable = all(
                hasattr(inner, "_forward_on_arrays") and not (inner._forward_hooks or inner._forward_pre_hooks)
                for inner in blocks - {block}
            )
            self._paths, self._blocks, self._parameter_arrays = paths, weakref.WeakSet(blocks), set()
            self._graphs, self._started_at, self._needs_symbols = SizedCache(), started_at, False
        self._checked_at = latest

    def _traced(self, block: Block, layout: Layout, specs: list[Spec], is_recorded: bool) -> _Graph:
        trace, watched = trace_block(block, layout, specs, paths=self._paths), self._parameter_arrays
        trace.outputs = [hollow(x._spec, TRACED, trace.entry_of(x)) for x in trace.outputs]  # captures a parameter
        if trace.strangers or not watched.issuperset(map(id, trace.captured.values())):
            blocks = [*_blocks_of(paths_in(block)), *_blocks_of(trace.strangers)]
            self._blocks, self._parameter_arrays = weakref.WeakSet([*self._blocks, *blocks]), _parameter_arrays(blocks)
            watched = self._parameter_arrays | {id(value) for inner in blocks for value in vars(inner).values()}
        return _Graph(trace, watched, is_recorded)

    def _untraced(self, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (block._forward_through_symbols if self._needs_symbols else block._forward_on_arrays)(args, kwargs)

    def run(
        self,
        block: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        layout: Layout,
        specs: list[Spec],
        inputs: list[Tensor],
        mode: Mode,
        ctx: Context,
    ) -> Any:
        """The result of calling `block`. `layout` is None if the arguments are just the arrays `inputs`."""
        if self._checked_at != changes.latest:
            self._check(block)
        if not self._is_traceable:
            return self._untraced(block, args, kwargs)
        key = layout, mode.training, mode.recording, ctx, *specs
        try:
            graph = self._graphs.get(key)
        except TypeError as error:
            raise WrongType(
                f"a hybridized {type(block).__name__} takes NDArrays, hashable constants, and lists and dicts "
                f"of them, but got an {error}"
            ) from None
        if graph is None:
            if not is_fixed(layout):
                return block._forward_on_arrays(args, kwargs)
            try:
                graph = self._traced(block, layout, specs, mode.recording)
            except NeedsValues as refusal:
                self._is_traceable, self._needs_symbols = False, isinstance(refusal, _NeedsValuesAndSymbols)
            if graph is None:
                return self._untraced(block, args, kwargs)
            self._graphs.keep(key, graph)
        return graph.run(inputs, mode.recording, self.jit)
