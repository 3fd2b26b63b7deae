"""`foreach`, `while_loop`, `cond` and `boolean_mask` for symbols. Each calls its functions once, for their graphs."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

from nbtensor.core.arguments import as_int
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.graph import tick
from nbtensor.core.op import OMITTED, Common, builds
from nbtensor.ndarray.control_flow import nested_like
from nbtensor.operators.elementwise.casting import Identity
from nbtensor.symbol.building import SymbolMaker, add_node, symbolic
from nbtensor.symbol.control_flow.operators import BooleanMask, Branch, ForEach, WhileLoop
from nbtensor.symbol.control_flow.subgraphs import Subgraph
from nbtensor.symbol.nodes import ControlFlow, Output, SymbolNode, post_order
from nbtensor.symbol.symbol import Symbol


def _entries_in(nested: Any, what: str) -> list[Output]:
    if isinstance(nested, list | tuple):
        return [entry for item in nested for entry in _entries_in(item, what)]
    if not isinstance(nested, Symbol):
        raise WrongType(f"{what} must be a Symbol or nested lists of them, not {type(nested).__name__}")
    return list(nested._heads)


def _like(model: Any, entries: Sequence[Output]) -> Any:
    """A symbol for each entry, nested like `model`, in which a group counts as a list."""

    def opened(part: Any) -> Any:
        return [opened(item) for item in part] if isinstance(part, list | tuple) or len(part) > 1 else part

    return nested_like(opened(model), [Symbol([entry]) for entry in entries])


class _Cutter:
    """Cuts the nodes that are made after it out of their graph, and lists the `inputs` that they read."""

    def __init__(self, name: str, looped: Sequence[Output] = ()) -> None:
        self._name, self._start, self.inputs = name, tick(), list(looped)
        # What the body gets in place of the `looped` inputs.
        self.placeholders: list[Output] = [
            (SymbolNode(None, (), f"{node.name}-{position}", {}), 0) for position, (node, _) in enumerate(looped)
        ]
        self._positions = {entry: position for position, entry in enumerate(self.placeholders)}

    def _is_inside(self, node: SymbolNode) -> bool:
        return node.op is not None and node.time > self._start

    def subgraph(self, heads: Sequence[Output]) -> Subgraph:
        """A copy of the new nodes behind `heads`, with a variable for each other value that they read."""
        if not heads:
            raise InvalidArgument(f"{self._name}: a function must give at least one symbol")
        copies: dict[Output, Output] = {}
        sources: dict[SymbolNode, int] = {}

        def copied(entry: Output) -> Output:
            if entry not in copies:
                node, index = entry
                variable = SymbolNode(None, (), node.output_names()[index], {} if node.op else dict(node.attrs))
                if entry not in self._positions:
                    self._positions[entry] = len(self.inputs)
                    self.inputs.append(entry)
                copies[entry], sources[variable] = (variable, 0), self._positions[entry]
            return copies[entry]

        for node in filter(self._is_inside, post_order(heads)):
            copy = SymbolNode(node.op, [copied(entry) for entry in node.inputs], node.name, dict(node.attrs))
            copies |= dict(zip(node.outputs(), copy.outputs(), strict=True))
        results: list[Output] = []
        for head in map(copied, heads):
            if head[0].op is None or head in results:  # MXNet needs an array of its own for each
                head = SymbolNode(Identity(), [head], f"{self._name}_identity{len(results)}", {}), 0
            results.append(head)
        symbol = Symbol(results)
        return Subgraph(symbol, [sources[node] for node in symbol._nodes() if node.op is None])

    def body(self, outputs: Any, states: Any, state_count: int) -> Subgraph:
        """The subgraph of a loop's step, which must use each looped input."""
        new = _entries_in(states, f"{self._name}: the new states")
        if len(new) != state_count:
            raise InvalidArgument(f"{self._name}: the body takes {state_count} states, but gives {len(new)}")
        part = self.subgraph([*_entries_in(outputs, f"{self._name}: a step's output"), *new])
        for position in set(range(len(self.placeholders))) - set(part.sources):
            raise InvalidArgument(f"{self._name}: the body does not use {self.inputs[position][0].name!r}")
        return part

    def applied(self, op: ControlFlow, default_name: str) -> list[Output]:
        """The outputs of a new node."""
        maker = SymbolMaker(None if self._name == default_name else self._name)
        return list(maker.call(add_node, (op, [Symbol([entry]) for entry in self.inputs], None), {})._heads)


def _split(results: list[Output], outputs: Any, states: Any, state_count: int) -> tuple[Any, Any]:
    count = len(results) - state_count
    return _like(outputs, results[:count]), _like(states, results[count:])


def foreach(body: Callable[[Any, Any], Any], data: Any, init_states: Any, name: str = "foreach") -> tuple[Any, Any]:
    """The loop `output, states = body(row, states)` over the rows of `data`: the stacked outputs and last states.

    Each may be a symbol or nested lists of them. The body may read any other symbol too.
    """
    arrays, first = _entries_in(data, f"{name}: data"), _entries_in(init_states, f"{name}: init_states")
    if not arrays:
        raise InvalidArgument(f"{name}: there is no data to loop over")
    cutter, count = _Cutter(name, [*arrays, *first]), len(arrays)
    outputs, states = body(_like(data, cutter.placeholders[:count]), _like(init_states, cutter.placeholders[count:]))
    parts, positions = (cutter.body(outputs, states, len(first)),), tuple(range(count, count + len(first)))
    op = ForEach(parts=parts, input_count=len(cutter.inputs), states=positions, data_count=count)
    return _split(cutter.applied(op, "foreach"), outputs, states, len(first))


def while_loop(
    cond: Callable[..., Any],
    func: Callable[..., Any],
    loop_vars: Any,
    max_iterations: int | None = None,
    name: str = "while_loop",
) -> tuple[Any, Any]:
    """The loop `output, loop_vars = func(*loop_vars)` while `cond(*loop_vars)`: the outputs and last `loop_vars`.

    The outputs are stacked into `max_iterations` rows, with zeros for the steps not taken.
    """
    first = _entries_in(loop_vars, f"{name}: loop_vars")
    if max_iterations is None or as_int(max_iterations, "max_iterations") < 0 or not first:
        raise InvalidArgument(f"{name} needs loop_vars, and a number of max_iterations that is not negative")
    cutter = _Cutter(name, first)
    given = _like(loop_vars, cutter.placeholders)
    arguments = given if isinstance(given, list) else [given]
    condition = cutter.subgraph(_one(cond(*arguments), f"{name}: the condition"))
    outputs, states = func(*arguments)
    outputs = [] if outputs is None else outputs
    parts, positions = (condition, cutter.body(outputs, states, len(first))), tuple(range(len(first)))
    op = WhileLoop(parts=parts, input_count=len(cutter.inputs), states=positions, max_iterations=int(max_iterations))
    return _split(cutter.applied(op, "while_loop"), outputs, states, len(first))


def _one(condition: Any, what: str) -> list[Output]:
    entries = _entries_in(condition, what)
    if len(entries) != 1:
        raise InvalidArgument(f"{what} must be one symbol, not {len(entries)}")
    return entries


def cond(pred: Symbol, then_func: Callable[[], Any], else_func: Callable[[], Any], name: str = "cond") -> Any:
    """`then_func()` if the one element of `pred` is not zero, else `else_func()`. Only that branch is computed."""
    cutter = _Cutter(name)
    condition, results = cutter.subgraph(_one(pred, f"{name}: pred")), (then_func(), else_func())
    taken, other = (cutter.subgraph(_entries_in(result, f"{name}: a branch's output")) for result in results)
    if len(taken) != len(other):
        raise InvalidArgument(f"{name}: one branch has {len(taken)} outputs, and the other {len(other)}")
    op = Branch(parts=(condition, taken, other), input_count=len(cutter.inputs))
    return _like(results[0], cutter.applied(op, "cond"))


@builds("_contrib_boolean_mask")
def _boolean_mask(data: Symbol = OMITTED, index: Symbol = OMITTED, axis: int = 0, **common: Unpack[Common]) -> Symbol:
    """The slices of `data` along `axis` at which the vector `index` is not zero."""
    return add_node(BooleanMask(axis=as_int(axis, "axis")), [data, index], common)


boolean_mask = symbolic(_boolean_mask, "boolean_mask")
