"""The graphs of a hybridized block: one trace for each kind of call."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from nbtensor.core.array import TRACED, Tensor, alias, hollow
from nbtensor.core.context import current_context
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

_MAX_GRAPHS = 64
# What the graphs of a block may take, besides the newest, and about what each operator in them takes.
_MAX_BYTES, _BYTES_PER_NODE = 2**26, 2000
_MAX_GRADIENT_PATTERNS = 8

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


class MisleadingShape(InvalidArgument):
    """Shapes with which operators would compute something that cannot have been meant. Symbols would hide it."""


class BlockTrace(Trace):
    """The trace of one call of a block. Nodes are labelled with the path of the block that added them."""

    def __init__(
        self, block: Block, layout: Layout, specs: Sequence[Spec], keeps_composites: bool, run: Callable[..., object]
    ) -> None:
        super().__init__(keeps_composites)
        # Weak, since a block holds its traces and must not wait for the cycle collector to free its tables.
        self.paths = weakref.WeakKeyDictionary(
            {inner: path.removesuffix(".") for path, inner in [*block._walk()][::-1]}
        )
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
        outer = self.label
        self.label = self.paths.setdefault(block, outer)
        try:
            return block._forward_on_arrays(args, kwargs)
        finally:
            self.label = outer


def trace_block(block: Any, layout: Layout, specs: Sequence[Spec], keeps_composites: bool = False) -> BlockTrace:
    """The trace of a call on arrays or, if that fails, of the graph that the block builds from symbols.

    MXNet hybridizes with symbols, so its programs may use what only they have, such as `F.Group` or `mx.sym.relu`.
    """
    try:
        return BlockTrace(block, layout, specs, keeps_composites, type(block)._run)
    except Exception as error:  # whatever user code raises when it is given arrays
        if isinstance(error, MisleadingShape | NeedsValues):
            raise
        with contextlib.suppress(Exception):  # if both fail, the error about arrays says more
            return BlockTrace(block, layout, specs, keeps_composites, type(block)._forward_through_symbols)
        raise


def _watched_arrays(blocks: Iterable[Block]) -> set[int]:
    """The ids of the arrays that a cache would notice being replaced: parameters, and attributes of the blocks."""
    held = [value for block in blocks for value in (*vars(block).values(), *block.params.values())]
    return {id(x) for value in held for x in (value._arrays.values() if isinstance(value, Parameter) else [value])}


class _Graph:
    """A trace, the arrays that it reads besides its inputs, and its Programs. `size` is about its memory in bytes."""

    def __init__(self, trace: BlockTrace) -> None:
        self.trace, self.layout = trace, trace.output_layout
        trace.outputs = [hollow(x._spec, TRACED, trace.entry_of(x)) for x in trace.outputs]  # captures a parameter
        self.size = _BYTES_PER_NODE * len(trace.nodes)
        watched = _watched_arrays(trace.paths)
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

    def __call__(self, inputs: list[Tensor], is_recording: bool) -> Any:
        inputs += self.captured
        # Read at each call, so that `grad_req` and `attach_grad` never leave a graph out of date.
        wanted = tuple([x._entry and _gradient_stype(x) for x in inputs]) if is_recording else None
        function = self.functions.get(wanted)
        if function is None:
            if not self.trace.outputs:
                return unflatten(self.layout, iter(()))
            function = Differentiable(self.trace, self.trace.outputs, wanted, self.trace.captured)
            self.functions = _with_entry(self.functions, wanted, function, _MAX_GRADIENT_PATTERNS)
        outputs = function(inputs)
        return outputs[0] if self.layout is None else unflatten(self.layout, iter(outputs))


def _gradient_stype(array: Tensor) -> str:
    node = array._entry[0]  # type: ignore[index]  # the caller has checked
    return (node.grad if type(node) is Leaf else array)._spec.stype


def _with_entry(cache: dict[_Key, _Item], key: _Key, value: _Item, limit: int) -> dict[_Key, _Item]:
    """A new dict, with at most `limit` of the newest entries, so that other threads can go on reading the old one."""
    return dict([*cache.items(), (key, value)][-limit:])


class GraphCache:
    """Runs a block through its traced graphs, and drops them when a block or parameter in them changes."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        self._started_at = self._checked_at = -1
        self._is_traceable = False

    def __reduce__(self) -> tuple[type[GraphCache], tuple[()]]:
        return GraphCache, ()  # a copy of a block has other arrays

    def _check(self, block: Block) -> None:
        latest, since = changes.latest, self._started_at
        if changes.arrays_replaced_at > since or any(inner._changed_at > since for inner in self._blocks):
            started_at, blocks = tick(), {inner for _, inner in block._walk()}
            # Hooks and plain Blocks expect real values at every call. Their siblings still use graphs.
            self._is_traceable = all(
                hasattr(inner, "_forward_on_arrays") and not (inner._forward_hooks or inner._forward_pre_hooks)
                for inner in blocks - {block}
            )
            self._graphs, self._blocks, self._started_at = {}, weakref.WeakSet(blocks), started_at
        self._checked_at = latest

    def run(
        self,
        block: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        layout: Layout,
        specs: list[Spec],
        inputs: list[Tensor],
        mode: Mode,
    ) -> Any:
        """The result of calling `block`. `layout` is None if the arguments are just the arrays `inputs`."""
        if self._checked_at != changes.latest:
            self._check(block)
        if not self._is_traceable:
            return block._forward_on_arrays(args, kwargs)
        key = layout, mode.training, mode.recording, current_context(), *specs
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
                graph = _Graph(trace_block(block, layout, specs))
            except NeedsValues:
                self._is_traceable = False
            if graph is None:
                return block._forward_on_arrays(args, kwargs)
            self._blocks = weakref.WeakSet([*self._blocks, *graph.trace.paths])
            sizes = itertools.accumulate(older.size for older in reversed(self._graphs.values()))
            room = 1 + sum(size <= _MAX_BYTES for size in sizes)
            self._graphs = _with_entry(self._graphs, key, graph, min(room, _MAX_GRAPHS))
        return graph(inputs, mode.recording)
