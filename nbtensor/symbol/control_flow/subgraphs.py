"""The graphs inside a loop or a branch."""

from collections.abc import Sequence
from typing import Any

from nbtensor.core.arguments import DType
from nbtensor.core.array import Tensor
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import PartialShape
from nbtensor.symbol.dtypes import infer_dtypes
from nbtensor.symbol.evaluation import evaluate
from nbtensor.symbol.nodes import written_variables
from nbtensor.symbol.shapes import infer_shapes
from nbtensor.symbol.symbol import Symbol


class Subgraph:
    """A symbol of an operator's own. `sources` says which of the operator's inputs each of its variables is.

    The methods take a list with an item for each input of the operator.
    """

    def __init__(self, symbol: Symbol, sources: Sequence[int]) -> None:
        self.symbol, self.sources, self._nodes = symbol, tuple(sources), symbol._nodes()
        self._variables = [node for node in self._nodes if node.op is None]
        if len(self._variables) != len(sources):
            raise InvalidArgument(f"a subgraph has {len(self._variables)} variables, but {len(sources)} are given")
        if len({node.name for node in self._variables}) < len(sources):
            for position, node in enumerate(self._variables):
                node.name = f"{node.name}-{position}"
        written = written_variables(self._nodes)
        self.writes = {at for at, node in zip(sources, self._variables, strict=True) if node in written}

    def __len__(self) -> int:
        return len(self.symbol)

    def _named(self, items: Sequence[Any]) -> dict[str, Any]:
        pairs = zip(self._variables, self.sources, strict=True)
        return {node.name: items[at] for node, at in pairs if items[at] is not None}

    def _learn(self, found: Any, inputs: list[Any]) -> list[Any]:
        for node, at in zip(self._variables, self.sources, strict=True):
            inputs[at] = found.get((node, 0)) or inputs[at]
        return [found.get(head) for head in self.symbol._heads]

    def shapes(self, inputs: list[PartialShape]) -> list[PartialShape]:
        """The shapes of the outputs. Those of the inputs are completed in place."""
        return self._learn(infer_shapes(self._nodes, self._named(inputs)), inputs)

    def dtypes(self, inputs: list[DType | None], is_strict: bool) -> list[DType | None]:
        """The dtypes of the outputs. Those of the inputs are completed in place."""
        return self._learn(infer_dtypes(self._nodes, self._named(inputs), is_strict), inputs)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return evaluate(self.symbol, self._named(inputs), inputs[0].ctx if inputs else None)
