"""Finding a graph that computes what a block does, and the sizes of its inputs for which that holds.

Python code can do anything with a size that it reads, so no graph is trusted. The block and the graph are both traced
for other sizes, along each axis, and an axis stays open only if they then apply the same operators.
"""

import contextlib
import enum
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from nbtensor import symbol
from nbtensor.core.array import Tensor
from nbtensor.core.errors import MXNetError, user_frame
from nbtensor.core.modes import Scope
from nbtensor.core.spec import DENSE, Spec, spec_of
from nbtensor.engine.tracing import Trace
from nbtensor.gluon.parameter import Parameter
from nbtensor.gluon.tracing.outlines import Outline, Outliner
from nbtensor.gluon.tracing.traced_symbols import Traced, is_own_loss, trace_with_symbolic_losses
from nbtensor.gluon.v1.symbolic import run_on_symbols
from nbtensor.operators import api
from nbtensor.symbol import Symbol
from nbtensor.symbol.attributes import to_text
from nbtensor.symbol.evaluation import evaluate
from nbtensor.symbol.input_checks import REQUIRED_SHAPE, Required, described
from nbtensor.symbol.nodes import ControlFlow

# Past any size at which a forward is likely to change its ways, as `x[:1000]` and `min(len(x), 512)` do.
_LARGE = 2**17
# Each costs a few traces, so a block of many inputs is tried only along the axes that they share.
_MAX_SINGLE_AXES, _MAX_DIRECTIONS = 16, 32

# Axes of one size that change together, each as the position of an input and one of its axes.
Direction = tuple[tuple[int, int], ...]
# A symbol, and the arrays in it that are not parameters.
Graph = tuple[Symbol, dict[str, Tensor]]


class _Verdict(enum.Enum):
    SAME = enum.auto()
    DIFFERENT = enum.auto()
    UNTRIED = enum.auto()  # no other size suits both the block and the graph


def _directions(specs: Sequence[Spec]) -> tuple[list[Direction], list[Direction]]:
    """Like axes of all inputs and then single axes; and all axes of one size, for those that cannot change so."""
    alike, equal = defaultdict(list), defaultdict(list)
    for position, spec in enumerate(specs):
        for axis, size in enumerate(spec.shape):
            alike[axis, size].append((position, axis))
            equal[size].append((position, axis))
    singles = [(place,) for places in equal.values() for place in places]
    shared = [tuple(alike[key]) for key in sorted(alike, key=lambda key: key[0])][:_MAX_DIRECTIONS]
    first = list(dict.fromkeys([*shared, *(singles if len(singles) <= _MAX_SINGLE_AXES else ())]))
    return first, [tuple(places) for places in equal.values()][:_MAX_DIRECTIONS]


def _checked(x: Symbol, spec: Spec, required: Required, baked_in: Collection[int]) -> Symbol:
    """`x`, refused unless it has the required shape.

    MXNet ignores that attribute, and lets a reshape drop elements. It does check the split of an axis, so the axes
    whose sizes are `baked_in` are split by their size and merged again.
    """
    name = f"{x.name}_as_exported"
    x = api.identity(x, name=name, attr={REQUIRED_SHAPE: to_text(required)})
    if spec.stype != DENSE or not baked_in or not spec.size:
        return x
    split = [code for axis, size in enumerate(spec.shape) for code in ((-4, size, 1) if axis in baked_in else (0,))]
    merged = [-3 if axis in baked_in else 0 for axis in range(spec.ndim)]
    return api.reshape(api.reshape(x, split, name=f"{name}_split"), merged, name=f"{name}_merged")


class _Search:
    """Compares graphs with one block."""

    def __init__(self, traced: Traced, inputs: list[Symbol], names: dict[Parameter, str]) -> None:
        self.traced, self.inputs, self.names = traced, inputs, names
        ctx = traced.specs[0].ctx if traced.specs else None
        self._parameters = {
            name: parameter._arrays[ctx if ctx in parameter._arrays else next(iter(parameter._arrays))]
            for parameter, name in names.items()
            if parameter._arrays
        }
        self._outliner = Outliner(self._parameters.values())
        self._traces: dict[tuple[Direction, int], Traced | None] = {((), 0): traced}
        self._has_losses = any(is_own_loss(block) for _, block in traced.block._walk())

    def _specs(self, direction: Direction, size: int) -> list[Spec]:
        shapes = [list(spec.shape) for spec in self.traced.specs]
        for position, axis in direction:
            shapes[position][axis] = size
        return [spec_of(tuple(new), x.dtype, x.stype, x.ctx) for new, x in zip(shapes, self.traced.specs, strict=True)]

    def _of_block(self, direction: Direction, size: int) -> Traced | None:
        if (direction, size) not in self._traces:
            try:
                found = Traced(self.traced.block, self.traced.layout, self._specs(direction, size))
            except Exception:  # whatever user code raises for a size that it does not take
                found = None
            self._traces[direction, size] = found
        return self._traces[direction, size]

    def _of_graph(self, graph: Graph, direction: Direction, size: int) -> Outline | None:
        trace = Trace(keeps_composites=True)
        arrays = {x.name: trace.variable(at) for x, at in zip(self.inputs, self._specs(direction, size), strict=True)}
        try:
            with Scope(False, False), trace.active():
                outputs = evaluate(graph[0], arrays | self._parameters | graph[1])
        except MXNetError:
            return None
        return self._outliner.outline(trace, outputs)

    def _compare(self, graph: Graph, direction: Direction = (), size: int = 0) -> _Verdict:
        outline = self._of_graph(graph, direction, size)
        traced = None if outline is None else self._of_block(direction, size)
        if traced is None:
            return _Verdict.UNTRIED
        is_same = outline == self._outliner.outline(traced.trace, traced.trace.outputs)
        if not is_same and self._has_losses:
            with contextlib.suppress(Exception):  # whatever user code raises
                trace = trace_with_symbolic_losses(traced.block, traced.layout, traced.specs)
                is_same = outline == self._outliner.outline(trace, trace.outputs)
        return _Verdict.SAME if is_same else _Verdict.DIFFERENT

    def _size(self, direction: Direction) -> int:
        position, axis = direction[0]
        return self.traced.specs[position].shape[axis]

    def _verdict(self, graph: Graph, direction: Direction) -> _Verdict:
        """Whether the graph does what the block does at other sizes. Multiples suit a forward that splits the axis."""
        size, verdict = self._size(direction), _Verdict.UNTRIED
        unit = size or 1
        has_loop = any(isinstance(node.op, ControlFlow) for node in graph[0]._nodes())  # a trace unrolls it
        large = [] if has_loop else [21 * unit, (_LARGE // unit + 2) * unit]
        for other in dict.fromkeys([size + 1, 2 * unit, 1, *large]):
            if other == size or (other > 21 * unit and verdict is _Verdict.UNTRIED):
                continue  # a forward that loops over the axis would take very long at the last size
            if (found := self._compare(graph, direction, other)) is _Verdict.DIFFERENT:
                return found
            if found is _Verdict.SAME and other > 1:  # 1 may only have been broadcast
                verdict = found
        return verdict

    def from_symbols(self) -> Graph | None:
        """The result of running the block on symbols, if that computes the same wherever it can be compared.

        A forward may use what only arrays have, such as a shape, and `len(x)` and `x[0]` mean other things for symbols.
        """
        try:
            graph: Graph = run_on_symbols(self.traced.block, self.traced.layout, self.inputs, self.names), {}
        except Exception:  # whatever user code raises when it is given symbols
            return None
        if self._compare(graph) is not _Verdict.SAME:
            return None
        for direction in dict.fromkeys(each for part in _directions(self.traced.specs) for each in part):
            verdict, size = self._verdict(graph, direction), self._size(direction)
            if verdict is _Verdict.DIFFERENT:
                return None
            is_batch_of_one = size == 1 and direction[0][1] == 0 and len(direction) == len(self.inputs)
            if verdict is _Verdict.UNTRIED and is_batch_of_one and self._of_block(direction, 2):
                return None  # that size has hidden that an operator broadcasts, which those of symbols do not
        return graph

    def _candidates(self, twins: list[Traced], direction: Direction) -> Iterator[list[Traced]]:
        """The twins from which to make a graph that may be open along one more direction."""
        yield twins
        unit = self._size(direction) or 1
        new = [found for size in (2 * unit, 21 * unit) if (found := self._of_block(direction, size))]
        # At the size of the call itself, especially 1, some steps may have been skipped as needless.
        for group in ([*twins, *new], [*twins[1:], *new]) if new else ():
            if all(twin.is_twin_of(group[0]) for twin in group):
                yield group

    def from_traces(self) -> Graph:
        """A graph made from traces, which refuses the sizes at which it has not been found to be right."""
        twins, opened = [self.traced], list[Direction]()
        free: set[tuple[int, int]] = set()
        fixed: set[tuple[int, int]] = set()
        first, others = _directions(self.traced.specs)
        for number, whole in enumerate([*first, *others]):
            direction = whole if number < len(first) else tuple(at for at in whole if at not in free | fixed)
            if not direction or not fixed.isdisjoint(direction):
                continue
            verdict, kept = _Verdict.UNTRIED, twins
            for group in self._candidates(twins, direction):
                graph = group[0].as_symbol(self.inputs, self.names, group[1:])
                found = self._verdict(graph, direction)
                if found is _Verdict.SAME and group is not twins:
                    earlier = [self._compare(graph), *[self._verdict(graph, each) for each in opened]]
                    found = found if set(earlier) == {_Verdict.SAME} else _Verdict.DIFFERENT
                verdict = verdict if found is _Verdict.UNTRIED else found
                if found is _Verdict.SAME:
                    kept = group
                    break
            if verdict is _Verdict.SAME:
                twins = kept
                opened.append(direction)
                free.update(direction)
            elif verdict is _Verdict.DIFFERENT:
                fixed.update(direction)
        return self._guarded(twins, free - fixed, fixed)

    def _guarded(self, twins: list[Traced], free: set[tuple[int, int]], fixed: set[tuple[int, int]]) -> Graph:
        """The graph with a check of each input. The `fixed` sizes matter even if the values are unused."""
        specs = self.traced.specs
        required = [
            tuple([None if (position, axis) in free else size for axis, size in enumerate(spec.shape)])
            for position, spec in enumerate(specs)
        ]
        baked_in = [[axis for axis in range(spec.ndim) if (at, axis) in fixed] for at, spec in enumerate(specs)]
        checked = [_checked(*each) for each in zip(self.inputs, specs, required, baked_in, strict=True)]
        graph, constants = twins[0].as_symbol(checked, self.names, twins[1:])
        outputs, used = list(graph), set(graph.list_inputs())
        for position, axes in enumerate(baked_in):
            if axes and self.inputs[position].name not in used:
                one = api.cast(api.ones_like(api.size_array(checked[position])), self.traced.trace.outputs[0].dtype)
                outputs[0] = api.broadcast_mul(outputs[0], one)
        if any(axis == 0 for _, axis in fixed):
            problem = (
                f"the forward of {type(self.traced.block).__name__} computes with the batch size, so the exported "
                f"graph refuses inputs unless they have the shape {', '.join(map(described, required))}"
            )
            warnings.warn(problem, stacklevel=user_frame()[2])
        return symbol.Group(outputs), constants


def graph_of(traced: Traced, inputs: list[Symbol], names: dict[Parameter, str]) -> Graph:
    """The graph of a traced call, from the variables `inputs` and with each parameter under its name in `names`."""
    search = _Search(traced, inputs, names)
    try:
        return search.from_symbols() or search.from_traces()
    finally:
        Traced(traced.block, traced.layout, traced.specs)  # a forward may keep a size in an attribute
