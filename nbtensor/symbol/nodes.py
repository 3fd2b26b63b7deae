"""The nodes of a symbolic graph, and walks over them. Nothing here recurses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from nbtensor.core.array import Tensor
from nbtensor.core.errors import MXNetError
from nbtensor.core.graph import Node
from nbtensor.core.op import Op


class ControlFlow(Op):
    """An operator that exists only in symbols. It has rules for shapes and dtypes, and `run` in place of kernels."""

    needs_values: ClassVar[bool] = True

    def subgraphs(self) -> Sequence[Any]:
        """The symbols that it runs."""
        return ()

    def run(self, *inputs: Tensor) -> list[Tensor]:
        """The outputs, computed with other operators."""
        raise NotImplementedError


class SymbolNode(Node):
    """A named operator or variable. `attrs` describe the node; the operator holds its own attributes."""

    __slots__ = ("attrs", "name", "output_count")

    inputs: Sequence[Output]

    def __init__(self, op: Any, inputs: Sequence[Output], name: str, attrs: dict[str, str]) -> None:
        super().__init__(op, inputs)
        self.name, self.attrs = name, attrs
        self.output_count = 1 if op is None else len(op.output_names())

    def outputs(self) -> list[Output]:
        """Each visible output."""
        return [(self, index) for index in range(self.output_count)]

    def output_names(self) -> list[str]:
        """The full name of each visible output."""
        return [self.name] if self.op is None else [f"{self.name}_{name}" for name in self.op.output_names()]

    def input_name(self, position: int) -> str:
        """What the operator calls one of its inputs."""
        names = self.op.input_names
        return names[position] if position < len(names) else f"arg{position}"

    def labelled(self, inputs: Iterable[Any], outputs: Iterable[Any]) -> list[tuple[str, Any]]:
        """Something for each input and each output, with the names that monitors show."""
        named = [(f"{self.name}_{self.input_name(position)}", x) for position, x in enumerate(inputs)]
        return [*named, *zip(self.output_names(), outputs, strict=False)]

    def blamed(self, error: MXNetError) -> MXNetError:
        """`error`, saying that it arose at this node."""
        return type(error)(f"in the symbol {self.name!r}: {error}")


Output = tuple[SymbolNode, int]


def post_order(heads: Iterable[Output]) -> list[SymbolNode]:
    """The nodes behind `heads`, depth first and inputs first: the order of MXNet's arguments and files."""
    order: list[SymbolNode] = []
    seen: set[SymbolNode] = set()
    stack: list[tuple[Any, Any]] = [(None, iter(heads))]
    while stack:
        for source, _ in stack[-1][1]:
            if source not in seen:
                seen.add(source)
                stack.append((source, iter(source.inputs)))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def touching(operators: Sequence[SymbolNode]) -> dict[Output, list[int]]:
    """For each value, the positions of the operators that make or use it."""
    positions: dict[Output, list[int]] = defaultdict(list)
    for position, node in enumerate(operators):
        for entry in (*node.inputs, *node.outputs()):
            positions[entry].append(position)
    return positions


def needs_values(nodes: Iterable[SymbolNode]) -> bool:
    """Whether values decide which operators run, or on what shapes. No trace can then stand for the graph."""
    return any(isinstance(node.op, ControlFlow) and node.op.needs_values for node in nodes)


def written_variables(nodes: Iterable[SymbolNode]) -> set[SymbolNode]:
    """The auxiliary states: the variables that an operator writes in place."""
    written = [node.inputs[at][0] for node in nodes if node.op for at in node.op.writes if at < len(node.inputs)]
    return {node for node in written if node.op is None}


def rebuilt(heads: Sequence[Output], replacements: Mapping[str, Output], copies_variables: bool) -> list[Output]:
    """`heads` in a copy of their graph, in which the named variables are replaced."""
    copies: dict[SymbolNode, SymbolNode] = {}

    def moved(entry: Output) -> Output:
        node, index = entry
        if node.op is None and node.name in replacements:
            return replacements[node.name]
        return copies.get(node, node), index

    for node in post_order(heads):
        if node.op is not None or copies_variables:
            copies[node] = SymbolNode(node.op, [moved(entry) for entry in node.inputs], node.name, dict(node.attrs))
    return [moved(entry) for entry in heads]
